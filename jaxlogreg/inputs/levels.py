"""The levels of a categorical variable: their order, their codes, and checks of text columns."""

import itertools
import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxlogreg.backends.arrays import Indices
from jaxlogreg.errors import LevelsError
from jaxlogreg.inputs.columns import Factor, Level, Values, convert_to_factor, format_levels

MAX_LEVELS = 1_000_000
# The codes of a row whose level is not among a variable's: declared with no training row, or new.
UNUSED_CODE, UNSEEN_CODE = -2, -3
# Text with more levels than this is refused if it has more than one level for every two rows.
_MAX_UNCHECKED_LEVELS = 20
# A number written with a currency, digit groups or a unit, or a date.
_FORMATTED_NUMBER = re.compile(
    r"[^\w\s<>]{0,3} ?\d[\d.,'’\s]*([eE][+-]?\d+)?(\s?[%$€£)-]| \w{1,4})?|\d+[-/]\d+[-/]\d+.*"
)
_BOOLEAN_SYNONYMS = {"False": "0", "True": "1", "0": "False", "1": "True"}


class Variable(NamedTuple):
    """A column of a table, or an expression in a formula."""

    name: str
    # The levels that have training rows, baseline first. None for numbers and booleans.
    levels: tuple[str, ...] | None = None
    # What follows `name` in the name of each column of a numeric variable.
    suffixes: tuple[str, ...] = ("",)
    is_boolean: bool = False
    # The levels that a categorical dtype declares and no training row has.
    unused_levels: tuple[str, ...] = ()


class LevelSet(NamedTuple):
    """The levels of some rows. The sets of batches merge into the set of all their rows."""

    used: list[Level]
    # The order that a categorical dtype declares. Levels that are not in it follow, sorted.
    declared_order: list[Level]
    is_declared: bool

    def merge(self, other: "LevelSet", name: str) -> "LevelSet":
        if self == other:
            return self
        used = list(dict.fromkeys(self.used + other.used))
        _require_level_limit(name, len(used))
        declared_order = _merge_orders(name, self.declared_order, other.declared_order)
        return LevelSet(used, declared_order, self.is_declared or other.is_declared)

    def get_ordered_levels(self) -> list[Level]:
        if self.used == self.declared_order:
            return self.used
        used = set(self.used)
        declared = [level for level in self.declared_order if level in used]
        return declared + sort_levels(used.difference(declared))

    def make_variable(self, name: str) -> Variable:
        _require_level_limit(name, len(self.used))
        levels = format_levels(self.get_ordered_levels())
        if len(distinct := set(levels)) < len(levels):
            raise ValueError(
                f"column {name} has levels that differ only in type, such as 1 and '1'"
            )
        declared = [] if self.used == self.declared_order else format_levels(self.declared_order)
        unused_levels = tuple(level for level in declared if level not in distinct)
        return Variable(name, tuple(levels), unused_levels=unused_levels)


def collect_levels(factor: Factor) -> LevelSet:
    declared_order = factor.levels if factor.is_ordered else []
    return LevelSet(factor.get_used_levels(), declared_order, factor.is_declared)


def infer_variable(name: str, column: Values) -> Variable:
    """Return the variable of a one-dimensional column."""
    if isinstance(column, Factor):
        return collect_levels(column).make_variable(name)
    return Variable(name)


def sort_levels(levels: Iterable[Level]) -> list[Level]:
    """Sort by value, or as text if the levels' types cannot be compared."""
    try:
        return sorted(levels)
    except TypeError:
        return sorted(levels, key=str)


def _merge_orders(name: str, first: list[Level], second: list[Level]) -> list[Level]:
    """Merge the declared orders of two batches.

    A reader that infers categories sorts those of each batch, so sorted orders merge into a sorted
    one. A shared first level stays first, since `C(x, Treatment(level))` puts it there.
    """
    if first == second or not (first and second):
        return first or second
    start = int(first[0] == second[0])
    if all(order[start:] == sort_levels(order[start:]) for order in (first, second)):
        return first[:start] + sort_levels({*first[start:], *second[start:]})
    shorter, longer = sorted((first, second), key=len)
    remaining = iter(longer)
    if all(level in remaining for level in shorter):
        return longer
    raise ValueError(
        f"column {name} has the categories {second[:10]} here and {first[:10]} in earlier rows, "
        "which give no single order. Declare the same categories in every batch."
    )


def _require_level_limit(name: str, level_count: int) -> None:
    if level_count > MAX_LEVELS:
        raise ValueError(
            f"column {name} has more than {MAX_LEVELS:,} different values, which is the limit for "
            "categories. Remove it, or convert it to numbers."
        )


class LevelCoder:
    """Maps a column's values to their indices in `levels`, by matching them as text."""

    def __init__(self, levels: Sequence[str], unused_levels: Sequence[str] = ()) -> None:
        self._levels, self._unused_levels = levels, unused_levels
        # The latest column's levels and their codes, which the batches of a stream often share.
        self._cache: tuple[list[str], Indices | None] = list(levels), None

    @cached_property
    def _code_of(self) -> dict[str, int]:
        unused = dict.fromkeys(self._unused_levels, UNUSED_CODE)
        return unused | dict(zip(self._levels, itertools.count()))

    def encode(self, column: Values) -> Indices:
        """Return each row's index in `levels`, -1 for a null, `UNUSED_CODE` or `UNSEEN_CODE`."""
        factor = convert_to_factor(column)
        if 8 * len(factor.codes) < len(factor.levels):
            factor = factor.drop_unused_levels()
        texts, (cached_texts, level_codes) = format_levels(factor.levels), self._cache
        if len(self._levels) <= 2 and not factor.is_text:
            # A boolean column matches the levels 0 and 1, and the reverse.
            texts = [t if t in self._code_of else _BOOLEAN_SYNONYMS.get(t, t) for t in texts]
        if texts != cached_texts:
            level_codes = np.array(
                [*map(self._code_of.get, texts, itertools.repeat(UNSEEN_CODE)), -1]
            )
            self._cache = texts, level_codes
        if level_codes is None:
            return factor.codes.astype(np.intp, copy=False)
        return level_codes.take(factor.codes)


def require_categories(name: str, levels: Sequence[str], row_count: int) -> None:
    """Refuse the levels of a text column if they look like numbers, IDs or misspellings."""
    words = [level for level in levels if not _FORMATTED_NUMBER.fullmatch(level.strip())]
    if 2 * len(words) < len(levels) and (words or len(levels) > _MAX_UNCHECKED_LEVELS):
        detail = f"but also {words[0]!r}" if words else "written as text"
        raise LevelsError(name, f"holds numbers, {detail}")
    if len(levels) > max(_MAX_UNCHECKED_LEVELS, row_count / 2):
        raise LevelsError(
            name, f"has {len(levels):,} different values in {row_count:,} rows, like an ID"
        )
    require_one_spelling(name, levels)


def require_one_spelling(name: str, levels: Iterable[Level]) -> None:
    """Refuse two levels that differ only in case, white space or a final full stop."""
    spellings: dict[str, str] = {}
    for level in (level for level in levels if isinstance(level, str)):
        key = "".join(unicodedata.normalize("NFKC", level).casefold().rstrip(".\0").split())
        if (first := spellings.setdefault(key, level)) != level:
            raise LevelsError(name, f"has both {first!r} and {level!r}, which may be one value")
