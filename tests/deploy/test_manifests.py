"""The files in config/deploy/ pass their validators, and agree with `moed inspect`."""

import json
import os
from pathlib import Path

import kubernetes_validate
import pytest
import yaml
from harness import MOED, run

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
