"""Client against real daemons, and against a proxy that misbehaves on cue."""

import os
import pickle
import socket
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import moed
import numpy as np
import pytest
import torch
from daemons import FIXTURES, Daemon, Proxy, free_port, post_json
from safetensors.numpy import load_file


def tokens(*shape, width=8):
    return np.random.default_rng(shape).standard_normal((*shape, width), np.float32)


def assert_same(result, other):
    for name in ("outputs", "experts", "weights"):
        np.testing.assert_array_equal(getattr(result, name), getattr(other, name), strict=True)


def test_gives_what_transformers_gives():
    expected = load_file(FIXTURES / "mixtral/expected.safetensors")
    with Daemon(FIXTURES / "mixtral", "--weights=f32") as daemon:
        result = daemon.client.forward(1, expected["tokens"])
        routing = daemon.client.route(1, expected["tokens"])
    np.testing.assert_allclose(result.outputs, expected["1.outputs"], atol=1e-4)
    for found in (result, routing):
        np.testing.assert_array_equal(found.experts, expected["1.experts"])
        np.testing.assert_allclose(found.weights, expected["1.weights"], atol=1e-6)


LAYOUTS = {
    "one token": tokens(),
    "batches": tokens(2, 3),
    "strided": tokens(6, width=16)[::2, ::2],
    "fortran": np.asfortranarray(tokens(3)),
    "big-endian": tokens(3).astype(">f4"),
    "float64": tokens(3).astype(np.float64),
    "uint16": np.arange(8, dtype=np.uint16),
    "list": tokens(2).tolist(),
    "large": tokens(5000),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_array_gives_what_json_gives(demo, layout):
    x = LAYOUTS[layout]
    expected = post_json(f"{demo.url}/v1/layers/0/forward", {"tokens": np.array(x).tolist()})
    result = demo.client.forward(0, x)
    np.testing.assert_array_equal(result.outputs, np.float32(expected["outputs"]), strict=True)
    assert result.experts.tolist() == expected["experts"]
    assert result.outputs.flags.writeable


def test_no_tokens(demo):
    assert demo.client.forward(0, np.zeros((0, 8))).outputs.shape == (0, 8)
    assert demo.client.forward(0, torch.zeros(2, 0, 8)).experts.shape == (2, 0, 2)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_arrays_keep_their_type(demo, dtype):
    x = tokens(4).astype(dtype)
    expected = demo.client.forward(0, x.astype(np.float32)).outputs.astype(dtype)
    np.testing.assert_array_equal(demo.client.forward(0, x).outputs, expected, strict=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_torch_tensors_keep_their_type(demo, dtype):
    x = torch.from_numpy(tokens(2, 3)).to(dtype).transpose(0, 1)
    expected = demo.client.forward(0, x.float().numpy())
    result = demo.client.forward(0, x.requires_grad_())
    assert result.outputs.dtype == dtype
    assert torch.equal(result.outputs, torch.from_numpy(expected.outputs).to(dtype))
    assert torch.equal(result.experts, torch.from_numpy(expected.experts))


def test_routing_can_be_given(demo):
    x = torch.from_numpy(tokens(5))
    routing = demo.client.route(0, x, top_k=3)
    assert routing.experts.shape == (5, 3)
    given = demo.client.forward(0, x, experts=routing.experts, weights=routing.weights)
    assert_same(given, demo.client.forward(0, x, top_k=3))


def test_experts_give_what_transformers_gives():
    """Mixtral has no shared expert, so its routed experts are the whole block."""
    expected = load_file(FIXTURES / "mixtral/expected.safetensors")
    x, experts, weights = (expected[name] for name in ("tokens", "1.experts", "1.weights"))
    with Daemon(FIXTURES / "mixtral", "--weights=f32") as daemon:
        merged = daemon.client.experts(1, x, experts, weights)
        each = daemon.client.experts(1, torch.from_numpy(x), experts).numpy()
    np.testing.assert_allclose(merged, expected["1.outputs"], atol=1e-4)
    np.testing.assert_allclose((each * weights[..., None]).sum(1), expected["1.outputs"], atol=1e-4)


def test_projections_make_up_an_expert(demo):
    x, experts = tokens(5), np.array([[3, 0]] * 5)
    gate, up = (demo.client.experts(0, x, experts, projection=name) for name in ("gate", "up"))
    gate, up = np.minimum(gate, 0.5), np.clip(up, -0.5, 0.5)
    hidden = gate / (1 + np.exp(-1.702 * gate)) * (up + 1)
    down = demo.client.experts(0, hidden, experts[..., None], projection="down")
    whole = demo.client.experts(
        0, x, experts, activation="swiglu", beta=1.702, limit=0.5, up_offset=1
    )
    np.testing.assert_allclose(whole, down[:, :, 0], atol=1e-6)


def test_splits_unmerged_outputs(demo):
    x, experts = tokens(2, 1000), np.tile(np.arange(8), (2, 1000, 1))
    with Daemon("--max-buffer-mb=4") as tight:
        assert tight.client.layer(0)["max_unmerged_pairs"] < experts.size
        found = tight.client.experts(0, x, experts)
    np.testing.assert_array_equal(found, demo.client.experts(0, x, experts), strict=True)
    assert found.shape == (2, 1000, 8, 8)


def test_raises_the_servers_message(demo):
    with pytest.raises(moed.Error, match=r"has shape \[2, 7\]; layer 0 takes") as raised:
        demo.client.forward(0, tokens(2, width=7))
    assert raised.value.status == pickle.loads(pickle.dumps(raised.value)).status == 400
    with pytest.raises(moed.Error, match="no layer 99"):
        demo.client.forward(99, tokens(30000, width=100))  # refused while it is being sent


@pytest.mark.parametrize("limit", ["--max-queue-tokens=1000", "--max-body-mb=1"])
def test_splits_what_exceeds_the_limits(demo, limit, tmp_path):
    (tmp_path / "config.json").write_text('{"d_model": 256, "d_hidden": 8, "experts": 4}')
    x = tokens(3, 700, width=256)
    with (
        Daemon(tmp_path, "--random-weights") as roomy,
        Daemon(tmp_path, "--random-weights", limit) as tight,
    ):
        whole = roomy.client.forward(0, x, top_k=4)
        limits = tight.client.model()
        assert limits["max_request_tokens"] < 2100 or limits["max_body_bytes"] < x.nbytes
        assert_same(tight.client.forward(0, x, top_k=4), whole)
        assert_same(tight.client.forward(0, x, experts=whole.experts, weights=whole.weights), whole)
        with pytest.raises(moed.Error, match="needs a row for each token"):
            tight.client.forward(0, x, experts=whole.experts[:2], weights=whole.weights[:2])
        x[2, 699, 5] = np.nan
        with pytest.raises(moed.Error, match=r"\[5\] is nan.*counting from token"):
            tight.client.forward(0, x)


def test_keeps_its_connection(demo):
    with Proxy(lambda _: demo) as proxy, moed.Client(proxy.url) as client:
        for _ in range(5):
            client.forward(0, tokens(2))
    assert (proxy.posts, len(proxy.peers)) == (5, 1)


def busy(relay, _):
    relay.answer(503, b'{"error": "the queue is full"}')


def bad_gateway(relay, _):
    relay.answer(502, b"<html>Bad Gateway</html>")


def hang_up(relay, _):
    relay.close_connection = True


def cut_short(relay, body):
    relay.answer(200, body[:-4], missing=4)
    relay.close_connection = True


def test_retries(demo):
    faults = [hang_up, busy, cut_short, bad_gateway]
    with Proxy(lambda _: demo, faults) as proxy, moed.Client(proxy.url) as client:
        assert_same(client.forward(0, tokens(3)), demo.client.forward(0, tokens(3)))
    assert proxy.posts == len(faults) + 1


def test_backs_off_and_gives_up(demo):
    with (
        Proxy(lambda _: demo, [busy] * 20) as proxy,
        pytest.raises(moed.Unavailable, match="the queue is full"),
    ):
        moed.Client(proxy.url, retry_seconds=0.2).forward(0, tokens())
    assert 1 < proxy.posts < 20


def in_chunks(relay, body):
    chunks = b"".join(b"%x\r\n%s\r\n" % (len(part), part) for part in (body[:30], body[30:], b""))
    relay.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n" + chunks)


def until_closed(relay, body):
    relay.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + body)
    relay.close_connection = True


def test_reads_replies_however_a_proxy_frames_them(demo):
    with (
        Proxy(lambda _: demo, [in_chunks, until_closed]) as proxy,
        moed.Client(proxy.url) as client,
    ):
        for _ in range(3):
            assert_same(client.forward(0, tokens(3)), demo.client.forward(0, tokens(3)))
    assert proxy.posts == 3


def test_outlives_a_restart():
    with Daemon() as first:
        before = first.client.forward(0, tokens(3))
    with ThreadPoolExecutor(1) as thread:
        after = thread.submit(first.client.forward, 0, tokens(3))
        with Daemon(port=first.port):
            assert_same(after.result(), before)


def test_names_an_address_that_fails():
    url = f"127.0.0.1:{free_port()}"
    with pytest.raises(moed.Unavailable, match=f"cannot reach moed at {url}.*refused"):
        moed.Client(url, retry_seconds=0).model()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        client = moed.Client(f"127.0.0.1:{silent.getsockname()[1]}", timeout=0.05)
        with pytest.raises(moed.Unavailable, match=r"did not answer in 0\.05 s"):
            client.model()
    with pytest.raises(ValueError, match="is not http://HOST:PORT"):
        moed.Client("grpc://127.0.0.1:1")


def test_sends_the_key(tmp_path, monkeypatch):
    (tmp_path / "key").write_text("secret\n")
    with Daemon(f"--api-key-file={tmp_path}/key", api_key="secret\n") as daemon:
        with pytest.raises(moed.Error) as raised:
            moed.Client(daemon.url).forward(0, tokens())
        assert raised.value.status == 401
        monkeypatch.setenv("MOED_API_KEY", "secret")
        assert moed.Client(daemon.url).model()["d_model"] == 8
        assert moed.Client(daemon.url, api_key="\ufeffsecret\r\n").model()["d_model"] == 8


def test_no_timeout(demo):
    client = moed.Client(demo.url, timeout=None)
    assert_same(client.forward(0, tokens(3)), demo.client.forward(0, tokens(3)))


def test_unix_socket(demo, tmp_path):
    with Daemon(f"--unix={tmp_path}/s", url=f"unix:{tmp_path}/s") as daemon:
        assert_same(daemon.client.forward(0, tokens(3)), demo.client.forward(0, tokens(3)))


def test_https_checks_the_certificate(demo, tmp_path):
    request = "openssl req -x509 -nodes -newkey ed25519 -keyout key -out cert -subj /CN=moed"
    command = [*request.split(), "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    port, trust = free_port(), ssl.create_default_context(cafile=tmp_path / "cert")
    files = f"--tls-cert={tmp_path}/cert", f"--tls-key={tmp_path}/key"
    with Daemon(*files, port=port, url=f"https://127.0.0.1:{port}", tls=trust) as daemon:
        assert_same(daemon.client.forward(0, tokens(5000)), demo.client.forward(0, tokens(5000)))
        with pytest.raises(moed.Error, match="certificate verify failed"):
            moed.Client(daemon.url).model()


def test_threads_share_a_client(demo):
    batches = [tokens(count) for count in range(1, 200)]
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(lambda x: demo.client.forward(0, x), batches))
    for x, result in zip(batches, results, strict=True):
        assert_same(result, demo.client.forward(0, x))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_opens_its_own_connection(demo):
    with Proxy(lambda _: demo) as proxy, moed.Client(proxy.url) as client:
        client.model()
        if not (child := os.fork()):
            try:
                client.model()
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        client.model()
    assert len(proxy.peers) == 2


def test_a_client_in_use_can_be_pickled(demo):
    assert demo.client.layer(0) == pickle.loads(pickle.dumps(demo.client)).layer(0)


def test_works_without_torch(demo):
    script = (
        "import sys; sys.modules['torch'] = None; import moed;"
        f"print(moed.Client('{demo.url}').route(0, [1] * 8).experts.tolist())"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.strip() == str(demo.client.route(0, np.ones(8)).experts.tolist())
