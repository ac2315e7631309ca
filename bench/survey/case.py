"""What the survey is made of: cases, each of which times one feature on a few inputs."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple


class Setup(NamedTuple):
    build: Path  # holds moed and moed-load
    scratch: Path  # emptied after each case
    seconds: float  # for each timing


class Row(NamedTuple):
    input: str
    ms: float
    limit_ms: float  # measured in the same run, by other code than that which is timed
    limit: str  # what sets it, in a few words

    @property
    def share(self) -> float:
        return self.limit_ms / self.ms


class Case(NamedTuple):
    feature: str
    measure: Callable[[Setup], Iterable[Row]]
