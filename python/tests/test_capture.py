"""moed-capture's states, replayed into the daemon, route as the model did in transformers."""

import json
import subprocess
import sys

import families
import moed
import pytest
import tiny
import torch
from daemons import MOED, Daemon
from models import VOCABULARY, save_model
from moed import capture
from safetensors.torch import load_file, save_file
from test_readme import save_tokenizer

IDS = torch.randint(2, VOCABULARY, [40], generator=torch.Generator().manual_seed(0))
TEXT = " ".join(f"word{i}" for i in IDS.tolist())


def run_load(daemon, file, *options):
    command = [MOED.with_name("moed-load"), daemon.url, "--input", file, "--json", *options]
    return json.loads(subprocess.check_output(command))


def run_command(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["moed-capture", *map(str, arguments)])
    capture.main()


@pytest.mark.parametrize("family", ["granitemoe", "gemma4-moe", "deepseek_v4", "nemotron_h"])
def test_replay_loads_the_experts_that_the_model_chose(family, tmp_path):
    plain = save_model(tmp_path, *(families.VARIANTS.get(family) or (family, families.MOE[family])))
    chosen = {}  # the ids that transformers hands to each layer's experts

    def note(index, arguments):
        chosen[index] = next(a for a in arguments if not a.is_floating_point()).flatten()

    for index, block in tiny.served_blocks(plain).items():
        for name, module in torch.nn.ModuleList(block.modules).named_modules():
            if type(module).__name__.endswith("Experts") and "shared" not in name:
                module.register_forward_pre_hook(lambda _, a, index=index: note(index, a))
    save_file(capture.capture(plain, IDS), tmp_path / "states")

    with Daemon(tmp_path, "--weights=f32") as daemon:
        for call in ("forward", "experts") if family != "nemotron_h" else ("forward",):
            options = ["--prefills=1", f"--prefill-tokens={len(IDS)}", f"--call={call}"]
            report = run_load(daemon, tmp_path / "states", *options, "--duration=0.3")
            counts = {row["index"]: torch.tensor(row["expert_tokens"]) for row in report["layers"]}
            assert chosen
            for index, experts in chosen.items():
                passes = counts[index].sum() // len(experts)
                assert passes > 0
                expected = experts.bincount(minlength=len(counts[index])) * passes
                assert counts[index].tolist() == expected.tolist()


def test_command_saves_the_same_states_with_remote_blocks(tmp_path, monkeypatch, capsys):
    plain = save_model(tmp_path, "mixtral", {})
    save_tokenizer(tmp_path, [])
    (tmp_path / "text").write_text(TEXT)
    arguments = tmp_path, tmp_path / "text"
    run_command(monkeypatch, *arguments, tmp_path / "local", "--tokens=30")
    assert f"30 tokens in each of {len(plain.model.layers)} layers" in capsys.readouterr().out
    with Daemon(tmp_path, "--weights=f32") as daemon:
        run_command(monkeypatch, *arguments, tmp_path / "remote", "--url", daemon.url)
        model = moed.from_pretrained(tmp_path, daemon.url)
        with moed.record(model) as recording:
            model(IDS[None])

    local, remote = load_file(tmp_path / "local"), load_file(tmp_path / "remote")
    assert remote["token_ids"].tolist() == IDS.tolist()
    for index, record in recording.items():
        assert torch.equal(remote[f"layers.{index}.tokens"], record.tokens)
    torch.testing.assert_close(local, {name: rows[:30] for name, rows in remote.items()})


def test_a_text_longer_than_the_context_runs_as_several_sequences(plain):
    context = plain.config.max_position_embeddings
    ids = IDS.repeat(3)
    whole, rest = capture.capture(plain, ids), capture.capture(plain, ids[context:])
    torch.testing.assert_close({name: rows[context:] for name, rows in whole.items()}, rest)


@pytest.mark.parametrize(
    ("text", "output", "message"),
    [
        (b"", "states", "text is empty"),
        (b"\xff", "states", "not text in UTF-8"),
        (b"word5", "missing/states", "cannot write a file at"),
    ],
)
def test_bad_arguments_get_one_line(text, output, message, folder, tmp_path, monkeypatch):
    (tmp_path / "text").write_bytes(text)
    with pytest.raises(SystemExit, match=message):
        run_command(monkeypatch, folder, tmp_path / "text", tmp_path / output)
