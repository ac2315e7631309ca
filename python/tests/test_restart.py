"""A client whose daemon is replaced, by one with the same model or with another."""

import pickle

import moed
import numpy as np
import pytest
from daemons import Daemon, Proxy
from models import assert_writes_alike, copy_model, generate
from safetensors.torch import load_file, save_file

TOKENS = np.random.default_rng(0).standard_normal((3000, 32), np.float32)


def changed():
    return pytest.raises(moed.CheckpointMismatch, match="now serves other weights or settings")


@pytest.fixture(scope="module")
def tuned(folder, plain, tmp_path_factory):
    """Differs in the last weight of an expert in each layer, which no fingerprint covers."""
    tuned = copy_model(folder, tmp_path_factory.mktemp("tuned"))
    tensors = load_file(folder / "model.safetensors")
    for layer in (0, 1):
        tensors[f"model.layers.{layer}.block_sparse_moe.experts.5.w2.weight"][-1, -1] += 1
    save_file(tensors, tuned / "model.safetensors")
    return tuned


@pytest.mark.parametrize("verify", [True, False])
def test_a_model_keeps_to_its_weights(folder, plain, tuned, verify):
    with Daemon(folder) as first:
        model = moed.from_pretrained(folder, first.url, verify=verify)
    with Daemon(tuned, port=first.port), changed():
        generate(model)
    with Daemon(folder, "--weights=f32", port=first.port):
        assert_writes_alike(model, plain)


def test_a_client_can_load_the_new_model_while_the_old_one_raises(folder, plain, tuned):
    with Daemon(tuned) as first:
        old = moed.from_pretrained(tuned, first.client)
    with Daemon(folder, port=first.port):
        assert_writes_alike(moed.from_pretrained(folder, first.client), plain)
        with changed():
            generate(old)


def test_a_client_keeps_to_every_layer(folder, plain, tuned, tmp_path):
    with Daemon(folder) as first:
        client = first.client
        before = client.forward(0, TOKENS[0]).outputs
    for other in (tuned, copy_model(folder, tmp_path, hidden_act="gelu")):
        with Daemon(other, port=first.port) as second:
            for call in (client.forward, client.route, pickle.loads(pickle.dumps(client)).forward):
                for layer in (0, 1):
                    with changed() as raised:
                        call(layer, TOKENS[0])
                    assert raised.value.status == 412
            assert second.client.forward(0, TOKENS[0]).outputs.shape == (32,)
    with Daemon(folder, port=first.port):
        np.testing.assert_array_equal(client.forward(0, TOKENS[0]).outputs, before)


def test_a_split_batch_comes_from_one_model(folder, plain, tuned):
    with (
        Daemon(folder, "--max-queue-tokens=1000") as first,
        Daemon(tuned) as second,
        Proxy(lambda _: second if proxy.posts > 1 else first) as proxy,
        changed(),
    ):
        moed.Client(proxy.url).forward(0, TOKENS)
    assert proxy.posts == 2


def test_each_shard_is_held_to_its_own_layers(folder, plain, tuned):
    with (
        Daemon(folder, "--layers=0") as first,
        Daemon(folder, "--layers=1") as second,
        Proxy(lambda path: second if "/layers/1" in path else first) as proxy,
        moed.Client(proxy.url) as client,
    ):
        model = moed.from_pretrained(folder, client)
        before = [client.forward(layer, TOKENS[0]).outputs for layer in (0, 1)]
        second.kill()
        with Daemon(tuned, "--layers=1", port=second.port):
            np.testing.assert_array_equal(client.forward(0, TOKENS[0]).outputs, before[0])
            with changed():
                client.forward(1, TOKENS[0])
            with changed():
                generate(model)
