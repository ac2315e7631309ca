"""moed-capture: runs a text through a model, and saves what each feed-forward block was given, for
moed-load --input. The file is safetensors, in the model's own float type:

    layers.N.tokens          [tokens, d_model]
    layers.N.router_tokens   [tokens, d_model], only where the router reads other states (Gemma 4)
    token_ids                [tokens]
"""

import argparse
import sys
from functools import partial
from pathlib import Path
from typing import Any

from .errors import Error
from .files import Files
from .loading import from_pretrained

MAX_SEQUENCE = 4096  # a longer text runs as several sequences, which bounds attention's memory


def block_inputs(model: Any) -> dict[str, Any]:
    """Maps the name of each of the file's states to the module whose input they are. The blocks may
    be local or remote."""
    from .remote import block_names, find_decoder, has_own_experts

    modules = {}
    for index, layer in enumerate(find_decoder(model).layers):
        if has_own_experts(layer):
            modules[f"layers.{index}.tokens"] = layer.experts
            modules[f"layers.{index}.router_tokens"] = layer.router
        elif names := block_names(layer):
            modules[f"layers.{index}.tokens"] = getattr(layer, names[0])
    if not modules:
        raise ValueError(f"found no feed-forward block in {type(model).__name__}")
    return modules


def capture(model: Any, token_ids: Any) -> dict[str, Any]:
    """Runs a transformers model on a 1-D tensor of ids. Returns the file's tensors, on the CPU."""
    import torch

    def keep(rows: list[Any], _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        states = args[0] if args else kwargs["hidden_states"]
        rows.append(states.flatten(0, -2).to("cpu", copy=True))

    modules = block_inputs(model)
    rows: dict[str, list[Any]] = {name: [] for name in modules}
    hooks = [
        module.register_forward_pre_hook(partial(keep, rows[name]), with_kwargs=True)
        for name, module in modules.items()
    ]
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    try:
        with torch.no_grad():
            for sequence in token_ids.split(min(context or MAX_SEQUENCE, MAX_SEQUENCE)):
                model.base_model(input_ids=sequence[None].to(model.device), use_cache=False)
    finally:
        for hook in hooks:
            hook.remove()
    states = {name: torch.cat(rows.pop(name)) for name in modules if rows[name]}
    return states | {"token_ids": token_ids.to("cpu", torch.int32)}


def load_model(name: str, url: str | None, dtype: str) -> Any:
    """The model, with its blocks in the daemon at url, or whole in this process if that is None."""
    from .configs import model_class

    if url:
        return from_pretrained(name, url, verify=False, dtype=dtype)
    files = Files(name, {})
    if files.left_out:
        raise ValueError(f"{name} is a thin folder, so give the --url of a daemon with its blocks")
    # Unlike transformers' default, the eager experts take every type and width on every CPU.
    options = {"dtype": dtype, "experts_implementation": "eager"}
    return model_class(files.folder).from_pretrained(name, **options)


def read_text(path: str) -> str:
    try:
        text = (sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()).decode()
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not text in UTF-8: {error}") from None
    if not text:
        raise ValueError(f"{path} is empty")
    return text


def write_states(arguments: argparse.Namespace) -> str:
    """Does what the command's arguments ask, and returns a line that says what was written."""
    text, output = read_text(arguments.text), arguments.output
    if not output.parent.is_dir() or output.is_dir():  # found out before the slow part
        raise ValueError(f"cannot write a file at {output}")
    try:
        from safetensors.torch import save
        from transformers import AutoTokenizer
    except ModuleNotFoundError as error:
        message = f"it needs {error.name}: install moed with its [transformers] extra"
        raise ImportError(message) from None

    tokenize: Any = AutoTokenizer.from_pretrained(arguments.model)
    ids = tokenize(text, return_tensors="pt", truncation=True, max_length=arguments.tokens)
    token_ids = ids["input_ids"][0]
    if len(token_ids) == 0:
        raise ValueError(f"the tokenizer of {arguments.model} finds no token in {arguments.text}")
    tensors = capture(load_model(arguments.model, arguments.url, arguments.dtype), token_ids)
    megabytes = output.write_bytes(save(tensors)) / 1e6
    layers = sum(name.endswith(".tokens") for name in tensors)
    return f"wrote {output}: {len(token_ids)} tokens in each of {layers} layers, {megabytes:.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="moed-capture",
        description="Runs a text through a model, and saves every layer's hidden states. "
        "moed-load --input replays each into its own layer.",
    )
    parser.add_argument("model", help="a Hugging Face folder, or OWNER/NAME")
    parser.add_argument("text", help="a file of text in UTF-8, or - for standard input")
    parser.add_argument("output", type=Path, help="the safetensors file to write")
    parser.add_argument(
        "--tokens", type=int, default=2048, help="the most to take from the text (default: 2048)"
    )
    parser.add_argument("--url", help="run the blocks in this daemon, and do not load them here")
    parser.add_argument(
        "--dtype",
        choices=["auto", "float32", "bfloat16", "float16"],
        default="auto",
        help="the type to run and save in (default: the checkpoint's)",
    )
    arguments = parser.parse_args()
    if arguments.tokens < 1:
        parser.error("--tokens must be at least 1")
    try:
        print(write_states(arguments))
    except (OSError, ValueError, ImportError, Error) as error:
        sys.exit(f"moed-capture: {error}")


if __name__ == "__main__":
    main()
