"""The survey of layers."""

from .case import Case

CASES: list[Case] = []
