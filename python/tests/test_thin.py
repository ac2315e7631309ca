"""moed-thin, and from_pretrained on what it writes. test_generation.py covers every family."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys

import moed
import pytest
import torch
import transformers
from daemons import MOED, Daemon
from models import PROMPTS, assert_writes_alike, copy_model, edit_config, save_model
from moed import thin as command
from moed.thin import write_thin
from safetensors.torch import load_file


def run_thin(*arguments, **options):
    line = [sys.executable, "-m", "moed.thin", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, **options)


def assert_refused(done, text):
    assert done.returncode == 1
    assert text in done.stderr and done.stderr.count("\n") == 1


@pytest.fixture
def thin(folder, plain, tmp_path):
    write_thin(str(folder), tmp_path / "thin")
    return tmp_path / "thin"


def test_keeps_all_but_the_experts_of_a_sharded_model(folder, plain, served, tmp_path):
    source = tmp_path / "source"
    plain.save_pretrained(source, max_shard_size="20KB")
    for name in "tokenizer.json", "tokenizer.model", "pytorch_model.bin", ".gitattributes":
        (source / name).write_text(name)
    assert run_thin(source, tmp_path / "new/thin").returncode == 0

    assert sorted(path.name for path in (tmp_path / "new/thin").iterdir()) == [
        *("config.json", "generation_config.json", "model.thin.safetensors", "moed-thin.json"),
        *("tokenizer.json", "tokenizer.model"),
    ]
    whole = load_file(folder / "model.safetensors")
    sample = "layers.0.block_sparse_moe.experts.0."
    expected = {name: whole[name] for name in whole if ".experts." not in name or sample in name}
    kept = load_file(tmp_path / "new/thin/model.thin.safetensors")
    torch.testing.assert_close(kept, expected, rtol=0, atol=0)
    assert_writes_alike(moed.from_pretrained(tmp_path / "new/thin", served.url), plain)


def test_finds_a_model_in_the_hub_cache_and_downloads_nothing(folder, plain, served, tmp_path):
    repository = tmp_path / "models--someone--tiny"
    shutil.copytree(folder, repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("0" * 40)
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path)}
    assert run_thin("someone/tiny", tmp_path / "thin", env=environment).returncode == 0
    assert_writes_alike(moed.from_pretrained(tmp_path / "thin", served.url), plain)
    assert_refused(
        run_thin("someone/else", tmp_path / "x", env=environment), "hf download someone/else"
    )


def test_follows_transformers_weights(folder, plain, served, tmp_path):
    source = copy_model(folder, tmp_path / "source", transformers_weights="ours.safetensors")
    (source / "model.safetensors").rename(source / "ours.safetensors")
    write_thin(str(source), tmp_path / "thin")
    assert_writes_alike(moed.from_pretrained(tmp_path / "thin", served.url), plain)


def test_plain_transformers_fails(thin):
    with pytest.raises(OSError, match=r"no file named model\.safetensors"):
        transformers.AutoModelForCausalLM.from_pretrained(thin)


def test_the_daemon_says_that_it_cannot_serve_one(thin):
    done = subprocess.run([MOED, "inspect", thin], capture_output=True, text=True)
    assert_refused(done, "thin folder")


def test_a_daemon_with_other_weights_is_refused(thin, tmp_path):
    save_model(tmp_path / "other", "mixtral", {}, seed=1)
    with Daemon(tmp_path / "other") as daemon:
        with pytest.raises(moed.CheckpointMismatch, match="has other weights"):
            moed.from_pretrained(thin, daemon.url)
        assert moed.from_pretrained(thin, daemon.url, verify=False)(PROMPTS).logits.isfinite().all()


@pytest.mark.parametrize(
    ("family", "setting", "text"),
    [
        ("qwen3_moe", {"norm_topk_prob": True}, "routes"),
        ("qwen3_moe", {"hidden_act": "relu"}, "computes an expert"),
        ("granitemoe", {"hidden_act": "relu"}, "computes an expert"),  # its experts are stacked
    ],
)
def test_a_daemon_with_other_settings_is_refused(tmp_path, family, setting, text):
    save_model(tmp_path / "whole", family, {})
    write_thin(str(tmp_path / "whole"), tmp_path / "thin")
    edit_config(tmp_path / "whole", **setting)
    with Daemon(tmp_path / "whole") as daemon, pytest.raises(moed.CheckpointMismatch, match=text):
        moed.from_pretrained(tmp_path / "thin", daemon.url, layers=[1, 0])


def test_no_block_that_was_left_out_may_run_here(folder, thin, served):
    refused = pytest.raises(moed.CheckpointMismatch, match=r"without the blocks of layers \[0\]")
    with refused:
        moed.from_pretrained(thin, served.url, layers=[1], verify=False)
    with Daemon(folder, "--layers=1") as daemon, refused:
        moed.from_pretrained(thin, daemon.url)


def test_the_manifest_is_as_documented(thin, served):
    layers = {
        str(n): {key: served.client.layer(n)[key] for key in ("experts", "fingerprint")}
        for n in (0, 1)
    }
    assert json.loads((thin / "moed-thin.json").read_text()) == {"version": 1, "layers": layers}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            '{"version": 2, "blocks": []}',
            "has version 2, but this moed reads only version 1; upgrade",
        ),
        ('{"version": 1, "layers": {"0": {}}}', "is damaged"),
        ('{"version": 1, "lay', "is damaged"),
        ('{"version": "1", "layers": {}}', "is damaged"),
    ],
)
def test_a_later_or_damaged_manifest_is_refused(thin, served, text, message):
    (thin / "moed-thin.json").write_text(text)
    with pytest.raises(ValueError, match=rf"moed-thin\.json {message}"):
        moed.from_pretrained(thin, served.url)


def test_bad_input_is_named_and_nothing_is_written(folder, thin, tmp_path):
    source, target = copy_model(folder, tmp_path / "source"), tmp_path / "target"
    assert_refused(run_thin(source, thin), "already exists")
    assert_refused(run_thin(thin, target), "thin already")
    assert_refused(run_thin(tmp_path / "absent", target), "not a Hugging Face folder")
    os.truncate(source / "model.safetensors", (source / "model.safetensors").stat().st_size - 1)
    assert_refused(run_thin(source, target), "is the download complete?")
    (source / "config.json").write_text("{")
    assert_refused(run_thin(source, target), "config.json is not a JSON object")
    assert sorted(tmp_path.iterdir()) == [source, thin]


def test_a_failed_write_leaves_nothing(folder, plain, tmp_path):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    assert_refused(run_thin(folder, tmp_path / "thin", preexec_fn=limit_files), "too large")
    assert not any(tmp_path.iterdir())


def test_a_signal_leaves_nothing(folder, plain, tmp_path, monkeypatch):
    handlers = {}
    monkeypatch.setattr(signal, "signal", handlers.__setitem__)
    monkeypatch.setattr(command, "copy_bytes", lambda *_: handlers[signal.SIGTERM](15, None))
    monkeypatch.setattr(sys, "argv", ["moed-thin", str(folder), str(tmp_path / "thin")])
    with pytest.raises(SystemExit, match="143"):
        command.main()
    assert not any(tmp_path.iterdir())
