"""Finding a text file's header and separator in its first lines.

DuckDB's own detection may skip rows or read an apostrophe as a quote, so it is not used.
"""

import csv
import re
from collections.abc import Iterator
from typing import NamedTuple

from jaxlogreg.cli.readers.base import FileOptions, make_column_error

# In the order of preference. A comma may also be a decimal mark, and a space part of a field.
_SEPARATORS = "\t", ";", "|", ",", " "
HEADER_SEARCH_LINE_COUNT = 100
WHITESPACE = " \t\xa0"
_NUMBER = re.compile(r"[+−-]?[\d.,]*\d[\d.,]*([eE][+-]?\d+)?")
_NULL_STRINGS = "", "NA", "NaN", "nan", "?", "."
WIDTH_ADVICE = "Make every row as wide as the header, or pass --separator or --skip."


class Dialect(NamedTuple):
    separator: str
    # The number of lines before the first data row, including the header.
    preamble_line_count: int
    names: list[str]
    # R and pandas may omit the column of row names from the header.
    has_row_names: bool = False


class _Row(NamedTuple):
    fields: list[str]
    start_line: int
    stop_line: int


def collapse_spaces(lines: str, quote: str) -> str:
    """Replace each run of spaces and tabs outside quotes with one space, and trim each line."""
    parts = f"\n{lines}".split(quote) if quote else [f"\n{lines}"]
    parts[::2] = [
        re.sub("  +", " ", part.replace("\t", " ")).replace(" \n", "\n").replace("\n ", "\n")
        for part in parts[::2]
    ]
    return quote.join(parts)[1:]


def _split_rows(head: str, separator: str, quote: str, skip: int) -> list[_Row]:
    """Return the rows that are not blank."""
    head = "".join(f"{line}\n" for line in head.split("\n")[skip:])
    head = collapse_spaces(head, quote) if separator == " " else head
    # The csv module accepts only a one-character separator.
    lines = (f"{line}\n" for line in head.replace(separator, "\x1f").split("\n"))
    reader = csv.reader(lines, delimiter="\x1f", quotechar=quote or None, skipinitialspace=True)
    rows, start_line = [], skip
    try:
        for raw_fields in reader:
            fields = [field.replace("\x1f", separator).strip(WHITESPACE) for field in raw_fields]
            if any(fields):
                rows.append(_Row(fields, start_line, skip + reader.line_num))
            start_line = skip + reader.line_num
    except csv.Error:
        # An unterminated field: the earlier rows suffice, or this is not the separator.
        pass
    return rows


def _is_typical_width(width: int, rows: list[_Row]) -> bool:
    return 2 * sum(len(row.fields) == width for row in rows) >= len(rows)


def _is_data_row(rows: list[_Row], row_index: int, name_index: int) -> bool:
    """Return whether a row is data, although its field `name_index` equals the requested name."""
    names = rows[row_index].fields
    other_rows = [
        row.fields for row in rows if len(row.fields) == len(names) and row is not rows[row_index]
    ]
    columns = list(zip(*other_rows, strict=True)) or [()] * len(names)
    is_number = [bool(_NUMBER.fullmatch(name)) for name in names]
    is_value = [name in column for name, column in zip(names, columns, strict=True)]
    text_indices = [
        index
        for index, name in enumerate(names)
        if not is_number[index] and name not in _NULL_STRINGS
    ]
    is_first = not any(
        len(row.fields) == len(names) and all(row.fields) for row in rows[:row_index]
    )
    for index in text_indices:
        if 2 * sum(bool(_NUMBER.fullmatch(field)) for field in columns[index]) > len(other_rows):
            return False
    if not is_number[name_index]:
        return all(
            is_value[index] or (index == name_index and not is_first) for index in text_indices
        )
    # pandas names the columns of an array 0, 1, ...
    nonempty_names = [name for name in names if name]
    is_range = nonempty_names == list(map(str, range(len(nonempty_names))))
    return is_value[name_index] or not (is_range and len(nonempty_names) > 2)


def _list_candidates(
    rows: list[_Row], separator: str, header_name: str | None, has_skip: bool
) -> Iterator[tuple[tuple[bool, ...], Dialect]]:
    """Yield each possible dialect, with a score for its agreement with the later rows."""
    for index, (fields, start_line, stop_line) in enumerate(
        rows[:1] if header_name is None else rows
    ):
        later_rows, width = rows[index + 1 :], len(fields)
        is_full = _is_typical_width(width, later_rows)
        if header_name is None:
            names = [str(number) for number in range(1, 1 + width)]
            yield (is_full, width > 1, True), Dialect(separator, start_line, names)
        elif header_name.casefold() in (folded := [field.casefold() for field in fields]):
            is_declared = has_skip and index == 0
            if not is_declared and _is_data_row(rows, index, folded.index(header_name.casefold())):
                continue
            is_short = not is_full and _is_typical_width(width + 1, later_rows)
            has_row_names = is_short and any(row.fields[-1] for row in later_rows)
            names = ["", *fields] if has_row_names else [*fields, ""] if is_short else fields
            score = is_full or is_short, width > 1, index <= len(later_rows), is_full
            yield score, Dialect(separator, stop_line, names, has_row_names)


def detect_dialect(head: str, header_name: str, options: FileOptions) -> Dialect:
    """The header is the first row that contains `header_name` and is as wide as the later rows."""
    separators = _SEPARATORS if options.separator is None else [options.separator]
    rows_by_separator = {
        separator: _split_rows(head, separator, options.quote, options.skip or 0)
        for separator in separators
    }
    required_name = None if options.no_header else header_name
    candidates = [
        candidate
        for separator, rows in rows_by_separator.items()
        for candidate in _list_candidates(rows, separator, required_name, options.skip is not None)
    ]
    if not candidates:
        raise _make_header_error(list(rows_by_separator.values()), header_name, options.file)
    return max(candidates, key=lambda candidate: candidate[0])[1]


def _make_header_error(splits: list[list[_Row]], header_name: str, path: str) -> ValueError:
    wide_rows = [
        row.fields
        for rows in splits
        for index, row in enumerate(rows[:5])
        if len(row.fields) > 1 and _is_typical_width(len(row.fields), rows[index:])
    ]
    first_row = next(iter(wide_rows or [row.fields for rows in splits for row in rows]), None)
    if first_row is None:
        return ValueError(f"{path} is empty")
    advice = "If it has no header, pass --no-header, which names the columns 1, 2, ..."
    if header_name.casefold() in map(str.casefold, first_row):
        return ValueError(
            f"the first row of {path} has {header_name}, but looks like the rows below it. "
            f"{advice} If that row is the header, pass --skip with the count of lines above it."
        )
    error = make_column_error(path, header_name, first_row)
    return ValueError(f"{error}. Check the name, or pass --separator or --skip. {advice}")
