"""NVIDIA's own clients against /v2."""

import csv
import json
import os
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import tritonclient.http as triton
from daemons import FIXTURES, Daemon
from safetensors.numpy import load_file
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

EXPECTED = load_file(FIXTURES / "mixtral/expected.safetensors")
TOKENS = EXPECTED["tokens"]
OUTPUTS = ("outputs", "experts", "weights")


@pytest.fixture(scope="module")
def daemon():
    with Daemon(FIXTURES / "mixtral", "--weights=f32") as daemon:
        yield daemon


@pytest.fixture
def client(daemon):
    with triton.InferenceServerClient(f"127.0.0.1:{daemon.port}", concurrency=4) as client:
        yield client


def given(name, array, **options):
    tensor = triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
    return tensor.set_data_from_numpy(array, **options)


def assert_expected(result, names=OUTPUTS):
    assert [output["name"] for output in result.get_response()["outputs"]] == list(names)
    for name in names:
        np.testing.assert_allclose(
            result.as_numpy(name), EXPECTED[f"1.{name}"], atol=1e-4, strict=True
        )


def test_health_and_metadata(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("layer-1") and client.is_model_ready("layer-1", "1")
    assert not client.is_model_ready("layer-2") and not client.is_model_ready("layer-1", "2")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    assert [model["name"] for model in client.get_model_repository_index()] == [
        "layer-0",
        "layer-1",
    ]
    metadata = client.get_model_metadata("layer-1", "1")
    assert metadata["inputs"] == [{"name": "tokens", "datatype": "FP32", "shape": [-1, 20]}]
    assert [output["shape"] for output in metadata["outputs"]] == [[-1, 20], [-1, 2], [-1, 2]]
    config = client.get_model_config("layer-1")
    assert config["input"] == [{"name": "tokens", "data_type": "TYPE_FP32", "dims": [20]}]


def test_defaults(client):
    assert_expected(client.infer("layer-1", [given("tokens", TOKENS)]))


@pytest.mark.parametrize("binary_in", [False, True])
@pytest.mark.parametrize("binary_out", [(), ("weights",), OUTPUTS])
def test_json_and_binary_mix(client, binary_in, binary_out):
    names = OUTPUTS[::-1]
    result = client.infer(
        "layer-1",
        [given("tokens", TOKENS, binary_data=binary_in)],
        outputs=[triton.InferRequestedOutput(name, name in binary_out) for name in names],
        model_version="1",
        request_id='a "quoted" é',
    )
    assert_expected(result, names)
    assert result.get_response()["id"] == 'a "quoted" é'
    assert ["data" in result.get_output(name) for name in names] == [
        name not in binary_out for name in names
    ]


def test_routing_can_be_given(client):
    inputs = [
        given("weights", EXPECTED["1.weights"]),
        given("experts", EXPECTED["1.experts"].astype(np.int64), binary_data=False),
        given("tokens", TOKENS),
    ]
    assert_expected(client.infer("layer-1", inputs))
    inputs = [given("tokens", TOKENS), given("top_k", np.int32([1]))]
    assert client.infer("layer-1", inputs).as_numpy("experts").shape == (8, 1)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_tokens(client, daemon, dtype):
    x = TOKENS.astype(dtype)
    outputs = client.infer("layer-1", [given("tokens", x)]).as_numpy("outputs")
    np.testing.assert_array_equal(outputs, daemon.client.forward(1, x).outputs, strict=True)


def test_asynchronous_calls(client):
    calls = [client.async_infer("layer-1", [given("tokens", TOKENS)]) for _ in range(8)]
    for call in calls:
        assert_expected(call.get_result())


def test_errors_carry_the_message(client):
    with pytest.raises(InferenceServerException, match=r"400.*layer 1 takes \[\.\.\., 20\]"):
        client.infer("layer-1", [given("tokens", TOKENS[:, :7])])
    with pytest.raises(InferenceServerException, match=r"404.*try GET /v2/models/layer-0"):
        client.infer("mixtral", [given("tokens", TOKENS)])


@pytest.mark.parametrize(
    "options",
    [
        "--input-data zero",
        "--input-data tokens.json --async --input-tensor-format json --output-tensor-format json",
    ],
)
def test_perf_analyzer_completes(daemon, options, tmp_path):
    home = Path(os.environ["PERF_ANALYZER"])
    rows = [{"tokens": row} for row in TOKENS.tolist()]
    (tmp_path / "tokens.json").write_text(json.dumps({"data": rows}))
    arguments = f"-u 127.0.0.1:{daemon.port} -m layer-1 -b 4 --concurrency-range 2 {options}"
    subprocess.run(
        [home / "bin/perf_analyzer", *arguments.split(), "--request-count=50", "-f", "report.csv"],
        env={"LD_LIBRARY_PATH": str(home / "nvidia/cuda_runtime/lib")},
        cwd=tmp_path,
        check=True,
        timeout=60,
    )
    (report,) = csv.DictReader((tmp_path / "report.csv").read_text().splitlines())
    assert float(report["Inferences/Second"]) > 0
