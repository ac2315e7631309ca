"""The survey of libmoed's calls on weights from memory, which calls.c makes."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from peers.engines import output_of
from peers.workload import Shape, random_rows

from .case import Case, Row, Setup, batch_row
from .layers import OLMOE
from .limits import measure_rates
from .loading import THREADS, fresh_memory, race, time_team

TOKENS = 1, 5, 37, 350, 1400

# A product's matrices have d_hidden rows and d_model columns.
PRODUCTS = {
    "Granite's keys": Shape(1024, 512, 1, 1),
    "Llama 3's queries": Shape(4096, 4096, 1, 1),
    "OLMoE's up": OLMOE,
}


def time_calls(
    setup: Setup, operation: str, type_name: str, shape: Shape, *tokens: int
) -> list[float]:
    """A call's milliseconds for each number of tokens."""
    matrix = setup.scratch / "matrix"
    random_rows(type_name, shape.d_hidden, shape.d_model).tofile(matrix)
    sizes = shape.experts, shape.d_hidden, shape.d_model, shape.top_k
    command = setup.build / "bench/survey/calls", operation, matrix, type_name, *sizes
    return [*map(float, output_of(*command, setup.seconds, *tokens).split())]


def time_products(
    setup: Setup, label: str, operation: str, type_name: str, shape: Shape
) -> Iterator[Row]:
    weights = shape.d_model * shape.d_hidden * (1 if operation == "multiply" else 3)
    times = time_calls(setup, operation, type_name, shape, *TOKENS)
    rates = measure_rates(setup, type_name)
    for tokens, ms in zip(TOKENS, times, strict=True):
        limit = rates.product_ms(weights, tokens, shape.experts, shape.top_k)
        yield batch_row(f"{label} in {type_name}", tokens, ms, limit, "memory or arithmetic")


def multiply(setup: Setup) -> Iterator[Row]:
    for label, shape in PRODUCTS.items():
        for type_name in "q4_k", "bf16":
            yield from time_products(setup, label, "multiply", type_name, shape)


def run(operation: str, setup: Setup) -> Iterator[Row]:
    return time_products(setup, "OLMoE", operation, "q4_k", OLMOE)


def time_packing(setup: Setup, type_name: str, shape: Shape) -> float:
    return time_calls(setup, "pack", type_name, shape, 1)[0] / 1e3


def time_copying(size: int) -> float:
    """The seconds to copy so many bytes into fresh memory."""
    source = np.array_split(np.ones(size, np.uint8), THREADS)
    target = np.array_split(fresh_memory(size), THREADS)
    return time_team(lambda thread: np.copyto(target[thread], source[thread]))


def pack(setup: Setup) -> Iterator[Row]:
    for type_name in "q4_k", "q8_0", "iq3_xxs", "bf16":
        matrix_bytes = OLMOE.d_hidden * random_rows(type_name, 1, OLMOE.d_model).nbytes
        for experts in 8, 64:
            yield race(
                f"{experts} of OLMoE's up in {type_name}",
                partial(time_packing, setup, type_name, OLMOE._replace(experts=experts)),
                partial(time_copying, experts * matrix_bytes),
                "copying into fresh memory",
            )._replace(series=type_name, size=experts)


CASES = [
    Case("Library: moed_pack", pack),
    Case("Library: moed_multiply", multiply),
    *(Case(f"Library: moed_run, {form}", partial(run, form)) for form in ("merged", "unmerged")),
]
