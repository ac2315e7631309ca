"""llama.cpp's own tiny model of each architecture gives the same logits with the plugin."""

import re
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from harness import MOED, run, serving
from models import edited
from programs import EVERYTHING, F32_TOLERANCE, LLAMA_BIN, logits, quantized

# One for each shape of block. True means that the block runs as one call, and False in products.
SUBSET = {
    "qwen3moe": True,  # a scale for each expert
    "gpt-oss": True,  # biases, and a clamped activation
    "deepseek2": True,  # gate and up in one tensor, a shared expert, a matrix for each head
    "llama4": True,  # the routing weights multiply the input
    "grok": True,  # GELU
    "mistral4": False,  # the hidden values are rescaled
    "kimi-k3": False,  # an activation that moed lacks, and experts of another width than the model
}


@cache
def all_files():
    """The names of the files that llama.cpp writes, and whether each has expert tensors."""
    with TemporaryDirectory() as folder:
        run(LLAMA_BIN / "test-llama-archs", "--out", folder)
        return {
            file.name: b"_exps." in file.read_bytes() for file in sorted(Path(folder).iterdir())
        }


def mixtures():
    if not EVERYTHING:
        return list(SUBSET)
    files = [name for name, has_experts in all_files().items() if has_experts]
    names = [name.removesuffix("-moe.gguf") for name in files if name.endswith("-moe.gguf")]
    return [name for name in names if name != "refact"]  # its graph never uses its experts


def dense_models():
    files = all_files() if EVERYTHING else ["qwen3-dense.gguf"]
    return [name.removesuffix("-dense.gguf") for name in files if name.endswith("-dense.gguf")]


def make_loud(name, values):
    """As written, the norms and scales are near 0, and the experts barely reach the logits."""
    if re.search(r"norm[^.]*\.weight|_exps\.scale", name):
        values += 1
    if name.endswith("exp_probs_b.bias") and len(values) == 3:  # ZAYA's third choice is no expert
        values[2] = -1


def silence_experts(name, values):
    if name.endswith("down_exps.weight"):
        values[...] = 0


@pytest.fixture(scope="module", params=mixtures())
def arch(request):
    return request.param


@pytest.fixture(scope="module")
def as_written(arch, tmp_path_factory):
    folder = tmp_path_factory.mktemp(arch)
    run(LLAMA_BIN / "test-llama-archs", "--arch", arch, "--seed", 1, "--out", folder)
    yield folder / f"{arch}-moe.gguf"
    run("rm", "-r", folder)


@pytest.fixture(scope="module")
def loud(as_written):
    return edited(as_written, as_written.with_name("loud.gguf"), make_loud)


def here_and_remotely(model, arch):
    with serving(MOED, model, "--threads", 1) as port:
        results = logits(model), logits(model, MOED_URL=f"127.0.0.1:{port}")
    for result in results:
        assert result.status == 0 and "left" not in result.log, result.log
        blocks, products = result.count("routed blocks"), result.count("routed products")
        assert blocks + products > 0
        if arch in SUBSET:
            assert (blocks > 0, products > 0) == (SUBSET[arch], not SUBSET[arch])
    assert "run at MOED_URL" in results[1].log
    return results


def test_as_written(arch, as_written):
    reference = logits(as_written, plugin=False)
    for result in here_and_remotely(as_written, arch):
        assert result.error(reference) < F32_TOLERANCE


def test_with_experts_that_matter(arch, loud):
    reference = logits(loud, plugin=False)
    silent = edited(loud, loud.with_name("silent.gguf"), silence_experts)
    assert logits(silent, plugin=False).error(reference) > 20 * F32_TOLERANCE
    for result in here_and_remotely(loud, arch):
        assert result.error(reference) < F32_TOLERANCE


def test_quantized(arch, loud):
    """Both engines round their inputs, so each is measured against the same weights in f32."""
    model = quantized(loud, "Q4_K_M", "--tensor-type", "ple_norm=f32")  # ggml needs that in f32
    exact = logits(quantized(model, "F32"), plugin=False)
    ggml_error = logits(model, plugin=False).error(exact)
    for result in here_and_remotely(model, arch):
        assert result.error(exact) < 1.5 * ggml_error


@pytest.mark.parametrize("name", dense_models())
def test_dense(name, tmp_path):
    run(LLAMA_BIN / "test-llama-archs", "--arch", name, "--seed", 1, "--out", tmp_path)
    model = tmp_path / f"{name}-dense.gguf"
    result = logits(model)
    assert result.error(logits(model, plugin=False)) < F32_TOLERANCE
    assert result.count("dense calls") > 0
