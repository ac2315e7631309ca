"""Tiny whole models, and how two of them are compared."""

import shutil

import tiny
import torch
import transformers

torch.set_num_threads(1)
transformers.logging.disable_progress_bar()

VOCABULARY = 97
PROMPTS = torch.tensor([[5, 17, 60, 33, 8, 41], [0, 0, 0, 72, 9, 28]])

# The fixtures hold only feed-forward blocks. These make the rest of a model small and runnable.
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "head_dim": 16,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
    "tie_word_embeddings": False,
    "max_position_embeddings": 64,
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
    "index_head_dim": 32,
    "index_n_heads": 2,
    "linear_head_dim": 8,
    "linear_num_heads": 2,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "mamba_num_heads": 2,
    "mamba_head_dim": 8,
    "mamba_d_state": 4,
    "mamba_chunk_size": 8,
    "ssm_state_size": 4,
    "chunk_size": 8,
    "n_groups": 1,
}
VISION = {
    "depth": 1,
    "num_hidden_layers": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "num_attention_heads": 2,
    "out_hidden_size": 32,
    "vision_output_dim": 16,
    "projector_input_dim": 16,
    "projector_output_dim": 16,
    "projection_intermediate_size": 16,
    "deepstack_visual_indexes": [],
}
HYBRID = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
QWEN4 = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "qwen_sparse_attention"],
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 8,
    "indexer_compress_ratio": 2,
}
NEEDS = {
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "qwen3_next": HYBRID,
    "qwen3_5_moe": HYBRID,
    "qwen3_5_moe_text": HYBRID,
    "qwen4_exp": QWEN4,
    "qwen4_moe": QWEN4,
    "granitemoehybrid": HYBRID | {"mamba_d_head": 32},
    "glm4v_moe": {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}},
    "glm5_next": {
        "qk_rope_head_dim": 0,
        "layer_types": ["linear_attention", "deepseek_sparse_attention"],
    },
    "mimo_v2_flash": {"num_key_value_heads": 1, "head_dim": 24},
    "kimi_linear": HYBRID,
    "bailing_hybrid": HYBRID,
    "deepseek_v4": {"vocab_size": SIZES["vocab_size"]},
    "inkling2": {"unpadded_vocab_size": SIZES["vocab_size"]},
    "step3p7": {"sliding_window": 8},
    "mistral4": {"head_dim": 32, "max_position_embeddings": 1 << 20},
    "nemotron_h": {"hybrid_override_pattern": "ME*-", "num_hidden_layers": 4},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
}


def make_config(model_type, settings):
    text = tiny.default_config(model_type).get_text_config()
    text.allow_global_per_layer_attribute_access = True
    sizes = {key: size for key, size in SIZES.items() if hasattr(text, key)}
    config = tiny.make_config(model_type, sizes | settings | NEEDS.get(model_type, {}))
    vision = getattr(config, "vision_config", None)
    for key, size in VISION.items():
        if hasattr(vision, key):
            setattr(vision, key, size)
    if model_type == "step3p7":  # loading works this out again
        vision.intermediate_size = int(vision.hidden_size * vision.mlp_ratio)
    return config


def save_model(folder, model_type, settings, seed=0):
    """Its feed-forward weights are large enough to decide which tokens it writes."""
    torch.manual_seed(seed)
    config = make_config(model_type, settings)
    model = tiny.model_class(config).from_config(config, experts_implementation="eager").eval()
    for block in tiny.served_blocks(model).values():
        for module in block.modules:
            tiny.randomize(module, 0.2, torch.float32)
    model.save_pretrained(folder)
    return model


def edit_config(folder, **settings):
    path = folder / "config.json"
    tiny.write_json(path, tiny.read_json(path) | settings)


def copy_model(folder, to, **settings):
    """The same weights under a config with other settings."""
    edit_config(shutil.copytree(folder, to, dirs_exist_ok=True), **settings)
    return to


def load_plain(folder, **options):
    options["experts_implementation"] = "eager"  # the default needs wider experts
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def generate(model, prompts=PROMPTS):
    written = model.generate(
        prompts,
        attention_mask=(prompts != 0).long(),
        max_new_tokens=4,
        do_sample=False,
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return written.sequences, torch.stack(written.logits)


def assert_writes_alike(model, plain):
    for prompts in (PROMPTS[:1], PROMPTS):
        (tokens, logits), (plain_tokens, plain_logits) = (
            generate(m, prompts) for m in (model, plain)
        )
        assert tokens.tolist() == plain_tokens.tolist()
        assert (logits - plain_logits).norm() < 1e-4 * plain_logits.norm()
