"""The survey of the ways in to a daemon.

A request's limit is the time that it spent in the layer, plus the time that its bytes and its
reply's take over a bare socket. Text adds what simdjson needs to read it, and orjson to write it,
as if they could share the tokens among all CPUs at no cost.
"""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import orjson
import simdjson
from moed import Client
from peers.daemon import serving

from .bodies import FORMS, Form, Tokens, npy_request, random_routing, safetensors_request
from .case import Case, Row, Setup, batch_row
from .layers import OLMOE
from .wire import Wire, message, milliseconds

PRESETS = Path(__file__).parents[2] / "experts/checkpoint/presets"


class Verb(NamedTuple):
    name: str
    preset: str
    changes: dict[str, int]
    tokens: tuple[int, ...]


# DeepSeek-V3's router, before experts so thin that they load at once.
THIN = {"moe_intermediate_size": 32, "first_k_dense_replace": 0}
VERBS = (
    Verb("forward", "olmoe-1b-7b", {}, (1, 37, 700, 4000)),
    Verb("route", "deepseek-v3", THIN, (1, 37, 700, 1500)),
)

# The name, path and arrays of each form of /experts. Python's is compared with the last.
EXPERTS_FORMS = (
    ("one projection", "experts?projection=up", ["experts"]),
    ("unmerged", "experts", ["experts"]),
    ("merged", "experts", ["experts", "weights"]),
)


@contextmanager
def daemon(setup: Setup, preset: str, changes: dict[str, int], layers: str = "0") -> Iterator[int]:
    config = setup.scratch / "config.json"
    config.write_text(json.dumps(json.loads((PRESETS / f"{preset}.json").read_text()) | changes))
    options = "--random-weights", "--weights", "q4", "--layers", layers
    with serving(setup.build / "moed", str(config), *options) as port:
        yield port


def batches(port: int, count: int) -> list[Tokens]:
    """Enough of them that small ones do not find their experts in the cache."""
    with Client(f"127.0.0.1:{port}") as client:
        shape = max(1, 32 // count), count, client.model()["d_model"]
    return list(np.random.default_rng(count).standard_normal(shape, np.float32))


def time_requests(wire: Wire, requests: list[bytes], seconds: float) -> tuple[float, float]:
    """What they take, and their limit if they are binary."""
    heads, turns = [], cycle(requests)

    def exchange() -> None:
        wire.exchange(next(turns))
        heads.append(wire.head)

    ms = milliseconds(exchange, seconds)
    layer = median(float(re.findall(rb"compute;dur=([\d.]+)", head)[0]) for head in heads[1:])
    return ms, layer + wire.bare_milliseconds(requests[0], seconds / 4)


def time_text(request: bytes, x: Tokens, verb: Verb, seconds: float) -> float:
    """The peers' time. The outputs are as many as the tokens' values, and of as many digits."""
    parser, body = simdjson.Parser(), request.partition(b"\r\n\r\n")[2]
    printed = x if verb.name == "forward" else x[:, :8].copy()
    reading = milliseconds(partial(parser.parse, body), seconds / 4)
    printing = milliseconds(
        partial(orjson.dumps, printed, option=orjson.OPT_SERIALIZE_NUMPY), seconds / 4
    )
    return (reading + printing) / min(len(x), len(os.sched_getaffinity(0)))


def time_bodies(verb: Verb, forms: list[Form], setup: Setup) -> Iterator[Row]:
    with daemon(setup, verb.preset, verb.changes) as port:
        wire = Wire(port)
        for count in verb.tokens:
            inputs = batches(port, count)
            for form in forms:
                requests = [form.write(x, verb.name) for x in inputs]
                ms, limit = time_requests(wire, requests, setup.seconds)
                if form.is_text:
                    limit += time_text(requests[0], inputs[0], verb, setup.seconds)
                bound = "layer, socket" + ", simdjson, orjson" * form.is_text
                yield batch_row(f"{verb.preset}, {form.name}", count, ms, limit, bound)


def array_kinds() -> Iterator[tuple[str, str, Callable[[Tokens], Any]]]:
    yield "NumPy", "F32", np.asarray
    if find_spec("torch"):
        import torch

        yield "torch bf16", "BF16", lambda x: torch.from_numpy(x).bfloat16()


def time_calls(call: Callable[[int, Any], object], arrays: list[Any], seconds: float) -> float:
    turns = cycle(arrays)
    return milliseconds(lambda: call(0, next(turns)), seconds)


def time_client(verb: Verb, setup: Setup) -> Iterator[Row]:
    with daemon(setup, verb.preset, verb.changes) as port, Client(f"127.0.0.1:{port}") as client:
        wire = Wire(port)
        for count in verb.tokens:
            inputs = batches(port, count)
            for kind, dtype, convert in array_kinds():
                requests = [safetensors_request(dtype, x, verb.name) for x in inputs]
                _, limit = time_requests(wire, requests, setup.seconds)
                ms = time_calls(getattr(client, verb.name), [*map(convert, inputs)], setup.seconds)
                yield batch_row(f"{verb.preset}, {kind}", count, ms, limit, "layer, socket")


def time_experts(setup: Setup) -> Iterator[Row]:
    """The three forms of the call, and the merged one from Python too."""
    with daemon(setup, "olmoe-1b-7b", {}) as port, Client(f"127.0.0.1:{port}") as client:
        wire = Wire(port)
        for count in 1, 37, 350, 1400:
            inputs = [
                (x, random_routing(OLMOE, count, i)) for i, x in enumerate(batches(port, count))
            ]
            for form, verb, arrays in EXPERTS_FORMS:
                requests = [
                    safetensors_request("F32", x, verb, **{name: routing[name] for name in arrays})
                    for x, routing in inputs
                ]
                ms, limit = time_requests(wire, requests, setup.seconds)
                yield batch_row(f"olmoe-1b-7b, {form}", count, ms, limit, "layer, socket")
            ms = time_calls(lambda n, a: client.experts(n, a[0], **a[1]), inputs, setup.seconds)
            yield batch_row("olmoe-1b-7b, from Python", count, ms, limit, "layer, socket")


def printf_of(text: bytes) -> Callable[[], bytes]:
    """One formatting call that writes the same text from its labels' and samples' integers."""
    integer = re.compile(rb'(?<=")\d+(?=")|(?<= )\d+(?=\n)')
    template = integer.sub(b"%d", text.replace(b"%", b"%%"))
    return partial(template.__mod__, tuple(map(int, integer.findall(text))))


def time_report(path: str, setup: Setup) -> Iterator[Row]:
    for layers in 1, 61:
        with daemon(setup, "deepseek-v3", THIN | {"hidden_size": 32}, f"0-{layers - 1}") as port:
            wire, request, traffic = Wire(port), message(path), batches(port, 4000)[0]
            for layer in range(layers):
                forward = npy_request("f4", False, traffic, "forward")
                wire.exchange(forward.replace(b"/0/", b"/%d/" % layer, 1))
            ms = milliseconds(partial(wire.exchange, request), setup.seconds)
            limit = wire.bare_milliseconds(request, setup.seconds)
        text, is_json = bytes(wire.body), path != "/metrics"
        peer = partial(orjson.dumps, orjson.loads(text)) if is_json else printf_of(text)
        bound = "socket, orjson" if is_json else "socket, printf"
        limit += milliseconds(peer, setup.seconds)
        yield Row(f"{layers} x 256 experts", ms, limit, bound, size=layers)


CASES = [
    *(
        Case(f"HTTP: {verb.name}, {name}", partial(time_bodies, verb, forms))
        for verb in VERBS
        for name, forms in FORMS.items()
    ),
    *(Case(f"HTTP: {verb.name}, Python client", partial(time_client, verb)) for verb in VERBS),
    Case("HTTP: experts", time_experts),
    *(
        Case(f"HTTP: {path}", partial(time_report, path))
        for path in ("/metrics", "/v1/stats", "/v1/model")
    ),
]
