"""A model with its experts in moed against the same model in plain transformers."""

import shutil

import families
import moed
import pytest
import tiny
import torch
from daemons import Daemon, Proxy
from models import PROMPTS, assert_writes_alike, edit_config, generate, save_model
from moed.thin import write_thin
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors


def count_weights(*modules):
    return sum(weight.numel() for module in modules for weight in module.parameters())


CASES = {name: (name, settings) for name, settings in families.MOE.items()} | {
    name: families.DENSE[name] for name in ("llama", "phi3", "granitemoehybrid-dense")
}
CASES |= families.VARIANTS


@pytest.mark.parametrize("family", CASES)
def test_family_writes_the_same_tokens(family, tmp_path):
    plain = save_model(tmp_path, *CASES[family])
    blocks = [m for block in tiny.served_blocks(plain).values() for m in block.modules]
    with Daemon(tmp_path, "--weights=f32") as daemon:
        model, report = moed.from_pretrained(tmp_path, daemon.url, output_loading_info=True)
        assert not any(report.values())
        assert type(model) is type(plain)
        assert count_weights(model) == count_weights(plain) - count_weights(*blocks)
        assert_writes_alike(model, plain)
        if family in families.MOE | families.VARIANTS:
            assert_routes_alike(model, plain)
        assert_thin_copy_agrees(tmp_path, daemon, model)


def assert_routes_alike(model, plain):
    ours, theirs = (m(PROMPTS, output_router_logits=True) for m in (model, plain))
    assert ours.keys() == theirs.keys()
    for our, their in zip(
        ours.get("router_logits", ()), theirs.get("router_logits", ()), strict=True
    ):
        torch.testing.assert_close(our, their.flatten(0, -2), rtol=1e-4, atol=1e-4)


def assert_thin_copy_agrees(folder, daemon, model):
    write_thin(str(folder), folder / "thin")
    thin, report = moed.from_pretrained(folder / "thin", daemon.url, output_loading_info=True)
    assert not any(report.values())
    assert torch.equal(generate(thin)[1], generate(model)[1])


def test_refuses_another_checkpoint(served, tmp_path):
    save_model(tmp_path, "mixtral", {}, seed=1)
    with pytest.raises(moed.CheckpointMismatch, match=r"layer 0 .* has other weights"):
        moed.from_pretrained(tmp_path, served.url)
    assert generate(moed.from_pretrained(tmp_path, served.url, verify=False))[0].shape == (2, 10)


def test_refuses_a_checkpoint_that_differs_in_one_expert(folder, served, tmp_path):
    shutil.copy(folder / "config.json", tmp_path)
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.1.block_sparse_moe.experts.5.w2.weight"] *= 1.01
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(moed.CheckpointMismatch, match="layer 1 "):
        moed.from_pretrained(tmp_path, served.url)


def test_refuses_random_weights(folder, plain):
    with (
        Daemon(folder, "--random-weights") as daemon,
        pytest.raises(moed.CheckpointMismatch, match="random weights"),
    ):
        moed.from_pretrained(folder, daemon.url)


def test_finds_a_model_in_the_hub_cache(plain, served, tmp_path):
    repository, commit = tmp_path / "models--someone--tiny", "0" * 40
    plain.save_pretrained(repository / "snapshots" / commit, max_shard_size="20KB")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    options = {"cache_dir": tmp_path, "local_files_only": True}
    model = moed.from_pretrained("someone/tiny", served.client, **options)
    assert model.name_or_path == "someone/tiny"
    assert_writes_alike(model, plain)


def test_passes_options_to_transformers(folder, plain, served):
    options = {"dtype": "bfloat16", "device_map": "cpu", "attn_implementation": "eager"}
    model = moed.from_pretrained(folder, served.url, rms_norm_eps=2e-5, **options)
    assert (model.config._attn_implementation, model.config.rms_norm_eps) == ("eager", 2e-5)
    logits, expected = model(PROMPTS[:1]).logits, plain(PROMPTS[:1]).logits
    assert logits.dtype == torch.bfloat16
    assert (logits - expected).norm() < 0.1 * expected.norm()


def test_layers_that_are_not_served_stay_here(folder, plain, served):
    eager = {"experts_implementation": "eager"}  # the default needs wider experts
    with Daemon(folder, "--layers=1") as daemon:
        with pytest.warns(UserWarning, match=r"does not serve layers \[0\]"):
            model = moed.from_pretrained(folder, daemon.url, **eager)
        assert_writes_alike(model, plain)
        with pytest.raises(moed.Error, match="no layer 0"):
            moed.from_pretrained(folder, daemon.url, layers=[0, 1])
    model = moed.from_pretrained(folder, served.url, layers=[0], **eager)
    assert [count_weights(layer.mlp) > 0 for layer in model.model.layers] == [False, True]
    assert_writes_alike(model, plain)


def test_shards_behind_a_proxy(folder, plain):
    with (
        Daemon(folder, "--layers=0") as first,
        Daemon(folder, "--layers=1") as second,
        Proxy(lambda path: second if "/layers/1" in path else first) as proxy,
        moed.Client(proxy.url, retry_seconds=0) as client,
    ):
        model = moed.from_pretrained(folder, client)
        assert not any(count_weights(layer.mlp) for layer in model.model.layers)
        assert_writes_alike(model, plain)
        second.kill()
        with pytest.raises(moed.Unavailable, match="the shard is down"):
            generate(model)
        with pytest.raises(moed.Unavailable, match="the shard is down"):
            moed.from_pretrained(folder, client)


def test_kimi_k2_which_transformers_does_not_register(tmp_path):
    plain = save_model(tmp_path, "deepseek_v3", families.V3)
    edit_config(tmp_path, model_type="kimi_k2")
    with Daemon(tmp_path) as daemon:
        assert_writes_alike(moed.from_pretrained(tmp_path, daemon.url), plain)


def test_kimi_k25_as_published(tmp_path):
    plain = save_model(tmp_path, "kimi_k25", families.V3)
    text = plain.config.text_config.to_dict() | {"model_type": "kimi_k2"}
    text["architectures"] = ["DeepseekV3ForCausalLM"]
    edit_config(tmp_path, architectures=["KimiK25ForConditionalGeneration"], text_config=text)
    with Daemon(tmp_path) as daemon:
        assert_writes_alike(moed.from_pretrained(tmp_path, daemon.url), plain)


def test_mxfp4_needs_no_kernels_here(tmp_path):
    plain = save_model(tmp_path, "gpt_oss", {"intermediate_size": 32})
    tensors = load_file(tmp_path / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, _, rows = tensors.pop(name).shape
        blocks = torch.randint(256, (experts, rows, 1, 16), dtype=torch.uint8)
        scales = torch.randint(122, 124, (experts, rows, 1), dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        plain.get_parameter(name).data = convert_moe_packed_tensors(blocks, scales).float()
    save_file(tensors, tmp_path / "model.safetensors")
    edit_config(tmp_path, quantization_config={"quant_method": "mxfp4"})
    with Daemon(tmp_path, "--weights=f32") as daemon:
        model = moed.from_pretrained(tmp_path, daemon.url)
        assert not hasattr(model.config, "quantization_config")
        assert_thin_copy_agrees(tmp_path, daemon, model)
        assert_writes_alike(model, plain)


def test_fp8_attention_keeps_its_scales(tmp_path):
    plain = save_model(tmp_path, "qwen3_moe", {"moe_intermediate_size": 32})
    tensors = load_file(tmp_path / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        codes = (tensors[name] * 64).to(torch.float8_e4m3fn)
        tensors |= {name: codes, f"{name}_scale_inv": torch.full((1, 1), 1 / 64)}
    for name, weight in plain.named_parameters():
        if "_proj" in name:
            weight.data = (weight.data * 64).to(torch.float8_e4m3fn).float() / 64
    save_file(tensors, tmp_path / "model.safetensors")
    fp8 = {"quant_method": "fp8", "weight_block_size": [32, 32], "dequantize": True}
    edit_config(tmp_path, quantization_config=fp8)
    with Daemon(tmp_path, "--weights=f32") as daemon:
        model = moed.from_pretrained(tmp_path, daemon.url)
        assert_writes_alike(model, plain)
        assert_thin_copy_agrees(tmp_path, daemon, model)


def test_names_a_folder_that_is_not_there(served, tmp_path):
    with pytest.raises(NotADirectoryError, match="absent is not a Hugging Face folder"):
        moed.from_pretrained(tmp_path / "absent", served.url)


def test_refuses_to_train(folder, served):
    loss = moed.from_pretrained(folder, served.url)(PROMPTS, labels=PROMPTS).loss
    with pytest.raises(moed.Error, match="gradients cannot pass"):
        loss.backward()
