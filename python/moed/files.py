"""Finds the files that transformers will load, in a folder or on the Hugging Face Hub."""

import glob
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from . import manifest

HUB_OPTIONS = ("revision", "cache_dir", "token", "local_files_only", "force_download")
ADAPTER_CONFIG = "adapter_config.json"


class Files:
    """A model's folder. For a model on the Hub, files are downloaded as they are needed, all from
    one commit. left_out has the blocks that the folder lacks, if it is thin."""

    def __init__(self, model: str, options: dict[str, Any]) -> None:
        self.name = model
        self.commit: str | None = None  # None for a folder
        self._subfolder = Path(options.get("subfolder") or "")
        self._variant = options.get("variant")
        self._hub = {key: options[key] for key in HUB_OPTIONS if key in options}
        root = Path(model)
        if not root.is_dir():
            if root.exists() or model.startswith(("/", ".", "~")):
                raise NotADirectoryError(f"{model} is not a Hugging Face folder")
            root = self._download(["config.json", ADAPTER_CONFIG, manifest.NAME])
            self.commit = self._hub["revision"] = root.name
        self.folder = root / self._subfolder
        self.left_out = manifest.read(self.folder)
        if self.left_out:
            self._variant = manifest.VARIANT

    def weight_files(self, named: str | None = None) -> list[Path]:
        """The paths of the safetensors files. named is the config's transformers_weights, which is
        one such file or an index of them."""
        variant = f".{self._variant}" if self._variant else ""
        usual = [f"model{variant}.safetensors", f"model.safetensors.index{variant}.json"]
        candidates = [named] if named else usual
        found = next((path for path in self._fetch(candidates) if path.exists()), None)
        if not found:
            raise FileNotFoundError(f"{self.name} has no {' or '.join(candidates)}")
        if found.suffix != ".json":
            return [found]
        try:
            names = sorted(set(json.loads(found.read_bytes())["weight_map"].values()))
        except (ValueError, KeyError, TypeError, AttributeError):
            raise ValueError(f"{found} has no valid weight_map; download it again") from None
        return self._fetch(names)

    def _fetch(self, names: list[str]) -> list[Path]:
        """The local paths of these files. For a model on the Hub, it first downloads each that
        exists."""
        for name in names:
            if Path(name).is_absolute() or os.pardir in Path(name).parts:
                raise ValueError(f"{self.name} names weights outside its folder: {name}")
        if self.commit:
            self._download(names)
        return [self.folder / name for name in names]

    def _download(self, names: Iterable[str]) -> Path:
        try:
            from huggingface_hub import snapshot_download
        except ModuleNotFoundError:
            message = (
                f"{self.name} is no folder; for a name on the Hub, pip install huggingface_hub"
            )
            raise ImportError(message) from None

        patterns = [glob.escape((self._subfolder / name).as_posix()) for name in names]
        try:
            return Path(snapshot_download(self.name, allow_patterns=patterns, **self._hub))
        except FileNotFoundError as error:
            if not self._hub.get("local_files_only"):
                raise
            raise FileNotFoundError(
                f"{self.name} is no folder, and the Hugging Face cache does not hold all of it; "
                f"to get it, run: hf download {self.name}"
            ) from error
