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

# A variant that takes this many times as long as a cell's fastest peer is not timed there again.
# The slowest variants would otherwise take most of the benchmark's time.
HOPELESS = 2


class Times:
    """The milliseconds of one batch size, in each round so far."""

    def __init__(self) -> None:
        self.moed: list[float] = []
        self.shares: list[float] = []  # moed's, of its limit
        self.peers: dict[tuple[str, str], list[float]] = defaultdict(list)  # by peer and variant

    def hopeless(self, peer: str) -> list[str]:
        medians = {key: median(ms) for key, ms in self.peers.items()}
        bar = HOPELESS * min(medians.values(), default=0)
        return [variant for (name, variant), ms in medians.items() if name == peer and ms > bar]

    def cell(self, workload: Workload, tokens: int) -> Cell:
        """Each peer counts with its fastest variant."""
        ms = {"moed": median(self.moed)}
        variants: dict[str, str] = {}
        for (peer, variant), times in self.peers.items():
            if peer not in ms or median(times) < ms[peer]:
                ms[peer], variants[peer] = median(times), variant
        return Cell(*workload, tokens, ms, median(self.shares), variants)


def has_room(workload: Workload, peers: int) -> bool:
    """Whether so many more peers can stay loaded beside moed, each in two layouts."""
    available = re.search(r"MemAvailable: *(\d+) kB", Path("/proc/meminfo").read_text())
    assert available
    return (2 * peers + 1) * (workload.bytes + 5e8) < int(available[1]) * 1024


def keep_loaded(
    workload: Workload, peers: list[Peer], settings: Settings, stack: ExitStack
) -> dict[str, Worker]:
    """Loads as many peers as there is room for: all at once, if there surely is."""

    def load(peer: Peer) -> Worker | None:
        return Worker(peer, workload, settings) if has_room(workload, 1) else None

    with ThreadPoolExecutor(None if has_room(workload, len(peers)) else 1) as pool:
        workers = filter(None, pool.map(load, peers))
        return {worker.name: stack.enter_context(closing(worker)) for worker in workers}


def measure(workload: Workload, peers: list[Peer], settings: Settings) -> list[Cell]:
    peers = [peer for peer in peers if workload.format_name in peer.formats]
    model = workload.write_model(settings.scratch)
    times = {tokens: Times() for tokens in settings.tokens}

    def run_peer(worker: Worker) -> None:
        for tokens, so_far in times.items():
            for variant, ms in worker.milliseconds(tokens, so_far.hopeless(worker.name)).items():
                so_far.peers[worker.name, variant].append(ms)

    with ExitStack() as stack:
        kept = keep_loaded(workload, peers, settings, stack)
        for turn in range(settings.rounds):
            print(*workload, f"round {turn + 1} of {settings.rounds}", file=sys.stderr)
            for result in time_moed(model, settings)["results"]:
                times[result["tokens"]].moed.append(result["ms"])
                times[result["tokens"]].shares.append(result["share"])
            for peer in peers:
                if peer.name in kept:
                    run_peer(kept[peer.name])
                    continue
                with closing(Worker(peer, workload, settings)) as worker:
                    run_peer(worker)

    return [of_size.cell(workload, tokens) for tokens, of_size in times.items()]
