"""A setting of the remote blocks is honoured or refused, wherever it is given."""

import families
import moed
import pytest
import tiny
import torch
import transformers
from daemons import FIXTURES, Daemon
from models import PROMPTS, assert_writes_alike, copy_model, edit_config, load_plain, save_model

WAYS = ("argument", "config", "folder")


def load(folder, daemon, way, settings, scratch):
    if way == "folder":
        return moed.from_pretrained(copy_model(folder, scratch, **settings), daemon.url)
    if way == "config":
        settings = {"config": transformers.AutoConfig.from_pretrained(folder, **settings)}
    return moed.from_pretrained(folder, daemon.url, **settings)


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepseek")
    save_model(folder, "deepseek_v3", families.V3)
    with Daemon(folder, "--weights=f32") as daemon:
        yield folder, daemon


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("top_k", [1, 5])
def test_honours_the_number_of_experts(deepseek, way, top_k, tmp_path):
    settings = {"num_experts_per_tok": top_k}
    assert_writes_alike(
        load(*deepseek, way, settings, tmp_path), load_plain(deepseek[0], **settings)
    )


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("key", "value", "named"),
    [
        ("norm_topk_prob", False, "norm_topk_prob"),
        ("routed_scaling_factor", 1.75, "scaling.factor"),
        ("topk_group", 1, "group"),
        ("hidden_act", "gelu", "hidden_act"),
        ("first_k_dense_replace", 2, "has 9 experts|cannot reach"),
        ("num_experts_per_tok", 7, "at most 6 experts"),
    ],
)
def test_refuses_what_a_request_cannot_carry(deepseek, way, key, value, named, tmp_path):
    with pytest.raises(moed.CheckpointMismatch, match=named):
        load(*deepseek, way, {key: value}, tmp_path)


def test_arguments_count_without_verify(deepseek):
    folder, daemon = deepseek
    model = moed.from_pretrained(folder, daemon.url, verify=False, num_experts_per_tok=1)
    assert_writes_alike(model, load_plain(folder, num_experts_per_tok=1))
    with pytest.raises(moed.CheckpointMismatch, match="norm_topk_prob=False cannot reach"):
        moed.from_pretrained(folder, daemon.url, verify=False, norm_topk_prob=False)


def edit_text_config(folder, **settings):
    config = tiny.read_json(folder / "config.json")
    config.get("text_config", config).update(settings)
    tiny.write_json(folder / "config.json", config)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"hidden_act": "gelu"}),
        ("phi3", {"hidden_act": "relu"}),
        ("granitemoeshared", {"hidden_act": "gelu"}),
        ("llama4", {"hidden_act": "gelu"}),
        ("qwen3_vl_moe", {"hidden_act": "gelu"}),
        ("nemotron_h", {"mlp_hidden_act": "relu"}),
        ("glm5_next", {"swiglu_limit": 7.0}),
        ("minimax_m3_vl", {"swiglu_alpha": 1.7}),
        ("phimoe", {"router_jitter_noise": 0.01}),
        ("afmoe", {"route_scale": 1.0}),
        ("hy_v3", {"router_scaling_factor": 1.0}),
        ("lfm2_moe", {"norm_topk_prob": True}),
        ("qwen3_vl_moe", {"norm_topk_prob": False}),
        ("qwen3_moe", {"norm_topk_prob": False}),
    ],
)
def test_finds_a_familys_own_setting_in_the_folder(family, settings, tmp_path):
    save_model(tmp_path, family, families.MOE.get(family, {}))
    with Daemon(tmp_path) as daemon:
        edit_text_config(tmp_path, **settings)
        with pytest.raises(
            moed.CheckpointMismatch, match=r"otherwise than transformers|routes with"
        ):
            moed.from_pretrained(tmp_path, daemon.url)


def test_honours_a_nested_setting(tmp_path):
    plain = save_model(tmp_path, "qwen3_vl_moe", {})
    options = {"text_config": {"num_experts_per_tok": 1}, "experts_implementation": "eager"}
    with Daemon(tmp_path) as daemon:
        model = moed.from_pretrained(tmp_path, daemon.url, **options)
        assert_writes_alike(model, type(plain).from_pretrained(tmp_path, **options))


@pytest.mark.parametrize("weights", ["bf16", "bf16-plain", "q8", "q4"])
def test_rounded_weights_are_not_taken_for_other_settings(folder, plain, weights):
    with Daemon(folder, f"--weights={weights}") as daemon:
        logits = moed.from_pretrained(folder, daemon.url)(PROMPTS[:1]).logits
    expected = plain(PROMPTS[:1]).logits
    assert (logits - expected).norm() < 0.5 * expected.norm()


def test_refuses_a_gguf_file(folder, served):
    with pytest.raises(ValueError, match=r"gguf_file=.* serve the GGUF"):
        moed.from_pretrained(folder, served.url, gguf_file=next(FIXTURES.glob("*/*.gguf")))


@pytest.mark.parametrize("way", ["argument", "config"])
def test_router_logits_may_be_on_in_the_config(folder, plain, served, tmp_path, way):
    model = load(folder, served, way, {"output_router_logits": True}, tmp_path)
    expected = plain(PROMPTS, output_router_logits=True).router_logits
    torch.testing.assert_close(model(PROMPTS).router_logits, expected)


def test_router_logits_left_on_by_training_are_turned_off(folder, plain, served, tmp_path):
    with pytest.warns(UserWarning, match="output_router_logits"):
        model = load(folder, served, "folder", {"output_router_logits": True}, tmp_path)
    assert_writes_alike(model, plain)


def test_says_that_it_runs_no_remote_code(folder, served, tmp_path):
    edit_config(copy_model(folder, tmp_path), auto_map={"AutoModelForCausalLM": "custom.Model"})
    with pytest.warns(UserWarning, match="not the repository's code"):
        moed.from_pretrained(tmp_path, served.url, trust_remote_code=True)
