"""The survey of loading weights, and of reading a checkpoint's headers.

With GGML=DIR in the environment, a CMake build of ggml, quantizing is timed beside that too.
"""

import ctypes
import json
import mmap
import os
import subprocess
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from time import perf_counter

import gguf
import numpy as np
from numpy.typing import NDArray
from peers.engines import output_of
from peers.workload import Shape, write_gguf
from safetensors import safe_open

from .case import Case, Row, Setup
from .files import BF16, STORAGES, fp8, write_separate

THREADS = len(os.sched_getaffinity(0))
ROUNDS = 3
PIECE = 256 << 10  # of a file, read at once
LAYER = Shape(2048, 768, 64, 8)  # half of one of Qwen3-30B-A3B's
WIDE_LAYER = Shape(5120, 8192, 3, 1)  # three of Llama 4's experts

# Does something once, and returns the seconds that it took.
Timing = Callable[[], float]


def race(name: str, ours: Timing, limit: Timing, limit_name: str) -> Row:
    os.sync()  # or writing the files back would take a core
    best = np.min([(ours(), limit()) for _ in range(ROUNDS)], axis=0) * 1e3
    return Row(name, best[0], best[1], limit_name)


def time_call(function: Callable[..., object], *arguments: object) -> float:
    start = perf_counter()
    function(*arguments)
    return perf_counter() - start


def time_team(task: Callable[[int], object]) -> float:
    with ThreadPoolExecutor(THREADS) as pool:
        return time_call(lambda: list(pool.map(task, range(THREADS))))


def time_loading(setup: Setup, *model: str) -> float:
    """From the daemon's saying that it loads to its saying that it is ready."""
    command = [str(setup.build / "moed"), "serve", *model, "--port=0", f"--threads={THREADS}"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as daemon:
        start, line = perf_counter(), ""
        for line in daemon.stderr or ():
            if " loading " in line:
                start = perf_counter()
            elif " ready after " in line:
                seconds = perf_counter() - start
                daemon.kill()
                return seconds
    raise SystemExit(line)


def fresh_memory(size: int) -> NDArray[np.uint8]:
    """Huge pages that have not been touched yet."""
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)


def time_copying(files: list[Path], memory_bytes: int) -> float:
    """Reads all of the files, and fills so much fresh memory: with their bytes while both last."""
    sizes = {file: file.stat().st_size for file in files}
    pieces = [(file, at) for file in files for at in range(0, sizes[file], PIECE)]
    memory = fresh_memory(memory_bytes)
    opened = {file: os.open(file, os.O_RDONLY) for file in files}

    def copy(thread: int) -> None:
        left = np.array_split(memory, THREADS)[thread]
        spare = bytearray(PIECE)
        for file, at in pieces[
            len(pieces) * thread // THREADS : len(pieces) * (thread + 1) // THREADS
        ]:
            left = left[
                os.preadv(opened[file], [left[:PIECE].data, memoryview(spare)[len(left) :]], at) :
            ]
        left.fill(1)

    seconds = time_team(copy)
    for descriptor in opened.values():
        os.close(descriptor)
    return seconds


def load_row(setup: Setup, name: str, model: Path | str, weights: str = "stored") -> Row:
    report = json.loads(output_of(setup.build / "moed", "inspect", model, "--json"))
    files = [*setup.scratch.glob("*.safetensors"), *setup.scratch.glob("*.gguf")]
    return race(
        name,
        partial(time_loading, setup, str(model), f"--weights={weights}"),
        partial(time_copying, files, report["weight_bytes"][weights]),
        "reading into fresh memory" if files else "filling fresh memory",
    )


def time_ggml_quantizing(library: Path, weights: str) -> float:
    """LAYER, from f32 that is in the cache: so without reading, widening or fresh memory."""
    quantize, kind = ctypes.CDLL(str(library)).ggml_quantize_chunk, f"{weights}_0".upper()
    rows, cols = 64, LAYER.d_model
    floats = np.random.default_rng(0).standard_normal((rows, cols), np.float32)
    sizes = [ctypes.c_int64(size) for size in (0, rows, cols)]

    def run(_thread: int) -> None:
        blocks = ctypes.create_string_buffer(floats.nbytes)
        for _ in range(3 * LAYER.experts * LAYER.d_hidden // rows // THREADS):
            quantize(int(gguf.GGMLQuantizationType[kind]), floats.ctypes, blocks, *sizes, None)

    return time_team(run)


def stored(storage: str, setup: Setup) -> Iterator[Row]:
    for experts in LAYER.experts // 4, LAYER.experts:
        model = STORAGES[storage](setup.scratch, LAYER._replace(experts=experts))
        yield load_row(setup, f"{experts} small experts", model)._replace(size=experts)
    if storage == "bf16" or "transposed" in storage:
        yield load_row(setup, "3 wide experts", STORAGES[storage](setup.scratch, WIDE_LAYER))


def converted(weights: str, setup: Setup) -> Iterator[Row]:
    for storage in "bf16", "fp8", "gguf q4_k":
        for file in setup.scratch.iterdir():
            file.unlink()
        row = load_row(setup, f"from {storage}", STORAGES[storage](setup.scratch, LAYER), weights)
        yield row
        if storage == "bf16" and weights.startswith("q") and "GGML" in os.environ:
            library = next(Path(os.environ["GGML"]).rglob("libggml-base.so"))
            seconds = time_ggml_quantizing(library, weights)
            yield row._replace(limit_ms=seconds * 1e3, limit="ggml's quantizing alone")


def many_shards(setup: Setup) -> Iterator[Row]:
    model = write_separate(BF16, setup.scratch, Shape(2048, 128, 512, 10), shards=200)
    yield load_row(setup, "512 experts in 200 shards", model)


def preset(setup: Setup) -> Iterator[Row]:
    for name in "granite-3.1-1b-a400m", "qwen3-30b-a3b":
        yield load_row(setup, name, f"preset:{name}")


def read_headers(folder: Path) -> None:
    index = json.loads((folder / "model.safetensors.index.json").read_bytes())
    for file in set(index["weight_map"].values()):
        safe_open(folder / file, "numpy")


def inspect_tensors(setup: Setup) -> Iterator[Row]:
    """As many tensors and shards as DeepSeek-V3 has, and a tenth of that."""
    for layers, shards in (6, 17), (58, 163):
        shape = Shape(32, 32, 256, 8)
        folder = write_separate(partial(fp8, "block"), setup.scratch, shape, layers, shards)
        yield race(
            f"{layers * (6 * shape.experts + 1):,} tensors",
            partial(time_call, output_of, setup.build / "moed", "inspect", folder),
            partial(time_call, read_headers, folder),
            "safetensors and json.loads",
        )._replace(size=layers)


def inspect_tokenizer(setup: Setup) -> Iterator[Row]:
    path, moed = setup.scratch / "layer.gguf", setup.build / "moed"
    write_gguf(path, Shape(32, 32, 8, 2), "q8_0", "q8_0", vocabulary=262_144)
    yield race(
        "262,144 tokens and merges",
        partial(time_call, output_of, moed, "inspect", path),
        lambda: time_call(output_of, moed, "--version") + time_call(path.read_bytes),
        "starting, and reading the file",
    )


CASES = [
    *(Case(f"load {storage}", partial(stored, storage)) for storage in STORAGES),
    *(Case(f"load as {w}", partial(converted, w)) for w in ("f32", "bf16", "q8", "q4")),
    Case("load many shards", many_shards),
    Case("load a preset", preset),
    Case("inspect many tensors", inspect_tensors),
    Case("inspect a tokenizer", inspect_tokenizer),
]
