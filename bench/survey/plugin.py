"""The survey of the plugin, by llama-bench on a few whole layers in Q4_K.

The limit counts only the matrix products, attention's among them, and with a daemon a bare socket
for each layer's bytes. What ggml spends beyond that counts against the plugin.
"""

import json
import os
import subprocess
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import gguf
import numpy as np
from peers.daemon import serving
from peers.workload import Shape, random_rows

from .bodies import random_routing, safetensors_request
from .case import Case, Row, Setup, batch_row
from .layers import OLMOE
from .limits import Rates, measure_rates
from .loading import THREADS
from .wire import Wire

TYPE, VOCABULARY, HEAD_WIDTH = "q4_k", 1024, 128
TOKENS = 1, 5, 37, 120, 480
DECODED = 32  # single tokens in one repetition


class Model(NamedTuple):
    name: str
    shape: Shape
    key_width: int
    layers: int


MODELS = Model("Granite", Shape(1024, 512, 32, 8), 512, 12), Model("OLMoE", OLMOE, 2048, 4)


def write_model(path: Path, model: Model) -> None:
    (d_model, d_hidden, experts, top_k), random = model.shape, np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(VOCABULARY)
    writer.add_context_length(4096)
    writer.add_block_count(model.layers)
    writer.add_embedding_length(d_model)
    writer.add_feed_forward_length(d_hidden)
    writer.add_head_count(d_model // HEAD_WIDTH)
    writer.add_head_count_kv(model.key_width // HEAD_WIDTH)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_expert_count(experts)
    writer.add_expert_used_count(top_k)

    def add_matrix(name: str, rows: int, cols: int, *stack: int) -> None:
        matrix = random_rows(TYPE, rows, cols)
        kind = gguf.GGMLQuantizationType[TYPE.upper()]
        writer.add_tensor(f"{name}.weight", np.tile(matrix, (*stack, 1, 1)), raw_dtype=kind)

    def add_floats(name: str, mean: float, deviation: float, *shape: int) -> None:
        writer.add_tensor(f"{name}.weight", random.normal(mean, deviation, shape).astype("f4"))

    # Large embeddings keep the tokens apart in every layer, so they spread over all the experts.
    add_floats("token_embd", 0, 100, VOCABULARY, d_model)
    add_floats("output_norm", 1, 0, d_model)
    add_matrix("output", VOCABULARY, d_model)
    for layer in map("blk.{}".format, range(model.layers)):
        add_floats(f"{layer}.attn_norm", 1, 0, d_model)
        add_floats(f"{layer}.ffn_norm", 1, 0, d_model)
        add_floats(f"{layer}.ffn_gate_inp", 0, 0.02, experts, d_model)
        for name in "q", "k", "v", "output":
            rows = model.key_width if name in ("k", "v") else d_model
            add_matrix(f"{layer}.attn_{name}", rows, d_model)
        add_matrix(f"{layer}.ffn_gate_exps", d_hidden, d_model, experts)
        add_matrix(f"{layer}.ffn_up_exps", d_hidden, d_model, experts)
        add_matrix(f"{layer}.ffn_down_exps", d_model, d_hidden, experts)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    os.sync()  # or writing the file back would take a core


def limit_ms(model: Model, rates: Rates, f32: Rates, tokens: int) -> float:
    """In the last layer, llama.cpp runs the experts and the head for only the last token."""
    d_model, d_hidden, experts, top_k = model.shape
    attention = rates.product_ms(2 * d_model * (d_model + model.key_width), tokens)
    attention += 2 * tokens**2 * d_model / f32.operations  # each token's with the earlier ones
    block = partial(rates.product_ms, 3 * d_model * d_hidden, experts=experts, top_k=top_k)
    head = rates.product_ms(VOCABULARY * d_model, 1)
    return model.layers * attention + (model.layers - 1) * block(tokens) + block(1) + head


def measure_both_rates(setup: Setup) -> tuple[Rates, Rates]:
    return measure_rates(setup, TYPE), measure_rates(setup, "f32")


def time_batches(setup: Setup, path: Path, **variables: str) -> dict[int, float]:
    """The milliseconds for each of TOKENS."""
    sizes = "-p", ",".join(map(str, TOKENS[1:])), "-n", str(DECODED), "-r", "3"
    command = setup.llama_bin / "llama-bench", "-m", path, "-t", str(THREADS), "-o", "json", *sizes
    variables["GGML_BACKEND_PATH"] = str(setup.build.resolve() / "libggml-moed.so")
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    if done.returncode or "moed: took" not in done.stderr:
        raise SystemExit(f"llama-bench did not run with the plugin:\n{done.stderr}")
    return {
        row["n_prompt"] or 1: median(row["samples_ns"]) / 1e6 / (row["n_gen"] or 1)
        for row in json.loads(done.stdout)
    }


def socket_ms(wire: Wire, shape: Shape, tokens: int, seconds: float) -> float:
    """What one layer's request and reply cost with no server behind them."""
    x = np.zeros((tokens, shape.d_model), np.float32)
    request = safetensors_request("F32", x, "experts", **random_routing(shape, tokens))
    wire.exchange(request)
    return wire.bare_milliseconds(request, seconds / 4)


def in_process(setup: Setup) -> Iterator[Row]:
    path = setup.scratch / "model.gguf"
    for model in MODELS:
        write_model(path, model)
        times, rates = time_batches(setup, path), measure_both_rates(setup)
        for tokens, ms in times.items():
            yield batch_row(model.name, tokens, ms, limit_ms(model, *rates, tokens), "products")


def with_daemon(setup: Setup) -> Iterator[Row]:
    path = setup.scratch / "model.gguf"
    for model in MODELS:
        write_model(path, model)
        with serving(setup.build / "moed", str(path)) as port:
            times = time_batches(setup, path, MOED_URL=f"127.0.0.1:{port}")
            rates, wire = measure_both_rates(setup), Wire(port)
            for tokens, ms in times.items():
                limit = limit_ms(model, *rates, tokens)
                limit += (model.layers - 1) * socket_ms(wire, model.shape, tokens, setup.seconds)
                yield batch_row(model.name, tokens, ms, limit, "products, socket")


CASES = [Case("Plugin: in process", in_process), Case("Plugin: with a daemon", with_daemon)]
