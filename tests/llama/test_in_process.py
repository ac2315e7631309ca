import re
import subprocess

import pytest
from harness import run
from models import LAYERS, edited, write_lora
from programs import EVERYTHING, F32_TOLERANCE, LLAMA_BIN, PLUGIN, environment, logits, quantized

CALLS = 5  # the logits program decodes a prompt, and then four tokens


@pytest.fixture(scope="module")
def reference(model):
    return logits(model, plugin=False)


def test_takes_everything_and_says_so_once(model, reference):
    result = logits(model)
    assert result.error(reference) < F32_TOLERANCE
    assert re.findall("moed: took (.*), in", result.log) == ["6 expert tensors and 11 dense ones"]
    assert (result.count("routed blocks"), result.count("routed products")) == (LAYERS * CALLS, 0)
    assert result.count("dense calls") == 11 * CALLS


def test_experts_only(model, reference):
    result = logits(model, MOED_DENSE=0)
    assert result.error(reference) < F32_TOLERANCE
    assert (result.count("routed blocks"), result.count("dense calls")) == (LAYERS * CALLS, 0)


def test_numa_shares_change_no_logit(model):
    machine = {"HWLOC_SYNTHETIC": "pack:2 [numa(memory=1GiB)] core:2 pu:1"}
    shared, whole = logits(model, **machine), logits(model, MOED_NO_NUMA=1, **machine)
    assert "shared among 2 NUMA nodes" in shared.log and "NUMA" not in whole.log
    assert shared.logits.size and shared.logits.tobytes() == whole.logits.tobytes()


def test_leaves_what_does_not_fit(model, reference):
    result = logits(model, MOED_MAX_MIB=3)  # less than one block
    assert result.error(reference) < F32_TOLERANCE
    assert "to ggml for lack of memory" in result.log
    assert 2 < float(re.search(r"at most ([\d.]+) MiB", result.log)[1]) <= 3
    assert result.count("routed blocks") == 0 < result.count("routed products")


def test_leaves_an_unknown_type(model):
    mixed = quantized(model, "Q8_0", "--tensor-type", "ffn_gate_exps=tq2_0")
    result = logits(mixed)
    assert f"left {LAYERS} to ggml for their types: tq2_0" in result.log
    assert result.count("routed products") == 2 * LAYERS * CALLS
    assert result.error(logits(mixed, plugin=False)) < 0.1  # rounding changes a few tokens' routes


def test_leaves_a_tensor_that_it_cannot_pack(model, tmp_path):
    def spoil_the_last_expert(name, values):
        if name == "blk.1.ffn_down_exps.weight":
            values[-1, 0, 0] = float("inf")

    result = logits(edited(model, tmp_path / "inf.gguf", spoil_the_last_expert))
    assert re.search("leaving a tensor to ggml: .*blk.1.ffn_down_exps", result.log)
    assert result.status == 0 and result.count("routed products") == 2 * CALLS


def test_lora(model, reference, tmp_path):
    lora = write_lora(tmp_path / "lora.gguf")
    adapted, result = logits(model, lora, plugin=False), logits(model, lora)
    assert adapted.error(reference) > 0.01
    assert result.error(adapted) < F32_TOLERANCE
    assert (result.count("routed blocks"), result.count("routed products")) == (CALLS, 3 * CALLS)


@pytest.mark.parametrize("setting", [{"MOED_DENSE": "no"}, {"MOED_ISA": "mmx"}])
def test_a_wrong_setting_stops_the_start(model, setting):
    result = logits(model, **setting)
    assert re.match("moed: .*(MOED_DENSE|mmx)", result.log)
    assert result.status == 1 and result.logits.size == 0


OTHER_VERSION = 'const char *ggml_version(void) { return "0.9.4"; }'

# Only the backend that the plugin makes up for its check has no GUID, the first member.
OTHER_LAYOUT = """
#include <dlfcn.h>
void *ggml_backend_get_device(void **backend) {
    void *(*real)(void **) = dlsym(RTLD_NEXT, "ggml_backend_get_device");
    return *backend ? real(backend) : 0;
}
"""


@pytest.mark.parametrize(
    "source, says", [(OTHER_VERSION, "has 0.9.4"), (OTHER_LAYOUT, "has another revision")]
)
def test_declines_another_ggml(model, reference, tmp_path, source, says):
    """A preloaded library stands in for one of ggml's functions."""
    run(
        "cc", "-D_GNU_SOURCE", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "g.so", input=source
    )
    result = logits(model, LD_PRELOAD=tmp_path / "g.so")
    assert re.fullmatch(f"moed: not in use: .*{says}.*make llama-plugin.*\n", result.log)
    assert result.error(reference) == 0


def test_exports_only_its_entry_points():
    names = run("nm", "--dynamic", "--defined-only", "--just-symbols", PLUGIN).split()
    assert names == ["ggml_backend_init", "ggml_backend_score"]


@pytest.mark.parametrize("operation", ["MUL_MAT", "MUL_MAT_ID"])
def test_backend_ops(operation):
    command = [LLAMA_BIN / "test-backend-ops", "-b", "MOED", "-o", operation]
    if not EVERYTHING:  # ggml takes minutes to quantize large matrices, and to search codebooks
        command += ["-p", r"type_a=(?!iq[123])(?!.*n_mats=\d\d).*m=\d{1,3},n=\d{1,2},k=\d{1,3}\b"]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    passed, tried = map(int, re.search(r"(\d+)/(\d+) tests passed", done.stdout).groups())
    assert done.returncode == 0 and passed == tried > 100, done.stdout[-4000:]
