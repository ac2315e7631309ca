"""Runs a transformers block's router and one of its experts, which take little memory.

The block comes from a model on the meta device, so it has the client's settings and no weights.
"""

import inspect
import re
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from safetensors import safe_open

from .checkpoint import DOWNS, FUSED, GATES, ROUTERS, UPS, Tensor
from .client import Routing

FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)

# These blocks multiply the routed experts' sum by the scale, and not each weight.
SCALE_THE_SUM = ("MiniMaxM3", "Beam", "Laguna", "Step3p7")
BIAS_NAMES = ("expert_bias", "router_bias", "gate.bias")  # of a selection bias that is renamed


class Unreadable(Exception):
    """A stored tensor is quantized, or has a name that only the daemon knows."""


class Routed(Exception):
    """Stops a block's forward once it has routed. Its args are the experts and their weights."""


class Interceptor(torch.nn.Module):
    """Takes the place of a block's experts, and raises Routed with the routing that it is given."""

    def forward(self, *given: torch.Tensor, **named: torch.Tensor) -> None:
        raise Routed(*[*given, *named.values()][1:3])


class OwnExperts(torch.nn.Module):
    """A Gemma 4 layer's router and experts, as one block that gives both the same tokens."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.router, self.experts = layer.router, layer.experts

    def forward(self, hidden: torch.Tensor) -> Any:
        _, weights, experts = self.router(hidden[0])
        return self.experts(hidden[0], experts, weights)


@cache
def source_of(module_class: type) -> str:
    return inspect.getsource(module_class)


def read(tensor: Tensor, *index: int) -> torch.Tensor:
    """A stored tensor, or its slice at index, as float32. Raises Unreadable if it is quantized."""
    with safe_open(tensor.path, "pt") as file:
        values = file.get_slice(tensor.name)[index or ...]
    if values.dtype not in FLOATS and not tensor.name.endswith("tid2eid"):
        raise Unreadable
    return values.float()


def assign(module: torch.nn.Module, name: str, values: torch.Tensor) -> None:
    """Replaces the module's parameter of this dotted name."""
    owner, _, leaf = name.rpartition(".")
    setattr(module.get_submodule(owner), leaf, torch.nn.Parameter(values, requires_grad=False))


class Reference:
    """Runs a block's router, or its expert 0, alone. stored are its tensors in the checkpoint.

    source is the code of the block's modules, and settings are the config's keys that it reads.
    """

    def __init__(self, block: Any, stored: dict[str, Tensor]) -> None:
        classes: set[type] = {type(module) for module in block.modules()}
        self.source = "".join(map(source_of, classes))
        self.settings = set(re.findall(r'config(?:\.|, ")([a-z]\w*)', self.source))
        self._block, self._stored = block, stored
        self._experts = getattr(block, "experts", None)
        self.is_dense = self._experts is None
        self.experts = 1 if self._experts is None else len(next(self._experts.parameters()))
        # Llama 4 weighs the tokens before its experts, which never see the routing.
        self._weighs_tokens = type(block).__name__ == "Llama4TextMoe"
        if not self.is_dense:
            block.experts = Interceptor()
            for name, _ in list(block.named_children()):
                if name.startswith("shared_") or name.endswith("_latent_proj"):
                    setattr(block, name, torch.nn.Identity())
            for name, tensor in block.state_dict().items():
                dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
                assign(block, name, torch.zeros(tensor.shape, dtype=dtype))

    def load_router(self) -> None:
        """Reads the router's weights and biases from the checkpoint. Until then they are zeros."""
        for name, tensor in self._block.state_dict().items():
            if name.endswith("weight"):
                names = [name for name in ROUTERS if name in self._stored]
            else:  # transformers moves a bias between modules, and keeps its last name
                leaf = name.rpartition(".")[2]
                outside = (name for name in self._stored if not re.match("experts|shared_", name))
                names = [name for name in outside if name.rpartition(".")[2] == leaf]
                names = names or [name for name in self._stored if name.endswith(BIAS_NAMES)]
            if not names:
                raise Unreadable
            tensor.copy_(read(self._stored[names[0]]).reshape(tensor.shape))

    def route(self, tokens: torch.Tensor) -> Routing[torch.Tensor]:
        """Each token's experts, in any order, and their weights, which include any scale.
        A router that goes by token id gets the ids from 0 on."""
        block = self._block
        if self._weighs_tokens:
            weights, experts = block.router(tokens)[0].topk(block.top_k)
            return Routing(experts, weights)
        by_id = getattr(block, "is_hash", False)
        ids = [torch.arange(len(tokens)) % len(block.gate.tid2eid)] if by_id else []
        try:
            block(tokens[None].clone(), *ids)
        except Routed as routed:
            experts, weights = routed.args
        if type(block).__name__.startswith(SCALE_THE_SUM):
            weights = weights * block.routed_scaling_factor
        return Routing(experts, weights)

    def load_expert(self) -> float:
        """Loads expert 0, or all of a dense block. Returns the root mean square of the weights of
        its first matrix."""
        module = self._block if self._experts is None else self._experts
        for name, wanted in module.state_dict().items():
            if self.is_dense:
                values = read(self._find([name.removesuffix(".weight")]))
            else:
                values = self._read_expert(name, wanted.shape[1:])[None]
                module.num_experts = 1
            assign(module, name, values)
        return float(next(module.parameters()).square().mean().sqrt())

    def run_expert(self, tokens: torch.Tensor) -> Any:
        """The outputs of the expert that load_expert loaded."""
        if self._experts is None:
            return self._block(tokens)
        if self._weighs_tokens:
            return self._experts(tokens)
        ones = torch.ones(len(tokens), 1)
        return self._experts(tokens, 0 * ones.long(), ones)

    def _find(self, names: Any, prefix: str = "") -> Tensor:
        """The first stored tensor that has one of these names after prefix."""
        for name in names:
            if tensor := self._stored.get(prefix + name):
                return tensor
        raise Unreadable

    def _read_expert(self, name: str, shape: torch.Size) -> torch.Tensor:
        """Expert 0's matrix of the stacked parameter with this name. The checkpoint may store the
        experts one by one, or stacked."""
        kinds = {"gate_up_proj": (GATES, UPS), "up_proj": (UPS,), "down_proj": (DOWNS,)}
        with suppress(Unreadable, KeyError):
            return torch.cat([read(self._find(names, "experts.0.")) for names in kinds[name]])
        granite = {"gate_up_proj": FUSED, "down_proj": DOWNS}.get(name, ())
        values = read(self._find([f"experts.{name}", *granite]), 0)
        return values if values.shape == shape else values.T  # as Qwen3-VL stores it
