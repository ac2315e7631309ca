"""What the survey is made of: cases, each of which times one feature on a few inputs."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from math import log
from pathlib import Path
from typing import NamedTuple


class Setup(NamedTuple):
    build: Path  # holds moed, moed-load, the plugin and the survey's own program
    scratch: Path  # emptied after each case
    seconds: float  # for each timing
    llama_bin: Path  # holds llama-bench


class Row(NamedTuple):
    input: str
    ms: float
    limit_ms: float  # measured in the same run, by other code than that which is timed
    limit: str  # what sets it, in a few words
    series: str = ""  # rows that differ only in their size have the same one
    size: int = 0  # of the input, in any unit; 0 if the row is in no series

    @property
    def share(self) -> float:
        return self.limit_ms / self.ms


def batch_row(label: str, tokens: int, ms: float, limit_ms: float, limit: str) -> Row:
    return Row(f"{label}, batch of {tokens}", ms, limit_ms, limit, label, tokens)


def growth(rows: list[Row]) -> float | None:
    """The power of the input's size that the time follows, between the two largest inputs of a
    series: 1 if it is linear. It is the worst series', and None if there is no series."""
    series: dict[str, list[Row]] = defaultdict(list)
    for row in sorted(rows, key=lambda row: -row.size):
        series[row.series] += [row] if row.size else []
    pairs = (ordered[:2] for ordered in series.values() if len(ordered) > 1)
    return max((log(a.ms / b.ms) / log(a.size / b.size) for a, b in pairs), default=None)


class Case(NamedTuple):
    feature: str
    measure: Callable[[Setup], Iterable[Row]]
