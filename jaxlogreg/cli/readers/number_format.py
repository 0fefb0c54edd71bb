"""Whether a text file's decimal mark is a point or a comma, and how its numbers are parsed."""

from collections.abc import Mapping
from typing import NamedTuple

from jaxlogreg.cli.readers.dialect import WHITESPACE
from jaxlogreg.cli.readers.text_database import TextDatabase

# These separate thousands under either decimal mark.
GROUP_SEPARATORS = " \xa0\u202f\u2009'’"
_SIGN = "[+−–-]?"
_DECIMAL_COMMA_NUMBER = rf"{_SIGN}\d*,\d+([eE]{_SIGN}\d+)?"


def make_match_sql(text: str, pattern: str) -> str:
    return f"regexp_full_match({text}, $${pattern}$$)"


def _make_grouped_pattern(separators: str, suffix: str = "") -> str:
    return rf"{_SIGN}[1-9]\d{{0,2}}([{separators}]\d\d\d?)*[{separators}]\d\d\d{suffix}"


class NumberFormat(NamedTuple):
    decimal_mark: str
    # Whether the other one of point and comma separates thousands.
    has_grouping: bool

    def make_number_sql(self, field: str) -> str:
        """Return SQL that parses a field which a plain cast does not read, or gives NULL."""
        is_comma = self.decimal_mark == ","
        separators = GROUP_SEPARATORS + ("." if is_comma else ",") * self.has_grouping
        text = f"trim({field}, '{WHITESPACE}')"
        pattern = _make_grouped_pattern(separators, rf"([{self.decimal_mark}]\d*)?")
        without_separators = f"translate({text}, $${separators}$$, '')"
        text = f"if({make_match_sql(text, pattern)}, {without_separators}, {text})"
        marks = ",." * is_comma
        # With an underscore or an n, DuckDB would cast 18_24 or NaN.
        return f"try_cast(translate({text}, '−–{marks}_nN', '--{marks[::-1]}xxx') AS DOUBLE)"


class _Examples(NamedTuple):
    """For one column, a field of each form or None."""

    column_index: int
    # 4.373,15
    grouped_by_points: str | None
    # 7,25 or 4 373,15
    decimal_comma: str | None
    # 4,373.15 or 1,234,567
    grouped_by_commas: str | None
    # 1,234
    ambiguous_comma: str | None


def _find_examples(database: TextDatabase, names: Mapping[int, str]) -> list[_Examples]:
    def make_condition(separators: str, suffix: str = "") -> str:
        return make_match_sql("text", _make_grouped_pattern(separators, suffix))

    is_decimal_comma = make_match_sql("text", _DECIMAL_COMMA_NUMBER)
    conditions = [
        make_condition(".", r",\d+"),
        f"{is_decimal_comma} AND NOT {make_condition(',')} "
        f"OR {make_condition(GROUP_SEPARATORS, ',[0-9]+')}",
        make_condition(",", r"(\.\d*|,\d\d\d(\.\d*)?)"),
        make_condition(","),
    ]
    examples = ", ".join(f"min(text) FILTER ({condition})" for condition in conditions)
    rows = database.fetch_rows(
        f"SELECT column_index, {examples} FROM strings WHERE contains(text, ',') "
        "GROUP BY 1 ORDER BY 1"
    )
    return [_Examples(*row) for row in rows if row[0] in names]


def _find_plain_number(database: TextDatabase, index: int, condition: str) -> str | None:
    """Return the first field that a plain cast reads and that meets `condition` on `text`."""
    numbers = f"SELECT trim(c{index}) AS text FROM fields WHERE x{index} NOTNULL"
    rows = database.fetch_rows(f"FROM ({numbers}) WHERE {condition} LIMIT 1")
    return rows[0][0] if rows else None


def _make_ambiguity_error(name: str, example: str, mark: str) -> ValueError:
    mark_name, other_mark = ("comma", ".") if mark == "," else ("point", ",")
    return ValueError(
        f"column {name} has {example!r}. Pass --decimal {other_mark} if that {mark_name} "
        f"separates thousands, or --decimal {mark} if it is the decimal mark."
    )


def _check_points(
    database: TextDatabase, names: Mapping[int, str], is_grouping_plausible: bool
) -> None:
    """Raise if every point may separate thousands, as in 2.637.

    Unless `is_grouping_plausible`, the column must also have integers, which printing with three
    decimals would not give.
    """
    has_point = database.select_per_column(
        {index: f"bool_or(contains(c{index}, '.') AND x{index} NOTNULL)" for index in names}
    )
    indices = [index for index in names if has_point[index]]
    is_grouped = make_match_sql("text", _make_grouped_pattern("."))
    for index in indices:
        if _find_plain_number(database, index, f"contains(text, '.') AND NOT {is_grouped}"):
            return
    for index in indices:
        if is_grouping_plausible or _find_plain_number(database, index, "NOT contains(text, '.')"):
            example = _find_plain_number(database, index, is_grouped)
            raise _make_ambiguity_error(names[index], str(example), ".")


def detect_number_format(
    database: TextDatabase, names: Mapping[int, str], separator: str
) -> NumberFormat:
    """Infer the format from the columns in `names`, or raise if a number has two readings."""
    examples = _find_examples(database, names)
    if any(column.grouped_by_points for column in examples):
        return NumberFormat(",", has_grouping=True)
    if any(column.grouped_by_commas for column in examples):
        return NumberFormat(".", has_grouping=True)
    for column in examples:
        index = column.column_index
        if column.decimal_comma and not _find_plain_number(database, index, "contains(text, '.')"):
            _check_points(database, names, is_grouping_plausible=True)
            return NumberFormat(",", has_grouping=False)
    for column in examples:
        if column.ambiguous_comma:
            raise _make_ambiguity_error(names[column.column_index], column.ambiguous_comma, ",")
    # Locales that group with points separate fields with semicolons, and never with commas.
    if separator != ",":
        _check_points(database, names, is_grouping_plausible=separator == ";")
    return NumberFormat(".", has_grouping=False)
