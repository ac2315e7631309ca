"""What the package makes of a folder against what the daemon does, for every layout."""

import pytest
from daemons import FIXTURES, Daemon
from moed import agreement, configs, manifest
from moed.checkpoint import Checkpoint
from moed.files import Files
from moed.thin import write_thin

# These are not decoder-only models, or transformers cannot build them from their configs.
UNBUILDABLE = ("custom", "t5", "deepseek_v41", "step3p5", "qwen3_omni_moe", "deepseek_ocr2-fused")
FOLDERS = sorted(
    path.parent.name
    for path in FIXTURES.glob("*/config.json")
    if not path.parent.name.startswith(UNBUILDABLE)
)


@pytest.mark.parametrize("name", FOLDERS)
@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_a_daemon_agrees_with_its_own_folder(name, tmp_path):
    checkpoint = Checkpoint(Files(str(FIXTURES / name), {}).weight_files())
    base = configs.model_class(FIXTURES / name)
    config = base.config_class.from_pretrained(FIXTURES / name)
    with Daemon(FIXTURES / name) as daemon:
        layers = daemon.client.model()["layers"]
        top_ks = agreement.check(daemon.client, layers, base, config, config, checkpoint, True)
        assert top_ks == [layer["top_k"] for layer in layers]
        for layer in layers:
            assert checkpoint.fingerprint(layer["index"], layer["experts"]) == layer["fingerprint"]

        write_thin(str(FIXTURES / name), tmp_path)
        thin = Checkpoint([tmp_path / manifest.WEIGHTS])
        assert agreement.check(daemon.client, layers, base, config, config, thin, True) == top_ks
        left_out = manifest.read(tmp_path)
        for layer in layers:
            still_there = thin.fingerprint(layer["index"], layer["experts"]) == layer["fingerprint"]
            assert still_there == (layer is layers[0] and layer["experts"] == 1)
            assert left_out[layer["index"]] == manifest.Block(
                layer["experts"], layer["fingerprint"]
            )


def test_names_a_file_that_was_not_downloaded(tmp_path):
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match=r"model\.safetensors is not a safetensors file"):
        Checkpoint([tmp_path / "model.safetensors"])
