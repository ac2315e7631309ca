import pytest
from models import write_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model") / "model.gguf")


@pytest.fixture(scope="session")
def other_model(tmp_path_factory):
    """The same shapes with other weights."""
    return write_model(tmp_path_factory.mktemp("other") / "model.gguf", seed=1)
