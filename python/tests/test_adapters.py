"""An adapter is applied whole, or refused."""

import moed
import peft
import pytest
from daemons import Daemon
from models import assert_writes_alike, copy_model, load_plain, save_model

# Each has a family, and what its adapter changes besides attention.
KINDS = {
    "dense": ("llama", {"target_modules": ["q_proj", "up_proj"]}),
    "shared expert": ("qwen2_moe", {"target_modules": ["q_proj", "shared_expert_gate"]}),
    "routed experts": (
        "mixtral",
        {"target_modules": ["q_proj"], "target_parameters": ["down_proj"]},
    ),
    "router": ("qwen3_moe", {"target_modules": ["q_proj"], "modules_to_save": ["gate"]}),
}


def save_adapter(base, to, **targets):
    adapted = peft.get_peft_model(
        load_plain(base), peft.LoraConfig(init_lora_weights=False, **targets)
    )
    adapted.save_pretrained(to)
    return adapted.eval()


@pytest.mark.filterwarnings("ignore:target_parameters")
@pytest.mark.parametrize("kind", KINDS)
def test_refuses_an_adapter_on_remote_blocks(kind, tmp_path):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    family, targets = KINDS[kind]
    plain = save_model(base, family, {})
    save_adapter(base, adapter, **targets)
    refused = pytest.raises(moed.CheckpointMismatch, match=r"runs in moed, such as .*layers\.0\.")
    with Daemon(base) as daemon:
        model = moed.from_pretrained(base, daemon.url)
        with refused:
            model.load_adapter(str(adapter))
        assert_writes_alike(model, plain)
        with refused:
            peft.PeftModel.from_pretrained(moed.from_pretrained(base, daemon.url), adapter)
        with pytest.raises(ValueError, match="is an adapter"):
            moed.from_pretrained(adapter, daemon.url)
        with refused:
            moed.from_pretrained(copy_model(base, adapter), daemon.url)


def test_applies_an_adapter_on_what_stays_here(tmp_path):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    save_model(base, "llama", {})
    adapted = save_adapter(base, adapter, target_modules=r".*(v_proj|1\.mlp\.up_proj)")
    with Daemon(base) as daemon:
        model = moed.from_pretrained(base, daemon.url, layers=[0])
        assert_writes_alike(peft.PeftModel.from_pretrained(model, adapter), adapted)
        model = moed.from_pretrained(base, daemon.url, layers=[0])
        model.load_adapter(str(adapter))
        assert_writes_alike(model, adapted)
        beside = copy_model(base, adapter)
        assert_writes_alike(moed.from_pretrained(beside, daemon.url, layers=[0]), adapted)
