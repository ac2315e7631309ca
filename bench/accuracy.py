"""Measures the daemon's error on a trained model, against transformers at float32.

    accuracy.py capture MODEL TEXT states.npz     runs transformers, and records each block
    accuracy.py compare MODEL states.npz          sends the same tokens to moed, over HTTP

For compare, MODEL may also be a GGUF file made from the captured model. capture needs torch and
transformers; compare needs only numpy.
"""

import argparse
import http.client
import io
import json
from contextlib import closing
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from peers.daemon import serving

Array = NDArray[Any]

BLOCK_NAMES = {"mlp", "block_sparse_moe", "feed_forward", "DenseReluDense"}


def widen_while_running(module: Any) -> None:
    """Computes in float32 while the rest of the model stays as small as it is stored."""
    stored = [(weight, weight.data) for weight in module.parameters(recurse=False)]

    def widen(*_: Any) -> None:
        for weight, data in stored:
            weight.data = data.float()

    def restore(*_: Any) -> None:
        for weight, data in stored:
            weight.data = data

    module.register_forward_pre_hook(widen)
    module.register_forward_hook(restore)


def record(block: Any, layer: int, states: dict[str, Array]) -> None:
    def keep(name: str, tensor: Any) -> None:
        states[f"{layer}.{name}"] = tensor.reshape(-1, tensor.shape[-1]).numpy().copy()

    block.register_forward_pre_hook(lambda _, inputs: keep("tokens", inputs[0]))
    block.register_forward_hook(
        lambda _, __, y: keep("outputs", y[0] if isinstance(y, tuple) else y)
    )
    if hasattr(block, "experts"):
        block.experts.register_forward_pre_hook(lambda _, inputs: keep("experts", inputs[1]))


def capture(args: argparse.Namespace) -> None:
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(args.model)
    kind = "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM"
    model = getattr(transformers, kind).from_pretrained(args.model)
    states: dict[str, Array] = {}
    for module in model.modules():
        widen_while_running(module)
    blocks = [m for name, m in model.named_modules() if name.rpartition(".")[2] in BLOCK_NAMES]
    for layer, block in enumerate(blocks):
        record(block, layer, states)

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    text = " ".join(args.text.read_text().split())
    ids = tokenizer(text, truncation=True, max_length=args.tokens, return_tensors="pt").input_ids
    with torch.no_grad():
        model(input_ids=ids, labels=ids)
    np.savez(args.states, allow_pickle=False, **states)


def fetch(port: int, path: str, body: bytes | None = None) -> bytes:
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST" if body else "GET", path, body)
        reply = connection.getresponse()
        if reply.status != 200:
            raise ConnectionError(f"{path}: {reply.status} {reply.read().decode()}")
        return reply.read()


@dataclass
class Result:
    error: float  # relative L2, over the tokens that route alike
    rerouted: int  # the other tokens


def measure(port: int, layer: int, states: Any) -> Result:
    body = io.BytesIO()
    np.save(body, states[f"{layer}.tokens"])
    outputs = np.load(io.BytesIO(fetch(port, f"/v1/layers/{layer}/forward", body.getvalue())))
    expected = states[f"{layer}.outputs"].astype(np.float64)

    alike = np.full(len(expected), True)
    if f"{layer}.experts" in states:
        experts = json.loads(fetch(port, f"/v1/layers/{layer}/route", body.getvalue()))["experts"]
        alike = (np.sort(experts) == np.sort(states[f"{layer}.experts"])).all(axis=1)
    error = np.linalg.norm((outputs - expected)[alike]) / np.linalg.norm(expected[alike])
    return Result(float(error), int((~alike).sum()))


def compare(args: argparse.Namespace) -> None:
    states = np.load(args.states)
    layers = args.layers or sorted({int(name.partition(".")[0]) for name in states})

    print("| weights | isa | median layer | worst layer | tokens routed otherwise |")
    print("|---|---|--:|--:|--:|")
    for weights, isa in product(args.weights, args.isa):
        serve = [args.moed, args.model, f"--weights={weights}", f"--isa={isa}"]
        results = []
        for layer in layers:  # one at a time, so that any model fits in memory
            with serving(*serve, f"--layers={layer}") as port:
                results.append(measure(port, layer, states))
        errors = [result.error for result in results]
        rerouted = sum(result.rerouted for result in results)
        row = f"| {weights} | {isa} | {np.median(errors):.2e} | {max(errors):.2e} | {rerouted} |"
        print(row, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)

    command = commands.add_parser("capture")
    command.set_defaults(run=capture)
    command.add_argument("model", help="a Hugging Face folder")
    command.add_argument("text", type=Path, help="a file of prose")
    command.add_argument("states", type=Path, help="the .npz file to write")
    command.add_argument("--tokens", type=int, default=512)

    command = commands.add_parser("compare")
    command.set_defaults(run=compare)
    command.add_argument("model", help="a Hugging Face folder or a GGUF file")
    command.add_argument("states", type=Path, help="what capture wrote")
    command.add_argument("--weights", nargs="+", default=["stored", "f32", "bf16", "q8", "q4"])
    command.add_argument("--isa", nargs="+", default=["auto"])
    command.add_argument("--layers", nargs="+", type=int, help="default: all")
    command.add_argument("--moed", default="build/moed")

    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
