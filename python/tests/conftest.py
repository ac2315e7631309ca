import os
import sys
from pathlib import Path

import pytest
from daemons import Daemon, free_port

# The tiny models of the fixtures' generator are the ones to generate with.
sys.path.append(str(Path(__file__).parents[2] / "tests/fixtures/generate"))
os.environ.pop("MOED_API_KEY", None)
# huggingface_hub reads these when it is imported. test_hub.py puts its mock at that address.
os.environ |= {
    "HF_ENDPOINT": f"http://127.0.0.1:{free_port()}",
    "HF_HUB_OFFLINE": "0",
    "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
}
pytest.register_assert_rewrite("models")


@pytest.fixture(scope="session")
def demo():
    with Daemon() as daemon:
        yield daemon


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("mixtral")


@pytest.fixture(scope="session")
def plain(folder):
    from models import save_model  # it needs the path above

    return save_model(folder, "mixtral", {})


@pytest.fixture(scope="session")
def served(folder, plain):
    with Daemon(folder) as daemon:
        yield daemon
