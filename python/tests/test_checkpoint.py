"""The fingerprint that the package takes of a folder against the daemon's, for every layout."""

import pytest
from daemons import FIXTURES, Daemon
from moed.checkpoint import Checkpoint

FOLDERS = sorted(
    path.parent.name
    for path in FIXTURES.glob("*/config.json")
    if not path.parent.name.startswith(("custom", "t5"))  # these are not decoder-only models
)


@pytest.mark.parametrize("name", FOLDERS)
def test_fingerprints_agree(name):
    checkpoint = Checkpoint(FIXTURES / name)
    with Daemon(FIXTURES / name) as daemon:
        for layer in daemon.client.model()["layers"]:
            assert checkpoint.fingerprint(layer["index"], layer["experts"]) == layer["fingerprint"]


def test_names_a_file_that_was_not_downloaded(tmp_path):
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match=r"model\.safetensors is not a safetensors file"):
        Checkpoint(tmp_path)
