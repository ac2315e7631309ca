"""Loads a transformers model without the blocks that a daemon serves."""

import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .checkpoint import Checkpoint
from .client import DEFAULT_URL, Client
from .errors import CheckpointMismatch, Error

HUB_OPTIONS = ("revision", "cache_dir", "token", "local_files_only")
FILES = ["config.json", "model*.safetensors", "model.safetensors.index.json"]


def from_pretrained(
    model: str | os.PathLike[str],
    url: str | Client = DEFAULT_URL,
    *,
    layers: Iterable[int] | None = None,
    verify: bool = True,
    **options: Any,
) -> Any:
    """A transformers model whose feed-forward blocks run in moed, and are never loaded here.

    model is a folder or a name on the Hugging Face Hub. layers are the blocks to run remotely:
    by default, all that the server has. Unless verify is false, a server with any other weights
    raises CheckpointMismatch. Other options, such as dtype and device_map, go to transformers.
    """
    try:
        from . import remote  # the rest of the package works without torch
    except ModuleNotFoundError as error:
        raise ImportError(
            f"from_pretrained needs {error.name}: install moed with its [transformers] extra"
        ) from error

    client = url if isinstance(url, Client) else Client(url)
    served = client.model()
    if verify and served["random_weights"]:
        raise CheckpointMismatch(
            f"{client.url} serves random weights ({served['name']}), not those of {model}"
        )
    if layers is None:
        described = describe_loaded(client, served["servable_layers"])
    else:
        described = [client.layer(index) for index in layers]

    folder = find_folder(os.fspath(model), options)
    checkpoint = Checkpoint(folder)
    for layer in described if verify else ():
        if checkpoint.fingerprint(layer["index"], layer["experts"]) != layer["fingerprint"]:
            raise CheckpointMismatch(
                f"layer {layer['index']} at {client.url} (serving {served['name']}) has other "
                f"weights than {model}; if it is a GGUF or a quantized copy, pass verify=False"
            )

    indexes = [layer["index"] for layer in described]
    quantized = checkpoint.is_quantized_outside(indexes)
    return remote.load(os.fspath(model), folder, client, indexes, quantized, options)


def describe_loaded(client: Client, indexes: list[int]) -> list[dict[str, Any]]:
    """Asks for each by its number, so that a proxy asks the shard that has it."""
    described, absent = [], []
    for index in indexes:
        try:
            described.append(client.layer(index))
        except Error as error:
            if error.status != 404:
                raise
            absent.append(index)
    if absent:
        message = f"{client.url} does not serve layers {absent}, so they will run in this process"
        warnings.warn(message, stacklevel=3)
    return described


def find_folder(model: str, options: dict[str, Any]) -> Path:
    from huggingface_hub import snapshot_download

    subfolder = Path(options.get("subfolder", ""))
    if Path(model).is_dir():
        return model / subfolder
    if Path(model).exists() or model.startswith(("/", ".", "~")):
        raise NotADirectoryError(f"{model} is not a Hugging Face folder")
    patterns = [(subfolder / name).as_posix() for name in FILES]
    hub = {key: options[key] for key in HUB_OPTIONS if key in options}
    return Path(snapshot_download(model, allow_patterns=patterns, **hub), subfolder)
