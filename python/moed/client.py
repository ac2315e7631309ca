"""Calls a daemon's layers."""

import math
import operator
import os
import ssl
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, Literal, TypeVar, cast
from urllib.parse import urlencode

import numpy as np

from .errors import Error
from .tensors import Tensors, as_floats, as_integers, decode, encode, like, router_inputs
from .transport import Transport

DEFAULT_URL = "http://127.0.0.1:8080"
HEADER_BYTES = 1024  # more than any request's safetensors header

T = TypeVar("T")  # a NumPy array or a torch tensor


@dataclass(slots=True)
class Routing(Generic[T]):
    experts: T  # [..., top_k] of int32, heaviest first
    weights: T  # [..., top_k] of float32
    logits: T | None = field(default=None, kw_only=True)  # [..., experts] of float32, if asked for


@dataclass(slots=True)
class Result(Routing[T]):
    outputs: T  # in the tokens' shape and float type


def query_of(**parameters: object) -> str:
    """Such as "?top_k=3", from the parameters that are not None; "" if all are None."""
    given = {name: value for name, value in parameters.items() if value is not None}
    return f"?{urlencode(given, safe=',')}" if given else ""


def router_query(top_k: int | None, exclude: Iterable[int] | None, logits: bool) -> str:
    """The query that asks these of a layer's router."""
    listed = ",".join(str(operator.index(e)) for e in (() if exclude is None else exclude))
    return query_of(top_k=top_k, exclude=listed or None, logits="true" if logits else None)


class Client:
    """A daemon, or a proxy in front of several. Threads and forked processes may share one.

    url is http://HOST:PORT, https://HOST:PORT or unix:PATH. api_key defaults to $MOED_API_KEY.
    A 503 or a dropped connection is retried for retry_seconds, and then raises Unavailable, as
    does a server that stays silent for timeout seconds. Any other refusal raises Error.

    A client notes each layer's ETag at its first forward, route or experts call. If the server
    later restarts with other weights or settings, those calls raise CheckpointMismatch.
    """

    def __init__(
        self,
        url: str = DEFAULT_URL,
        *,
        api_key: str | None = None,
        timeout: float | None = 300,
        retry_seconds: float = 30,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        key = os.environ.get("MOED_API_KEY", "") if api_key is None else api_key
        self.url = url.strip()
        key = key.removeprefix("\ufeff").strip()  # as read from a file that Windows saved
        self._transport = Transport(self.url, key, tls, timeout, retry_seconds)
        self._etags: dict[int, str | None] = {}

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"moed.Client({self.url!r})"

    def close(self) -> None:
        """Closes the idle connections. A later call opens another."""
        self._transport.close()

    def model(self) -> dict[str, Any]:
        """GET /v1/model. Behind a proxy, its `layers` are those of one shard."""
        return dict(self._transport.get("/v1/model"))

    def layer(self, layer: int) -> dict[str, Any]:
        """GET /v1/layers/{layer}."""
        return dict(self._transport.get(f"/v1/layers/{layer:d}"))

    def forward(
        self,
        layer: int,
        x: T,
        *,
        top_k: int | None = None,
        experts: Any = None,
        weights: Any = None,
        exclude: Iterable[int] | None = None,
        logits: bool = False,
        token_ids: Any = None,
        router_tokens: Any = None,
    ) -> Result[T]:
        """Runs x, of shape [..., d_model], through a layer. experts and weights, both
        [..., top_k], replace its router. The results are of x's kind, and on its device. The other
        arguments are as for route."""
        inputs = router_inputs(x, token_ids, router_tokens)
        if experts is not None:
            inputs["experts"] = as_integers(experts)
        if weights is not None:
            inputs["weights"] = as_floats(weights)
        path = f"/v1/layers/{layer:d}/forward{router_query(top_k, exclude, logits)}"
        reply = self._call(path, inputs, self._etag(layer))
        return Result(**{name: like(x, array) for name, array in reply.items()})

    def route(
        self,
        layer: int,
        x: T,
        *,
        top_k: int | None = None,
        exclude: Iterable[int] | None = None,
        logits: bool = False,
        token_ids: Any = None,
        router_tokens: Any = None,
    ) -> Routing[T]:
        """Says which experts a layer would choose, without running them. It routes as if the
        experts in exclude had been removed. With logits, the result has the router's logits too.

        token_ids, [...], and router_tokens, shaped like x, are for a layer whose router_input names
        one of them."""
        path = f"/v1/layers/{layer:d}/route{router_query(top_k, exclude, logits)}"
        reply = self._call(path, router_inputs(x, token_ids, router_tokens), self._etag(layer))
        return Routing(**{name: like(x, array) for name, array in reply.items()})

    def experts(
        self,
        layer: int,
        x: T,
        experts: Any,
        weights: Any = None,
        *,
        activation: str | None = None,
        beta: float | None = None,
        limit: float | None = None,
        up_offset: float | None = None,
        projection: Literal["gate", "up", "down"] | None = None,
    ) -> T:
        """Runs x, of shape [..., d_model], through the given experts alone, with no router and no
        shared expert. experts and weights are [..., k].

        With weights, it returns each token's weighted sum, [..., d_model]. Without them, it returns
        each expert's output, [..., k, d_model]. activation, such as "swiglu", replaces the layer's
        own; beta, limit and up_offset are its parameters. With a projection, it returns the product
        with only that matrix of each expert, [..., k, the matrix's outputs].
        """
        inputs = {"tokens": as_floats(x), "experts": as_integers(experts)}
        if weights is not None:
            inputs["weights"] = as_floats(weights)
        query = query_of(
            activation=activation,
            beta=beta,
            limit=limit,
            up_offset=up_offset,
            projection=projection,
        )
        reply = self._call(f"/v1/layers/{layer:d}/experts{query}", inputs, self._etag(layer))
        return cast(T, like(x, reply["outputs"]))

    def _etag(self, layer: int) -> str | None:
        """The first ETag that this client saw for a layer. The first call notes every layer's tag,
        so that one layer cannot answer from before a restart and the next from after it."""
        if not self._etags:
            for entry in self.model()["layers"]:
                self._etags.setdefault(entry["index"], entry.get("etag"))
        if layer not in self._etags:  # behind a proxy, it is on another shard
            self._etags.setdefault(layer, self.layer(layer).get("etag"))
        return self._etags[layer]

    @cached_property
    def _limits(self) -> tuple[int, int]:
        """The most tokens, and the most bytes of tensors, that the server takes in one request."""
        model = self.model()
        return model["max_request_tokens"], model["max_body_bytes"] - HEADER_BYTES

    def _call(self, path: str, inputs: Tensors, etag: str | None) -> Tensors:
        """Posts the inputs and returns the reply's tensors. Inputs that pass the server's limits
        are sent in several requests."""
        parts, size = encode(inputs)
        count = math.prod(inputs["tokens"].shape[:-1])
        if count <= 1:
            return decode(self._transport.post(path, parts, size, etag))

        max_tokens, max_bytes = self._limits
        step = max(1, min(max_tokens, max_bytes * count // size))
        if step >= count:
            try:
                return decode(self._transport.post(path, parts, size, etag))
            except Error as error:
                # The request can still be too large: a larger top_k counts as more tokens,
                # unmerged outputs have a limit of their own, and shards' limits can differ.
                if error.status != 413:
                    raise
            step = (count + 1) // 2
        return self._call_in_slices(path, inputs, step, etag)

    def _call_in_slices(self, path: str, inputs: Tensors, step: int, etag: str | None) -> Tensors:
        """Sends the inputs step tokens at a time, and joins the replies."""
        leading = inputs["tokens"].shape[:-1]
        count = math.prod(leading)
        for name, array in inputs.items():
            if array.shape[:-1] not in (leading, (count,)):
                raise Error(f"{name} has shape {list(array.shape)}, but needs a row for each token")
        rows = {name: array.reshape(count, array.shape[-1]) for name, array in inputs.items()}

        results: Tensors = {}
        for start in range(0, count, step):
            here = slice(start, start + step)
            try:
                reply = self._call(path, {name: rows[name][here] for name in rows}, etag)
            except Error as error:
                if start and error.status in (400, 422):
                    raise Error(f"{error} (counting from token {start})", error.status) from None
                raise
            results = results or {
                name: np.empty((count, *array.shape[1:]), array.dtype)
                for name, array in reply.items()
            }
            for name, array in reply.items():
                results[name][here] = array
        return {name: array.reshape(*leading, *array.shape[1:]) for name, array in results.items()}
