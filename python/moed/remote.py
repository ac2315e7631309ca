"""Puts calls to a daemon in the place of a transformers model's feed-forward blocks."""

from typing import Any

import torch
from transformers.utils.output_capturing import _active_collector

from . import adapters
from .checkpoint import BLOCK_NAMES
from .client import Client, router_query
from .errors import Error
from .parking import parked
from .tensors import like, router_inputs

# The decoder layers around these blocks expect the router's scores beside the outputs.
RETURN_PAIRS = ("GptOssMLP", "Llama4TextMoe")


class NoGradient(torch.autograd.Function):
    """Fails in backward, where leaving the experts out would give wrong gradients."""

    @staticmethod
    def forward(context: Any, hidden: torch.Tensor, outputs: torch.Tensor) -> torch.Tensor:
        return outputs.clone()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> None:
        raise Error("gradients cannot pass through experts that run in moed")


class RemoteBlock(torch.nn.Module):
    """A feed-forward block that calls the daemon. entry is the daemon's description of the layer,
    and every call requires the ETag in it."""

    def __init__(
        self, client: Client, entry: dict[str, Any], top_k: int, returns_pair: bool
    ) -> None:
        super().__init__()
        self.client, self.layer, self.etag = client, entry["index"], entry.get("etag")
        self.top_k, self.returns_pair = top_k, returns_pair
        self.needs_ids = entry.get("router_input") == "token_ids"
        self.expert_count = entry["experts"]
        self.excluded: frozenset[int] = frozenset()  # study.py sets these two
        self.recordings: list[Any] = []

    def _collected_logits(self) -> Any:
        """The list in which transformers gathers each router's logits during a call with
        output_router_logits=True. None in any other call, and for the blocks that transformers
        leaves out: dense ones, and those that route by token id."""
        collector = _active_collector.get()
        is_recorded = self.expert_count > 1 and not self.needs_ids
        return collector.get("router_logits") if collector and is_recorded else None

    def _as_collected(self, logits: torch.Tensor) -> torch.Tensor:
        return logits

    def extra_repr(self) -> str:
        return f"layer {self.layer} at {self.client.url}"

    def forward(self, hidden: torch.Tensor, input_ids: torch.Tensor | None = None) -> Any:
        return self.call(hidden, input_ids if self.needs_ids else None, None)

    @torch.compiler.disable
    def call(self, hidden: torch.Tensor, token_ids: Any, router_tokens: Any) -> Any:
        collected, recordings = self._collected_logits(), self.recordings
        wants_logits = collected is not None or bool(recordings)
        query = f"?top_k={self.top_k}"
        if wants_logits or self.excluded:
            query = router_query(self.top_k, self.excluded, wants_logits)
        path = f"/v1/layers/{self.layer}/forward{query}"
        inputs = router_inputs(hidden, token_ids, router_tokens)
        with parked(hidden.is_cpu and self.client._transport.is_local):
            reply = self.client._call(path, inputs, self.etag)
        outputs = like(hidden, reply["outputs"])
        if collected is not None:
            collected.append(self._as_collected(like(hidden, reply["logits"]).flatten(0, -2)))
        for recording in recordings:
            tensors = {name: like(hidden, array) for name, array in reply.items()}
            recording.add(self.layer, tensors | {"tokens": hidden})
        if hidden.requires_grad:
            outputs = NoGradient.apply(hidden, outputs)
        return (outputs, None) if self.returns_pair else outputs


class RemoteExperts(RemoteBlock):
    """Stands for Gemma 4's experts. In place of their routing, the layer hands it what Relay
    returned."""

    def forward(self, hidden: torch.Tensor, router_tokens: Any = None, _: Any = None) -> Any:
        return self.call(hidden, None, router_tokens)

    def _as_collected(self, logits: torch.Tensor) -> torch.Tensor:
        """Gemma 4 gives its probabilities under the name router_logits."""
        return logits.softmax(-1)


class Relay(torch.nn.Module):
    """Stands for Gemma 4's router. It returns its input where the chosen experts would be."""

    def forward(self, hidden: torch.Tensor) -> tuple[None, None, torch.Tensor]:
        return None, None, hidden


class Included(torch.nn.Module):
    """Stands for a shared expert beside the block, which the daemon's outputs already include."""

    def forward(self, hidden: torch.Tensor) -> int:
        return 0


def find_decoder(model: Any) -> Any:
    """The module that holds the text model's layers."""
    owner = getattr(model.base_model, "language_model", model)
    for module in owner.modules():
        if isinstance(getattr(module, "layers", None), torch.nn.ModuleList):
            return module
    raise Error(f"{type(model).__name__} is not a decoder-only model; call its layers by Client")


def block_names(layer: Any) -> list[str]:
    """The name of a decoder layer's block, and then that of any shared expert beside it."""
    return [name for name in BLOCK_NAMES if getattr(layer, name, None) is not None]


def has_own_experts(layer: Any) -> bool:
    """Whether a decoder layer holds a router and experts itself, beside a dense block, as Gemma 4's
    does."""
    return hasattr(layer, "router") and hasattr(layer, "experts")


def replace_blocks(
    model: Any, client: Client, entries: list[dict[str, Any]], top_ks: list[int]
) -> None:
    """Puts a RemoteBlock in each layer that entries describe, and keeps transformers from loading,
    or warning of, the replaced blocks' weights."""
    decoder = find_decoder(model)
    layers = {entry["index"]: decoder.layers[entry["index"]] for entry in entries}
    ignored = set(model._keys_to_ignore_on_load_unexpected or ())
    for entry, top_k in zip(entries, top_ks, strict=True):
        layer = layers[entry["index"]]
        if has_own_experts(layer):
            layer.router, layer.experts = Relay(), RemoteExperts(client, entry, top_k, False)
            ignored.add(rf"\.{entry['index']}\.(router|experts)\.")
            continue
        name, *siblings = block_names(layer)
        returns_pair = type(getattr(layer, name)).__name__ in RETURN_PAIRS
        setattr(layer, name, RemoteBlock(client, entry, top_k, returns_pair))
        for name in siblings:
            setattr(layer, name, Included())
        ignored.add(rf"\.{entry['index']}\.({'|'.join(BLOCK_NAMES)})\.")
    model._keys_to_ignore_on_load_unexpected = ignored
    adapters.guard(model, layers)


def builder(base: Any, client: Client, entries: list[dict[str, Any]], top_ks: list[int]) -> Any:
    """A class whose from_pretrained gives an instance of base, with remote blocks."""

    def build(model: Any, *args: Any, **kwargs: Any) -> None:
        base.__init__(model, *args, **kwargs)
        model.__class__ = base
        replace_blocks(model, client, entries, top_ks)  # every weight is still on the meta device

    # transformers finds the rules that rename stored tensors by the class's name and module.
    return type(base.__name__, (base,), {"__init__": build, "__module__": base.__module__})
