import os
import sys
from pathlib import Path

import pytest
from daemons import Daemon

# The tiny models of the fixtures' generator are the ones to generate with.
sys.path.append(str(Path(__file__).parents[2] / "tests/fixtures/generate"))
os.environ.pop("MOED_API_KEY", None)
pytest.register_assert_rewrite("models")


@pytest.fixture(scope="session")
def demo():
    with Daemon() as daemon:
        yield daemon
