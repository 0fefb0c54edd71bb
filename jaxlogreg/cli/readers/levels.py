"""The types of levels that a file stores as text."""

import re
from collections.abc import Sequence

import numpy as np

from jaxlogreg.inputs.columns import Factor, Level, format_level

BOOLEANS = {"false": False, "true": True}
_INTEGER = re.compile(r"(0|-?[1-9][0-9]*)(\.0+)?")
NUMBER = re.compile(r"[+-]?[0-9]+(\.[0-9]*)?([eE][+-]?[0-9]+)?")


def parse_level(text: str) -> Level:
    """Return `text` as a boolean or number, unless that would lose its spelling, as for 007."""
    if match := _INTEGER.fullmatch(text):
        return int(match[1])
    if NUMBER.fullmatch(text) and format_level(float(text)) == text:
        return float(text)
    return BOOLEANS.get(text.lower(), text)


def reorder_levels(factor: Factor, levels: Sequence[Level]) -> Factor:
    """Return a categorical column with `levels` in this order. Any other level becomes a null."""
    code_of = {level: code for code, level in enumerate(levels)}
    new_codes = np.array([*(code_of.get(level, -1) for level in factor.levels), -1], np.int32)
    return Factor(new_codes.take(factor.codes), list(levels), is_declared=True, is_ordered=True)


def parse_levels(name: str, factor: Factor) -> Factor:
    """Convert text levels to sorted numbers or booleans, if all of them have one of those types."""
    levels = list(map(parse_level, factor.levels))
    level_types = set(map(type, levels))
    if not (level_types <= {int, float} or level_types == {bool}):
        return factor
    spellings: dict[Level, str] = {}
    for level, text in zip(levels, factor.levels, strict=True):
        if spellings.setdefault(level, text) != text:
            raise ValueError(f"column {name} has both {spellings[level]!r} and {text!r}")
    return reorder_levels(factor._replace(levels=levels), sorted(levels))
