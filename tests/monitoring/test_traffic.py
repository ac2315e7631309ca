"""moed-load as a server sees it, and its figures worked out again in NumPy.

A proxy stands before the real daemon. It keeps every body, and can be slow or fail on demand.
"""

import io
import json
import signal
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import numpy as np
import pytest
from conftest import MOED_LOAD, fetch_json, run_load, until
from safetensors.numpy import load, save_file


class Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self, body=None):
        if self.server.dead and self.path.startswith(self.server.dead):
            self.answer(503, b'{"error": "no replica"}')
            return
        request = Request(self.server.backend(self.path) + self.path, body, dict(self.headers))
        try:
            response = urlopen(request, timeout=60)
        except HTTPError as refusal:
            response = refusal
        with response:
            self.answer(response.status, response.read())

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.bodies.append(body)
        if code := self.server.interfere(len(self.server.bodies)):
            self.answer(code, b'{"error": "as arranged"}')
        else:
            self.do_GET(body)

    def answer(self, code, body):
        self.send_response(code)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def proxy(serve):
    demo = serve()
    with ThreadingHTTPServer(("127.0.0.1", 0), Relay) as server:
        server.socket.listen(256)
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.bodies = []
        server.dead = None  # or the start of the paths that get 503
        server.backend = lambda path: demo.url
        server.interfere = lambda nth: None
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield server
        server.shutdown()


def first_body(proxy, options):
    proxy.bodies.clear()
    run_load(proxy.url, f"--concurrency 1 --duration 0.1 {options}")
    return proxy.bodies[0]


def test_tokens_are_fresh_and_normal(proxy):
    run_load(proxy.url, "--tokens 4096 --duration 0.1")
    tokens = np.concatenate([load(body)["tokens"] for body in proxy.bodies]).astype(float)
    assert len(np.unique(tokens, axis=0)) == len(tokens) >= 8 * 4096
    assert tokens.mean() == pytest.approx(0, abs=0.01)
    assert np.cov(tokens.T) == pytest.approx(np.eye(8), abs=0.04)
    assert (tokens**4).mean() == pytest.approx(3, abs=0.1)


def test_a_seed_gives_the_same_tokens_in_every_format(proxy):
    tokens = load(first_body(proxy, "--tokens 3 --seed 7"))["tokens"]
    as_json = json.loads(first_body(proxy, "--tokens 3 --seed 7 --format json"))["tokens"]
    as_npy = np.load(io.BytesIO(first_body(proxy, "--tokens 3 --seed 7 --format npy")))
    assert tokens.shape == (3, 8)
    assert (np.float32(as_json) == tokens).all()
    assert (as_npy == tokens).all()
    assert (load(first_body(proxy, "--tokens 3 --seed 8"))["tokens"] != tokens).all()


def test_replays_files_in_order(proxy, tmp_path):
    states = np.random.default_rng(0).normal(size=(2, 3, 8)).astype(np.float16)
    np.save(tmp_path / "a.npy", np.asfortranarray(states, np.float64))
    save_file({"ids": np.arange(6), "hidden": states}, tmp_path / "b.safetensors")
    save_file({"a": -states, "tokens": states, "z": -states}, tmp_path / "c.safetensors")
    for name in ("a.npy", "b.safetensors", "c.safetensors"):
        sent = load(first_body(proxy, f"--tokens 10 --input {tmp_path / name}"))["tokens"]
        assert (sent == np.resize(states, (10, 8))).all()


def test_skewed_routing_ties_no_expert_to_another(proxy):
    experts = load(first_body(proxy, "--tokens 2000 --skew 0"))["experts"]
    assert len(np.unique(np.sort(experts), axis=0)) == 8 * 7 / 2


def test_balance_figures(proxy):
    report, _ = run_load(proxy.url, "--tokens 10 --skew 1.2 --duration 0.2")
    loads = np.array([np.bincount(load(b)["experts"].ravel(), minlength=8) for b in proxy.bodies])
    total, layer = loads.sum(0), report["layers"][0]
    shares = total[total > 0] / total.sum()

    def dropped(loads, factor):
        capacity = np.ceil(factor * loads.mean(-1, keepdims=True))
        return pytest.approx(np.maximum(loads - capacity, 0).sum() / loads.sum(), abs=1e-5)

    assert layer["expert_tokens"] == total.tolist()
    assert layer["imbalance"] == pytest.approx(total.max() / total.mean(), rel=1e-5)
    assert layer["entropy_bits"] == pytest.approx(-(shares * np.log2(shares)).sum(), rel=1e-5)
    assert layer["dropped"] == [
        {"capacity_factor": f, "over_run": dropped(total, f), "in_requests": dropped(loads, f)}
        for f in (1, 1.25, 2)
    ]


def test_a_rate_does_not_hide_queueing(proxy):
    proxy.interfere = lambda nth: time.sleep(0.05)
    report, _ = run_load(proxy.url, "--rate 20000 --concurrency 1 --duration 0.5")
    requests = report["requests"]
    assert requests["answered"] <= 11
    assert requests["answered"] + requests["unsent"] == pytest.approx(10_000, abs=400)
    assert report["latency_ms"]["max"] > 450  # although the server held none for much over 50


def stall_after(proxy, seconds: float, until_second: float) -> None:
    """Holds every request that comes in that span, which counts from the first request."""
    first: list[float] = []

    def interfere(nth: int) -> None:
        first.append(time.monotonic())
        if (now := time.monotonic() - first[0]) >= seconds:
            time.sleep(max(0, until_second - now))

    proxy.interfere = interfere


def test_requests_never_sent_count_in_the_percentiles(proxy) -> None:
    """The last two thirds wait from 1 s down to nothing, so the median of all waits 0.25 s."""
    stall_after(proxy, 0.5, 1.7)
    report, _ = run_load(proxy.url, "--rate 200 --concurrency 2 --duration 1.5")
    assert report["latency_ms"]["p50"] == pytest.approx(250, abs=120)
    assert report["latency_ms"]["p90"] == pytest.approx(850, abs=150)
    assert report["latency_is_lower_bound"]
    assert report["answered_latency_ms"]["p50"] < 130


def test_requests_that_timed_out_count_in_the_percentiles(proxy) -> None:
    proxy.interfere = lambda nth: time.sleep(1) if nth % 3 else None
    report, _ = run_load(proxy.url, "--rate 100 --duration 0.5 --timeout 0.4", code=1)
    assert 400 <= report["latency_ms"]["p50"] < 1000
    assert report["timed_out"] == report["requests"]["failed"] > report["requests"]["answered"]
    assert report["latency_is_lower_bound"]


def test_a_stall_counts_in_the_percentiles_of_a_flat_out_run(proxy) -> None:
    stall_after(proxy, 0.5, 1.5)
    report, _ = run_load(proxy.url, "--concurrency 1 --duration 1.5")
    assert report["latency_ms"]["p50"] == pytest.approx(350, abs=150)
    assert report["held_back"] > report["requests"]["answered"] == len(proxy.bodies)


def test_a_steady_slow_daemon_is_not_taken_for_a_stalled_one(proxy) -> None:
    proxy.interfere = lambda nth: time.sleep(0.3 if nth == 2 else 0.12)
    report, _ = run_load(proxy.url, "--concurrency 1 --duration 0.7")
    assert report["held_back"] == 0
    assert report["latency_ms"] == report["answered_latency_ms"]
    assert 120 <= report["latency_ms"]["p50"] < 300 <= report["latency_ms"]["max"]


def test_refused_requests_are_slower_than_any_other(proxy) -> None:
    proxy.interfere = lambda nth: None if nth % 4 else 503
    latency = run_load(proxy.url, "--duration 0.2")[0]["latency_ms"]
    assert latency["p50"] > 0
    assert latency["p90"] is latency["p99"] is latency["max"] is None


def test_arrivals_are_poisson(proxy):
    """Then the number in a fixed time has a variance equal to its mean."""
    options = "--rate 100000 --duration 0.002 --concurrency 1 --seed"
    reports = [run_load(proxy.url, f"{options} {seed}")[0] for seed in range(40)]
    counts = [sum(report["requests"].values()) for report in reports]
    assert np.mean(counts) == pytest.approx(200, abs=8)
    assert 100 < np.var(counts) < 350


def test_a_503_is_not_a_failure(proxy):
    proxy.interfere = lambda nth: 503 if 1 < nth <= 4 else None
    report, _ = run_load(proxy.url, "--duration 0.2")
    assert (report["requests"]["refused"], report["requests"]["failed"]) == (3, 0)

    proxy.interfere = lambda nth: 503
    assert "were refused" in run_load(proxy.url, "--duration 0.1", code=1)[1]


def test_a_failure_fails_the_run(proxy):
    proxy.interfere = lambda nth: 502 if nth == 1 else None
    report, complaint = run_load(proxy.url, "--duration 0.2", code=1)
    assert report["requests"]["failed"] == 1
    assert report["requests"]["answered"] == len(proxy.bodies) - 1
    assert complaint.endswith("the first: as arranged (HTTP 502)\n")

    proxy.interfere = lambda nth: 200
    assert "does not name 2 experts" in run_load(proxy.url, "--duration 60", code=1)[1]

    proxy.interfere = lambda nth: time.sleep(2)
    assert "timed out" in run_load(proxy.url, "--duration 0.1 --timeout 0.5", code=1)[1]


def test_a_sweep_reports_the_highest_rate_that_met_the_target(proxy):
    proxy.interfere = lambda nth: time.sleep(0.005)
    report, _ = run_load(proxy.url, "--sweep --concurrency 1 --duration 0.25 --p99-ms 20")
    steps, top = report["steps"], report["saturation"]["requests_per_second"]
    rungs = [top * n / 8 for n in range(1, 9)]
    assert [step["rate"] for step in steps[:8]] == pytest.approx(rungs, rel=1e-4)

    # Under 100 requests a step, the 99th percentile is the slowest.
    met = [
        step["rate"]
        for step in steps
        if step["tokens"] and not step["requests"]["unsent"] and step["latency_ms"]["max"] <= 20
    ]
    assert report["best_rate"] == max(met, default=None)


def test_a_sweep_tells_a_dead_shard_from_overload(proxy, serve, wide_model) -> None:
    """A proxy answers 503 for both. The other shard goes on answering."""
    daemon = serve(*wide_model[:2], "--layers=0-1")
    proxy.backend = lambda path: daemon.url
    proxy.interfere = lambda nth: 503 if nth == 2 else None
    options = "--sweep --duration 0.1 --p99-ms 5000"
    assert run_load(proxy.url, options)[0]["best_rate"] > 0

    def kill_a_shard(nth: int) -> None:
        if nth >= 4:
            proxy.dead = "/v1/layers/1"

    proxy.bodies.clear()
    proxy.interfere = kill_a_shard
    report, complaint = run_load(proxy.url, options, code=1)
    assert report["best_rate"] is report["best_tokens_per_second"] is None
    assert "/v1/layers/1: no replica (HTTP 503)" in report["error"]
    assert report["error"] in complaint


def test_ctrl_c_ends_with_a_report(proxy, spawn):
    process = spawn(MOED_LOAD, proxy.url, "--duration=600", "--json")
    until(lambda: proxy.bodies)
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 0
    assert json.loads(process.log.read_text())["requests"]["answered"] == len(proxy.bodies)


def test_a_model_sharded_by_layer(proxy, serve, wide_model):
    low, high = (serve(*wide_model[:2], f"--layers={layers}") for layers in ("0-1", "30,60"))
    proxy.backend = lambda path: (high if path.split("/")[3:4] in (["30"], ["60"]) else low).url
    report, _ = run_load(proxy.url, "--duration 0.2")

    def counts(*reports):
        return [(row["index"], row["expert_tokens"]) for r in reports for row in r["layers"]]

    assert counts(report) == counts(*(fetch_json(f"{d.url}/v1/stats") for d in (low, high)))
    assert all(any(tokens) for _, tokens in counts(report))
