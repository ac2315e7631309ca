"""Chooses a folder's model class, and works the caller's options into its config."""

import copy
import warnings
from pathlib import Path
from typing import Any

import transformers

LOADER_OPTIONS = ("dtype", "torch_dtype", "quantization_config")  # named like a config's settings


def model_class(folder: Path) -> Any:
    """The class that saved the checkpoint, or else the model that writes text for its type."""
    settings, _ = transformers.PreTrainedConfig.get_config_dict(folder)
    for name in settings.get("architectures") or ():
        if hasattr(transformers, name):
            return getattr(transformers, name)
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    for classes in (
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    ):
        if type(config) in classes:
            return classes[type(config)]
    raise ValueError(f"transformers has no decoder-only model of the type {config.model_type}")


def override(saved: Any, folder: Path, options: dict[str, Any]) -> Any:
    """The config to load with: saved, with the caller's changes. It removes `config` from options,
    and also every option that is a setting of the config."""
    given = options.pop("config", None) or folder
    keys = [key for key in options if hasattr(saved, key) and key not in LOADER_OPTIONS]
    changes = {key: options.pop(key) for key in keys}
    if isinstance(given, transformers.PreTrainedConfig):
        config = copy.deepcopy(given)
        config.update(changes)
    else:
        config = type(saved).from_pretrained(given, **changes)
    # Training leaves this on in many a published config.json, and generate then fails.
    if wants_router_logits(saved) and "output_router_logits" not in changes:
        message = f"output_router_logits in {folder}/config.json is turned off; pass it to a call"
        warnings.warn(message, stacklevel=3)
        for part in (config, config.get_text_config()):
            part.output_router_logits = False
    if options.get("trust_remote_code") and getattr(config, "auto_map", None):
        message = "moed.from_pretrained runs transformers' own class, not the repository's code"
        warnings.warn(message, stacklevel=3)
    return config


def wants_router_logits(config: Any) -> bool:
    parts = (config, config.get_text_config())
    return any(getattr(part, "output_router_logits", False) for part in parts)


def drop_quantization(config: Any) -> None:
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
