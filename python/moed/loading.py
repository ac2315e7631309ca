"""Loads a transformers model without the blocks that a daemon serves."""

import os
import warnings
from collections.abc import Container, Iterable
from typing import Any

from . import manifest, study
from .checkpoint import Checkpoint
from .client import DEFAULT_URL, Client
from .errors import CheckpointMismatch, Error
from .files import Files


def from_pretrained(
    model: str | os.PathLike[str],
    url: str | Client = DEFAULT_URL,
    *,
    layers: Iterable[int] | None = None,
    verify: bool = True,
    exclude: study.Exclusions | None = None,
    **options: Any,
) -> Any:
    """A transformers model whose feed-forward blocks run in moed, and are never loaded here.

    model is a folder, whole or written by moed-thin, or a name on the Hugging Face Hub. layers are
    the blocks to run remotely: by default, all that the server has. Unless verify is false, a
    server with other weights or settings raises CheckpointMismatch. exclude, such as {3: [7, 12]},
    keeps each layer's router from choosing those experts. Other options, such as dtype and
    device_map, go to transformers; one that cannot reach the remote blocks raises.
    """
    try:
        from . import adapters, agreement, configs, remote  # the rest works without torch
    except ModuleNotFoundError as error:
        raise ImportError(
            f"from_pretrained needs {error.name}: install moed with its [transformers] extra"
        ) from error

    if options.get("gguf_file") or options.get("use_safetensors") is False:
        raise ValueError(
            "gguf_file= and use_safetensors=False cannot work: the client reads safetensors. "
            "To use a GGUF's experts, serve the GGUF, and load the model's folder with verify=False"
        )

    client = url if isinstance(url, Client) else Client(url)
    served = client.model()
    if verify and served["random_weights"]:
        raise CheckpointMismatch(
            f"{client.url} serves random weights ({served['name']}), not those of {model}"
        )
    files = Files(os.fspath(model), options)
    if layers is None:
        described = describe_loaded(client, served["servable_layers"], files.left_out)
    else:
        described = [client.layer(index) for index in dict.fromkeys(layers)]
    indexes = [layer["index"] for layer in described]

    adapters.check_folder(files, indexes)
    base = configs.model_class(files.folder)
    saved = base.config_class.from_pretrained(files.folder)
    config = configs.override(saved, files.folder, options)
    checkpoint = Checkpoint(files.weight_files(getattr(config, "transformers_weights", None)))
    for layer in described if verify else ():
        where = f"layer {layer['index']} at {client.url} (serving {served['name']})"
        block = files.left_out.get(layer["index"])
        fingerprint = (
            block.fingerprint if block else checkpoint.fingerprint(layer["index"], layer["experts"])
        )
        if not fingerprint:
            raise CheckpointMismatch(
                f"{where} has other weights than {model}, which lacks its {layer['experts']} "
                "experts, or stores them under names that transformers does not load"
            )
        if fingerprint != layer["fingerprint"]:
            raise CheckpointMismatch(
                f"{where} has other weights than {model}; if it is a GGUF or a quantized copy, "
                "pass verify=False"
            )

    # A checkpoint may end with layers, such as for multi-token prediction, that nothing loads.
    depth = config.get_text_config().num_hidden_layers if files.left_out else 0
    if lacking := sorted(i for i in files.left_out if i < depth and i not in indexes):
        raise CheckpointMismatch(
            f"{model} is a thin folder without the blocks of layers {lacking}, so those must be "
            f"among the layers that run at {client.url}"
        )
    top_ks = agreement.check(client, described, base, config, saved, checkpoint, verify)

    if not checkpoint.is_quantized_outside(indexes):
        configs.drop_quantization(config)  # or transformers asks for kernels that it never runs
    if files.commit:  # transformers must read the files that were checked
        options |= {"revision": files.commit, "force_download": False}
    if files.left_out:
        options["variant"] = manifest.VARIANT
    builder = remote.builder(base, client, described, top_ks)
    loaded = builder.from_pretrained(files.name, config=config, **options)
    if exclude:
        study.add_exclusions(loaded[0] if options.get("output_loading_info") else loaded, exclude)
    return loaded


def describe_loaded(
    client: Client, indexes: list[int], left_out: Container[int]
) -> list[dict[str, Any]]:
    """The descriptions of the layers that the server has, out of these indexes. It warns of the
    others, unless they are left_out of the folder and so cannot run here either. It asks for each
    layer by its number, so that a proxy asks the shard that has it."""
    described, absent = [], []
    for index in indexes:
        try:
            described.append(client.layer(index))
        except Error as error:
            if error.status != 404:
                raise
            absent.append(index)
    if absent and not any(index in left_out for index in absent):
        message = f"{client.url} does not serve layers {absent}, so they will run in this process"
        warnings.warn(message, stacklevel=3)
    return described
