"""Times one-token requests on a shared machine: the default threads beside `--threads 1`.

One client sends a token to each layer in turn, over loopback, while something else wants the CPUs.
"""

import argparse
import io
import itertools
import json
import multiprocessing
import socket
import statistics
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
from peers.daemon import serving


def make_requests(port: int) -> list[bytes]:
    """Whole HTTP requests that walk through the daemon's layers 8 times, with random tokens."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    model = json.load(direct.open(f"http://127.0.0.1:{port}/v1/model"))
    requests = []
    for layer in model["layers"] * 8:
        body = io.BytesIO()
        np.save(body, np.random.randn(1, model["d_model"]).astype(np.float32))
        head = (
            f"POST /v1/layers/{layer['index']}/forward HTTP/1.1\r\n"
            f"Host: 127.0.0.1\r\nContent-Length: {body.tell()}\r\n\r\n"
        )
        requests.append(head.encode() + body.getvalue())
    return requests


def read_reply(connection: socket.socket, flags: int) -> None:
    """With MSG_DONTWAIT for flags, it spins until the reply is there."""
    reply, length = b"", None
    while length is None or len(reply) < length:
        try:
            chunk = connection.recv(1 << 16, flags)
        except BlockingIOError:
            continue
        reply += chunk
        head, blank, _ = reply.partition(b"\r\n\r\n")
        if not chunk or (blank and not head.startswith(b"HTTP/1.1 200")):
            raise SystemExit(f"the daemon answered {reply[:300]!r}")
        if blank and length is None:
            length = len(head) + 4 + int(head.lower().split(b"content-length:")[1].split()[0])


def mean_latency(port: int, seconds: float, flags: int = 0) -> float:
    """The mean milliseconds of back-to-back requests."""
    requests = itertools.cycle(make_requests(port))
    with socket.create_connection(("127.0.0.1", port)) as connection:
        start, count = time.perf_counter(), 0
        while time.perf_counter() - start < seconds:
            connection.sendall(next(requests))
            read_reply(connection, flags)
            count += 1
        return (time.perf_counter() - start) / count * 1000


def spin(seconds: float) -> None:
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


@contextmanager
def running(*jobs: Callable[[], object]) -> Iterator[None]:
    """Runs each job in a process of its own meanwhile."""
    processes = [multiprocessing.Process(target=job, daemon=True) for job in jobs]
    for process in processes:
        process.start()
    time.sleep(0.03)
    yield
    for process in processes:
        process.terminate()
        process.join()


def time_places(port: int, other_port: int, seconds: float) -> dict[str, float]:
    """The mean latency beside each kind of neighbour. The other port is a daemon like this one."""
    busy = partial(spin, seconds + 5)
    neighbours: dict[str, list[Callable[[], object]]] = {
        "Alone": [],
        "1 busy process": [busy],
        "2 busy processes": [busy, busy],
        "A second daemon": [partial(mean_latency, other_port, seconds + 5)],
    }
    times = {}
    for place, jobs in neighbours.items():
        with running(*jobs):
            times[place] = mean_latency(port, seconds)
    return times | {"A spinning client": mean_latency(port, seconds, socket.MSG_DONTWAIT)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--moed", default="build/moed")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.5, help="for each cell of a round")
    options, serve = parser.parse_known_args()
    serve = serve or ["preset:granite-3.1-1b-a400m", "--layers=0-23", "--weights=q8"]

    settings = {"Default": [], "`--threads 1`": ["--threads=1"]}
    rounds: dict[str, list[dict[str, float]]] = {name: [] for name in settings}
    with ExitStack() as stack:
        ports = {
            name: [stack.enter_context(serving(options.moed, *serve, *extra)) for _ in range(2)]
            for name, extra in settings.items()
        }
        for _, (name, (port, other_port)) in itertools.product(
            range(options.rounds), ports.items()
        ):
            rounds[name].append(time_places(port, other_port, options.seconds))

    print("| Mean milliseconds |", " | ".join(settings), "| Ratio |\n|---|--:|--:|--:|")
    for place in rounds["Default"][0]:
        default, one = (statistics.mean(times[place] for times in row) for row in rounds.values())
        print(f"| {place} | {default:.3f} | {one:.3f} | {default / one:.2f} |")


if __name__ == "__main__":
    main()
