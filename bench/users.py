"""Compares moed-load's prediction for so many users with what as many separate processes then get.

By default each process is the Python client. It takes one token at a time through the layers, and
sleeps between them, as an engine does whose attention runs on a GPU. --client runs any other
program instead. moed-load's --think-ms is measured from one such process alone. If the clients have
cores of their own, that process's CPU time gives --turn-ms. The processes' rate is read from the
daemon's own counts.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import random
import shlex
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import moed
import numpy as np
from moed.tensors import BF16, Array, decode
from peers.daemon import serving


def read_states(path: Path | None, layers: list[dict[str, Any]]) -> dict[int, Array]:
    """Each layer's tokens in f32: from a file of moed-capture's, or else random."""
    if not path:
        draw = np.random.default_rng(0).standard_normal
        return {layer["index"]: draw((1024, layer["d_model"]), np.float32) for layer in layers}
    tensors = decode(bytearray(path.read_bytes()))
    states = {layer["index"]: tensors[f"layers.{layer['index']}.tokens"] for layer in layers}
    return {
        index: (x.astype(np.uint32) << 16).view(np.float32) if x.dtype == BF16 else x
        for index, x in states.items()
    }


def generate(url: str, states: dict[int, Array], pause: float) -> None:
    """Walks through the layers until it is ended, from a random token and a random layer."""
    client, layers = moed.Client(url), list(states)
    for step in itertools.count(random.randrange(1 << 30)):
        token, layer = step // len(layers), layers[step % len(layers)]
        client.forward(layer, states[layer][token % len(states[layer])])
        time.sleep(pause)


@contextmanager
def clients(
    args: argparse.Namespace, url: str, states: dict[int, Array], count: int
) -> Iterator[list[int | None]]:
    """Runs so many clients, and yields their process ids."""
    pids: list[int | None] = []
    with ExitStack() as stack:
        for _ in range(count):
            if args.client:
                program = subprocess.Popen(
                    shlex.split(args.client),
                    env=os.environ | {"MOED_URL": url},
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                )
                stack.callback(stack.enter_context(program).kill)
                pids.append(program.pid)
            else:
                fork = multiprocessing.get_context("fork")
                process = fork.Process(target=generate, args=(url, states, args.sleep_ms / 1000))
                process.start()
                stack.callback(process.join)
                stack.callback(process.kill)
                pids.append(process.pid)
        time.sleep(args.warm_up * (count + 2))
        yield pids


def read_counts(url: str, pid: int | None) -> Array:
    """The time, the tokens that have passed through all the layers, and a process's CPU seconds."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"{url}/v1/stats") as reply:
        stats = json.load(reply)
    cpu = int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9
    return np.array([time.perf_counter(), stats["tokens"] / len(stats["layers"]), cpu])


def measure(
    args: argparse.Namespace, url: str, states: dict[int, Array], users: int
) -> tuple[float, float]:
    """The tokens a second that so many processes generate, and the first's share of a core."""
    with clients(args, url, states, users) as pids:
        before = read_counts(url, pids[0])
        time.sleep(args.seconds)
        seconds, tokens, cpu = read_counts(url, pids[0]) - before
    if not tokens:
        raise SystemExit(f"{users} clients sent nothing; check --client, or raise --warm-up")
    return tokens / seconds, cpu / seconds


def predict(args: argparse.Namespace, url: str, users: int, think_ms: float, turn_ms: float) -> Any:
    """moed-load's report."""
    command = [args.build / "moed-load", url, "--json", f"--streams={users}", f"--call={args.call}"]
    command += [
        f"--think-ms={think_ms:.3f}",
        f"--turn-ms={turn_ms:.3f}",
        f"--duration={args.seconds}",
    ]
    command += [f"--input={args.input}"] if args.input else []
    return json.loads(subprocess.check_output(command))


def spread(rates: tuple[float, ...]) -> str:
    return f"{median(rates):.0f} ({min(rates):.0f} to {max(rates):.0f})"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("serve", help="the arguments of `moed serve`, as one word")
    parser.add_argument("--input", type=Path, help="a file of moed-capture's; else random tokens")
    parser.add_argument("--users", type=int, nargs="+", default=[8, 32])
    parser.add_argument("--sleep-ms", type=float, default=0.5, help="the Python client's pause")
    parser.add_argument(
        "--client", help="a command that generates text with the daemon at MOED_URL"
    )
    parser.add_argument("--call", default="forward", help="the call that --client makes")
    parser.add_argument("--daemon-cpus", type=int, nargs="+", help="the clients get the others")
    parser.add_argument("--warm-up", type=float, default=0.02, help="seconds to start one client")
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--build", type=Path, default=Path("build"))
    return parser.parse_args()


def main() -> None:
    args, cpus = parse_arguments(), os.sched_getaffinity(0)
    os.sched_setaffinity(0, args.daemon_cpus or cpus)
    with serving(args.build / "moed", *shlex.split(args.serve)) as port:
        os.sched_setaffinity(0, cpus.difference(args.daemon_cpus or ()))
        url = f"http://127.0.0.1:{port}"
        states = read_states(args.input, moed.Client(url).model()["layers"])

        rate, busy = measure(args, url, states, 1)
        layer_ms = 1000 / rate / len(states)
        call_ms = predict(args, url, 1, args.sleep_ms, 0)["layer_calls"]["latency_ms"]["mean"]
        turn_ms = busy * layer_ms / len(os.sched_getaffinity(0)) if args.daemon_cpus else 0
        think_ms = max(0, layer_ms - call_ms - turn_ms)
        print(f"One client gives --think-ms {think_ms:.3f} and --turn-ms {turn_ms:.3f}.\n")
        print("| users | predicted tokens/s | measured tokens/s | error |\n|--:|--:|--:|--:|")
        for users in args.users:
            rounds = [
                (
                    predict(args, url, users, think_ms, turn_ms)["generated_tokens_per_second"],
                    measure(args, url, states, users)[0],
                )
                for _ in range(args.rounds)
            ]
            predicted, measured = zip(*rounds, strict=True)
            error = median(predicted) / median(measured) - 1
            print(f"| {users} | {spread(predicted)} | {spread(measured)} | {error:+.0%} |")


if __name__ == "__main__":
    main()
