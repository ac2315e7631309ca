"""Writes references.safetensors: random bits of each storage type, and their values.

Needs torch, transformers, compressed-tensors, and the gguf package of llama.cpp 1.0 or later.
Run it from anywhere.
"""

from pathlib import Path

import gguf
import numpy as np
import torch
from compressed_tensors.compressors import pack_to_int32
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

random = np.random.default_rng(1)
torch.manual_seed(1)
tensors = {}

# The entries in each type's grid, and the weights in an entry.
GRIDS = {
    "iq2_xxs": (256, 8),
    "iq2_xs": (512, 8),
    "iq2_s": (1024, 8),
    "iq3_xxs": (256, 4),
    "iq3_s": (512, 4),
}


def name_every_entry(name, blocks):
    """Overwrites the indexes in some blocks with every index of the type's grid, shuffled."""
    indexes = random.permutation(GRIDS[name][0]).reshape(len(blocks), -1)
    low, high = indexes % 256, indexes // 256
    if name == "iq2_xxs":
        blocks[:, 2:].reshape(-1, 8, 8)[..., :4] = low.reshape(-1, 8, 4)
    elif name == "iq2_xs":
        blocks[:, 2:66:2] = low
        blocks[:, 3:66:2] = blocks[:, 3:66:2] & 0xFE | high
    else:
        blocks[:, 2 : 2 + low.shape[1]] = low
    if name == "iq2_s":
        blocks[:, 66:74] = high.reshape(-1, 8, 4) @ 4 ** np.arange(4)
    elif name == "iq3_s":
        blocks[:, 66:74] = high.reshape(-1, 8, 8) @ 2 ** np.arange(8)


def add_gguf(name):
    """Rows of 512 weights: two rows, or as many as hold each entry of the type's grid once."""
    kind = gguf.GGMLQuantizationType[name.upper()]
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    rows = np.prod(GRIDS[name]) // 512 if name in GRIDS else 2
    blocks = np.empty((rows * 512 // weights, size), np.uint8)
    for block in blocks:
        while True:
            block[:] = random.integers(0, 256, size)
            with np.errstate(all="ignore"):
                sizes = abs(gguf.dequantize(block, kind))
            has_nan_scale = name == "nvfp4" and (block[:4] % 128 == 127).any()
            if (sizes < 1e30).all() and (sizes[sizes > 0] > 1e-30).all() and not has_nan_scale:
                break
    if name in GRIDS:
        name_every_entry(name, blocks)
    blocks = blocks.reshape(rows, -1)
    values = gguf.dequantize(blocks, kind)
    tensors[name] = torch.from_numpy(blocks)
    tensors[f"{name}.f32"] = torch.from_numpy(values)


def spread(scales, block, shape):
    whole = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return whole[: shape[0], : shape[1]].float()


def add_fp8():
    """Every finite code, in scale blocks of 3 x 64 of which the last are partial."""
    codes = torch.tensor([code for code in range(256) if code & 127 != 127] * 3, dtype=torch.uint8)
    codes = codes[: 7 * 100].reshape(7, 100).view(torch.float8_e4m3fn)
    scales = torch.rand(3, 2)
    tensors["fp8"] = codes
    tensors["fp8.scales"] = scales
    tensors["fp8.f32"] = codes.float() * spread(scales, (3, 64), codes.shape)
    tensors["fp8_narrow.f32"] = codes.float() * spread(scales, (3, 50), codes.shape)


def add_e2m1():
    blocks = torch.randint(0, 256, (1, 3, 2, 16), dtype=torch.uint8)
    scales = torch.randint(100, 140, (1, 3, 2), dtype=torch.uint8)
    values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    tensors["e2m1"] = blocks.reshape(3, 32)
    tensors["e2m1.scales"] = scales[0]
    tensors["e2m1.f32"] = values[0].T


def add_int4():
    """Eleven rows, so that the zero points take more than one word."""
    codes = torch.randint(-8, 8, (11, 64), dtype=torch.int8)
    zeros = torch.randint(-8, 8, (11, 2), dtype=torch.int8)
    scales = torch.rand(11, 2).bfloat16()
    each = spread(scales, (1, 32), codes.shape)
    tensors["int4"] = pack_to_int32(codes, 4)
    tensors["int4.zeros"] = pack_to_int32(zeros, 4, packed_dim=0)
    tensors["int4.scales"] = scales
    tensors["int4.f16_scales"] = scales.half()
    tensors["int4.f32"] = codes * each
    tensors["int4_zeros.f32"] = (codes - spread(zeros, (1, 32), codes.shape)) * each


def add_quantizer_errors():
    """Heavy-tailed rows of falling size, and the squared error that ggml's rounding leaves."""
    sizes = np.array([[1000], [1], [0.02], [0.0001]])
    weights = (random.standard_t(6, (4, 512)) * sizes).astype(np.float32)
    tensors["weights"] = torch.from_numpy(weights)
    for name in ("q8_0", "q4_0"):
        kind = gguf.GGMLQuantizationType[name.upper()]
        rounded = gguf.dequantize(gguf.quantize(weights, kind), kind)
        tensors[f"weights.{name}_error"] = torch.from_numpy(((rounded - weights) ** 2).sum(1))


add_fp8()
add_e2m1()
add_int4()
add_quantizer_errors()
for type_name in ("q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "q4_k", "q5_k", "q6_k", "mxfp4"):
    add_gguf(type_name)
for type_name in ("q2_0", "q2_k", "q3_k", "iq4_nl", "iq4_xs", "nvfp4", "f8_e4m3", *GRIDS):
    add_gguf(type_name)
save_file(
    {name: tensor.contiguous() for name, tensor in tensors.items()},
    Path(__file__).with_name("references.safetensors"),
)
