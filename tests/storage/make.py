"""Writes references.safetensors: random bits of each storage type, and their values.

Needs torch, transformers, gguf and compressed-tensors. Run it from anywhere.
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


def add_gguf(name):
    """Two rows of two blocks."""
    kind = gguf.GGMLQuantizationType[name.upper()]
    size = gguf.GGML_QUANT_SIZES[kind][1]
    while True:
        blocks = random.integers(0, 256, (2, 2 * size), dtype=np.uint8)
        with np.errstate(all="ignore"):
            values = gguf.dequantize(blocks, kind)
        if np.isfinite(values).all():
            break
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


for type_name in ("q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "q4_k", "q5_k", "q6_k", "mxfp4"):
    add_gguf(type_name)
add_fp8()
add_e2m1()
add_int4()
add_quantizer_errors()
save_file(
    {name: tensor.contiguous() for name, tensor in tensors.items()},
    Path(__file__).with_name("references.safetensors"),
)
