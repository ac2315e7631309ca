"""moed-thin.json, which marks a thin folder and says what was left out of it.

docs/python.md defines the format. A change that an older reader would misread needs a new VERSION.
"""

import json
import operator
from dataclasses import asdict, dataclass
from pathlib import Path

NAME = "moed-thin.json"
VERSION = 1
VARIANT = "thin"  # transformers looks for model.thin.safetensors only when it is given this
WEIGHTS = f"model.{VARIANT}.safetensors"


@dataclass
class Block:
    """A layer's feed-forward block that was left out."""

    experts: int
    fingerprint: str


def write(folder: Path, blocks: dict[int, Block]) -> None:
    layers = {str(layer): asdict(block) for layer, block in sorted(blocks.items())}
    (folder / NAME).write_text(json.dumps({"version": VERSION, "layers": layers}, indent=2) + "\n")


def read(folder: Path) -> dict[int, Block]:
    """The blocks that the folder lacks, by their layers' indexes. Empty unless it is thin."""
    path = folder / NAME
    if not path.exists():
        return {}
    try:
        manifest = json.loads(path.read_bytes())
        version = operator.index(manifest["version"])
        if version == VERSION:
            return {
                int(layer): Block(operator.index(entry["experts"]), str(entry["fingerprint"]))
                for layer, entry in manifest["layers"].items()
            }
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is damaged ({error!r}); run moed-thin again") from None
    raise ValueError(
        f"{path} has version {version!r}, but this moed reads only version {VERSION}; upgrade "
        "moed, or write the folder again with this one's moed-thin"
    )
