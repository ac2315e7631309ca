"""Puts calls to a daemon in the place of a transformers model's feed-forward blocks."""

from pathlib import Path
from typing import Any

import torch
import transformers

from .checkpoint import BLOCK_NAMES
from .client import Client
from .errors import CheckpointMismatch, Error
from .parking import parked
from .tensors import as_floats, like

# Their decoder layers expect the router's scores beside the outputs.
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
    def __init__(self, client: Client, layer: int, returns_pair: bool) -> None:
        super().__init__()
        self.client, self.layer, self.returns_pair = client, layer, returns_pair

    def extra_repr(self) -> str:
        return f"layer {self.layer} at {self.client.url}"

    @torch.compiler.disable
    def forward(self, hidden: torch.Tensor) -> Any:
        inputs = {"tokens": as_floats(hidden)}
        with parked(hidden.is_cpu):
            reply = self.client._call(f"/v1/layers/{self.layer}/forward", None, inputs)
        outputs = like(hidden, reply["outputs"])
        if hidden.requires_grad:
            outputs = NoGradient.apply(hidden, outputs)
        return (outputs, None) if self.returns_pair else outputs


class Included(torch.nn.Module):
    """Stands for a shared expert beside the block, which the daemon's outputs already include."""

    def forward(self, hidden: torch.Tensor) -> int:
        return 0


def decoder_layers(model: Any) -> Any:
    owner = getattr(model.base_model, "language_model", model)
    for module in owner.modules():
        if isinstance(getattr(module, "layers", None), torch.nn.ModuleList):
            return module.layers
    raise Error(f"{type(model).__name__} is not a decoder-only model; call its layers by Client")


def replace_blocks(model: Any, client: Client, indexes: list[int]) -> None:
    layers = decoder_layers(model)
    ignored = set(model._keys_to_ignore_on_load_unexpected or ())
    for index in indexes:
        layer = layers[index] if index < len(layers) else None
        names = [name for name in BLOCK_NAMES if getattr(layer, name, None) is not None]
        if not names:
            raise CheckpointMismatch(f"{client.url} serves layer {index}, which the model lacks")
        returns_pair = type(getattr(layer, names[0])).__name__ in RETURN_PAIRS
        setattr(layer, names[0], RemoteBlock(client, index, returns_pair))
        for name in names[1:]:
            setattr(layer, name, Included())
        ignored.add(rf"\.{index}\.({'|'.join(BLOCK_NAMES)})\.")
    model._keys_to_ignore_on_load_unexpected = ignored


def model_class(folder: Path) -> Any:
    """The class that saved the checkpoint, or else the language model for its type."""
    settings, _ = transformers.PreTrainedConfig.get_config_dict(folder)
    for name in settings.get("architectures") or ():
        if hasattr(transformers, name):
            return getattr(transformers, name)
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def read_config(base: Any, folder: Path, quantized: bool, options: dict[str, Any]) -> Any:
    """Takes from options those that override the config's settings."""
    config = options.pop("config", None) or base.config_class.from_pretrained(folder)
    for key in [key for key in options if key in vars(config) and not key.endswith("dtype")]:
        if key != "quantization_config":
            setattr(config, key, options.pop(key))
    for part in (config, config.get_text_config()):
        if hasattr(part, "output_router_logits"):
            part.output_router_logits = False
        if not quantized:  # transformers would ask for the kernels of weights that it never loads
            vars(part).pop("quantization_config", None)
    return config


def load(
    name: str,
    folder: Path,
    client: Client,
    indexes: list[int],
    quantized: bool,
    options: dict[str, Any],
) -> Any:
    """quantized tells whether any of the weights that stay here are."""
    base = model_class(folder)
    config = read_config(base, folder, quantized, options)

    def build(model: Any, *args: Any, **kwargs: Any) -> None:
        base.__init__(model, *args, **kwargs)
        model.__class__ = base
        replace_blocks(model, client, indexes)  # every weight is still on the meta device

    # transformers finds the rules that rename stored tensors by the class's name and module.
    builder: Any = type(base.__name__, (base,), {"__init__": build, "__module__": base.__module__})
    return builder.from_pretrained(name, config=config, **options)
