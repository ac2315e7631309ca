"""Writes small GGUF files with seeded random weights."""

import shutil

import gguf
import numpy as np

D_MODEL, D_HIDDEN, EXPERTS, TOP_K, LAYERS = 256, 96, 12, 3, 2
TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]


def save(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def add_vocabulary(writer):
    kinds = gguf.TokenType
    writer.add_tokenizer_model("llama")
    writer.add_token_list(TOKENS)
    writer.add_token_scores([0.0] * len(TOKENS))
    writer.add_token_types([kinds.UNKNOWN, kinds.CONTROL, kinds.CONTROL] + [kinds.BYTE] * 256)
    writer.add_chat_template("{% for message in messages %}{{ message.content }}{% endfor %}")


def write_model(path, seed=0):
    """A Qwen3 mixture in f32 whose experts decide its logits, and which writes only letters."""
    rng = np.random.default_rng(seed)
    writer = gguf.GGUFWriter(path, "qwen3moe")

    def draw(*shape):
        return rng.normal(0, shape[-1] ** -0.5, shape).astype("f4")

    writer.add_block_count(LAYERS)
    writer.add_context_length(4096)
    writer.add_embedding_length(D_MODEL)
    writer.add_feed_forward_length(D_HIDDEN)
    writer.add_head_count(4)
    writer.add_head_count_kv(4)
    writer.add_expert_count(EXPERTS)
    writer.add_expert_used_count(TOP_K)
    writer.add_expert_feed_forward_length(D_HIDDEN)
    writer.add_layer_norm_rms_eps(1e-6)
    add_vocabulary(writer)

    letters = np.array([[token >= "<0x61>" and token <= "<0x7A>"] for token in TOKENS])
    tensors = {
        "token_embd": draw(len(TOKENS), D_MODEL),
        "output_norm": np.ones(D_MODEL, "f4"),
        "output": draw(len(TOKENS), D_MODEL) * letters,
    }
    for layer in range(LAYERS):
        block = {name: np.ones(D_MODEL, "f4") for name in ("attn_norm", "ffn_norm")}
        block |= {name: np.ones(D_MODEL // 4, "f4") for name in ("attn_q_norm", "attn_k_norm")}
        block |= {f"attn_{name}": draw(D_MODEL, D_MODEL) for name in ("q", "k", "v", "output")}
        block |= {f"ffn_{name}_exps": draw(EXPERTS, D_HIDDEN, D_MODEL) for name in ("gate", "up")}
        block["ffn_down_exps"] = draw(EXPERTS, D_MODEL, D_HIDDEN)
        block["ffn_gate_inp"] = draw(EXPERTS, D_MODEL)
        tensors |= {f"blk.{layer}.{name}": values for name, values in block.items()}
    for name, values in tensors.items():
        writer.add_tensor(f"{name}.weight", values)
    save(writer)
    return path


def write_lora(path):
    """An adapter for write_model's file, on an expert projection and on a dense one."""
    rng, rank = np.random.default_rng(2), 4
    writer = gguf.GGUFWriter(path, "qwen3moe")
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, rank)
    for name, count, rows in ("ffn_up_exps", [EXPERTS], D_HIDDEN), ("attn_v", [], D_MODEL):
        for half, shape in ("a", [rank, D_MODEL]), ("b", [rows, rank]):
            values = rng.normal(0, 0.1, count + shape).astype("f4")
            writer.add_tensor(f"blk.0.{name}.weight.lora_{half}", values)
    save(writer)
    return path


def edited(source, path, edit):
    """A copy of a file, after edit(name, values) has seen each tensor and perhaps changed it."""
    shutil.copy(source, path)
    reader = gguf.GGUFReader(path, "r+")
    for tensor in reader.tensors:
        edit(tensor.name, tensor.data)
    reader.data.flush()
    return path
