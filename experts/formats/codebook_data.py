"""Prints codebook_data.h from the gguf package: python codebook_data.py >codebook_data.h"""

import textwrap
from collections.abc import Iterable

import numpy as np
from gguf import quants

PREAMBLE = """\
/* codebook_data.h - the constants that define GGUF's IQ types. codebook_data.py writes this file.
 *
 * They come from gguf.quants in llama.cpp's gguf package (MIT licence, copyright the ggml authors):
 * IQ4_NL.kvalues, and each other type's grid.
 *
 * NAME_LEVELS lists the integers that a 4-bit code stands for. For a grid, those are up to eight
 * magnitudes and then their negatives. NAME_ENTRIES lists the grid in the order of its indexes.
 * Each hex digit of an entry is the code of one magnitude, with the first weight on the right.
 */
#pragma once

// clang-format off"""


def print_list(name: str, items: Iterable[object]) -> None:
    lines = textwrap.wrap(" ".join(f"X({item})" for item in items), 94, break_on_hyphens=False)
    print(" \\\n    ".join([f"\n#define {name}(X)", *lines]))


def print_grid(name: str) -> None:
    kind = getattr(quants, name)
    kind.init_grid()
    grid = kind.grid.reshape(kind.grid_shape).astype(int)
    magnitudes = np.unique(grid)
    padded = np.pad(magnitudes, (0, 8 - len(magnitudes)))
    print_list(f"{name}_LEVELS", [*padded, *-padded])
    codes = np.searchsorted(magnitudes, grid)
    print_list(f"{name}_ENTRIES", ("0x" + "".join(map(str, entry[::-1])) for entry in codes))


print(PREAMBLE)
print_list("IQ4_LEVELS", quants.IQ4_NL.kvalues)
for grid_name in ("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"):
    print_grid(grid_name)
