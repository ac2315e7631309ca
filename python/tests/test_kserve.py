"""KServe's own client against /v2."""

import asyncio

import numpy as np
from daemons import FIXTURES, Daemon
from kserve import InferenceRESTClient, InferInput, InferRequest, RESTConfig
from safetensors.numpy import load_file


def test_finds_the_daemon_live_and_ready():
    expected = load_file(FIXTURES / "mixtral/expected.safetensors")
    tokens = InferInput("tokens", list(expected["tokens"].shape), "FP32")
    tokens.set_data_from_numpy(expected["tokens"])

    async def call(url):
        client = InferenceRESTClient(RESTConfig(protocol="v2"))
        assert await client.is_server_live(url) is True
        assert await client.is_server_ready(url) is True
        assert await client.is_model_ready(url, "layer-1")
        assert not await client.is_model_ready(url, "layer-2")
        reply = await client.infer(url, InferRequest("layer-1", [tokens]), model_name="layer-1")
        await client.close()
        return reply.get_output_by_name("outputs").as_numpy()

    with Daemon(FIXTURES / "mixtral", "--weights=f32") as daemon:
        np.testing.assert_allclose(asyncio.run(call(daemon.url)), expected["1.outputs"], atol=1e-4)
