"""Times every feature on small and large inputs, and ranks them by their share of the limit.

Run it as: make survey ARGS="OPTION..."
"""

import argparse
import re
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from peers.report import markdown, significant

from . import interfaces, layers, loading
from .case import Row, Setup

CASES = [*layers.CASES, *interfaces.CASES, *loading.CASES]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("make survey", description=__doc__)
    add = parser.add_argument
    add("--only", default="", metavar="PATTERN", help="the features that match this")
    add("--all-rows", action="store_true", help="every input, not just each feature's worst")
    add("--seconds", type=float, default=0.2, metavar="S", help="for each timing (default: 0.2)")
    add("--build", type=Path, default=Path("build"), metavar="DIR", help="where moed is")
    return parser.parse_args()


def cells(feature: str, row: Row) -> list[str]:
    times = significant(row.ms), significant(row.limit_ms)
    return [feature, row.input, row.limit, *times, f"{row.share:.0%}"]


def main() -> None:
    options = parse_options()
    ranked: list[tuple[str, Row]] = []
    for feature, measure in CASES:
        if re.search(options.only, feature, re.IGNORECASE):
            print(feature, file=sys.stderr)
            with TemporaryDirectory(dir=options.build) as scratch:
                rows = list(measure(Setup(options.build, Path(scratch), options.seconds)))
            shown = rows if options.all_rows else [min(rows, key=lambda row: row.share)]
            ranked += [(feature, row) for row in shown]
    ranked.sort(key=lambda entry: entry[1].share)
    heading = ["Feature", "Input", "Limit", "ms", "Limit, ms", "Share"]
    print(markdown(heading, [cells(*entry) for entry in ranked], 3))


main()
