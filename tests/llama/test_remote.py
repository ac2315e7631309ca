import json
import socket
import time

import pytest
from harness import MOED, call, free_ports, run, running, serving
from models import LAYERS, TOP_K, write_lora
from programs import F32_TOLERANCE, logits

TOKENS = 44  # that the logits program decodes


@pytest.fixture(scope="module")
def in_process(model):
    return logits(model)


def test_the_daemon_runs_the_experts(model, in_process):
    with serving(MOED, model) as port:
        result = logits(model, MOED_URL=f"http://127.0.0.1:{port}/")
        stats = json.loads(call(port, "/v1/stats").body)
    assert result.error(in_process) == 0 and "--weights" not in result.log
    assert "6 expert tensors, which run at MOED_URL, and 11 dense ones, in at most 2." in result.log
    assert [sum(layer["expert_tokens"]) for layer in stats["layers"]] == [TOKENS * TOP_K] * LAYERS


def test_splits_at_the_limit_on_tokens(model, in_process, tmp_path):
    lora = write_lora(tmp_path / "lora.gguf")  # it breaks one block into projections
    with serving(MOED, model, "--max-queue-tokens", 7) as port:
        assert logits(model, MOED_URL=f"127.0.0.1:{port}").error(in_process) == 0
        adapted = logits(model, lora, MOED_URL=f"127.0.0.1:{port}")
    assert adapted.error(logits(model, lora, plugin=False)) < F32_TOLERANCE


def test_unix_socket_and_key(model, in_process, tmp_path):
    path, key = tmp_path / "moed.sock", "a-key-that-is-long-enough"
    with running(MOED, "serve", model, "--unix", path, env={"MOED_API_KEY": key}):
        assert logits(model, MOED_URL=f"unix:{path}", MOED_API_KEY=key).error(in_process) == 0
        refused = logits(model, MOED_URL=f"unix:{path}")
    assert refused.status != 0 and "an API key is needed" in refused.log


def test_https(model, in_process, tmp_path):
    [port], certificate, key = free_ports(1), tmp_path / "cert.pem", tmp_path / "key.pem"
    run(
        *["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=localhost"],
        *("-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key),
    )
    with running(MOED, "serve", model, "--port", port, "--tls-cert", certificate, "--tls-key", key):
        url = f"https://127.0.0.1:{port}"
        assert logits(model, MOED_URL=url, MOED_CA_FILE=certificate).error(in_process) == 0
        untrusted = logits(model, MOED_URL=url)
    assert untrusted.status != 0 and "certificate" in untrusted.log


def test_says_that_the_daemon_has_converted_its_weights(model, in_process):
    with serving(MOED, model, "--weights", "q8") as port:
        result = logits(model, MOED_URL=f"127.0.0.1:{port}")
    assert result.error(in_process) > 0 and result.log.count("has --weights q8") == 1


def test_refuses_other_weights(model, other_model):
    with serving(MOED, other_model) as port:
        result = logits(model, MOED_URL=f"127.0.0.1:{port}")
    assert result.status != 0 and result.logits.size == 0
    assert "has other weights than this model" in result.log


def test_names_a_layer_that_the_daemon_lacks(model):
    with serving(MOED, model, "--layers", 0) as port:
        result = logits(model, MOED_URL=f"127.0.0.1:{port}")
    assert result.status != 0 and result.logits.size == 0
    assert "layer 1 at MOED_URL" in result.log and "404" in result.log


def test_refuses_a_wrong_path(model):
    with serving(MOED, model) as port:
        result = logits(model, MOED_URL=f"127.0.0.1:{port}/v1")
    assert "404" in result.log and "failed to initialize MOED" in result.log


def test_gives_up_on_a_daemon_that_never_comes(model):
    with socket.socket() as reserved:  # bound, so nothing else listens there
        reserved.bind(("127.0.0.1", 0))
        start = time.monotonic()
        result = logits(model, MOED_URL=f"127.0.0.1:{reserved.getsockname()[1]}", MOED_WAIT=1)
    assert result.status == 1 and result.logits.size == 0 and time.monotonic() > start + 1
    assert "gave up after 1 s: layer 0 at MOED_URL" in result.log
