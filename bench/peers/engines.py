"""The engines under test: how each is started, and how it is asked for its times."""

import json
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Collection
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Any

from .workload import FORMATS, Workload

# Limits PyTorch and the libraries under it to an instruction set.
AVX2_ONLY = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2"}

# Gives ggml and its fork what moed gives itself: pinned threads, and scratch memory on huge pages.
LIKE_MOED = {"OMP_PROC_BIND": "true", "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}

# Rounding the tokens to 8 bits costs a peer 0.01 to 0.03. A wrong expert costs 0.3 or more.
MOST_ERROR = 0.08

NOT_IN_IK = {"nvfp4", "f8_e4m3", "q2_0"}


@dataclass
class Settings:
    build: Path  # holds moed and moed-load
    scratch: Path
    tokens: list[int]
    rounds: int
    seconds: float
    threads: int
    isa: str
    same_experts: bool


@dataclass
class Peer:
    name: str
    version: str
    command: list[str]
    formats: Collection[str]
    environment: dict[str, str] = field(default_factory=dict)


def output_of(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{' '.join(map(str, command))} failed:\n{done.stderr}")
    return done.stdout


def moed_options(settings: Settings) -> list[str]:
    return ["--threads", str(settings.threads), "--isa", settings.isa]


def time_moed(model: list[str], settings: Settings) -> Any:
    options = ["--tokens", ",".join(map(str, settings.tokens)), "--seconds", str(settings.seconds)]
    options += moed_options(settings) + ["--same-experts"] * settings.same_experts
    return json.loads(output_of(settings.build / "moed", "bench", *model, *options, "--json"))


def ggml_peer(name: str, build: Path, settings: Settings) -> Peer:
    """Compiles the worker against a CMake build of ggml, or of a project that contains it."""
    cache = build / "CMakeCache.txt"
    source = (
        re.search("^ggml_SOURCE_DIR:.*=(.*)", cache.read_text(), re.M) if cache.exists() else None
    )
    libraries = sorted(build.resolve().rglob("libggml*.so"))
    if not source or not libraries:
        raise SystemExit(f"{build} is not a CMake build of ggml with BUILD_SHARED_LIBS=ON")

    worker = settings.scratch / name
    flags = ["-O2", "-fopenmp", f"-I{source[1]}/include", *["-DIK_FORK"] * (name == "ik")]
    flags += [f"-Wl,-rpath,{library.parent}" for library in libraries]
    flags += ["-Wl,--allow-shlib-undefined"]  # a build may leave out the attention kernels
    output_of(
        "cc", *flags, Path(__file__).with_name("ggml_layer.c"), *libraries, "-lm", "-o", worker
    )
    commit = subprocess.getoutput(f"git -C {shlex.quote(source[1])} describe --always 2>/dev/null")
    formats = FORMATS.keys() - (NOT_IN_IK if name == "ik" else set())
    release = libraries[0].resolve().name.partition(".so.")[2]
    return Peer(name, commit or release or str(build), [str(worker)], formats, LIKE_MOED)


def python_peer(name: str, module: str, formats: list[str], *packages: str) -> Peer:
    versions = ", ".join(f"{package} {version(package)}" for package in packages)
    return Peer(name, versions, [sys.executable, "-m", f"{__package__}.{module}"], formats)


def torch_peer(settings: Settings, module: str = "torch_layer") -> Peer:
    peer = python_peer("torch", module, ["bf16"], "torch", "transformers")
    peer.environment = {
        "THP_MEM_ALLOC_ENABLE": "1",
        **(AVX2_ONLY if settings.isa == "avx2" else {}),
    }
    return peer


def onnx_peer() -> Peer:
    return python_peer("onnx", "onnx_layer", ["q8", "q4"], "onnxruntime")


class Worker:
    """A peer that holds a layer, from construction until close. worker.py has the protocol."""

    def __init__(self, peer: Peer, workload: Workload, settings: Settings, *more: object) -> None:
        types = workload.format.gate_up, workload.format.down
        cache_bytes = max(128, 12 * settings.threads) << 20  # as `moed bench` reckons
        sweep_bytes = 4 * cache_bytes if workload.bytes < cache_bytes else 0
        arguments = map(str, (*workload.shape, *types, settings.threads, sweep_bytes, *more))
        self.name, self.settings = peer.name, settings
        self.log = settings.scratch / f"{peer.name}.log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*peer.command, *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env=os.environ | peer.environment,
            )
        while not (line := self.read_line()).startswith("ready"):
            pass
        self.variants = line.split()[1:]
        self.checked: dict[tuple[str, int], bool] = {}

    def read_line(self) -> str:
        assert self.process.stdout
        line: str = self.process.stdout.readline()
        if not line:
            status = self.process.wait()
            raise SystemExit(f"{self.name} ended with status {status}:\n{self.log.read_text()}")
        return line

    def ask(self, variant: str, tokens: int, seconds: float) -> list[float]:
        request = self.variants.index(variant), tokens, int(self.settings.same_experts), seconds
        print(*request, file=self.process.stdin, flush=True)
        return list(map(float, self.read_line().split()))

    def is_right(self, variant: str, tokens: int) -> bool:
        """Checks a variant's output once for each batch size, which also warms it up."""
        if (variant, tokens) not in self.checked:
            errors = self.ask(variant, tokens, 0)
            self.checked[variant, tokens] = all(error < MOST_ERROR for error in errors)
            if not self.checked[variant, tokens]:
                print(f"Leaving out {self.name}, {variant}, at {tokens} tokens: errors {errors}.")
        return self.checked[variant, tokens]

    def milliseconds(self, tokens: int, without: Collection[str] = ()) -> dict[str, float]:
        """The median time of each variant whose output is right."""
        return {
            variant: median(self.ask(variant, tokens, self.settings.seconds)) * 1e3
            for variant in self.variants
            if variant not in without and self.is_right(variant, tokens)
        }

    def close(self) -> None:
        self.process.kill()
        self.process.communicate()
