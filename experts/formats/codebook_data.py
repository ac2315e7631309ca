"""Writes codebook_data.h and codebook_data.c, beside itself, from the gguf package's constants.

codebook.h describes the forms that they take.
"""

import textwrap
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from gguf import quants
from numpy.typing import NDArray

PREAMBLE = """\
/* {name} - the {what} that define GGUF's IQ types. codebook_data.py writes this file.
 *
 * They come from gguf.quants in llama.cpp's gguf package (MIT licence, copyright the ggml authors):
 * IQ4_NL.kvalues, and each other type's grid. codebook.h describes the forms that they have here.
 */
{directive}

// clang-format off
"""


def wrap(items: Iterable[str]) -> list[str]:
    return textwrap.wrap(" ".join(items), 94, break_on_hyphens=False)


def levels_macro(name: str, levels: Iterable[int]) -> str:
    return " \\\n    ".join([f"#define {name}_LEVELS(X)", *wrap(f"X({n})" for n in levels)])


def array(declaration: str, values: NDArray[np.int64], digits: int) -> str:
    lines = wrap(f"0x{value:0{digits}x}," for value in values.flat)
    return "\n    ".join([f"static const {declaration}[{values.size}] = {{", *lines]) + "\n};\n"


def grid_definition(name: str, codes: NDArray[np.int64]) -> str:
    """codes is [entries][weights]: the rank of each magnitude among the type's magnitudes."""
    entries, weights = codes.shape
    halves = codes.reshape(entries, 2, -1) @ (1 << np.arange(0, 8, 16 // weights))

    words = np.zeros(1024, np.int64)
    words[:entries] = codes @ (1 << np.array([0, 8, 16, 24, 4, 12, 20, 28][:weights]))
    pairs = (words[:512] | words[512:] << 2).reshape(2, 256)

    return "\n".join(
        [
            array(f"_Alignas(CACHE_LINE) uint32_t {name}_words", pairs.T, 8),
            array(f"_Alignas(CACHE_LINE) uint8_t {name}_halves", halves.T, 2),
            f"const struct grid grid_{name} = {{{name}_words, {name}_halves}};",
        ]
    )


def write(name: str, what: str, directive: str, pieces: list[str]) -> None:
    preamble = PREAMBLE.format(name=name, what=what, directive=directive)
    Path(__file__).with_name(name).write_text(preamble + "\n\n".join(pieces) + "\n")


def main() -> None:
    macros, grids = [levels_macro("IQ4", quants.IQ4_NL.kvalues)], []
    for name in ("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"):
        kind = getattr(quants, name)
        kind.init_grid()
        grid = kind.grid.reshape(kind.grid_shape).astype(int)
        magnitudes = np.unique(grid)
        padded = np.pad(magnitudes, (0, 8 - len(magnitudes)))
        macros.append(levels_macro(name, [*padded, *-padded]))
        grids.append(grid_definition(name.lower(), np.searchsorted(magnitudes, grid)))
    write("codebook_data.h", "levels", "#pragma once", macros)
    write("codebook_data.c", "grids", '#include "experts/formats/codebook.h"', grids)


main()
