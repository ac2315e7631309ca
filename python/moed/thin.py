"""moed-thin: copies a model without the blocks that a daemon serves.

It copies tensors as bytes, a piece at a time, so it needs neither torch nor much memory, and their
types make no difference. Of each block that it leaves out, it keeps what from_pretrained needs to
verify the daemon: the fingerprint, the router and, in the first block, expert 0.
"""

import argparse
import json
import math
import os
import re
import shutil
import signal
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

from . import manifest
from .checkpoint import DOWNS, GATES, UPS, Checkpoint, Tensor
from .files import Files

PIECE_BYTES = 1 << 20  # small enough to stay in the cache between reading and writing
ADAPTER_WEIGHTS = "adapter_model."
CHAT_TEMPLATES = "additional_chat_templates"  # the one subfolder that transformers reads
WEIGHTS_FILE = re.compile(r".*\.(safetensors|bin|pt|pth|ckpt|gguf|h5|msgpack|onnx)\b.*")
ONE_EXPERT = re.compile(r"experts\.(\d+)\.")


def count_experts(block: dict[str, Tensor]) -> int:
    """The number of routed experts, from a block's tensors by their names within it. They are
    stored one by one, or stacked, or there is one because the block is dense."""
    if numbers := {match[1] for match in map(ONE_EXPERT.match, block) if match}:
        return len(numbers)
    downs = (block[key] for key in block if key.removeprefix("experts.") in DOWNS)
    return next((down.shape[0] for down in downs if len(down.shape) > 2), 1)


def find_blocks(checkpoint: Checkpoint) -> dict[int, manifest.Block]:
    """The blocks that a daemon would serve: those with experts or, in a dense model, all."""
    blocks = {}
    for layer in checkpoint.layers:
        experts = count_experts(checkpoint.blocks(layer)[0])
        if fingerprint := checkpoint.fingerprint(layer, experts):
            blocks[layer] = manifest.Block(experts, fingerprint)
    return {layer: block for layer, block in blocks.items() if block.experts > 1} or blocks


def is_routed_expert(key: str) -> bool:
    """Whether a block's tensor of this name belongs to routed experts, or to a dense block."""
    return key.startswith(("experts.", *GATES, *UPS, *DOWNS))


def leave_out(checkpoint: Checkpoint, blocks: dict[int, manifest.Block]) -> dict[str, Tensor]:
    """The tensors without the experts of these blocks, except for expert 0 of the first."""
    kept, first = dict(checkpoint.tensors), min(blocks)
    for layer, entry in blocks.items():
        block, shared = checkpoint.blocks(layer)
        for tensor in shared.values():
            del kept[tensor.name]
        for key, tensor in block.items():
            if not is_routed_expert(key) and not key.startswith("shared_"):
                continue
            del kept[tensor.name]
            if layer != first or not is_routed_expert(key):
                continue
            if entry.experts == 1 or key.startswith("experts.0."):
                kept[tensor.name] = tensor
            elif not ONE_EXPERT.match(key) and tensor.shape[:1] == [entry.experts]:
                shape, size = [1, *tensor.shape[1:]], tensor.size // entry.experts
                kept[tensor.name] = replace(tensor, shape=shape, size=size)
    return kept


def copy_bytes(tensor: Tensor, out: BinaryIO, piece: memoryview) -> None:
    with tensor.path.open("rb") as file:
        file.seek(tensor.offset)
        for done in range(0, tensor.size, len(piece)):
            wanted = piece[: tensor.size - done]
            if file.readinto(wanted) != len(wanted):
                raise ValueError(f"{tensor.path} was cut short while it was being read")
            out.write(wanted)


def write_weights(path: Path, tensors: dict[str, Tensor]) -> None:
    """Writes a safetensors file. The widest types go first, which keeps every tensor aligned."""
    names = sorted(tensors, key=lambda n: -tensors[n].size / (math.prod(tensors[n].shape) or 1))
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        tensor = tensors[name]
        start, end = end, end + tensor.size
        header[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    piece = memoryview(bytearray(PIECE_BYTES))
    with path.open("wb") as out:
        out.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            copy_bytes(tensors[name], out, piece)


def copy_other_files(source: Path, folder: Path) -> None:
    """Copies the config, the tokenizer, any adapter, and all else that is not the weights."""
    for path in source.iterdir():
        is_weights = WEIGHTS_FILE.fullmatch(path.name) and not path.name.startswith(ADAPTER_WEIGHTS)
        if path.name == CHAT_TEMPLATES:
            shutil.copytree(path, folder / path.name, copy_function=shutil.copyfile)
        elif not (path.is_dir() or is_weights or path.name.startswith(".")):
            shutil.copyfile(path, folder / path.name)


def flush(folder: Path) -> None:
    """Waits until the folder's files are on the disk."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb+") as file:
            os.fsync(file.fileno())


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is not a JSON object: {error}") from None


def write_thin(model: str, target: Path) -> str:
    """Writes the thin copy of a folder, or of a model in the Hugging Face cache, as the new folder
    target. That folder appears whole or not at all. Returns a line that says what was written."""
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise FileExistsError(f"{target} already exists; name a new folder")
    files = Files(model, {"local_files_only": True})
    if files.left_out:
        raise ValueError(f"{model} is thin already")
    config = read_config(files.folder)
    named = config.pop("transformers_weights", None)
    checkpoint = Checkpoint(files.weight_files(named))
    blocks = find_blocks(checkpoint)
    if not blocks:
        raise ValueError(f"{model} has no feed-forward blocks that from_pretrained can run in moed")
    kept = leave_out(checkpoint, blocks)

    target = target.resolve()
    unfinished = target.with_name(f".{target.name}.{os.getpid()}.unfinished")
    try:
        unfinished.mkdir(parents=True)
        copy_other_files(files.folder, unfinished)
        if named:
            (unfinished / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        write_weights(unfinished / manifest.WEIGHTS, kept)
        manifest.write(unfinished, blocks)
        flush(unfinished)
        unfinished.replace(target)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)
    ours, all_ = (sum(t.size for t in group.values()) for group in (kept, checkpoint.tensors))
    return (
        f"Wrote {target}: {ours / 1e6:,.1f} of {all_ / 1e6:,.1f} MB of weights. "
        f"A daemon must serve the blocks of {len(blocks)} layer(s)."
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="moed-thin",
        description="Copies a model without the experts that moed serves. moed.from_pretrained "
        "loads the copy, and verifies the daemon against it.",
    )
    parser.add_argument("model", help="a Hugging Face folder, or OWNER/NAME in its cache")
    parser.add_argument("folder", type=Path, help="the new folder to write")
    arguments = parser.parse_args()
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):  # as exceptions, so that write_thin cleans up
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:
            signal.signal(getattr(signal, name), lambda number, _: sys.exit(128 + number))
    try:
        print(write_thin(arguments.model, arguments.folder))
    except (OSError, ValueError, ImportError) as error:
        sys.exit(f"moed-thin: {error}")


if __name__ == "__main__":
    main()
