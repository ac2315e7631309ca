"""The survey of interfaces."""

from .case import Case

CASES: list[Case] = []
