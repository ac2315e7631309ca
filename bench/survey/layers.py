"""The survey of layers in process, beside the limits that `moed bench` measures."""

import json
import os
from collections.abc import Iterator
from functools import partial
from operator import itemgetter
from pathlib import Path
from tempfile import TemporaryDirectory

from peers.engines import output_of
from peers.workload import Shape

from .case import Case, Row, Setup, batch_row
from .files import GGUF_TYPES, STORAGES

TOKENS = 1, 5, 37, 700
ROUNDS = 3

# One preset for each way to route, share or add biases.
FAMILIES = {
    "deepseek-v2-lite": "shared experts",
    "deepseek-v3": "grouped sigmoid router",
    "glm-4.5-air": "selection bias",
    "gpt-oss-20b": "biases and clamping",
    "granite-3.1-1b-a400m": "small experts",
    "granite-4.0-h-small": "wide shared expert",
    "llama-4-scout": "weights on the input",
    "olmoe-1b-7b": "plain softmax",
    "phi-3.5-moe": "sparsemixer",
    "qwen1.5-moe-a2.7b": "gated shared expert",
    "qwen3-next-80b-a3b": "512 experts",
}
# Blocks that have no preset. They have the widths of a released model, and fewer experts.
CONFIGS: dict[str, dict[str, object]] = {
    "routing by token id": {
        "model_type": "deepseek_v4",
        "hidden_size": 4096,
        "moe_intermediate_size": 2048,
        "n_routed_experts": 24,
    },
    "router with a norm": {
        "model_type": "gemma4",
        "hidden_size": 2816,
        "moe_intermediate_size": 704,
        "enable_moe_block": True,
        "num_experts": 64,
        "top_k_experts": 8,
    },
}
ACTIVATIONS = "swiglu", "geglu", "geglu_tanh", "reglu", "glu", "bilinear", "gelu", "relu"
# One storage type for each format in memory.
FORMATS = [
    *("f32", "f16", "bf16", "fp8", "mxfp4", "int4", "int4 with zeros"),
    *("mxfp8", "nvfp4", "int8", "gptq 4", "gptq reordered"),
    *(f"gguf {name}" for name in GGUF_TYPES),
]
LESSER_ISAS = "avx2", "avxvnni", "avx512"
OLMOE = Shape(2048, 1024, 64, 8)


def time_layer(
    setup: Setup, label: str, *arguments: object, tokens: tuple[int, ...] = TOKENS
) -> Iterator[Row]:
    """Each batch size has the median of some interleaved rounds."""
    sizes = ",".join(map(str, tokens * ROUNDS))
    options = "--tokens", sizes, "--seconds", setup.seconds / 2, "--json"
    os.sync()  # or writing the model back would take a core
    results = json.loads(output_of(setup.build / "moed", "bench", *arguments, *options))["results"]
    for i, size in enumerate(tokens):
        result = sorted(results[i :: len(tokens)], key=itemgetter("share"))[ROUNDS // 2]
        yield batch_row(label, size, result["ms"], result["limit_ms"], result["bound"])


def block(setup: Setup, shape: Shape, **keys: object) -> tuple[object, ...]:
    path = setup.scratch / "block.json"
    path.write_text(json.dumps(shape._asdict() | keys))
    return path, "--random-weights"


def family(preset: str, setup: Setup) -> Iterator[Row]:
    """In q4, where the work around the kernels weighs most."""
    return time_layer(setup, f"{preset} q4", f"preset:{preset}", "--weights", "q4")


def configured(config: dict[str, object], setup: Setup) -> Iterator[Row]:
    path = setup.scratch / "config.json"
    path.write_text(json.dumps(config | {"num_hidden_layers": 1}))
    return time_layer(setup, f"{config['model_type']} q4", path, "--random-weights", "--weights=q4")


def stored(storage: str, setup: Setup) -> Iterator[Row]:
    return time_layer(setup, "olmoe-1b-7b", STORAGES[storage](setup.scratch, OLMOE))


def capped(isa: str, setup: Setup) -> Iterator[Row]:
    for storage in "bf16", "fp8", "mxfp4", "gguf q4_k", "gguf q5_k", "gguf q6_k", "gguf q8_0":
        with TemporaryDirectory(dir=setup.scratch) as folder:
            model = STORAGES[storage](Path(folder), OLMOE)
            yield from time_layer(setup, storage, model, "--isa", isa)


def activations(setup: Setup) -> Iterator[Row]:
    for name in ACTIVATIONS:
        model = block(setup, Shape(1024, 512, 32, 8), activation=name)
        yield from time_layer(setup, f"{name} q4", *model, "--weights", "q4", tokens=(700,))


def odd_widths(setup: Setup) -> Iterator[Row]:
    for weights in "bf16", "q8":
        model = block(setup, Shape(2001, 1365, 24, 4))
        yield from time_layer(setup, f"2001 x 1365 {weights}", *model, "--weights", weights)


def hot_expert(setup: Setup) -> Iterator[Row]:
    for weights in "bf16", "q4":
        model = *block(setup, OLMOE._replace(top_k=1)), "--weights", weights, "--same-experts"
        yield from time_layer(setup, f"top-1 {weights}", *model, tokens=(5, 37, 700, 4000))


def dense(setup: Setup) -> Iterator[Row]:
    for weights in "bf16", "q8":
        model = block(setup, Shape(576, 1536, 1, 1))
        yield from time_layer(setup, f"576 x 1536 {weights}", *model, "--weights", weights)


CASES = [
    *(Case(f"Family: {trait}", partial(family, preset)) for preset, trait in FAMILIES.items()),
    *(Case(f"Family: {trait}", partial(configured, keys)) for trait, keys in CONFIGS.items()),
    *(Case(f"Kernel: {storage}", partial(stored, storage)) for storage in FORMATS),
    *(Case(f"--isa {isa}", partial(capped, isa)) for isa in LESSER_ISAS),
    Case("Activations", activations),
    Case("Odd widths", odd_widths),
    Case("One hot expert", hot_expert),
    Case("Dense block", dense),
]
