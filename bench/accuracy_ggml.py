"""Measures moed's arithmetic beside ggml's, on a quantized GGUF file.

    accuracy_ggml.py FILE.gguf states.npz BUILD/src/libggml.so

states.npz is what accuracy.py captured. The reference is float32 arithmetic on the file's own
weights, as the gguf package decodes them, and all take moed's routing. Blocks must be gated, with
no biases or shared experts.
"""

import argparse
import ctypes
import io
import json
import subprocess
from collections.abc import Callable
from ctypes import c_bool, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from accuracy import Array, fetch
from peers.daemon import serving

# From one matrix's stored rows, their type and some tokens, to the product.
Multiply = Callable[[Array, Any, Array], Array]

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "swiglu": lambda t: t / 2 * (1 + np.tanh(t / 2)),
    "geglu_tanh": lambda t: t / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (t + 0.044715 * t * t * t))),
}


class Handle(c_void_p):
    """ctypes would turn a plain pointer into an int."""


class InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class Ggml:
    def __init__(self, path: Path) -> None:
        self.lib = ctypes.CDLL(str(path.resolve()))
        for name in ("init", "new_tensor_2d", "get_data", "mul_mat", "new_graph"):
            getattr(self.lib, f"ggml_{name}").restype = Handle

    def tensor(self, context: Handle, rows: Array, kind: int, width: int) -> Any:
        tensor = self.lib.ggml_new_tensor_2d(context, kind, c_int64(width), c_int64(len(rows)))
        ctypes.memmove(self.lib.ggml_get_data(tensor), rows.tobytes(), rows.nbytes)
        return tensor

    def multiply(self, rows: Array, kind: Any, x: Array) -> Array:
        lib, y = self.lib, np.empty((len(x), len(rows)), np.float32)
        context = lib.ggml_init(InitParams(rows.nbytes + 2 * x.nbytes + y.nbytes + (8 << 20)))
        weights = self.tensor(context, rows, kind, x.shape[1])
        tokens = self.tensor(context, x, gguf.GGMLQuantizationType.F32, x.shape[1])
        product, graph = lib.ggml_mul_mat(context, weights, tokens), lib.ggml_new_graph(context)
        lib.ggml_build_forward_expand(graph, product)
        lib.ggml_graph_compute_with_ctx(context, graph, 1)
        ctypes.memmove(y.ctypes.data, lib.ggml_get_data(product), y.nbytes)
        lib.ggml_free(context)
        return y


def multiply_exactly(rows: Array, kind: Any, x: Array) -> Array:
    return np.asarray(x @ gguf.dequantize(rows, kind).T)


def blocks_in(path: str) -> list[list[Any]]:
    """Each block's gate, up and down, in the order in which moed numbers them."""
    tensors = {t.name.replace("_exps", ""): t for t in gguf.GGUFReader(path).tensors}
    return [
        [tensors[f"{stack}.{i}.ffn_{part}.weight"] for part in ("gate", "up", "down")]
        for stack in ("blk", "enc.blk", "dec.blk")
        for i in range(len(tensors))
        if f"{stack}.{i}.ffn_down.weight" in tensors
    ]


def run_block(block: list[Any], activation: str, x: Array, route: Any, multiply: Multiply) -> Array:
    def project(tensor: Any, expert: int, inputs: Array) -> Array:
        stack = tensor.data.reshape(-1, *tensor.data.shape[-2:])
        return multiply(stack[expert], tensor.tensor_type, inputs)

    (gate, up, down), y = block, np.zeros(x.shape)
    experts, weights = np.array(route["experts"]), np.array(route["weights"])
    for e in np.unique(experts):
        tokens, ranks = np.nonzero(experts == e)
        hidden = ACTIVATIONS[activation](project(gate, e, x[tokens])) * project(up, e, x[tokens])
        y[tokens] += project(down, e, hidden) * weights[tokens, ranks, None]
    return y


def layer_errors(args: argparse.Namespace, layer: Any, block: list[Any]) -> list[float]:
    """Of moed with --weights f32, of moed as stored, and of ggml."""
    index, body, results = layer["index"], io.BytesIO(), []
    x = np.load(args.states)[f"{index}.tokens"]
    np.save(body, x)
    serve = [args.moed, args.model, f"--layers={index}", f"--isa={args.isa}"]
    for weights in ("f32", "stored"):
        with serving(*serve, f"--weights={weights}") as port:
            route = json.loads(fetch(port, f"/v1/layers/{index}/route", body.getvalue()))
            reply = fetch(port, f"/v1/layers/{index}/forward", body.getvalue())
        results.append(np.load(io.BytesIO(reply)))
    results.append(run_block(block, layer["activation"], x, route, Ggml(args.library).multiply))
    exact = run_block(block, layer["activation"], x, route, multiply_exactly)
    return [float(np.linalg.norm(y - exact) / np.linalg.norm(exact)) for y in results]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="a GGUF file in one part")
    parser.add_argument("states", type=Path)
    parser.add_argument("library", type=Path, help="libggml.so, with its CPU backend linked in")
    parser.add_argument("--isa", default="auto")
    parser.add_argument("--moed", default="build/moed")
    args = parser.parse_args()

    report = subprocess.run([args.moed, "inspect", args.model, "--json"], stdout=subprocess.PIPE)
    if report.returncode:
        raise SystemExit(report.returncode)
    layers, blocks = json.loads(report.stdout)["layers"], blocks_in(args.model)
    if any(b["d_shared"] or b["bias"] or b["activation"] not in ACTIVATIONS for b in layers):
        raise SystemExit(f"{args.model}: its blocks are not plain {' or '.join(ACTIVATIONS)}")

    errors = [layer_errors(args, layer, blocks[layer["index"]]) for layer in layers]
    f32, moed, ggml = np.array(errors).T
    print("| moed | ggml | largest ratio in a layer | worst layer with --weights f32 |")
    print("|--:|--:|--:|--:|")
    medians = f"{np.median(moed):.4f} | {np.median(ggml):.4f}"
    print(f"| {medians} | {max(moed / ggml):.2f} | {max(f32):.1e} |")


if __name__ == "__main__":
    main()
