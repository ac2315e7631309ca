"""The worker's side of the protocol by which a peer is timed.

A worker is a process that holds one layer. Its arguments are

    D_MODEL D_HIDDEN EXPERTS TOP_K GATE_UP_TYPE DOWN_TYPE THREADS SWEEP_BYTES

and it prints "ready" once loaded. It answers each input line "TOKENS SECONDS SAME_EXPERTS" by
running the layer for that long, and at least three times, and printing each run's seconds on one
line. Every run gets fresh normal tokens; with SAME_EXPERTS they are copies of one. Before
each run it reads SWEEP_BYTES of other memory, which drives the weights out of the caches.
"""

import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

Layer = Callable[[torch.Tensor], torch.Tensor]


class Arguments(NamedTuple):
    d_model: int
    d_hidden: int
    experts: int
    top_k: int
    weight_type: str
    threads: int
    sweep_bytes: int

    @classmethod
    def parse(cls) -> "Arguments":
        d_model, d_hidden, experts, top_k = map(int, sys.argv[1:5])
        return cls(
            d_model, d_hidden, experts, top_k, sys.argv[5], int(sys.argv[7]), int(sys.argv[8])
        )


def fill_normal(weights: torch.Tensor) -> torch.Tensor:
    """Values do not change the time, so experts repeat the first one's, each in its own memory."""
    return weights.copy_(torch.randn(weights.shape[-2:]) / weights.shape[-1] ** 0.5)


def time_runs(layer: Layer, draw: Callable[[], torch.Tensor], seconds: float) -> list[float]:
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < deadline:
        x = draw()
        start = time.perf_counter()
        y = layer(x)
        times.append(time.perf_counter() - start)
    assert y.isfinite().all() and y.any()
    return times


def answer(variants: list[Layer], arguments: Arguments, dtype: torch.dtype) -> None:
    """Serves the protocol. Of several ways to run the layer, each batch size gets the fastest."""
    sweep = torch.ones(arguments.sweep_bytes // 4, dtype=torch.float32)
    print("ready", flush=True)
    for line in sys.stdin:
        tokens, seconds, same_experts = line.split()

        def draw(count: int = int(tokens), same: bool = same_experts == "1") -> torch.Tensor:
            sweep.sum()
            drawn = torch.randn(1 if same else count, arguments.d_model)
            return drawn.to(dtype).expand(count, -1).contiguous()

        trials = [time_runs(layer, draw, float(seconds)) for layer in variants]
        print(*min(trials, key=lambda times: sorted(times)[len(times) // 2]), flush=True)
