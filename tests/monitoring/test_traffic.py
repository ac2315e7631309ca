"""moed-load as a server sees it, and its figures worked out again in NumPy.

A proxy stands before the real daemon. It keeps every body, and can be slow or fail on demand.
"""

import io
import json
import signal
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from typing import NamedTuple
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import numpy as np
import pytest
from conftest import MOED_LOAD, fetch, fetch_json, run_load, until
from safetensors.numpy import load, save_file


class Post(NamedTuple):
    peer: tuple[str, int]
    path: str
    body: bytes
    time: float

    @property
    def layer(self) -> int:
        return int(self.path.split("/")[3])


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
        self.server.posts.append(Post(self.client_address, self.path, body, time.monotonic()))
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
        server.posts = []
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


LAYERS, TOKENS = 4, 60


@pytest.fixture
def layered(proxy, serve, wide_model):
    """The proxy, before the first four of 61 layers."""
    daemon = serve(*wide_model[:2], f"--layers=0-{LAYERS - 1}")
    proxy.backend = lambda path: daemon.url
    return proxy


def marked_states(layers: int = 61):
    """Random states, whose first two values are their layer and their token."""
    states = np.random.default_rng(0).normal(size=(layers, TOKENS, 32)).astype(np.float32)
    states[..., 0], states[..., 1] = np.indices((layers, TOKENS))
    return states


@pytest.fixture
def marked(tmp_path):
    """The option that replays marked_states."""
    save_file({f"layers.{i}.tokens": s for i, s in enumerate(marked_states())}, tmp_path / "marked")
    return f"--input {tmp_path / 'marked'}"


def calls_of(posts):
    """The layer and the tokens of each call. Each token must be that layer's own state."""
    calls, states = [], marked_states()
    for post in posts:
        rows = load(post.body)["tokens"]
        tokens = rows[:, 1].astype(int)
        assert (rows == states[post.layer, tokens]).all()
        calls.append((post.layer, tokens.tolist()))
    return calls


def test_each_layer_gets_its_own_states(layered, marked, tmp_path):
    np.save(tmp_path / "model.npy", marked_states())
    np.save(tmp_path / "tested.npy", marked_states()[:LAYERS, None])
    for option in (marked, f"--input {tmp_path}/model.npy", f"--input {tmp_path}/tested.npy"):
        layered.posts.clear()
        run_load(layered.url, f"{option} --tokens 2 --concurrency 1 --duration 0.3")
        calls = calls_of(layered.posts)
        starts = [2 * (n // LAYERS) % TOKENS for n in range(len(calls))]
        assert calls == [(n % LAYERS, [t, t + 1]) for n, t in enumerate(starts)]
        assert len(calls) > LAYERS

    layered.posts.clear()
    run_load(layered.url, f"--input {tmp_path}/model.npy --layer 2 --duration 0.05")
    assert {layer for layer, _ in calls_of(layered.posts)} == {2}


def test_a_stream_keeps_one_token_through_the_layers(layered, marked):
    """Each of the six streams has ten tokens to itself, and its pauses leave it time for fewer."""
    report, _ = run_load(layered.url, f"{marked} --streams 6 --think-ms 25 --duration 0.5")
    calls = calls_of(layered.posts)
    first_layers = set()
    for stream in range(6):
        own = [n for n, (_, [token]) in enumerate(calls) if token // 10 == stream]
        steps = [calls[n][1][0] * LAYERS + calls[n][0] for n in own]
        assert steps == list(range(steps[0], steps[-1] + 1))
        assert steps[0] // LAYERS == 10 * stream
        assert steps[-1] % LAYERS == LAYERS - 1  # it finished its last token
        assert min(np.diff([layered.posts[n].time for n in own])) >= 0.025
        first_layers.add(steps[0] % LAYERS)
    assert len(first_layers) > 1

    generated = report["generated_tokens_per_second"] * 0.5
    assert len(calls) / LAYERS - 6 * 1.25 <= generated <= len(calls) / LAYERS
    assert report["user_tokens_per_second"] == pytest.approx(generated / 0.5 / 6, rel=1e-4)
    assert 0 < report["slowest_user_tokens_per_second"] <= report["user_tokens_per_second"]
    assert report["between_tokens_ms"]["p50"] >= 25 * LAYERS
    assert report["mean_pause_ms"] >= 25
    assert report["first_token_ms"]["p50"] is None


def test_streams_take_their_turns_one_at_a_time(layered):
    """After the first call of each, the eight streams together can make one every 20 ms."""
    run_load(layered.url, "--streams 8 --turn-ms 20 --duration 0.3")
    times = sorted(post.time for post in layered.posts)
    assert len(times) > 8 * LAYERS - 1
    assert times[-1] - times[0] >= 0.02 * (len(times) - 8)


def test_streams_in_step_send_the_same_tokens_in_one_request(layered, marked):
    report, _ = run_load(layered.url, f"{marked} --streams 3 --in-step --duration 0.2")
    calls = calls_of(layered.posts)
    assert calls == [
        (n % LAYERS, [(n // LAYERS + start) % TOKENS for start in (0, 20, 40)])
        for n in range(calls[0][0], calls[0][0] + len(calls))
    ]
    generated = report["generated_tokens_per_second"] * 0.2
    assert generated / 3 == pytest.approx(len(calls) / LAYERS, abs=1.25)
    assert report["requests_per_batch"] == 1


def test_a_reply_begins_with_its_prompt(layered, marked):
    layered.interfere = lambda nth: time.sleep(0.03) if len(layered.bodies[-1]) > 600 else None
    options = "--streams 1 --prompt-tokens 5 --reply-tokens 3 --duration 0.6"
    report, _ = run_load(layered.url, f"{marked} {options}")
    passes = [[0, 1, 2, 3, 4], [5], [6], [7, 8, 9, 10, 11]]
    assert calls_of(layered.posts)[:16] == [(n, p) for p in passes for n in range(LAYERS)]
    assert report["first_token_ms"]["p50"] >= 30 * LAYERS > report["between_tokens_ms"]["p50"]


def test_prefills_and_streams_have_their_own_rates(layered, marked):
    options = "--streams 2 --prefills 1 --prefill-tokens 7 --duration 0.4"
    report, _ = run_load(layered.url, f"{marked} {options}")
    sizes = [len(tokens) for _, tokens in calls_of(layered.posts)]
    assert set(sizes) == {1, 7}
    prefills = report["prefill_tokens_per_second"] * 0.4 / 7
    assert prefills == pytest.approx(sizes.count(7) / LAYERS, abs=0.26)
    generated = report["generated_tokens_per_second"] * 0.4
    assert generated == pytest.approx(sizes.count(1) / LAYERS, abs=2.5)


def test_a_client_of_experts_names_the_routers_choice(layered, marked):
    run_load(layered.url, f"{marked} --streams 2 --call experts --duration 0.1")
    routes, calls = layered.posts[:LAYERS], layered.posts[LAYERS:]
    assert [post.path for post in routes] == [f"/v1/layers/{n}/route" for n in range(LAYERS)]
    assert {post.path.split("/")[4] for post in calls} == {"experts"}
    for post in calls[:20]:
        sent = load(post.body)
        url = f"{layered.backend('')}/v1/layers/{post.layer}/route"
        routed = json.loads(fetch(url, json.dumps({"tokens": sent["tokens"].tolist()}).encode()))
        assert sent["experts"].tolist() == routed["experts"]
        assert (sent["weights"] == np.float32(routed["weights"])).all()


def test_a_refused_stream_tries_again_with_its_clock_running(layered, marked):
    layered.interfere = lambda nth: 503 if nth in (6, 7) else None
    report, _ = run_load(layered.url, f"{marked} --streams 1 --duration 0.5")
    calls = calls_of(layered.posts)
    assert [n for n, (a, b) in enumerate(pairwise(calls), 1) if a == b] == [6, 7]
    assert report["layer_calls"]["requests"]["refused"] == 2
    assert report["between_tokens_ms"]["max"] >= 100

    layered.posts.clear()
    layered.interfere = lambda nth: 503 if len(layered.posts) > 8 else None
    report, _ = run_load(layered.url, "--streams 1 --duration 0.3")
    assert report["between_tokens_ms"]["max"] is None  # the last token never came


def test_a_sweep_finds_the_most_users_within_the_target(proxy):
    """The demo has one layer. The proxy is slow to a step that has a sixth connection."""
    step = []  # the connections of the step that is running

    def backend(path, demo=proxy.backend):
        if path == "/v1/stats":
            step.clear()
        return demo(path)

    def interfere(nth):
        step.extend(post.peer for post in proxy.posts)
        proxy.posts.clear()
        time.sleep(0.5 if len(set(step)) > 5 else 0.02)

    proxy.backend, proxy.interfere = backend, interfere
    report, _ = run_load(proxy.url, "--sweep --streams 64 --duration 0.2 --p99-ms 450")
    assert [step["streams"] for step in report["steps"]] == [1, 2, 4, 8, 8, 6, 6, 5]
    assert report["best_streams"] == 5

    options = "--sweep --streams 3 --duration 0.1 --p99-ms 5000 --prompt-tokens 2 --reply-tokens 2"
    assert run_load(proxy.url, options)[0]["best_streams"] == 3
    assert run_load(proxy.url, f"{options} --first-token-ms 10")[0]["best_streams"] == 0


def test_comparison_figures(layered, tmp_path):
    earlier, _ = run_load(layered.url, "--streams 2 --duration 0.2")
    del earlier["layers"][1]
    (tmp_path / "earlier").write_text(json.dumps(earlier))
    now, _ = run_load(layered.url, f"--skew 1 --duration 0.2 --compare {tmp_path / 'earlier'}")

    comparison = now["comparison"]
    assert comparison["layer_tokens_per_second"] == {
        "earlier": earlier["layer_calls"]["tokens_per_second"],
        "now": now["tokens_per_second"],
    }
    assert comparison["generated_tokens_per_second"]["now"] is None
    assert [shift["index"] for shift in comparison["layers"]] == [0, 2, 3]
    for shift, old in zip(comparison["layers"], earlier["layers"], strict=True):
        new = now["layers"][old["index"]]
        before, after = (np.divide(c, sum(c)) for c in (old["expert_tokens"], new["expert_tokens"]))
        assert shift["moved"] == pytest.approx(abs(after - before).sum() / 2, rel=1e-4)
        assert shift["hottest"] == {"earlier": before.argmax(), "now": after.argmax()}
        for key, change in (("gained_most", after - before), ("lost_most", before - after)):
            e = change.argmax()
            expected = {"expert": e, "earlier": before[e], "now": after[e]}
            assert shift[key] == pytest.approx(expected, rel=1e-4)
