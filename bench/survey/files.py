"""Checkpoints in every storage type, with random weights of a trained size.

All experts have the same bytes, so that writing is quick.
"""

import json
import struct
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from peers.workload import (
    LOW_BITS,
    SCALES,
    Shape,
    float_bytes,
    is_known,
    mixtral_config,
    random_rows,
    write_gguf,
)

FLOATS = ["f32", "f16", "bf16"]
QUANTIZATION = {  # one config for all: moed takes from it only the sizes of blocks and groups
    "weight_block_size": [128, 128],
    "config_groups": {str(size): {"weights": {"group_size": size}} for size in (32, 128)},
}


class Tensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    piece: NDArray[np.generic]  # its bytes are these, so many times over
    copies: int = 1


# Gives the tensors of a matrix of so many rows and columns, by the endings of their names. An
# ending follows ".weight", or takes its place if it begins with a dot.
Matrix = Callable[[int, int], dict[str, Tensor]]


def floats(type_name: str, rows: int, cols: int) -> dict[str, Tensor]:
    return {"": Tensor(type_name.upper(), (rows, cols), random_rows(type_name, rows, cols))}


def scales(type_name: str, typical: float, rows: int, cols: int) -> Tensor:
    values = typical * np.random.default_rng(0).uniform(0.7, 1.3, (rows, cols))
    return Tensor(type_name.upper(), (rows, cols), float_bytes(type_name, values))


def codes(dtype: str, rows: int, cols: int) -> Tensor:
    size = (rows, cols * 4 if dtype == "I32" else cols)
    return Tensor(dtype, (rows, cols), np.random.default_rng(0).integers(0, 256, size, np.uint8))


def fp8(per: str, rows: int, cols: int) -> dict[str, Tensor]:
    upper = random_rows("f16", rows, cols)[:, 1::2]  # a sign, 5 bits of exponent, 2 of fraction
    values = Tensor("F8_E4M3", (rows, cols), (upper & 0x80) | (upper & 0x3F) << 1)
    grid = {"block": (-(-rows // 128), -(-cols // 128)), "row": (rows, 1), "tensor": (1, 1)}[per]
    return {"": values, "_scale": scales("f32", 2**-8, *grid)}


def mxfp4(rows: int, cols: int) -> dict[str, Tensor]:
    exponents = np.full((rows, cols // 32), 120, np.uint8)
    return {
        "_packed": codes("U8", rows, cols // 2),
        "_scale": Tensor("U8", exponents.shape, exponents),
    }


def int4(group: int, zeros: bool, rows: int, cols: int) -> dict[str, Tensor]:
    groups = -(-cols // group)
    tensors = {
        "_packed": codes("I32", rows, cols // 8),
        "_scale": scales("bf16", 4e-3, rows, groups),
    }
    return tensors | ({"_zero_point": codes("I32", rows // 8, groups)} if zeros else {})


def mxfp8(rows: int, cols: int) -> dict[str, Tensor]:
    return {"": fp8("row", rows, cols)[""], "_scale": mxfp4(rows, cols)["_scale"]}


def nvfp4(rows: int, cols: int) -> dict[str, Tensor]:
    subscales = np.full((rows, cols // 16), 0x38, np.uint8)  # 1.0
    return {
        "": codes("U8", rows, cols // 2),
        "_scale": Tensor("F8_E4M3", subscales.shape, subscales),
        "_scale_2": scales("f32", 7e-3, 1, 1),
    }


def int8(rows: int, cols: int) -> dict[str, Tensor]:
    return {"": codes("I8", rows, cols), "_scale": scales("bf16", 2.7e-4, rows, 1)}


def gptq(bits: int, reordered: bool, rows: int, cols: int) -> dict[str, Tensor]:
    groups = np.arange(cols, dtype=np.int32) // 128
    if reordered:
        np.random.default_rng(0).shuffle(groups)
    return {
        ".qweight": codes("I32", cols * bits // 32, rows),
        ".qzeros": codes("I32", cols // 128, rows * bits // 32),
        ".scales": scales("f16", 0.05 / 2**bits, cols // 128, rows),
        ".g_idx": Tensor("I32", groups.shape, groups),
    }


def awq(rows: int, cols: int) -> dict[str, Tensor]:
    tensors = gptq(4, False, rows, cols)
    del tensors[".g_idx"]
    return tensors | {".qweight": codes("I32", cols, rows // 8)}


def write_safetensors(path: Path, tensors: dict[str, Tensor]) -> None:
    ends = [0, *accumulate(tensor.piece.nbytes * tensor.copies for tensor in tensors.values())]
    entries = {
        name: {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": ends[i : i + 2]}
        for i, (name, tensor) in enumerate(tensors.items())
    }
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        for tensor in tensors.values():
            file.writelines([tensor.piece.data] * tensor.copies)


def write_folder(
    folder: Path, config: dict[str, object], tensors: dict[str, Tensor], shards: int = 1
) -> Path:
    (folder / "config.json").write_text(json.dumps({"quantization_config": QUANTIZATION} | config))
    names = list(tensors)
    weight_map: dict[str, str] = {}
    for shard in range(shards):
        file = f"model-{shard + 1:05}-of-{shards:05}.safetensors"
        share = names[len(names) * shard // shards : len(names) * (shard + 1) // shards]
        write_safetensors(folder / file, {name: tensors[name] for name in share})
        weight_map |= dict.fromkeys(share, file)
    index = json.dumps({"weight_map": weight_map}, indent=2, sort_keys=True)
    (folder / "model.safetensors.index.json").write_text(index)
    return folder


def separate_tensors(matrix: Matrix, shape: Shape, layers: int) -> dict[str, Tensor]:
    """Each expert has its own tensors, as in most published models."""
    d_model, d_hidden, experts, _ = shape
    router, up = floats("bf16", experts, d_model)[""], matrix(d_hidden, d_model)
    matrices = {"gate_proj": up, "up_proj": up, "down_proj": matrix(d_model, d_hidden)}
    expert = {
        name + (ending if ending.startswith(".") else f".weight{ending}"): tensor
        for name, parts in matrices.items()
        for ending, tensor in parts.items()
    }
    return {f"model.layers.{layer}.mlp.gate.weight": router for layer in range(layers)} | {
        f"model.layers.{layer}.mlp.experts.{number}.{name}": tensor
        for layer in range(layers)
        for number in range(experts)
        for name, tensor in expert.items()
    }


def write_separate(
    matrix: Matrix, folder: Path, shape: Shape, layers: int = 1, shards: int = 1, **method: object
) -> Path:
    """method, if it is given, is the config's quantization_config."""
    config = mixtral_config(shape) | {"num_hidden_layers": layers}
    config |= {"quantization_config": method} if method else {}
    return write_folder(folder, config, separate_tensors(matrix, shape, layers), shards)


def write_gptq(bits: int, reordered: bool, folder: Path, shape: Shape) -> Path:
    matrix = partial(gptq, bits, reordered)
    return write_separate(matrix, folder, shape, quant_method="gptq", bits=bits, desc_act=reordered)


def write_stacked(matrix: Matrix, layout: str, folder: Path, shape: Shape) -> Path:
    """One tensor has every expert's gate and up, and another their downs.

    The layout is "fused", as transformers holds them; "transposed", as Qwen3-VL's are; or
    "interleaved", as gpt-oss's are, which brings its biases and activation too.
    """
    d_model, d_hidden, experts, _ = shape
    tensors = {"router.weight": floats("bf16", experts, d_model)[""]}
    for name, rows, cols in (
        ("gate_up_proj", 2 * d_hidden, d_model),
        ("down_proj", d_model, d_hidden),
    ):
        turned = layout != "fused" and matrix is not mxfp4  # packed codes never are
        parts = matrix(cols, rows) if turned else matrix(rows, cols)
        if layout == "interleaved":
            parts["_bias"] = floats("bf16", 1, rows)[""]
            tensors["router.bias"] = floats("bf16", 1, experts)[""]
        for ending, one in parts.items():
            tensors[f"experts.{name}{ending}"] = one._replace(
                shape=(experts, *one.shape), copies=experts
            )
    family = {"fused": "mixtral", "transposed": "qwen3_vl_moe", "interleaved": "gpt_oss"}[layout]
    config = mixtral_config(shape) | {"model_type": family, "moe_intermediate_size": d_hidden}
    return write_folder(folder, config, {f"model.layers.0.mlp.{k}": v for k, v in tensors.items()})


def write_gguf_in(type_name: str, folder: Path, shape: Shape) -> Path:
    write_gguf(folder / "layer.gguf", shape, type_name, type_name)
    return folder / "layer.gguf"


GGUF_TYPES = [name for name in SCALES | LOW_BITS if is_known(name)]
BF16 = partial(floats, "bf16")

# Each writes one layer into an empty folder, and returns the model's path.
STORAGES: dict[str, Callable[[Path, Shape], Path]] = {
    **{name: partial(write_separate, partial(floats, name)) for name in FLOATS},
    "bf16 fused": partial(write_stacked, BF16, "fused"),
    "bf16 transposed": partial(write_stacked, BF16, "transposed"),
    "bf16 interleaved": partial(write_stacked, BF16, "interleaved"),
    "fp8": partial(write_separate, partial(fp8, "block")),
    "fp8 by row": partial(write_separate, partial(fp8, "row")),
    "fp8 by tensor": partial(write_separate, partial(fp8, "tensor")),
    "fp8 transposed": partial(write_stacked, partial(fp8, "block"), "transposed"),
    "mxfp4": partial(write_separate, mxfp4),
    "mxfp4 interleaved": partial(write_stacked, mxfp4, "interleaved"),
    "int4": partial(write_separate, partial(int4, 32, False)),
    "int4 with zeros": partial(write_separate, partial(int4, 128, True)),
    "mxfp8": partial(write_separate, mxfp8),
    "nvfp4": partial(write_separate, nvfp4),
    "int8": partial(write_separate, int8),
    "awq": partial(write_separate, awq, quant_method="awq"),
    "gptq 4": partial(write_gptq, 4, False),
    "gptq 8": partial(write_gptq, 8, False),
    "gptq reordered": partial(write_gptq, 4, True),
    **{f"gguf {name}": partial(write_gguf_in, name) for name in [*FLOATS, *GGUF_TYPES]},
}
