"""Reads just enough of a Hugging Face folder to tell whether a daemon serves the same model."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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


@dataclass
class Extent:
    """A range of bytes in a weights file."""

    path: Path
    offset: int
    size: int
    name: str = ""  # in the file's header, if the extent is a whole tensor

    def sample(self) -> bytes:
        """The extent's first 256 bytes, or all if it has fewer."""
        with self.path.open("rb", buffering=0) as file:
            file.seek(self.offset)
            return file.read(min(self.size, SAMPLE_BYTES))


def fnv1a(data: bytes) -> str:
    value = 0xCBF29CE484222325
    for byte in data:
        value = (value ^ byte) * 0x100000001B3 & 0xFFFFFFFFFFFFFFFF
    return f"{value:016x}"


def sample_expert(block: dict[str, Extent], prefix: str, at: int = 0, stack: int = 1) -> bytes:
    """The first bytes of each matrix of the expert whose tensors' names begin with prefix. If each
    tensor holds a stack of experts, at says which of them. Empty if the block has no such
    expert."""
    samples = b""
    for name in (*GATES, *UPS, *DOWNS):
        if tensor := block.get(prefix + name):
            share = tensor.size // stack
            size = share // 2 if name in FUSED else share
            samples += Extent(tensor.path, tensor.offset + at * share, size).sample()
    return samples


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
    """Where each layer's feed-forward tensors lie in a model's safetensors files."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._blocks: dict[tuple[int, str], dict[str, Extent]] = defaultdict(dict)
        self._quantized: set[tuple[int, str] | None] = set()  # blocks; None for all outside them
        for path in files:
            self._add_file(path)

    def _add_file(self, path: Path) -> None:
        header, data = read_header(path)
        for name, tensor in header.items():
            start, end = tensor["data_offsets"]
            if match := IN_BLOCK.fullmatch(name):
                layer = int(match[1])
                self._blocks[layer, match[2] or ""][match[3]] = Extent(
                    path, data + start, end - start, name
                )
            if tensor["dtype"] not in ("F64", "F32", "F16", "BF16", "I64", "BOOL"):
                self._quantized.add((layer, match[2] or "") if match else None)

    def is_quantized_outside(self, layers: Collection[int]) -> bool:
        """Whether any tensor is quantized, other than in the blocks of these layers."""
        remote = {
            (layer, name)
            for layer, name in self._blocks
            if layer in layers and (not name or (layer, "") not in self._blocks)
        }
        return not self._quantized.issubset(remote)

    def blocks(self, layer: int) -> tuple[dict[str, Extent], dict[str, Extent]]:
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
        router = [block[name].sample() for name in ROUTERS if name in block]
        shared = [sample_expert(block, prefix) for prefix in SHARED] + [sample_expert(sibling, "")]
        return fnv1a(b"".join(router + routed + shared))
