"""The survey of moed-thin, beside a Python program that only copies as many bytes to the disk."""

import shutil
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from peers.engines import output_of
from peers.workload import Shape, mixtral_config

from .case import Case, Row, Setup
from .files import BF16, separate_tensors, write_folder
from .loading import race, time_call

# Qwen3-30B-A3B's, with narrow experts: moed-thin reads only their first bytes.
SHAPE = Shape(2048, 8, 128, 8)
ATTENTION = {"q": (4096, 2048), "k": (512, 2048), "v": (512, 2048), "o": (2048, 4096)}

COPY = "import numpy, os, shutil, sys; os.fsync(os.open(shutil.copy(*sys.argv[1:]), os.O_WRONLY))"


def write_model(folder: Path, layers: int) -> Path:
    tensors = separate_tensors(BF16, SHAPE, layers)
    for name, shape in ATTENTION.items():
        matrix = BF16(*shape)[""]
        tensors |= {f"model.layers.{n}.self_attn.{name}_proj.weight": matrix for n in range(layers)}
    return write_folder(folder, mixtral_config(SHAPE) | {"num_hidden_layers": layers}, tensors)


def time_thinning(model: Path, thin: Path) -> float:
    shutil.rmtree(thin, ignore_errors=True)
    return time_call(output_of, sys.executable, "-m", "moed.thin", model, thin)


def time_copying(thin: Path) -> float:
    files = thin / "model.thin.safetensors", thin / "copy"
    return time_call(output_of, sys.executable, "-c", COPY, *files)


def thinning(setup: Setup) -> Iterator[Row]:
    thin = setup.scratch / "thin"
    for layers in 3, 12:
        yield race(
            f"{layers} layers of Qwen3-30B-A3B",
            partial(time_thinning, write_model(setup.scratch, layers), thin),
            partial(time_copying, thin),
            "importing NumPy, and copying",
        )._replace(size=layers)


CASES = [Case("Thin folder", thinning)]
