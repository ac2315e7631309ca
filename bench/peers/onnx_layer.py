"""A worker that runs ONNX Runtime's QMoE operator, on integer weights in blocks of 32."""

import numpy as np
import onnxruntime
import torch
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from .worker import Arguments, Layer, answer, one_expert

BLOCK = 32
BITS = {"q8_0": 8, "q4_0": 4}
INT8_ACTIVATIONS = 4  # the accuracy level of its fastest kernels


Tensors = dict[str, NDArray[np.generic]]


def draw_weights(arguments: Arguments, bits: int) -> tuple[Tensors, Layer]:
    """The operator's tensors, in which all experts are alike, and their reference."""
    d_model, d_hidden, experts = arguments[:3]
    random = np.random.default_rng(0)
    values = {}
    tensors: Tensors = {
        "router": random.normal(0, d_model**-0.5, (d_model, experts)).astype(np.float32)
    }
    for name, rows, cols in ("gate_up", 2 * d_hidden, d_model), ("down", d_model, d_hidden):
        spread = 2**bits / 6
        normal = random.standard_normal((1, rows, cols), np.float32) * spread
        codes = (normal + 2 ** (bits - 1)).round().clip(0, 2**bits - 1).astype(np.uint8)
        packed = codes if bits == 8 else codes[..., ::2] | codes[..., 1::2] << 4
        tensors[name] = np.broadcast_to(packed, (experts, *packed.shape[1:]))
        scale = np.float32(cols**-0.5 / spread)
        tensors[f"{name}_scales"] = np.broadcast_to(scale, (experts, rows, cols // BLOCK))
        values[name] = (torch.from_numpy(codes[0]).float() - 2 ** (bits - 1)) * float(scale)
    return tensors, one_expert(values["gate_up"][::2], values["gate_up"][1::2], values["down"])


def serialized_model(arguments: Arguments, bits: int, tensors: Tensors) -> bytes:
    router = helper.make_node("MatMul", ["x", "router"], ["logits"])
    experts = helper.make_node(
        "QMoE",
        ["x", "logits", "gate_up", "gate_up_scales", "", "down", "down_scales"],
        ["y"],
        domain="com.microsoft",
        k=arguments.top_k,
        normalize_routing_weights=1,
        activation_type="swiglu",
        swiglu_fusion=1,
        expert_weight_bits=bits,
        block_size=BLOCK,
        accuracy_level=INT8_ACTIVATIONS,
    )
    shape = ["tokens", arguments.d_model]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name in "xy")
    versions = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([router, experts], "layer", [x], [y])
    model = helper.make_model(graph, opset_imports=versions, ir_version=9)
    for name, values in tensors.items():
        model.graph.initializer.append(numpy_helper.from_array(values, name))
    return bytes(model.SerializeToString())


def load(arguments: Arguments) -> tuple[dict[str, Layer], Layer]:
    torch.set_num_threads(1)  # it only draws tokens, and a second team would spin
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = arguments.threads
    bits = BITS[arguments.weight_type]
    tensors, reference = draw_weights(arguments, bits)
    session = onnxruntime.InferenceSession(serialized_model(arguments, bits, tensors), options)
    return {"qmoe": lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])}, reference


if __name__ == "__main__":
    arguments = Arguments.parse()
    answer(*load(arguments), arguments, torch.float32)
