"""quarter_qwen3.py LIBGGML_BASE OUT: writes a GGUF for timing, with random weights.

It has a quarter of Qwen3-30B-A3B's layers and of its vocabulary. The experts' down projections and
the head are Q6_K, and the other matrices Q4_K. ggml's own library does the quantizing.
"""

import ctypes
import sys
from functools import cache
from math import prod
from typing import Any

import gguf
import numpy as np

D_MODEL, D_HIDDEN, EXPERTS, HEAD_WIDTH, LAYERS, VOCABULARY = 2048, 768, 128, 128, 12, 37984
QUERY_HEADS, KEY_HEADS = 32, 4
Q4_K, Q6_K = gguf.GGMLQuantizationType.Q4_K, gguf.GGMLQuantizationType.Q6_K

# Speed does not depend on the values, so every matrix repeats so many different rows.
DISTINCT_ROWS = 4099


@cache
def quantized_rows(kind: int, columns: int, deviation: float) -> Any:
    values = np.random.default_rng(columns).normal(0, deviation, (DISTINCT_ROWS, columns))
    floats = values.astype("f4")
    rows = np.empty(gguf.quant_shape_to_byte_shape(floats.shape, kind), "u1")
    extent = map(ctypes.c_int64, (0, DISTINCT_ROWS, columns))
    ctypes.CDLL(sys.argv[1]).ggml_quantize_chunk(kind, floats.ctypes, rows.ctypes, *extent, None)
    return rows


def add_matrix(writer: Any, name: str, kind: int, *shape: int, deviation: float = 0.01) -> None:
    rows = quantized_rows(kind, shape[-1], deviation)
    repeated = rows[np.arange(prod(shape[:-1])) % DISTINCT_ROWS].reshape(*shape[:-1], -1)
    writer.add_tensor(f"{name}.weight", repeated, raw_dtype=kind)


def add_layer(writer: Any, layer: int) -> None:
    prefix, queries, keys = f"blk.{layer}", QUERY_HEADS * HEAD_WIDTH, KEY_HEADS * HEAD_WIDTH
    for norm in "attn", "ffn", "attn_q", "attn_k":
        ones = np.ones(HEAD_WIDTH if "_" in norm else D_MODEL, "f4")
        writer.add_tensor(f"{prefix}.{norm}_norm.weight", ones)
    add_matrix(writer, f"{prefix}.attn_q", Q4_K, queries, D_MODEL)
    add_matrix(writer, f"{prefix}.attn_k", Q4_K, keys, D_MODEL)
    add_matrix(writer, f"{prefix}.attn_v", Q4_K, keys, D_MODEL)
    add_matrix(writer, f"{prefix}.attn_output", Q4_K, D_MODEL, queries)
    router = np.random.default_rng(layer).normal(0, 0.02, (EXPERTS, D_MODEL))
    writer.add_tensor(f"{prefix}.ffn_gate_inp.weight", router.astype("f4"))
    add_matrix(writer, f"{prefix}.ffn_gate_exps", Q4_K, EXPERTS, D_HIDDEN, D_MODEL)
    add_matrix(writer, f"{prefix}.ffn_up_exps", Q4_K, EXPERTS, D_HIDDEN, D_MODEL)
    add_matrix(writer, f"{prefix}.ffn_down_exps", Q6_K, EXPERTS, D_MODEL, D_HIDDEN)


def main() -> None:
    writer = gguf.GGUFWriter(sys.argv[2], "qwen3moe")
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(VOCABULARY)
    writer.add_context_length(40960)
    writer.add_block_count(LAYERS)
    writer.add_embedding_length(D_MODEL)
    writer.add_feed_forward_length(8 * D_HIDDEN)
    writer.add_head_count(QUERY_HEADS)
    writer.add_head_count_kv(KEY_HEADS)
    writer.add_key_length(HEAD_WIDTH)
    writer.add_value_length(HEAD_WIDTH)
    writer.add_rope_freq_base(1e6)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_expert_count(EXPERTS)
    writer.add_expert_used_count(8)
    writer.add_expert_feed_forward_length(D_HIDDEN)

    # Large embeddings keep the tokens apart in every layer, so they spread over all the experts.
    add_matrix(writer, "token_embd", Q4_K, VOCABULARY, D_MODEL, deviation=4)
    add_matrix(writer, "output", Q6_K, VOCABULARY, D_MODEL)
    writer.add_tensor("output_norm.weight", np.ones(D_MODEL, "f4"))
    for layer in range(LAYERS):
        add_layer(writer, layer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()


if __name__ == "__main__":
    main()
