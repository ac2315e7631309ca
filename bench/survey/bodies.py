"""Tokens in each body format, as its usual clients write them."""

import io
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import orjson
from numpy.typing import NDArray
from peers.workload import Shape

from .wire import message

Tokens = NDArray[np.float32]


class Form(NamedTuple):
    name: str
    write: Callable[[Tokens, str], bytes]  # a whole request to layer 0, for forward or route
    is_text: bool = False


def as_json(value: object) -> bytes:
    return bytes(orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY))


def json_request(dtype: str, x: Tokens, verb: str) -> bytes:
    return message(f"/v1/layers/0/{verb}", "", as_json({"tokens": x.astype(dtype)}))


def safetensors_request(dtype: str, x: Tokens, verb: str, **others: NDArray[Any]) -> bytes:
    """The other arrays are of int32 or float32."""
    tokens = x.view("u2")[:, 1::2] if dtype == "BF16" else x.astype(f"f{int(dtype[1:]) // 8}")
    entries, data = {}, b""
    for name, array in ({"tokens": tokens} | others).items():
        entries[name] = {
            "dtype": dtype if array is tokens else f"{array.dtype.kind.upper()}32",
            "shape": array.shape,
            "data_offsets": (len(data), len(data) + array.nbytes),
        }
        data += array.tobytes()
    header = as_json(entries)
    body = len(header).to_bytes(8, "little") + header + data
    return message(f"/v1/layers/0/{verb}", "Content-Type: application/x-safetensors\r\n", body)


def random_routing(shape: Shape, count: int, seed: int = 0) -> dict[str, NDArray[Any]]:
    """The experts and weights of so many tokens."""
    draws = np.random.default_rng(seed).random((count, shape.experts), np.float32)
    experts = draws.argsort()[:, : shape.top_k].astype(np.int32)
    return {"experts": experts, "weights": draws[:, : shape.top_k].copy()}


def npy_request(dtype: str, fortran: bool, x: Tokens, verb: str) -> bytes:
    file = io.BytesIO()
    np.save(file, x.astype(dtype, order="F" if fortran else "C"))
    return message(f"/v1/layers/0/{verb}", "", file.getvalue())


def infer_request(binary: bool, x: Tokens, verb: str) -> bytes:
    data = {"parameters": {"binary_data_size": x.nbytes}} if binary else {"data": x.ravel()}
    names = ["outputs"] * (verb == "forward") + ["experts", "weights"]
    text = as_json(
        {
            "inputs": [{"name": "tokens", "datatype": "FP32", "shape": x.shape, **data}],
            "outputs": [{"name": name, "parameters": {"binary_data": binary}} for name in names],
        }
    )
    header = f"Inference-Header-Content-Length: {len(text)}\r\n"
    return message("/v2/models/layer-0/infer", header, text + x.tobytes() if binary else text)


FORMS = {
    "JSON": [
        Form("9 digits", partial(json_request, "f4"), True),
        Form("17 digits", partial(json_request, "f8"), True),  # as from tolist()
    ],
    "safetensors": [
        Form(dtype, partial(safetensors_request, dtype)) for dtype in ("F32", "BF16", "F16", "F64")
    ],
    "npy": [
        Form("float32", partial(npy_request, "f4", False)),
        Form("float64", partial(npy_request, "f8", False)),
        Form("Fortran order", partial(npy_request, "f4", True)),
    ],
    "/v2": [
        Form("JSON", partial(infer_request, False), True),
        Form("binary", partial(infer_request, True)),
    ],
}
