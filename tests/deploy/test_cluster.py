"""Two shards of two replicas behind HAProxy, configured by `moed inspect`, against one daemon."""

import json
import os
import random
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import moed
import pytest
import torch
import transformers
from harness import (
    BUILD,
    MOED,
    call,
    free_ports,
    run,
    running,
    serving,
    wait_until,
    wait_until_ready,
)
from name_server import dual_stack_name_server

HAPROXY = shutil.which("haproxy", path=os.environ["PATH"] + ":/usr/sbin")
KEY = "a key for the cluster"
LAYERS, D_MODEL = 4, 256


class Cluster:
    """Replicas 0 and 1 hold the first shard, and 2 and 3 the second."""

    def __init__(self, stack, folder, *model):
        self.stack, self.model, self.replicas = stack, model, {}
        self.port, *self.ports = free_ports(5)
        hosts = "--hosts={}+{},{}+{}".format(*(f"127.0.0.1:{port}" for port in self.ports))
        self.nodes = json.loads(run(MOED, "inspect", *model, hosts, "--json"))["nodes"]
        for replica in range(4):
            self.start(replica)

        config, self.log = folder / "haproxy.cfg", folder / "haproxy.log"
        config.write_text(run(MOED, "inspect", *model, hosts, "--haproxy"))
        environment = {"MOED_PROXY_BIND": f"127.0.0.1:{self.port}"}
        log = stack.enter_context(self.log.open("w"))
        stack.enter_context(running(HAPROXY, "-f", config, env=environment, stderr=log))
        wait_until_ready(self.port)

    def start(self, replica):
        layers, port = self.nodes[replica // 2]["layers"], self.ports[replica]
        command = MOED, "serve", *self.model, "--layers", layers, "--port", port, "--threads", 1
        self.replicas[replica] = self.stack.enter_context(
            running(*command, env={"MOED_API_KEY": KEY})
        )
        wait_until_ready(port)

    def await_proxy(self, replica, state):
        """Waits until the proxy's last word on the replica is UP or DOWN."""
        prefix = f"Server shard{replica // 2}/replica{replica % 2} is "
        wait_until(lambda: self.log.read_text().rpartition(prefix)[2].startswith(state))

    def stop(self, replica, how):
        self.replicas[replica].send_signal(how)
        assert self.replicas[replica].wait(60) == (0 if how == signal.SIGTERM else -how)

    def restart(self, replica, how):
        self.stop(replica, how)
        self.await_proxy(replica, "DOWN")
        self.start(replica)
        self.await_proxy(replica, "UP")

    def call(self, path, body=None, headers=None):
        return call(self.port, path, body, KEY, headers)

    def stats(self, replica: int) -> dict:
        return json.loads(call(self.ports[replica], "/v1/stats", key=KEY).body)

    def tokens_served(self, replica):
        return sum(sum(layer["expert_tokens"]) for layer in self.stats(replica)["layers"])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    config = tmp_path_factory.mktemp("model") / "config.json"
    sizes = {"hidden_size": D_MODEL, "intermediate_size": 1024, "num_hidden_layers": LAYERS}
    routing = {"num_local_experts": 8, "num_experts_per_tok": 2}
    config.write_text(json.dumps({"model_type": "mixtral", **sizes, **routing}))
    return config, "--random-weights"


@pytest.fixture(scope="module")
def exchanges(model):
    """A path, a body and one daemon's reply for each layer, in a size that the proxy can replay
    and in one that it cannot."""
    draw = random.Random(1)

    def exchange(port, layer, count):
        tokens = [[round(draw.gauss(0, 1), 4) for _ in range(D_MODEL)] for _ in range(count)]
        path, body = f"/v1/layers/{layer}/forward", json.dumps({"tokens": tokens})
        response = call(port, path, body)
        assert response.status == 200
        return path, body, response.body

    with serving(MOED, *model, "--layers", "all") as port:
        return {
            size: [exchange(port, layer, count) for layer in range(LAYERS)]
            for size, count in {"small": 16, "large": 256}.items()
        }


@pytest.fixture
def cluster(model, tmp_path):
    with ExitStack() as stack:
        yield Cluster(stack, tmp_path, *model)


@contextmanager
def under_load(cluster, exchanges):
    """Fails unless every request gets its right reply; only a large one may be told to retry."""
    done, deadline = threading.Event(), time.monotonic() + 120

    def client(size):
        for turn in range(100_000):
            path, body, expected = exchanges[size][turn % LAYERS]
            response = cluster.call(path, body)
            while size == "large" and response.status == 503 and time.monotonic() < deadline:
                assert response.getheader("Retry-After") and json.loads(response.body)["error"]
                response = cluster.call(path, body)
            assert (response.status, response.body) == (200, expected)
            if done.wait(0.002) or time.monotonic() > deadline:
                break
        return turn

    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(client, size) for size in ("small", "small", "small", "large")]
        try:
            wait_until(lambda: all(map(cluster.tokens_served, range(4))))
            yield
        finally:
            done.set()
        assert all(client.result() >= LAYERS for client in clients)


def test_results_equal_one_daemons_to_the_bit(cluster, exchanges):
    for path, body, expected in exchanges["small"] + exchanges["large"]:
        assert cluster.call(path, body).body == expected


def test_the_experts_call_reaches_every_layer(cluster: Cluster, exchanges: dict) -> None:
    """Mixtral has no shared expert, so its routed experts give the whole layer's outputs."""
    for path, body, expected in exchanges["small"]:
        whole = json.loads(expected)
        request = json.loads(body) | {"experts": whole["experts"], "weights": whole["weights"]}
        path = path.replace("/forward", "/experts?activation=swiglu")
        assert json.loads(cluster.call(path, json.dumps(request)).body) == {
            "outputs": whole["outputs"]
        }


def test_clients_can_discover_every_layer(cluster):
    assert json.loads(cluster.call("/v1/model").body)["servable_layers"] == list(range(LAYERS))
    for layer in range(LAYERS):
        assert json.loads(cluster.call(f"/v1/layers/{layer}").body)["index"] == layer
    assert cluster.call(f"/v1/layers/{LAYERS}").status == 404
    assert call(cluster.port, "/v1/layers/3").status == 401


def test_etags_pass_through_and_a_412_is_not_retried(cluster: Cluster, exchanges: dict) -> None:
    for layer, (path, body, expected) in enumerate(exchanges["small"]):
        tag = cluster.call(f"/v1/layers/{layer}").getheader("ETag")
        shard = cluster.ports[:2] if layer < LAYERS // 2 else cluster.ports[2:]
        direct = [call(port, f"/v1/layers/{layer}", key=KEY).getheader("ETag") for port in shard]
        assert tag and direct == [tag, tag]
        assert cluster.call(path, body, {"If-Match": tag}).body == expected

        refusal = cluster.call(path, body, {"If-Match": '"other-weights"'})
        assert refusal.status == 412 and json.loads(refusal.body)["error"]
    assert sum(cluster.stats(r)["responses"].get("412", 0) for r in range(4)) == LAYERS


def test_a_replica_is_found_by_a_name_that_has_an_ipv6_address_too(
    model: tuple, tmp_path: Path
) -> None:
    """As in a dual-stack cluster. The image's daemon, like this one, listens only on IPv4."""
    [port] = free_ports(1)
    with serving(MOED, *model) as replica, dual_stack_name_server() as dns:
        text = run(MOED, "inspect", *model, "--nodes", 1, "--haproxy")
        assert "parse-resolv-conf" in text
        text = text.replace("parse-resolv-conf", f"nameserver mock 127.0.0.1:{dns}")
        (tmp_path / "haproxy.cfg").write_text(text.replace(":8080", f":{replica}"))

        environment = {"MOED_PROXY_BIND": f"127.0.0.1:{port}"}
        with running(HAPROXY, "-f", tmp_path / "haproxy.cfg", env=environment):
            wait_until_ready(port)
            # A replica counts as ready until two checks have failed, so ask the daemon itself.
            wait_until(lambda: call(port, "/v1/layers/0").status == 200)


def test_moed_load_reaches_every_layer(cluster):
    command = BUILD / "moed-load", f"http://127.0.0.1:{cluster.port}", "--duration", 0.5, "--json"
    report = json.loads(run(*command, env={"MOED_API_KEY": KEY}))
    counted = {layer["index"]: sum(layer["expert_tokens"]) for layer in report["layers"]}
    assert sorted(counted) == list(range(LAYERS)) and all(counted.values())
    assert sum(counted.values()) == sum(map(cluster.tokens_served, range(4)))


def test_a_rolling_restart_loses_no_request(cluster, exchanges):
    with under_load(cluster, exchanges):
        for replica in range(4):
            cluster.restart(replica, signal.SIGTERM)


def test_killed_replicas_lose_no_request(cluster, exchanges):
    with under_load(cluster, exchanges):
        for replica in 0, 3:
            cluster.restart(replica, signal.SIGKILL)


def test_a_shard_that_is_down_is_named_and_the_other_serves_on(cluster, exchanges):
    for replica in 0, 1:
        cluster.stop(replica, signal.SIGKILL)
    for path, body, _ in exchanges["small"][:2]:
        response = cluster.call(path, body)
        assert response.status == 503 and response.getheader("Retry-After")
        assert json.loads(response.body) == {"error": "no replica of shard 0 (layers 0-1) is ready"}
    for path, body, expected in exchanges["small"][2:]:
        assert cluster.call(path, body).body == expected

    for replica in 0, 1:
        cluster.await_proxy(replica, "DOWN")
    assert cluster.call("/readyz").status == 503
    assert cluster.call("/healthz").status == cluster.call("/v1/model").status == 200


def test_generation_goes_on_unchanged_when_replicas_are_killed(tmp_path):
    torch.manual_seed(1)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": LAYERS}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4}
    config = transformers.MixtralConfig(
        vocab_size=256, initializer_range=0.2, eos_token_id=None, **sizes, **heads
    )
    plain = transformers.MixtralForCausalLM(config).eval()
    plain.save_pretrained(tmp_path / "model")
    options = {"inputs": torch.tensor([[1, 2, 3]]), "max_new_tokens": 32, "do_sample": False}
    expected = plain.generate(**options).tolist()
    assert len(set(expected[0])) > 8

    with ExitStack() as stack:
        cluster = Cluster(stack, tmp_path, tmp_path / "model")

        def kill_in_passing(tokens, scores):
            if (replica := {10: 0, 20: 3}.get(tokens.shape[1])) is not None:
                cluster.stop(replica, signal.SIGKILL)
            return scores

        client = stack.enter_context(moed.Client(f"http://127.0.0.1:{cluster.port}", api_key=KEY))
        remote = moed.from_pretrained(tmp_path / "model", client)
        assert not any("experts" in name for name in remote.state_dict())
        assert remote.generate(**options, logits_processor=[kill_in_passing]).tolist() == expected
        assert [cluster.replicas[r].returncode for r in range(4)] == [-9, None, None, -9]
