"""The results of timing in process, and their table."""

from math import floor, log10
from statistics import geometric_mean
from typing import NamedTuple

from .workload import PLAIN_FORMATS

BEST = "best"  # in each cell, the fastest peer


class Cell(NamedTuple):
    shape: str
    format: str
    tokens: int
    ms: dict[str, float]  # by engine, moed included
    share: float  # of the machine's limit that moed reached
    variants: dict[str, str]  # by peer, the way of running it that was fastest

    def speedup(self, peer: str) -> float | None:
        """How many times as fast moed is. None where that peer does not run this format."""
        times = [ms for name, ms in self.ms.items() if name != "moed" and peer in (name, BEST)]
        return min(times) / self.ms["moed"] if times else None


def peers_of(cells: list[Cell]) -> list[str]:
    return list(dict.fromkeys(name for cell in cells for name in cell.ms if name != "moed"))


def mean_speedup(cells: list[Cell], peer: str) -> float | None:
    speedups = list(filter(None, (cell.speedup(peer) for cell in cells)))
    return geometric_mean(speedups) if speedups else None


def significant(value: float) -> str:
    """Three significant digits, and no exponent."""
    return f"{value:.{max(0, 2 - floor(log10(value)))}f}"


def markdown(heading: list[str], rows: list[list[str]], labels: int) -> str:
    """A table that also lines up as plain text. All but the first `labels` columns are numbers."""
    widths = [max(map(len, column)) for column in zip(heading, *rows, strict=True)]
    rule = ["-" * (width - 1) + ("-" if i < labels else ":") for i, width in enumerate(widths)]

    def line(row: list[str]) -> str:
        padded = (f"{text:{'<' if i < labels else '>'}{widths[i]}}" for i, text in enumerate(row))
        return f"| {' | '.join(padded)} |"

    return "\n".join(map(line, [heading, rule, *rows]))


def ratio(speedup: float | None) -> str:
    return f"{speedup:.2f}" if speedup else ""


def table(cells: list[Cell]) -> str:
    peers = [*peers_of(cells), BEST]

    def row(cell: Cell) -> list[str]:
        figures = [str(cell.tokens), significant(cell.ms["moed"]), f"{cell.share:.0%}"]
        return [cell.shape, cell.format, *figures, *(ratio(cell.speedup(p)) for p in peers)]

    def mean_row(label: str, some: list[Cell]) -> list[str]:
        return ["Geometric mean", label, "", "", "", *(ratio(mean_speedup(some, p)) for p in peers)]

    heading = ["Shape", "Weights", "Tokens", "moed, ms", "Of limit", *(f"vs {p}" for p in peers)]
    rows = list(map(row, cells))
    plain = [cell for cell in cells if cell.format in PLAIN_FORMATS]
    if 0 < len(plain) < len(cells):
        rows.append(mean_row(", ".join(dict.fromkeys(cell.format for cell in plain)), plain))
    return markdown(heading, [*rows, mean_row("all", cells)], 2)
