"""Runs llama.cpp's programs, with the plugin and without it."""

import os
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from harness import BUILD, run

LLAMA_BIN = Path(os.environ["LLAMA_BIN"]).resolve()
EVERYTHING = os.environ.get("ARCHS") == "all"  # or else the quick subset
PLUGIN = BUILD / "libggml-moed.so"

# Two f32 sums in different orders. The keys and values in llama.cpp's cache are rounded to f16, so
# now and then one of them rounds the other way.
F32_TOLERANCE = 5e-4


def environment(plugin=True, **settings):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("MOED")}
    settings["GGML_BACKEND_PATH"] = PLUGIN if plugin else ""
    return inherited | {name: str(value) for name, value in settings.items() if value != ""}


@dataclass
class Result:
    status: int
    log: str
    logits: np.ndarray

    def count(self, what):
        """The number before these words in the plugin's lines, such as "routed blocks"."""
        return int(re.search(rf"(\d+) {what}", self.log)[1])

    def error(self, reference):
        assert self.status == 0 and reference.status == 0, self.log + reference.log
        return np.linalg.norm(self.logits - reference.logits) / np.linalg.norm(reference.logits)


def logits(model, *lora, **settings):
    with tempfile.NamedTemporaryFile() as out:
        command = [BUILD / "tests/llama/logits", model, out.name, *lora]
        done = subprocess.run(command, env=environment(**settings), capture_output=True, text=True)
        return Result(done.returncode, done.stderr, np.fromfile(out.name, "f4"))


def quantized(source, kind, *options):
    path = source.with_suffix(f".{kind}.gguf")
    run(LLAMA_BIN / "llama-quantize", "--allow-requantize", *options, source, path, kind, 1)
    return path
