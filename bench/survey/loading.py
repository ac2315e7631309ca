"""The survey of loading."""

from .case import Case

CASES: list[Case] = []
