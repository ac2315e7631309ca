"""Times whole models with llama-bench: with the plugin, without it, and in ik_llama.cpp.

Engines take turns, round after round. A cell is an engine's best setting, by its median round.
"""

import argparse
import json
import os
import subprocess
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean, median
from typing import NamedTuple

CELLS = {(512, 0): "Prefill 512", (8, 0): "8 at once", (0, 64): "Decoding"}

# The peers' weights get huge pages only if they are read into memory from malloc.
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


class Setting(NamedTuple):
    engine: str
    command: tuple[str, ...]
    environment: dict[str, str]


def list_settings(options: argparse.Namespace, model: Path) -> list[Setting]:
    llama = str(options.llama_bin / "llama-bench"), "--load-mode", "none", "-fa", "on,off"
    plugin = {"GGML_BACKEND_PATH": str(options.plugin.resolve())}
    settings = [Setting("moed", llama, HUGE_PAGES | plugin)]
    settings += [Setting("llama.cpp", (*llama, "--repack", n), HUGE_PAGES) for n in "10"]
    if options.ik and model in options.ik_models:
        ik = str(options.ik / "bin/llama-bench"), "-mmp", "0", "-fa", "1,0"
        settings += [Setting("ik", (*ik, "-rtr", n), HUGE_PAGES) for n in "10"]
    return settings


def time_model(options: argparse.Namespace, model: Path) -> dict[str, list[float]]:
    """For each engine, the tokens a second in each cell."""
    rates: dict[tuple[str, str, tuple[int, int]], list[float]] = defaultdict(list)
    sizes = "-p", "512,8", "-n", "64", "-r", str(options.repetitions), "-t", str(options.threads)
    for _ in range(options.rounds):
        for engine, command, environment in list_settings(options, model):
            done = subprocess.run(
                [*command, *sizes, "-m", model, "-o", "json"],
                env=os.environ | environment,
                capture_output=True,
                text=True,
                check=True,
            )
            if engine == "moed" and "moed: took" not in done.stderr:
                raise SystemExit(f"The plugin was not used:\n{done.stderr}")
            for row in json.loads(done.stdout):
                setting = f"{command} {row['flash_attn']}"
                rates[engine, setting, (row["n_prompt"], row["n_gen"])].append(row["avg_ts"])

    best: dict[str, dict[tuple[int, int], float]] = defaultdict(lambda: dict.fromkeys(CELLS, 0.0))
    for (engine, _, cell), rounds in rates.items():
        best[engine][cell] = max(best[engine][cell], median(rounds))
    return {engine: list(cells.values()) for engine, cells in best.items()}


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="GGUF files")
    parser.add_argument("--llama-bin", type=Path, required=True)
    parser.add_argument("--plugin", type=Path, required=True)
    parser.add_argument("--ik", type=Path, help="ik_llama.cpp's CMake build folder")
    parser.add_argument("--ik-models", nargs="*", type=Path, help="those that ik runs correctly")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--repetitions", type=int, default=2, help="within a round")
    options = parser.parse_args()
    options.ik_models = options.ik_models or options.models

    print_row("Model", "Engine", *CELLS.values())
    print("|---|---|" + "--:|" * len(CELLS))
    speedups = []
    for model in options.models:
        rates = time_model(options, model)
        ours = rates.pop("moed")
        print_row(model.stem, "moed", *(f"{rate:.0f}" for rate in ours))
        for engine, theirs in rates.items():
            ratios = [our / their for our, their in zip(ours, theirs, strict=True)]
            cells = (
                f"{rate:.0f} ({ratio:.2f})" for rate, ratio in zip(theirs, ratios, strict=True)
            )
            print_row("", engine, *cells)
            speedups += [ratios] if engine == "llama.cpp" else []
    means = (f"({geometric_mean(cell):.2f})" for cell in zip(*speedups, strict=True))
    print_row("Geometric mean", "llama.cpp", *means)


if __name__ == "__main__":
    main()
