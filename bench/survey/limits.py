"""The least time that the hardware allows for matrix products."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from peers.engines import output_of
from peers.workload import Shape, random_rows, write_gguf

from .case import Setup


class Rates(NamedTuple):
    """The memory's bandwidth and the peak of one type's kernel, for each millisecond."""

    weights: float  # that can be read, at their size in a file; bf16 at the 12 bits that moed keeps
    operations: float

    def product_ms(self, weights: int, tokens: int, experts: int = 1, top_k: int = 1) -> float:
        """Each token is multiplied by a random top_k of the experts, of so many weights each."""
        touched = experts * (1 - (1 - top_k / experts) ** tokens)
        return weights * max(touched / self.weights, 2 * tokens * top_k / self.operations)


def measure_rates(setup: Setup, type_name: str) -> Rates:
    """By the probes of `moed bench`. Call it beside each timing, since the bandwidth drifts."""
    with TemporaryDirectory(dir=setup.scratch) as folder:
        model = Path(folder) / "tiny.gguf"
        write_gguf(model, Shape(256, 256, 2, 1), type_name, type_name)
        options = "--tokens=1", "--seconds=0", "--json"
        [result] = json.loads(output_of(setup.build / "moed", "bench", model, *options))["results"]
    weight_bytes = 1.5 if type_name == "bf16" else random_rows(type_name, 1, 256).nbytes / 256
    return Rates(
        result["bytes_per_second"] / weight_bytes / 1e3, result["operations_per_second"] / 1e3
    )
