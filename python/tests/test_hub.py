"""Which files are loaded, from a folder and from a mock of the Hugging Face Hub."""

import hashlib
import http.server
import json
import shutil
import threading
from urllib.parse import unquote, urlsplit

import huggingface_hub
import moed
import pytest
from models import assert_writes_alike, copy_model, save_model

NAME, COMMIT = "someone/tiny", "1" * 40


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves the files in server.folder as the repository NAME."""

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        folder = self.server.folder
        files = {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*.*")}
        if path.startswith(f"/api/models/{NAME}/tree/"):
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": digest(data)}
                for name, data in files.items()
            ]
            return self.answer(200, json.dumps(tree).encode())
        if path.startswith(f"/api/models/{NAME}"):
            siblings = [{"rfilename": name} for name in files]
            info = {"id": NAME, "sha": COMMIT, "siblings": siblings}
            return self.answer(200, json.dumps(info).encode())
        name = path.split("/", 5)[-1]  # /OWNER/NAME/resolve/REVISION/FILE
        if name not in files:
            return self.answer(404, b"", {"X-Error-Code": "EntryNotFound"})
        self.server.sent.add(name)
        return self.answer(200, files[name], {"ETag": f'"{digest(files[name])}"'})

    do_HEAD = do_GET

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {
            "X-Repo-Commit": COMMIT,
            "Content-Length": len(body),
            **(headers or {}),
        }.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def digest(data):
    return hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest()


@pytest.fixture
def hub(tmp_path):
    endpoint = urlsplit(huggingface_hub.constants.ENDPOINT)
    assert endpoint.hostname == "127.0.0.1"
    with http.server.ThreadingHTTPServer((endpoint.hostname, endpoint.port), Hub) as server:
        server.folder, server.sent = tmp_path / "repository", set()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("subfolder", ["", "inner"])
def test_downloads_the_files_that_the_index_lists(plain, served, hub, subfolder, tmp_path):
    folder = hub.folder / subfolder
    plain.save_pretrained(folder, max_shard_size="20KB")
    index = folder / "model.safetensors.index.json"
    index.write_text(index.read_text().replace("model-0000", "layers[a]-"))
    for file in list(folder.glob("model-*")):
        file.rename(file.with_name(file.name.replace("model-0000", "layers[a]-")))
    (folder / "model-unlisted.safetensors").write_text("of no use")

    options = {"cache_dir": tmp_path / "cache", "subfolder": subfolder}
    assert_writes_alike(moed.from_pretrained(NAME, served.url, **options), plain)
    assert not any("unlisted" in name for name in hub.sent)
    shutil.rmtree(hub.folder)
    assert_writes_alike(
        moed.from_pretrained(NAME, served.url, local_files_only=True, **options), plain
    )


def test_follows_transformers_weights(folder, plain, served, hub, tmp_path):
    copy_model(folder, hub.folder, transformers_weights="tuned.safetensors")
    (hub.folder / "model.safetensors").rename(hub.folder / "tuned.safetensors")
    save_model(tmp_path / "older", "mixtral", {}, seed=1)
    shutil.copy(tmp_path / "older/model.safetensors", hub.folder)
    for name in (hub.folder, NAME):
        assert_writes_alike(
            moed.from_pretrained(name, served.url, cache_dir=tmp_path / "cache"), plain
        )
    assert "model.safetensors" not in hub.sent


def test_checks_the_variant_that_it_loads(folder, served, tmp_path):
    save_model(tmp_path, "mixtral", {}, seed=1).save_pretrained(tmp_path, variant="ema")
    shutil.copy(folder / "model.safetensors", tmp_path)
    with pytest.raises(moed.CheckpointMismatch, match="has other weights"):
        moed.from_pretrained(tmp_path, served.url, variant="ema")


def test_refuses_a_repository_that_transformers_takes_for_an_adapter(folder, served, hub, tmp_path):
    copy_model(folder, hub.folder)
    (hub.folder / "adapter_config.json").write_text('{"base_model_name_or_path": "someone/base"}')
    with pytest.raises(ValueError, match="is an adapter"):
        moed.from_pretrained(NAME, served.url, cache_dir=tmp_path / "cache")


def test_names_weights_that_are_absent_or_elsewhere(folder, served, tmp_path):
    for named, error in ("tuned.safetensors", FileNotFoundError), ("../a.safetensors", ValueError):
        with pytest.raises(error, match=named):
            moed.from_pretrained(
                copy_model(folder, tmp_path, transformers_weights=named), served.url
            )
