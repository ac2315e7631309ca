"""Arrays to and from safetensors bodies. NumPy has no bfloat16, so that is held as uint16."""

import json
import math
import sys
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Tensors = dict[str, Array]
Shape = tuple[int, ...]

BF16 = np.dtype("<u2")
DTYPES: dict[str, np.dtype[Any]] = {
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "BF16": BF16,
    "I32": np.dtype("<i4"),
    "I64": np.dtype("<i8"),
}
NAMES = {dtype: name for name, dtype in DTYPES.items()}


def torch_of(value: Any) -> Any:
    """The torch module if value is its tensor, else None. It never imports torch."""
    torch = sys.modules.get("torch")
    return torch if torch and isinstance(value, torch.Tensor) else None


def as_floats(value: Any) -> Array:
    """Any array or tensor as a NumPy array of floats. 16-bit floats keep their type, and all other
    numbers become float32."""
    if torch := torch_of(value):
        if value.dtype is torch.bfloat16:
            return np.asarray(value.view(torch.uint16).numpy(force=True))
        value = value.numpy(force=True)
    array = np.asarray(value)
    if array.dtype.char in "fe" and array.dtype.isnative:
        return array
    if array.dtype.name == "bfloat16":  # of ml_dtypes and JAX
        return array.view(BF16)
    return array.astype(np.float32, casting="same_kind")


def as_integers(value: Any) -> Array:
    array = np.asarray(value.numpy(force=True) if torch_of(value) else value)
    return array.astype(np.int64, casting="same_kind")


def router_inputs(x: Any, token_ids: Any, router_tokens: Any) -> Tensors:
    """The tokens x, and whichever of the other two is not None. Each gets a row for each token."""
    inputs = {"tokens": as_floats(x)}
    if token_ids is not None:
        inputs["token_ids"] = as_integers(token_ids)
        if inputs["token_ids"].size == math.prod(inputs["tokens"].shape[:-1]):
            inputs["token_ids"] = inputs["token_ids"].reshape(*inputs["tokens"].shape[:-1], 1)
    if router_tokens is not None:
        inputs["router_tokens"] = as_floats(router_tokens)
    return inputs


def like(given: Any, array: Array) -> Any:
    """Converts array to a torch tensor on given's device if given is a tensor, and otherwise leaves
    it a NumPy array."""
    if torch := torch_of(given):
        tensor = torch.from_numpy(array)
        if array.dtype == BF16:
            tensor = tensor.view(torch.bfloat16)
        return tensor if given.is_cpu else tensor.to(given.device)
    return array.view(given.dtype) if array.dtype == BF16 else array


# A model sends the same few headers over and over, and gets the same few back.


@lru_cache(maxsize=256)
def write_header(*entries: tuple[str, np.dtype[Any], Shape]) -> tuple[bytes, int]:
    """The safetensors header for these names, types and shapes, and the size of the whole body."""
    header, offset = {}, 0
    for name, dtype, shape in entries:
        end = offset + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": NAMES[dtype], "shape": shape, "data_offsets": (offset, end)}
        offset = end
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text, 8 + len(text) + offset


@lru_cache(maxsize=256)
def read_header(text: bytes) -> list[tuple[str, Shape, np.dtype[Any], int]]:
    """Each tensor's name, shape, type and offset in the body, from a safetensors header's JSON."""
    return [
        (name, tuple(t["shape"]), DTYPES[t["dtype"]], 8 + len(text) + t["data_offsets"][0])
        for name, t in json.loads(text).items()
    ]


def encode(tensors: Tensors) -> tuple[list[Any], int]:
    """The buffers that make up a body, and its size. Contiguous arrays are not copied."""
    header, size = write_header(*[(name, t.dtype, t.shape) for name, t in tensors.items()])
    return [header, *[t.ravel().view(np.uint8) for t in tensors.values()]], size


def decode(body: bytearray) -> Tensors:
    """The tensors of a safetensors body. They share the body's memory."""
    entries = read_header(bytes(body[8 : 8 + int.from_bytes(body[:8], "little")]))
    return {name: np.ndarray(shape, dtype, body, at) for name, shape, dtype, at in entries}
