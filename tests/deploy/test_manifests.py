"""The files in config/deploy/ pass their validators, and agree with the daemon and the manual."""

import json
import os
import re
import shutil
import stat
from pathlib import Path

import kubernetes_validate
import pytest
import yaml
from harness import MOED, call, run, running, serving, wait_until

DEPLOY = Path("config/deploy")
PLAN = MOED, "inspect", "preset:mixtral-8x7b", "--nodes", 2
NODES = json.loads(run(*PLAN, "--json"))["nodes"]
ITEMS = yaml.safe_load((DEPLOY / "kubernetes.yaml").read_text())["items"]


def test_the_haproxy_example_is_valid_and_is_what_inspect_writes():
    assert (DEPLOY / "haproxy.cfg").read_text() == run(*PLAN, "--haproxy")
    path = {"PATH": os.environ["PATH"] + ":/usr/sbin"}
    run("haproxy", "-c", "-dW", "-f", DEPLOY / "haproxy.cfg", env=path)


def test_the_compose_file_is_valid_and_wants_a_key():
    command = "docker-compose", "-f", DEPLOY / "compose.yaml", "config"
    environment = {"PATH": os.environ["PATH"], "MODEL": "/srv/model"}
    services = yaml.safe_load(run(*command, env=environment | {"MOED_API_KEY": "k"}))["services"]
    for shard, node in enumerate(NODES):
        assert node["layers"] in str(services[f"moed-{shard}"]["command"])
    assert "MOED_API_KEY" in run(*command, env=environment, status=1)


@pytest.mark.parametrize(
    "item", ITEMS, ids=lambda item: f"{item['kind']}/{item['metadata']['name']}"
)
def test_kubernetes_items_match_its_schemas(item):
    kubernetes_validate.validate(item, kubernetes_validate.latest_version(), strict=True)


def test_kubernetes_shards_get_their_layers_and_enough_memory():
    deployments = {i["metadata"]["name"]: i["spec"] for i in ITEMS if i["kind"] == "Deployment"}
    for shard, node in enumerate(NODES):
        [container] = deployments[f"moed-{shard}"]["template"]["spec"]["containers"]
        assert container["args"][-2:] == ["--layers", node["layers"]]
        limit = container["resources"]["limits"]["memory"]
        assert int(limit.removesuffix("Gi")) << 30 >= node["memory_bytes"]


def unit_setting(name: str, default: str) -> str:
    found = re.findall(rf"^{name}=(.*)", (DEPLOY / "moed.service").read_text(), re.M)
    return found[-1] if found else default


def test_the_units_socket_admits_other_users(tmp_path: Path) -> None:
    """To connect takes write permission, and no client runs as the unit's temporary user."""
    path, umask = tmp_path / "moed.sock", int(unit_setting("UMask", "0022"), 8)
    with running(MOED, "serve", "--unix", path, umask=umask):
        wait_until(path.exists)
        assert path.stat().st_mode & stat.S_IWOTH
    assert int(unit_setting("RuntimeDirectoryMode", "0755"), 8) & stat.S_IXOTH


def test_the_unit_retries_a_host_that_does_not_resolve() -> None:
    """The C library rejects a name with an empty label without asking any DNS server."""
    assert "--host no..such" in run(MOED, "serve", "--host", "no..such", status=1)
    assert "1" not in unit_setting("RestartPreventExitStatus", "").split()
    assert unit_setting("Restart", "no") == "on-failure"
    assert unit_setting("StartLimitIntervalSec", "10") == "0"


@pytest.fixture
def snapshot(tmp_path: Path) -> Path:
    """A model as huggingface_hub 2.9 caches it. Each file links into the model's own blobs/, where
    the weights are links again, into the blobs/ that all models share."""
    cache = tmp_path / "a cache"
    model = cache / "models--some-owner--tiny"
    folder = model / "snapshots/0da7a48b"
    for made in folder, model / "blobs", cache / "blobs/ab":
        made.mkdir(parents=True)
    for number, file in enumerate(Path("tests/fixtures/mixtral-sharded").iterdir()):
        blob = f"ab{number:062}"
        (folder / file.name).symlink_to(f"../../blobs/{blob}")
        if file.suffix == ".safetensors":
            shutil.copy(file, cache / "blobs/ab" / blob)
            (model / "blobs" / blob).symlink_to(f"../../blobs/ab/{blob}")
        else:
            shutil.copy(file, model / "blobs" / blob)
    return folder


def follow_the_manual(page: str, snapshot: Path, docker: str) -> str:
    """Runs the page's commands for a cached model, with that shell code in place of docker."""
    blocks = re.findall(r"```sh\n(.*?)```", Path(page).read_text(), re.S)
    [commands] = [block for block in blocks if "hf download" in block and "docker" in block]
    stand_ins = f'hf() {{ echo "$SNAPSHOT"; }}; docker() {{ {docker}; }}; '
    environment = {"PATH": os.environ["PATH"], "SNAPSHOT": str(snapshot), "MOED_API_KEY": "k"}
    return run("sh", "-ec", stand_ins + commands, env=environment)


def check_mount(volume: str, model: str, root: Path) -> None:
    """Serves model from a root that holds nothing but the volume, as a container's would."""
    source, target, _ = volume.split(":")
    shutil.copytree(source, f"{root}{target}", symlinks=True)
    with serving(MOED, f"{root}{model}") as port:
        assert call(port, "/v1/layers/0").status == 200


def test_the_manuals_container_serves_a_cached_model(snapshot: Path, tmp_path: Path) -> None:
    words = follow_the_manual("docs/deployment.md", snapshot, 'printf "%s\\n" "$@"').splitlines()
    check_mount(words[words.index("-v") + 1], words[-1], tmp_path / "root")


def test_compose_serves_a_cached_model(snapshot: Path, tmp_path: Path) -> None:
    config = follow_the_manual("docs/cluster.md", snapshot, 'docker-compose "$2" "$3" config')
    for name in "moed-0", "moed-1":
        service = yaml.safe_load(config)["services"][name]
        [volume] = service["volumes"]
        check_mount(volume, service["command"][1], tmp_path / name)
