"""An Excel worksheet as CSV text.

A cell has a type but a column does not, and worksheets have titles, units and totals as text files
do. So the text reader finds the header and infers the column types.
"""

import csv
import io
import itertools
import re

from jaxlogreg.cli.readers.base import FileOptions, open_file
from jaxlogreg.cli.readers.dialect import HEADER_SEARCH_LINE_COUNT
from jaxlogreg.imports import import_optional

type _Rows = list[list[object]]

_NUMBER_WITH_COMMA = re.compile(r"\W*\d[\d\s.'’]*,[\d.,]+\s*")


def convert_worksheet(options: FileOptions, header_name: str) -> io.StringIO:
    """Convert the sheet that --sheet names, or else the only visible one with `header_name`."""
    sheets = _read_sheets(options)
    names = [name for name, rows in sheets.items() if _has_header(rows, header_name)]
    if options.no_header or not names:
        names = [name for name, rows in sheets.items() if rows]
    if len(names) > 1:
        raise ValueError(
            f"{options.file} has the sheets {_format_names(names)}. Pass --sheet NAME."
        )
    text = io.StringIO(newline=None)
    rows = sheets[names[0]] if names else []
    # If text cells may have a decimal comma, a numeric cell's point could be taken for a separator.
    avoids_points = options.decimal == "," or any(
        isinstance(value, str) and _NUMBER_WITH_COMMA.fullmatch(value)
        for row in rows
        for value in row
    )
    csv.writer(text, lineterminator="\n").writerows(
        [_format_value(value, avoids_points) for value in row] for row in rows
    )
    text.seek(0)
    return text


def _read_sheets(options: FileOptions) -> dict[str, _Rows]:
    calamine = import_optional("python_calamine", "tables", "Reading an Excel file")
    with open_file(options.file) as stream:
        try:
            workbook = calamine.load_workbook(stream)
            if options.sheet is None:
                visible = calamine.SheetVisibleEnum.Visible
                names = [
                    sheet.name for sheet in workbook.sheets_metadata if sheet.visible == visible
                ]
            elif options.sheet in workbook.sheet_names:
                names = [options.sheet]
            else:
                raise ValueError(
                    f"{options.file} has no sheet {options.sheet!r}; "
                    f"it has {_format_names(workbook.sheet_names)}"
                )
            return {
                name: workbook.get_sheet_by_name(name).to_python(skip_empty_area=False)
                for name in names
            }
        except calamine.CalamineError as error:
            raise ValueError(f"cannot read {options.file} as excel: {error}") from None


def _has_header(rows: _Rows, header_name: str) -> bool:
    values = itertools.chain.from_iterable(rows[:HEADER_SEARCH_LINE_COUNT])
    return header_name.casefold() in (_format_value(value).strip().casefold() for value in values)


def _format_names(names: list[str]) -> str:
    return ", ".join(map(repr, names))


def _format_value(value: object, avoids_points: bool = False) -> str:
    """Excel stores every number as a float. 2.0 is written 2; and 2.5, without a point, 25e-1."""
    text = str(value).removesuffix(".0") if isinstance(value, float) else str(value)
    if not (avoids_points and isinstance(value, float) and "." in text):
        return text
    mantissa, _, exponent = text.partition("e")
    whole, _, fraction = mantissa.partition(".")
    return f"{whole}{fraction}e{int(exponent or 0) - len(fraction)}"
