"""Times a layer in moed and in its peers, in interleaved rounds."""

import re
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median

from .engines import Peer, Settings, Worker, time_moed
from .report import Cell
from .workload import Workload


def fits_in_memory(workload: Workload, peers: int) -> bool:
    """Whether all can stay loaded beside moed, each in two layouts, with room for loading."""
    available = re.search(r"MemAvailable: *(\d+) kB", Path("/proc/meminfo").read_text())
    assert available
    return (2 * peers + 3) * (workload.bytes + 5e8) < int(available[1]) * 1024


def measure(workload: Workload, peers: list[Peer], settings: Settings) -> list[Cell]:
    peers = [peer for peer in peers if workload.format_name in peer.formats]
    model = workload.write_model(settings.scratch)
    times: dict[int, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    shares: dict[int, list[float]] = defaultdict(list)

    with ExitStack() as stack:
        kept = peers if fits_in_memory(workload, len(peers)) else []
        with ThreadPoolExecutor() as pool:
            workers = pool.map(lambda peer: Worker(peer, workload, settings), kept)
            loaded = {worker.name: stack.enter_context(closing(worker)) for worker in workers}

        def run_peer(peer: Peer) -> None:
            worker = loaded.get(peer.name) or Worker(peer, workload, settings)
            for tokens in settings.tokens:
                times[tokens][peer.name].append(worker.milliseconds(tokens))
            if not loaded:
                worker.close()

        for turn in range(settings.rounds):
            print(*workload, f"round {turn + 1} of {settings.rounds}", file=sys.stderr)
            for result in time_moed(model, settings)["results"]:
                times[result["tokens"]]["moed"].append(result["ms"])
                shares[result["tokens"]].append(result["share"])
            for peer in peers:
                run_peer(peer)

    return [
        Cell(
            *workload,
            tokens,
            {name: median(ms) for name, ms in by_engine.items()},
            median(shares[tokens]),
        )
        for tokens, by_engine in times.items()
    ]
