"""Times streams that walk through a model's layers: in step, beside a prefill, and looking ahead.

The cases of a table take turns, and each figure is the median of the rounds.
"""

import argparse
import io
import json
import random
import select
import socket
import subprocess
import time
import urllib.request
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import ml_dtypes  # noqa: F401 (lets numpy hold bfloat16)
import numpy as np
from peers.daemon import serving
from safetensors.numpy import load_file, save_file

Figures = dict[str, float]
PAUSES = (0, 0.5)  # milliseconds
TOKENS = 256  # of the hidden states


@dataclass
class Bench:
    args: argparse.Namespace
    ports: dict[str, int]  # of the daemons: "default", "no look-ahead" and perhaps "before"
    states: Path
    requests: list[list[bytes]]  # [layer][token]

    def compare(self, cases: dict[str, Callable[[], Figures]]) -> dict[str, Figures]:
        rounds = [{name: case() for name, case in cases.items()} for _ in range(self.args.rounds)]
        return {
            name: {key: median(each[name][key] for each in rounds) for key in figures}
            for name, figures in rounds[0].items()
        }

    def load(self, daemon: str, *options: str, related: bool = True) -> Figures:
        """Runs moed-load. Unless they are related, the tokens are random for each layer."""
        port = self.ports[daemon]
        command = [str(self.args.build / "moed-load"), f"http://127.0.0.1:{port}", "--json"]
        command += [f"--duration={self.args.seconds}", *options]
        command += [f"--input={self.states}"] if related else []
        before = get(port, "/v1/stats")
        report = json.loads(subprocess.check_output(command))
        after = get(port, "/v1/stats")

        def gained(group: str, key: str) -> float:
            return float(after[group][key] - before[group][key]) if group in after else 0

        return {
            "generated": report["generated_tokens_per_second"] or 0,
            "prefill": report["prefill_tokens_per_second"] or 0,
            "batch": gained("batch_seconds", "sum") / gained("batch_seconds", "count"),
            "warmed": gained("look_ahead", "warmed_layers") / gained("batch_seconds", "count"),
            "hits": gained("look_ahead", "hits") / max(1, gained("look_ahead", "guesses")),
        }

    def walk(self, daemon: str, streams: int, pause_ms: float, held: bool) -> Figures:
        """Walks streams through the layers, each on its own connection and with its own requests.

        They start at random layers, or if they are held, all wait for each other at every layer.
        The first quarter of the time is not counted.
        """
        layers = len(self.requests)
        with ExitStack() as stack:
            steps = {}  # each stream's token * layers + layer
            for i in range(streams):
                stream = socket.create_connection(("127.0.0.1", self.ports[daemon]))
                stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                first_layer = 0 if held else random.randrange(layers)
                steps[stack.enter_context(stream)] = i * TOKENS // streams * layers + first_layer

            start, replies = time.perf_counter(), list[float]()
            paused, sent = deque((start, stream) for stream in steps), list[socket.socket]()
            while (now := time.perf_counter()) < start + self.args.seconds:
                while paused and paused[0][0] <= now:
                    sent.append(stream := paused.popleft()[1])
                    token, layer = divmod(steps[stream], layers)
                    stream.sendall(self.requests[layer][token % TOKENS])
                    steps[stream] += 1
                timeout = max(0, paused[0][0] - time.perf_counter()) if paused else None
                for stream in select.select(sent, [], [], timeout)[0]:
                    read_reply(stream)
                    sent.remove(stream)
                    replies.append(time.perf_counter())
                    ready = [stream] if not held else [] if sent or paused else list(steps)
                    paused.extend((replies[-1] + pause_ms / 1000, each) for each in ready)
            for stream in sent:
                read_reply(stream)
        counted = replies[len(replies) // 4 // streams * streams :]
        whole = (len(counted) - 1) // streams * streams
        return {"generated": whole / layers / (counted[whole] - counted[0])}


def get(port: int, path: str) -> Any:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{port}{path}") as reply:
        return json.load(reply)


def request_for(layer: int, token: Any) -> bytes:
    body = io.BytesIO()
    np.save(body, token.astype(np.float32))
    head = f"POST /v1/layers/{layer}/forward HTTP/1.1\r\nHost: localhost\r\n"
    head += f"Content-Type: application/x-npy\r\nContent-Length: {body.tell()}\r\n\r\n"
    return head.encode() + body.getvalue()


def read_reply(stream: socket.socket) -> None:
    head, _, body = stream.recv(1 << 16).partition(b"\r\n\r\n")
    if not head.startswith(b"HTTP/1.1 200"):
        raise SystemExit(f"the daemon answered: {head[:80]!r} {body[:200]!r}")
    missing = int(head.partition(b"Content-Length:")[2].split()[0]) - len(body)
    if missing:
        stream.recv(missing, socket.MSG_WAITALL)


def drifting_states(model: Any) -> dict[str, Any]:
    """Random tokens that change by a tenth from layer to layer, as stand-ins for real ones."""
    generator = np.random.default_rng(1)
    noise = partial(generator.standard_normal, (2048, model["layers"][0]["d_model"]), np.float32)
    states, tokens = {}, noise()
    for layer in model["layers"]:
        states[f"layers.{layer['index']}.tokens"] = tokens = tokens + noise() / 10
    return states


def print_table(titles: list[str], rows: list[list[str]]) -> None:
    for row in [titles, ["--:"] * len(titles), *rows]:
        print(f"| {' | '.join(row)} |", flush=True)
    print()


def time_steps(bench: Bench) -> None:
    rows = []
    for streams in (16, 64):
        for pause in PAUSES:
            cases = {
                daemon: partial(bench.walk, daemon, streams, pause, held=False)
                for daemon in bench.ports
                if daemon != "no look-ahead"
            }
            cases["held"] = partial(bench.walk, "default", streams, pause, held=True)
            options = [f"--streams={streams}", f"--think-ms={pause}", "--in-step"]
            cases["one request"] = partial(bench.load, "default", *options)
            rate = {name: each["generated"] for name, each in bench.compare(dict(cases)).items()}
            row = [str(streams), str(pause), *(f"{each:.0f}" for each in rate.values())]
            rows.append([*row, f"{rate['default'] / rate['held']:.0%}"])
    print("Tokens a second of streams that start at random layers, and of the same held in step:\n")
    print_table(["streams", "pause, ms", *rate, "default / held"], rows)


def time_sharing(bench: Bench) -> None:
    rows = []
    for daemon in (name for name in bench.ports if name != "no look-ahead"):
        cases = {"prefill": partial(bench.load, daemon, "--prefills=1")}
        for pause in PAUSES:
            cases[f"{pause}"] = partial(bench.load, daemon, "--streams=1", f"--think-ms={pause}")
            cases[f"{pause} beside"] = partial(cases[f"{pause}"], "--prefills=1")
        figures = bench.compare(dict(cases))
        for pause in PAUSES:
            rows.append([daemon, str(pause)])
            for key, case in (("generated", f"{pause}"), ("prefill", "prefill")):
                alone, beside = figures[case][key], figures[f"{pause} beside"][key]
                rows[-1] += [f"{alone:.1f}", f"{beside:.1f}", f"{beside / alone:.0%}"]
    print("Tokens a second of one stream and of 2,000-token prefills, alone and side by side:\n")
    shares = ["alone", "beside", "kept"]
    titles = [f"{side} {share}" for side in ("stream", "prefill") for share in shares]
    print_table(["daemon", "pause, ms", *titles], rows)


def time_look_ahead(bench: Bench) -> None:
    rows = []
    for pause, related, call in (
        (0.5, True, "forward"),
        (0.5, True, "experts"),
        (0, True, "forward"),
        (0.5, False, "forward"),
    ):
        options = ["--streams=1", f"--think-ms={pause}", f"--call={call}"]
        figures = bench.compare(
            {name: partial(bench.load, name, *options, related=related) for name in bench.ports}
        )
        on, off = figures["default"], figures["no look-ahead"]
        row = [str(pause), "related" if related else "unrelated", call]
        row += [f"{each['generated']:.1f}" for each in figures.values()]
        row += [f"{on['batch'] * 1e6:.0f}", f"{off['batch'] * 1e6:.0f}"]
        row += [f"{off['batch'] / on['batch']:.2f}", f"{on['warmed']:.0%}", f"{on['hits']:.0%}"]
        rows.append(row)
    print("One stream: tokens a second, and the microseconds in which a layer is computed:\n")
    titles = ["layer, default", "layer, no look-ahead", "speed-up", "layers warmed", "hit rate"]
    print_table(["pause, ms", "tokens", "call", *bench.ports, *titles], rows)


TABLES = {"steps": time_steps, "sharing": time_sharing, "look-ahead": time_look_ahead}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--layers", default="all")
    parser.add_argument(
        "--input",
        type=Path,
        help="hidden states from moed-capture (default: random ones that change little)",
    )
    parser.add_argument("--before", type=Path, help="an older moed, to time beside this one")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--seconds", type=float, default=1, help="for each case in a round")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--build", type=Path, default=Path("build"))
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    serve = [args.model, f"--layers={args.layers}"]
    daemons = {"default": [args.build / "moed", *serve]}
    if "look-ahead" in args.tables:
        daemons["no look-ahead"] = [*daemons["default"], "--no-look-ahead"]
    if args.before:
        daemons["before"] = [args.before, *serve]

    random.seed(1)
    with ExitStack() as stack:
        ports = {name: stack.enter_context(serving(*command)) for name, command in daemons.items()}
        model, path = get(ports["default"], "/v1/model"), args.input
        if not path:
            path = Path(stack.enter_context(TemporaryDirectory())) / "states.safetensors"
            save_file(drifting_states(model), path)
        states = load_file(path)
        requests = [
            [request_for(i, token) for token in np.resize(tokens, (TOKENS, tokens.shape[-1]))]
            for i in (layer["index"] for layer in model["layers"])
            for tokens in [states[f"layers.{i}.tokens"]]
        ]
        for table in args.tables:
            TABLES[table](Bench(args, ports, path, requests))


if __name__ == "__main__":
    main()
