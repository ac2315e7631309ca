"""torch's threads sleep during a call only if that can help, and can be done."""

import socket
from types import SimpleNamespace

import moed
import pytest
import torch
from models import assert_writes_alike
from moed import parking, remote, transport
from moed.connection import is_same_machine


def test_parked_threads_go_back_to_work():
    runtime = parking.find_runtime()
    torch.set_num_threads(3)
    try:
        for _ in range(20):
            with pytest.raises(KeyboardInterrupt), parking.parked(True):
                assert runtime.omp_get_num_threads() == 3
                raise KeyboardInterrupt
            assert not runtime.omp_in_parallel()
            assert torch.ones(1 << 18).sum() == 1 << 18
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        ("127.0.0.1", "127.0.0.2", True),
        ("::1", "::1", True),
        ("192.0.2.1", "192.0.2.1", True),
        ("192.0.2.1", "192.0.2.2", False),
        ("2001:db8::1", "2001:db8::2", False),
    ],
)
def test_a_peer_is_local_by_loopback_or_our_own_address(ours, theirs, expected):
    family = socket.AF_INET6 if ":" in ours else socket.AF_INET
    mock = SimpleNamespace(family=family, getsockname=lambda: [ours], getpeername=lambda: [theirs])
    assert is_same_machine(mock) == expected


@pytest.mark.parametrize("local", [True, False])
def test_threads_are_parked_only_for_a_local_daemon(folder, plain, served, monkeypatch, local):
    asked = set()
    monkeypatch.setattr(remote, "parked", lambda wanted: asked.add(wanted) or parking.parked(False))
    if not local:
        monkeypatch.setattr(transport, "is_same_machine", lambda _: False)
    assert_writes_alike(moed.from_pretrained(folder, served.url), plain)
    assert asked == {local}


def test_a_torch_without_the_symbols_still_runs(folder, plain, served, monkeypatch):
    monkeypatch.setattr(parking, "SYMBOLS", [*parking.SYMBOLS, "GOMP_no_such_function"])
    monkeypatch.setattr(parking, "find_runtime", parking.find_runtime.__wrapped__)
    assert parking.find_runtime() is None
    assert_writes_alike(moed.from_pretrained(folder, served.url), plain)
