"""The worker's side of the protocol by which a peer is timed.

A worker is a process that holds one layer. Its arguments are

    D_MODEL D_HIDDEN EXPERTS TOP_K GATE_UP_TYPE DOWN_TYPE THREADS SWEEP_BYTES

Once loaded, it prints "ready" and the names of its variants, which are its ways to run the layer.
Then it answers each input line "VARIANT TOKENS SAME_EXPERTS SECONDS" with a line of numbers.
VARIANT counts from 0.

If SECONDS is 0, it runs the layer once, and prints the relative L2 errors of some tokens' outputs,
against plain arithmetic on the same weights. Otherwise it runs the layer for that long, and at
least once, and prints each run's seconds. Every run gets fresh normal tokens; with SAME_EXPERTS
they are copies of one. Before each run it reads SWEEP_BYTES of other memory, which drives the
weights out of the caches.
"""

import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn.functional import silu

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


def one_expert(gate: torch.Tensor, up: torch.Tensor, down: torch.Tensor) -> Layer:
    """What a layer gives, in float32, if all its experts have these weights."""
    return lambda x: (silu(x @ gate.float().T) * (x @ up.float().T)) @ down.float().T


def errors(layer: Layer, reference: Layer, x: torch.Tensor) -> list[float]:
    """The errors of a batch's first, middle and last tokens."""
    some = [0, len(x) // 2, -1]
    expected = reference(x[some].float())
    return list(map(float, (layer(x)[some] - expected).norm(dim=1) / expected.norm(dim=1)))


def time_runs(layer: Layer, draw: Callable[[], torch.Tensor], seconds: float) -> list[float]:
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while not times or time.perf_counter() < deadline:
        x = draw()
        start = time.perf_counter()
        layer(x)
        times.append(time.perf_counter() - start)
    return times


def answer(
    variants: dict[str, Layer], reference: Layer, arguments: Arguments, dtype: torch.dtype
) -> None:
    """Serves the protocol."""
    sweep = torch.ones(arguments.sweep_bytes // 4, dtype=torch.float32)
    print("ready", *variants, flush=True)
    for line in sys.stdin:
        variant, tokens, same_experts, seconds = line.split()
        layer = list(variants.values())[int(variant)]

        def draw(count: int = int(tokens), same: bool = same_experts == "1") -> torch.Tensor:
            sweep.sum()
            drawn = torch.randn(1 if same else count, arguments.d_model)
            return drawn.to(dtype).expand(count, -1).contiguous()

        if float(seconds) == 0:
            print(*errors(layer, reference, draw()), flush=True)
        else:
            print(*time_runs(layer, draw, float(seconds)), flush=True)
