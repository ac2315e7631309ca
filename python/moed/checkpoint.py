"""Reads just enough of a Hugging Face folder to tell whether a daemon serves the same model."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import chain, groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

SAMPLE_BYTES = 256

# What a decoder layer calls its feed-forward block. Granite has the first and the last.
BLOCK_NAMES = ("block_sparse_moe", "mlp", "feed_forward", "mixer", "shared_mlp")
# What checkpoints call it. Some have no name, such as Gemma 4's, which stands beside a dense mlp.
STORED_NAMES = ("", *BLOCK_NAMES, "ffn", "moe", "share_expert")
IN_BLOCK = re.compile(
    r"(?:base_model\.|model\.|language_model\.|backbone\.|llm\.)*(?:layers|blocks)\.(\d+)\."
    rf"(?:({'|'.join(STORED_NAMES[1:])})\.|(?=(?:router|gate|experts|shared_experts)\.))"
    r"(.+?)(?:\.q?weight)?(?:_blocks|_packed)?"
)

ROUTERS = ("gate", "router", "router.layer", "router.gate", "gate.wg", "router.proj")
FUSED = ("gate_up_proj", "input_linear", "w13_weight")
GATES = ("gate_proj", "w1", "linear_gate", *FUSED)
UPS = ("up_proj", "w3")
DOWNS = ("down_proj", "w2", "output_linear", "w2_weight")
SHARED = ("shared_experts.", "shared_expert.", "shared_mlp.")

FNV_START, FNV_PRIME = 0xCBF29CE484222325, 0x100000001B3


@dataclass
class Tensor:
    """A tensor, and where its bytes lie."""

    name: str
    dtype: str
    shape: list[int]
    path: Path
    offset: int
    size: int


class Sample(NamedTuple):
    """The start of a matrix, as a fingerprint takes it."""

    path: Path
    offset: int
    size: int


def sample_of(tensor: Tensor, at: int = 0, stack: int = 1, fused: bool = False) -> Sample:
    """Of the matrix at this place in a stack. Of a fused one, only the gate's half counts."""
    share = tensor.size // stack
    return Sample(tensor.path, tensor.offset + at * share, min(share >> fused, SAMPLE_BYTES))


def sample_expert(
    block: dict[str, Tensor], prefix: str, at: int = 0, stack: int = 1
) -> list[Sample]:
    """A sample of each matrix of the expert whose tensors' names begin with prefix. If each tensor
    holds a stack of experts, at says which of them. Empty if the block has no such expert."""
    return [
        sample_of(tensor, at, stack, name in FUSED)
        for name in (*GATES, *UPS, *DOWNS)
        if (tensor := block.get(prefix + name))
    ]


def read_samples(samples: list[Sample]) -> bytearray:
    data = bytearray()
    for path, group in groupby(samples, lambda sample: sample.path):
        with path.open("rb", buffering=0) as file:
            for _, offset, size in group:
                file.seek(offset)
                data += file.read(size)
    return data


def fnv1a(data: bytes | bytearray) -> str:
    """The 64-bit hash h = (h ^ byte) * FNV_PRIME, without a loop over the bytes.

    Each bit of h's low byte depends only on the same and lower bits before it, so eight running
    XORs give that byte at every position. h ^ byte is then h plus a known difference, and the hash
    is a polynomial in FNV_PRIME of those differences.
    """
    values = np.frombuffer(data, np.uint8)
    low = np.zeros(len(values), np.uint8)  # of h, before each byte
    for bit in 1, 2, 4, 8, 16, 32, 64, 128:
        flips = (((low ^ values) & bit - 1) * np.uint8(FNV_PRIME & 0xFF) ^ values) & bit
        low |= np.bitwise_xor.accumulate(flips) ^ flips ^ FNV_START & bit
    differences = (low ^ values).astype(np.uint64) - low
    powers = np.full(len(values), FNV_PRIME, np.uint64).cumprod()
    start = FNV_START * pow(FNV_PRIME, len(values), 1 << 64)
    return f"{(start + int(differences[::-1] @ powers)) % (1 << 64):016x}"


def read_header(path: Path) -> tuple[dict[str, Any], int]:
    """A safetensors file's tensors, and the offset at which their data begin."""
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        if not 0 < size <= path.stat().st_size - 8:
            raise ValueError(f"{path} is not a safetensors file; is the download complete?")
        try:
            header = json.loads(file.read(size))
            header.pop("__metadata__", None)
        except (ValueError, TypeError, AttributeError):
            raise ValueError(f"{path} has a damaged header; download it again") from None
    return header, 8 + size


class Checkpoint:
    """Where the tensors lie in a model's safetensors files, and which make each layer's
    feed-forward block. Raises ValueError if a file is cut short."""

    def __init__(self, files: Iterable[Path]) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._blocks: dict[tuple[int, str], dict[str, Tensor]] = defaultdict(dict)
        self._quantized: set[tuple[int, str] | None] = set()  # blocks; None for all outside them
        for path in files:
            self._add_file(path)

    def _add_file(self, path: Path) -> None:
        header, data = read_header(path)
        room = path.stat().st_size - data
        for name, entry in header.items():
            start, end = entry["data_offsets"]
            if not 0 <= start <= end <= room:
                raise ValueError(f"{path} ends before its tensor {name}; is the download complete?")
            tensor = Tensor(name, entry["dtype"], entry["shape"], path, data + start, end - start)
            self.tensors[name], block = tensor, None
            if match := IN_BLOCK.fullmatch(name):
                block = int(match[1]), match[2] or ""
                self._blocks[block][match[3]] = tensor
            if tensor.dtype not in ("F64", "F32", "F16", "BF16", "I64", "BOOL"):
                self._quantized.add(block)

    @property
    def layers(self) -> set[int]:
        """The indexes of the layers that have a block."""
        return {layer for layer, _ in self._blocks}

    def is_quantized_outside(self, layers: Collection[int]) -> bool:
        """Whether any tensor is quantized, other than in the blocks of these layers."""
        remote = {
            (layer, name)
            for layer, name in self._blocks
            if layer in layers and (not name or (layer, "") not in self._blocks)
        }
        return not self._quantized.issubset(remote)

    def blocks(self, layer: int) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The tensors of a layer's block, and those of a shared expert beside the block."""
        if own := self._blocks.get((layer, "")):
            return own, {}
        blocks = filter(None, (self._blocks.get((layer, name)) for name in STORED_NAMES))
        return next(blocks, {}), next(blocks, {})

    def fingerprint(self, layer: int, experts: int) -> str | None:
        """The layer's fingerprint, as experts/load/fingerprint.h defines it. None if the layer
        lacks that many experts."""
        block, sibling = self.blocks(layer)
        routed = [
            sample_expert(block, f"experts.{expert}.")
            or sample_expert(block, "experts.", expert, experts)
            or sample_expert(block, "", expert, experts)
            for expert in range(experts)
        ]
        if not all(routed):
            return None
        router = [sample_of(block[name]) for name in ROUTERS if name in block]
        shared = [sample_expert(block, prefix) for prefix in SHARED] + [sample_expert(sibling, "")]
        return fnv1a(read_samples([*chain(router, *routed, *shared)]))
