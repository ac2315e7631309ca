"""Times every feature on small and large inputs, and ranks them by their share of the limit.

Growth is the power of the input's size that the time follows at the large end: 1 is linear.

Run it as: make survey ARGS="OPTION..."
"""

import argparse
import re
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from peers.report import markdown, significant

from . import interfaces, latent, layers, library, loading, plugin, streams, thin
from .case import Row, Setup, growth

MODULES = layers, latent, library, interfaces, streams, plugin, loading, thin
CASES = [case for module in MODULES for case in module.CASES]
MOST_GROWTH = 1.25  # more than a linear cost shows when it outgrows a cache


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("make survey", description=__doc__)
    add = parser.add_argument
    add("--only", default="", metavar="PATTERN", help="the features that match this")
    add("--all-rows", action="store_true", help="every input, not just each feature's worst")
    add("--seconds", type=float, default=0.2, metavar="S", help="for each timing (default: 0.2)")
    add("--build", type=Path, default=Path("build"), metavar="DIR", help="where moed is")
    add("--llama-bin", type=Path, required=True, metavar="DIR", help="where llama-bench is")
    return parser.parse_args()


def cells(feature: str, row: Row, power: float | None) -> list[str]:
    times = significant(row.ms), significant(row.limit_ms)
    grows = "" if power is None else f"{power:.2f}"
    return [feature, row.input, row.limit, *times, f"{row.share:.0%}", grows]


def main() -> None:
    options = parse_options()
    ranked: list[tuple[str, Row, float | None]] = []
    for feature, measure in CASES:
        if re.search(options.only, feature, re.IGNORECASE):
            print(feature, file=sys.stderr)
            with TemporaryDirectory(dir=options.build) as scratch:
                setup = Setup(options.build, Path(scratch), options.seconds, options.llama_bin)
                rows = list(measure(setup))
            shown = rows if options.all_rows else [min(rows, key=lambda row: row.share)]
            ranked += [(feature, row, growth(rows)) for row in shown]
    if not ranked:
        sys.exit(f"No feature matches {options.only}")
    ranked.sort(key=lambda entry: entry[1].share)
    heading = ["Feature", "Input", "Limit", "ms", "Limit, ms", "Share", "Growth"]
    print(markdown(heading, [cells(*entry) for entry in ranked], 3))
    if steep := {feature for feature, _, power in ranked if power and power > MOST_GROWTH}:
        sys.exit(f"These grow faster than their inputs: {', '.join(sorted(steep))}")


main()
