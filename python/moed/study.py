"""Watches and changes the routing of a model that from_pretrained loaded. It needs no torch of its
own, since such a model brings it."""

import operator
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from .client import Result, T

Exclusions = Mapping[int, Iterable[int]]  # the experts to leave out, by the layer's index


@dataclass(slots=True)
class Record(Result[T]):
    """What a layer did. Each tensor has a row for every token, in the order that they were run."""

    tokens: T  # [tokens, d_model]: the layer's inputs


class Recording(Mapping[int, Record[Any]]):
    """Maps the index of each remote layer that has run to its Record. The tensors are on the
    CPU."""

    def __init__(self) -> None:
        self._calls: dict[int, list[dict[str, Any]]] = {}

    def add(self, layer: int, tensors: dict[str, Any]) -> None:
        """Notes one call of a layer. tensors has the fields of a Record, with any leading shape."""
        rows = {name: t.detach().to("cpu", copy=True).flatten(0, -2) for name, t in tensors.items()}
        self._calls.setdefault(layer, []).append(rows)

    def __getitem__(self, layer: int) -> Record[Any]:
        import torch

        calls = self._calls[layer]
        if len(calls) > 1:
            calls[:] = [{name: torch.cat([call[name] for call in calls]) for name in calls[0]}]
        return Record(**calls[0])

    def __iter__(self) -> Iterator[int]:
        return iter(sorted(self._calls))

    def __len__(self) -> int:
        return len(self._calls)


def remote_blocks(model: Any, layers: Iterable[int] | None) -> dict[int, Any]:
    """The model's RemoteBlock for each of these layers, or all that it has if layers is None."""
    from .remote import RemoteBlock

    blocks = {block.layer: block for block in model.modules() if isinstance(block, RemoteBlock)}
    if not blocks:
        raise ValueError("the model has no remote blocks; load it with moed.from_pretrained")
    try:
        return blocks if layers is None else {layer: blocks[layer] for layer in layers}
    except KeyError as error:
        message = f"layer {error} does not run in moed; the layers that do are {sorted(blocks)}"
        raise ValueError(message) from None


def add_exclusions(model: Any, exclusions: Exclusions) -> dict[Any, frozenset[int]]:
    """Excludes more experts, or none if one is wrong. Returns what each block excluded before."""
    blocks = remote_blocks(model, exclusions)
    wanted = {blocks[layer]: set(map(operator.index, exclusions[layer])) for layer in exclusions}
    for block, experts in wanted.items():
        if wrong := experts.difference(range(block.expert_count)):
            raise ValueError(
                f"layer {block.layer} has experts 0 to {block.expert_count - 1}, not {min(wrong)}"
            )
    before = {block: block.excluded for block in wanted}
    for block, experts in wanted.items():
        block.excluded |= experts
    return before


@contextmanager
def exclude(model: Any, exclusions: Exclusions) -> Iterator[None]:
    """A context in which the model routes as if some experts had been removed: {3: [7, 12]} leaves
    experts 7 and 12 out of layer 3. It applies to every thread that runs the model."""
    before = add_exclusions(model, exclusions)
    try:
        yield
    finally:
        for block, excluded in before.items():
            block.excluded = excluded


@contextmanager
def record(model: Any, layers: Iterable[int] | None = None) -> Iterator[Recording]:
    """A context that records what these layers do, by default all the remote ones. It covers every
    call of the model inside it, such as each step of generate, from any thread."""
    recording, blocks = Recording(), remote_blocks(model, layers).values()
    for block in blocks:
        block.recordings = [*block.recordings, recording]
    try:
        yield recording
    finally:
        for block in blocks:
            block.recordings = [other for other in block.recordings if other is not recording]
