"""What is timed: the shape of a layer and the format of its weights.

Every engine runs a shape as a Mixtral block, so shared experts and biases are left out of all.
"""

import json
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray


class Shape(NamedTuple):
    d_model: int
    d_hidden: int
    experts: int
    top_k: int


class Format(NamedTuple):
    gate_up: str  # ggml's names for the types
    down: str
    bits: float
    moed_weights: str | None  # for --weights; None where moed needs a file in this format


SHAPES = {
    "qwen3-30b-a3b": Shape(2048, 768, 128, 8),
    "mixtral-8x7b": Shape(4096, 14336, 8, 2),
    "deepseek-v2-lite": Shape(2048, 1408, 64, 6),
    "gpt-oss-20b": Shape(2880, 2880, 32, 4),
    "granite-1b": Shape(1024, 512, 32, 8),
}

FORMATS = {
    "bf16": Format("bf16", "bf16", 16, "stored"),
    "q8": Format("q8_0", "q8_0", 8.5, "q8"),
    "q4": Format("q4_0", "q4_0", 4.5, "q4"),
    "mxfp4": Format("mxfp4", "mxfp4", 4.25, None),
    "q4_k_m": Format("q4_k", "q6_k", 5.2, None),
    "iq3_s/iq3_xxs": Format("iq3_s", "iq3_xxs", 3.31, None),
    "iq2_xs/iq3_xxs": Format("iq2_xs", "iq3_xxs", 2.56, None),
    "iq2_xxs/q2_k": Format("iq2_xxs", "q2_k", 2.25, None),
}

# The formats that moed's --weights gives, and that engines other than ggml's have too.
PLAIN_FORMATS = [name for name, chosen in FORMATS.items() if chosen.moed_weights]

# GGUF's low-bit types, and their bits for each weight.
LOW_BITS = {
    "iq4_nl": 4.5,
    "iq4_xs": 4.25,
    "iq3_xxs": 3.06,
    "iq3_s": 3.44,
    "iq2_xxs": 2.06,
    "iq2_xs": 2.31,
    "iq2_s": 2.56,
    "q2_k": 2.63,
    "q3_k": 3.44,
    "nvfp4": 4.5,
    "f8_e4m3": 8,
    "q2_0": 2.25,
}
FORMATS |= {name: Format(name, name, bits, None) for name, bits in LOW_BITS.items()}

# What llama-quantize uses instead of a type, where rows are not whole blocks of 256.
FALLBACKS = {name: "iq4_nl" for name in LOW_BITS if name.startswith("iq")}
FALLBACKS |= {"q2_k": "q4_0", "q3_k": "q4_0"}

# Where a block keeps its scales, and values that make random codes the size of trained weights.
SCALES: dict[str, tuple[int, NDArray[np.generic]]] = {
    "q8_0": (0, np.array([2.7e-4], np.float16)),
    "q4_0": (0, np.array([4e-3], np.float16)),
    "q4_1": (0, np.array([4e-3, -0.03], np.float16)),
    "q5_0": (0, np.array([2e-3], np.float16)),
    "q5_1": (0, np.array([2e-3, -0.031], np.float16)),
    "mxfp4": (0, np.array([120], np.uint8)),
    "q4_k": (0, np.array([1e-4, 7.5e-4], np.float16)),
    "q5_k": (0, np.array([5e-5, 7.75e-4], np.float16)),
    "q6_k": (208, np.array([1.5e-5], np.float16)),
    "iq4_nl": (0, np.array([3e-4], np.float16)),
    "iq4_xs": (0, np.array([1.6e-5], np.float16)),
    "iq3_xxs": (0, np.array([1.4e-4], np.float16)),
    "iq3_s": (0, np.array([1.4e-4], np.float16)),
    "iq2_xxs": (0, np.array([3.6e-4], np.float16)),
    "iq2_xs": (0, np.array([3.6e-4], np.float16)),
    "iq2_s": (0, np.array([3.6e-4], np.float16)),
    "q2_k": (80, np.array([1.5e-3, 2.25e-3], np.float16)),
    "q3_k": (108, np.array([4.6e-4], np.float16)),
    "nvfp4": (0, np.array([3, 4, 3, 4], np.uint8)),
    "q2_0": (0, np.array([0.016], np.float16)),
}


def is_known(type_name: str) -> bool:
    """Whether the gguf package has this type. Its releases lag behind llama.cpp."""
    return type_name.upper() in gguf.GGMLQuantizationType.__members__


class Workload(NamedTuple):
    shape_name: str  # a key of SHAPES, or such as 2048x768x128x8
    format_name: str

    @property
    def shape(self) -> Shape:
        return SHAPES.get(self.shape_name) or Shape(*map(int, self.shape_name.split("x")))

    @property
    def format(self) -> Format:
        chosen = FORMATS[self.format_name]
        if self.shape.d_hidden % 256:
            return chosen._replace(down=FALLBACKS.get(chosen.down, chosen.down))
        return chosen

    @property
    def bytes(self) -> float:
        d_model, d_hidden, experts, _ = self.shape
        return 3 * d_model * d_hidden * experts * self.format.bits / 8

    def write_model(self, folder: Path) -> list[str]:
        """Returns the arguments with which moed loads this workload."""
        if self.format.moed_weights:
            path = folder / "config.json"
            path.write_text(json.dumps(mixtral_config(self.shape)))
            return [str(path), "--random-weights", "--weights", self.format.moed_weights]
        path = folder / "layer.gguf"
        write_gguf(path, self.shape, self.format.gate_up, self.format.down)
        return [str(path)]


def mixtral_config(shape: Shape) -> dict[str, object]:
    return {
        "model_type": "mixtral",
        "num_hidden_layers": 1,
        "hidden_size": shape.d_model,
        "intermediate_size": shape.d_hidden,
        "num_local_experts": shape.experts,
        "num_experts_per_tok": shape.top_k,
    }


def float_bytes(type_name: str, values: NDArray[np.floating]) -> NDArray[np.uint8]:
    if type_name == "bf16":
        return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16).view(np.uint8)
    return values.astype({"f32": np.float32, "f16": np.float16}[type_name]).view(np.uint8)


def random_rows(type_name: str, rows: int, cols: int) -> NDArray[np.uint8]:
    """The bytes of a matrix in one of ggml's types."""
    random = np.random.default_rng(0)
    if type_name == "f8_e4m3":  # of either sign, and below 0.06
        return np.asarray(random.integers(0, 256, (rows, cols)) & 0x97, np.uint8)
    if type_name not in SCALES:
        return float_bytes(type_name, random.standard_normal((rows, cols), np.float32) * 0.02)
    values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name.upper()]]
    if cols % values:
        raise SystemExit(f"{type_name} needs widths that are multiples of {values}, not {cols}")
    blocks = random.integers(0, 256, (rows, cols // values, size), np.uint8)
    at, scales = SCALES[type_name]
    blocks[..., at : at + scales.nbytes] = scales.view(np.uint8)
    return blocks.reshape(rows, -1)


def write_gguf(path: Path, shape: Shape, gate_up: str, down: str, vocabulary: int = 0) -> None:
    d_model, d_hidden, experts, top_k = shape
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(1)
    writer.add_embedding_length(d_model)
    writer.add_feed_forward_length(d_hidden)
    writer.add_expert_count(experts)
    writer.add_expert_used_count(top_k)
    if vocabulary:
        writer.add_token_list([f"token{i}" for i in range(vocabulary)])
        writer.add_token_merges([f"token {i}" for i in range(vocabulary)])

    router = np.random.default_rng(0).normal(0, d_model**-0.5, (experts, d_model))
    as_trained = router.astype(np.float32).view(np.uint32) & 0xFFFF0000  # bf16, stored as F32
    writer.add_tensor("blk.0.ffn_gate_inp.weight", as_trained.view(np.float32))
    for name, type_name, rows, cols in (
        ("gate", gate_up, d_hidden, d_model),
        ("up", gate_up, d_hidden, d_model),
        ("down", down, d_model, d_hidden),
    ):
        writer.add_tensor(
            f"blk.0.ffn_{name}_exps.weight",
            random_rows(type_name, rows, cols)[None].repeat(experts, 0),
            raw_dtype=gguf.GGMLQuantizationType[type_name.upper()],
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
