"""Router logits, excluded experts and recordings, against plain transformers."""

import re
from pathlib import Path

import families
import moed
import numpy as np
import pytest
import torch
from daemons import ROOT, Daemon
from models import PROMPTS, assert_writes_alike, generate, load_plain, save_model
from safetensors.torch import load_file, save_file
from test_readme import save_tokenizer


def prune(folder, to, gone, **settings):
    """The model in plain transformers, with one expert taken out of every layer of its files."""
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if match := re.search(r"experts\.(\d+)", name):
            expert = int(match[1])
            if expert != gone:
                tensors[name.replace(match[0], f"experts.{expert - (expert > gone)}")] = tensor
        elif name.endswith((".gate.weight", "e_score_correction_bias")):
            tensors[name] = torch.cat([tensor[:gone], tensor[gone + 1 :]])
        else:
            tensors[name] = tensor
    to.mkdir()
    (to / "config.json").write_bytes((folder / "config.json").read_bytes())
    save_file(tensors, to / "model.safetensors")
    return load_plain(to, **settings)


@pytest.mark.parametrize(
    ("family", "settings", "count"),
    [
        ("mixtral", {}, "num_local_experts"),
        ("qwen3_moe", {"norm_topk_prob": False}, "num_experts"),
        ("deepseek_v3", families.V3 | {"n_group": 1, "topk_group": 1}, "n_routed_experts"),
    ],
)
def test_excluding_an_expert_is_removing_it(tmp_path, family, settings, count):
    plain = save_model(tmp_path, family, settings)
    pruned = prune(tmp_path, tmp_path / "pruned", 2, **{count: getattr(plain.config, count) - 1})
    assert not torch.allclose(generate(plain)[1], generate(pruned)[1], atol=1e-3)
    with Daemon(tmp_path) as daemon:
        exclusions = {layer: [2] for layer in daemon.client.model()["servable_layers"]}
        assert_writes_alike(moed.from_pretrained(tmp_path, daemon.url, exclude=exclusions), pruned)
        model = moed.from_pretrained(tmp_path, daemon.url)
        with moed.exclude(model, exclusions):
            assert_writes_alike(model, pruned)
        assert_writes_alike(model, plain)


def test_exclusions_nest_and_wrong_ones_change_nothing(folder, served):
    model = moed.from_pretrained(folder, served.url, exclude={0: [0]})

    def used():
        with moed.record(model, [0]) as recording:
            model(torch.arange(60)[None])
        return set(recording[0].experts.flatten().tolist())

    everyone = used() | {0}
    with moed.exclude(model, {0: torch.tensor([1])}), moed.exclude(model, {0: np.array([2])}):
        assert used() == everyone - {0, 1, 2}
    for wrong, text in ({0: [1], 1: [99]}, "not 99"), ({0: [1], 5: [1]}, "layer 5 does not run"):
        with pytest.raises(ValueError, match=text), moed.exclude(model, wrong):
            pass
    assert used() == everyone - {0}
    with moed.exclude(model, {0: everyone}), pytest.raises(moed.Error, match="as few as 0"):
        used()


def test_local_and_remote_routers_give_their_logits_in_order(folder, plain, served):
    expected = plain(PROMPTS, labels=PROMPTS, output_router_logits=True)
    for layers in [0], [1], [0, 1]:
        model = moed.from_pretrained(
            folder, served.url, layers=layers, experts_implementation="eager"
        )
        outputs = model(PROMPTS, labels=PROMPTS, output_router_logits=True)
        for name in "router_logits", "aux_loss", "loss":
            torch.testing.assert_close(outputs[name], expected[name])
        assert model(PROMPTS).router_logits is None


def test_a_recording_covers_every_step_and_then_stops(folder, plain, served):
    model = moed.from_pretrained(folder, served.url)
    with moed.record(model) as recording:
        tokens = generate(model, PROMPTS[:1])[0][:, :-1]
    model(PROMPTS)
    assert list(recording) == [0, 1]
    logits = plain(tokens, output_router_logits=True).router_logits
    for layer, record in recording.items():
        torch.testing.assert_close(record.logits, logits[layer])
        assert record.experts.tolist() == logits[layer].topk(record.experts.shape[1])[1].tolist()
        torch.testing.assert_close(
            record.outputs, plain.model.layers[layer].mlp(record.tokens[None])[0]
        )


def test_the_client_asks_for_both_across_slices(folder, plain):
    x = np.random.default_rng(0).normal(size=(2, 20, 32)).astype(np.float32)
    expected = x @ plain.model.layers[1].mlp.gate.weight.detach().numpy().T
    with Daemon(folder, "--max-queue-tokens=16") as daemon:
        for call in daemon.client.route, daemon.client.forward:
            result = call(1, x, exclude={0, 3}, logits=True)
            np.testing.assert_allclose(result.logits, expected, atol=1e-5)
            ranked = np.where(
                np.isin(range(expected.shape[2]), [0, 3]), np.inf, -expected
            ).argsort()
            assert result.experts.tolist() == ranked[..., : result.experts.shape[2]].tolist()
            assert call(1, x).logits is None


def test_the_manuals_page_runs(tmp_path, monkeypatch):
    code = "".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/routing.md").read_text(), re.S))
    name = re.search(r'name = "(.*)"', code)[1]
    monkeypatch.chdir(tmp_path)  # a folder of that name is found before the Hub is asked
    save_model(Path(name), "granitemoe", {})
    save_tokenizer(name, list(dict.fromkeys(re.search(r'text = "(.*)"', code)[1].split())))
    names = {}
    with Daemon(name) as daemon:
        exec(code.replace("http://127.0.0.1:8080", daemon.url), names)
    assert names["before"] != names["after"]
    torch.testing.assert_close(names["shares"].sum(1), names["record"].outputs)
