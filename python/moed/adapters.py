"""Refuses an adapter, or a state dict, that has weights for a block that runs in moed.

peft adapts the modules that it finds, and silently skips the rest of an adapter. A remote block has
no modules, so the model would run with only some of its adapter.
"""

from collections.abc import Collection, Iterable
from functools import partial
from typing import Any

from transformers.utils import is_peft_available

from .checkpoint import BLOCK_NAMES, IN_BLOCK, read_header
from .errors import CheckpointMismatch
from .files import ADAPTER_CONFIG, Files


def refusal(source: object, tensor: str) -> CheckpointMismatch:
    """The exception for a source of weights that has a tensor for a remote block."""
    return CheckpointMismatch(
        f"{source} has weights for a block that runs in moed, such as {tensor}. Merge the adapter "
        "into the checkpoint that moed serves (peft's merge_and_unload), or leave the layers that "
        "it changes out of layers="
    )


def find_remote(names: Iterable[str], layers: Collection[int]) -> str | None:
    """The first tensor name, in sorted order, that belongs to the block of one of these layers."""
    matches = filter(None, map(IN_BLOCK.fullmatch, sorted(names)))
    return next((match[0] for match in matches if int(match[1]) in layers), None)


def check_folder(files: Files, layers: Collection[int]) -> None:
    """Refuses a folder that is only an adapter, or whose adapter has weights for these layers'
    blocks. transformers applies an adapter beside the weights if peft is installed."""
    if not (files.folder / ADAPTER_CONFIG).exists():
        return
    # In these two cases transformers loads the model that the adapter names, not this one.
    if not (files.folder / "config.json").exists() or (files.commit and is_peft_available()):
        raise ValueError(
            f"{files.name} is an adapter (it has {ADAPTER_CONFIG}); load its base model, and "
            "then call load_adapter"
        )
    weights = files.folder / "adapter_model.safetensors"
    if weights.exists() and (tensor := find_remote(read_header(weights)[0], layers)):
        raise refusal(f"the adapter of {files.folder / ADAPTER_CONFIG}", tensor)


def load_adapter(
    model: Any,
    layers: Collection[int],
    /,
    peft_model_id: str | None = None,
    adapter_name: str | None = None,
    *args: Any,
    **options: Any,
) -> Any:
    """Calls the model's own load_adapter. If the adapter has weights for these layers' blocks, it
    removes the adapter again and raises."""
    report = type(model).load_adapter(model, peft_model_id, adapter_name, *args, **options)
    if tensor := find_remote(report.unexpected_keys, layers):
        model.delete_adapter(adapter_name or "default")
        raise refusal(f"the adapter {peft_model_id or adapter_name or 'given'}", tensor)
    return report


def check_state(_: Any, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    """A decoder layer's load_state_dict hook, which refuses weights for its remote block. peft's
    own classes load an adapter through load_state_dict."""
    blocks = tuple(f"{prefix}{name}." for name in (*BLOCK_NAMES, "router", "experts"))
    for tensor in state:
        if tensor.startswith(blocks):
            raise refusal("the adapter or state dict", tensor)


def guard(model: Any, layers: dict[int, Any]) -> None:
    """Makes a model refuse later adapters for its remote blocks. layers maps each remote block's
    index to its decoder layer."""
    model.load_adapter = partial(load_adapter, model, set(layers))
    for layer in layers.values():
        layer.register_load_state_dict_pre_hook(check_state)
