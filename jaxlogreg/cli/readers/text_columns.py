"""Type inference for the columns of a text file, and the checks against misreading them."""

import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxlogreg.cli.readers.base import ColumnBatch, ColumnReader, FileOptions, ReadType
from jaxlogreg.cli.readers.levels import BOOLEANS, parse_levels, reorder_levels
from jaxlogreg.cli.readers.number_format import (
    GROUP_SEPARATORS,
    NumberFormat,
    detect_number_format,
    make_match_sql,
)
from jaxlogreg.cli.readers.text_database import TextDatabase
from jaxlogreg.errors import LevelsError
from jaxlogreg.inputs.columns import Factor, Values, attach_nulls, take_rows
from jaxlogreg.inputs.containers import read_column

_TOTAL_PATTERN = r"(?i)(grand |sub-?)?(totals?|sum|average):?"
# Among numbers these are missing values. Among other text they may be levels.
_NULL_MARKERS = r"('?', '.', '..', '\N', '<NA>', 'na', 'NAN', '-nan', '#NULL!')"
# A number with a currency, a percent sign, brackets, or separators that fit no convention.
_FORMATTED_NUMBER = re.compile(rf"[^\w\s<>]{{0,3}} ?\d[\d.,{GROUP_SEPARATORS}]*\s?[%$€£)-]?")
_MAX_EXACT_INTEGER = 2**53


class _Profile(NamedTuple):
    """Counts of the fields of a column that a plain cast does not read."""

    null_count: int = 0
    # Numbers in another notation, such as 7,25.
    formatted_count: int = 0
    # Fields that are neither null nor numbers; the first of them, and its row.
    string_count: int = 0
    first_string: str | None = None
    first_string_row: int | None = None
    is_boolean: bool = False
    has_null_markers: bool = False


class _Decoder(NamedTuple):
    """The SQL that selects a column, and the function from its result to typed values."""

    sql: str
    decode: Callable[[NDArray[Any]], Values]


class TextColumnReader(ColumnReader):
    def __init__(
        self,
        database: TextDatabase,
        options: FileOptions,
        indices: Mapping[str, int],
        read_types: Mapping[str, ReadType],
    ) -> None:
        self._database, self._options, self._indices = database, options, indices
        self.row_count = database.row_count
        self._names = {index: name for name, index in indices.items()}
        self._read_types = {indices[name]: read_types[name] for name in read_types}
        self._number_format = self._get_number_format()
        if self._number_format.decimal_mark == ",":
            database.invalidate_decimal_points(list(self._names))
        rows = database.fetch_rows("SELECT DISTINCT column_index FROM strings")
        indices_with_strings = {index for (index,) in rows}
        self._profiles = {
            index: self._make_profile(index) if index in indices_with_strings else _Profile()
            for index in self._names
        }
        numeric_indices = [
            index
            for index, profile in self._profiles.items()
            if not (profile.string_count or self._is_declared_text(index))
        ]
        sums = self._select_numbers("sum({})", numeric_indices)
        for index in (index for index, total in sums.items() if not math.isfinite(total or 0)):
            raise ValueError(f"column {self._names[index]} has a value that is not finite")
        if options.skip_last is None:
            self._check_totals_row(sums)
        self._check_units_row()
        # A fractional sum shows that a column is not of integers, without another scan.
        magnitudes = self._select_numbers(
            "max(if({0} <> floor({0}), 'inf'::DOUBLE, abs({0})))",
            [index for index, total in sums.items() if total is not None and total.is_integer()],
        )
        self._factors: dict[int, Factor] = {}
        self._decoders = {
            index: self._make_number_decoder(index, magnitudes.get(index, math.inf))
            if index in sums
            else self._make_string_decoder(index)
            for index in self._names
        }

    def _is_declared_text(self, index: int) -> bool:
        return self._read_types.get(index, "numeric") != "numeric"

    def _get_number_format(self) -> NumberFormat:
        options = self._options
        if options.decimal:
            return NumberFormat(options.decimal, has_grouping=True)
        names = {
            index: name for index, name in self._names.items() if not self._is_declared_text(index)
        }
        return detect_number_format(self._database, names, str(options.separator))

    def _make_profile(self, index: int) -> _Profile:
        is_number = f"{self._number_format.make_number_sql('text')} NOTNULL"
        is_string, is_marker = "text NOTNULL AND NOT is_number", f"text IN {_NULL_MARKERS}"
        is_boolean_text = "lower(text) IN ('true', 'false')"
        conditions = "text ISNULL", "is_number", is_string, is_marker, is_boolean_text
        sums = ", ".join(f"coalesce(sum(row_count) FILTER ({sql}), 0)" for sql in conditions)
        ((*counts, first_string, first_row),) = self._database.fetch_rows(
            f"SELECT {sums}, arg_min(text, ({is_marker}, first_row)) FILTER ({is_string}), "
            f"min(first_row) FILTER ({is_string}) "
            f"FROM (SELECT *, {is_number} AS is_number FROM strings WHERE column_index = {index})"
        )
        null_count, formatted_count, string_count, marker_count, boolean_count = counts
        if marker_count == string_count and self._read_types.get(index) != "text":
            return _Profile(null_count + marker_count, formatted_count, has_null_markers=True)
        is_boolean = boolean_count + null_count == self.row_count
        return _Profile(
            null_count, formatted_count, string_count, first_string, first_row, is_boolean
        )

    def _make_number_sql(self, index: int) -> str:
        if not self._profiles[index].formatted_count:
            return f"x{index}"
        return f"coalesce(x{index}, {self._number_format.make_number_sql(f'c{index}')})"

    def _select_numbers(
        self, template: str, indices: Collection[int], where: str = "true"
    ) -> dict[int, float | None]:
        expressions = {index: template.format(self._make_number_sql(index)) for index in indices}
        return self._database.select_per_column(expressions, where)

    def _is_mostly_numeric(self, index: int) -> bool:
        profile = self._profiles[index]
        return 2 * profile.string_count < self.row_count - profile.null_count

    def _check_totals_row(self, sums: dict[int, float | None]) -> None:
        advice = "Remove it, or pass --skip-last 1; or --skip-last 0 to keep it."
        for count, text in self._database.fetch_rows(
            f"SELECT sum(row_count), min(text) FROM strings "
            f"WHERE {make_match_sql('text', _TOTAL_PATTERN)} GROUP BY column_index "
            "ORDER BY column_index"
        ):
            # A more frequent value is a level.
            if count <= max(2, self.row_count // 50):
                raise ValueError(f"a row has {text!r}, so it looks like totals. {advice}")
        last_row = self._select_numbers("{}", sums, f"rowid = {self._database.last_row}")
        is_sum = [
            math.isclose(2 * value, sums[index] or 0, rel_tol=1e-3)
            for index, value in last_row.items()
            if value
        ]
        if self.row_count > 8 and 2 * sum(is_sum) > len(is_sum):
            raise ValueError(f"the last row is the sum of the others. {advice}")

    def _check_units_row(self) -> None:
        for index, profile in self._profiles.items():
            is_first = profile.first_string_row == self._database.first_row
            is_only_string = profile.string_count == 1 and self._is_mostly_numeric(index)
            if is_first and is_only_string and not self._is_declared_text(index):
                text = profile.first_string
                if self._options.no_header:
                    raise ValueError(f"the first row has {text!r} above numbers, like a header")
                raise ValueError(
                    f"the first row under the header has {text!r} in column {self._names[index]}, "
                    "which otherwise holds numbers. If that row gives units, pass --skip-first 1; "
                    "otherwise correct the value."
                )

    def check_inferred_types(self) -> None:
        for index in sorted(self._factors.keys() - self._read_types.keys()):
            name, text = self._names[index], self._profiles[index].first_string
            if self._is_mostly_numeric(index):
                raise LevelsError(name, f"holds numbers, but also {text!r}")
            if all(map(_FORMATTED_NUMBER.fullmatch, self._factors[index].levels)):
                raise LevelsError(name, f"holds numbers in an unsupported format, such as {text!r}")

    def _make_number_decoder(self, index: int, integer_magnitude: float | None) -> _Decoder:
        """`integer_magnitude` is the largest absolute value, or infinity if one is fractional."""
        sql = self._make_number_sql(index)
        if self._profiles[index].null_count:
            sql = f"coalesce({sql}, 'nan'::DOUBLE)"
        if integer_magnitude is None or integer_magnitude == math.inf:
            return _Decoder(sql, np.asarray)
        if integer_magnitude < _MAX_EXACT_INTEGER:
            return _Decoder(sql, _decode_integers)
        # A double would merge identifiers, so plain digits are parsed exactly.
        is_plain = make_match_sql(f"trim(c{index})", r"[+-]?[0-9]+(\.0*)?")
        condition = f"bool_and({self._make_number_sql(index)} ISNULL OR {is_plain})"
        if self._database.select_per_column({index: condition})[index]:
            return _Decoder(f"if(x{index} ISNULL, '', c{index})", _decode_large_integers)
        return _Decoder(sql, np.asarray)

    def _make_string_decoder(self, index: int) -> _Decoder:
        name, profile = self._names[index], self._profiles[index]
        read_type = self._read_types.get(index)
        is_boolean = profile.is_boolean and not self._is_declared_text(index)
        if read_type == "numeric" and not is_boolean:
            raise ValueError(f"column {name} must hold numbers, but has {profile.first_string!r}")
        factor = self._create_enum(index)
        values: Values = factor
        if is_boolean:
            booleans = np.array([*(BOOLEANS[level.lower()] for level in factor.levels), False])
            values = attach_nulls(booleans.take(factor.codes), factor.codes < 0)
        elif read_type == "category":
            values = parse_levels(name, factor)
        elif read_type is None:
            values = self._factors[index] = factor._replace(is_declared=False, is_ordered=False)
        sql = f"coalesce(enum_code(c{index}::enum{index})::INT, -1)"
        return _Decoder(sql, lambda enum_codes: take_rows(values, enum_codes))

    def _create_enum(self, index: int) -> Factor:
        """Create an ENUM of the column's fields. Return a row for each member, and one for NULL.

        The levels are trimmed text, in numeric order if all are numbers.
        """
        database, profile = self._database, self._profiles[index]
        members = f"SELECT DISTINCT c{index} FROM fields WHERE c{index} NOTNULL"
        database.fetch_rows(
            f"CREATE TYPE enum{index} AS ENUM (({members}) UNION SELECT '' ORDER BY 1)"
        )
        text = database.make_text_sql("field")
        if profile.has_null_markers:
            text = f"if({text} IN {_NULL_MARKERS}, NULL, {text})"
        sort_key = "0" if profile.string_count else self._number_format.make_number_sql("field")
        rows = database.fetch_rows(
            f"SELECT {text}, coalesce({sort_key}, 0) "
            f"FROM (SELECT unnest(enum_range(NULL::enum{index})) AS field)"
        )
        sort_keys = {level: (key, level) for level, key in rows if level is not None}
        fields = Factor(np.append(np.arange(len(rows)), -1), [level for level, _ in rows])
        return reorder_levels(fields, sorted(sort_keys, key=sort_keys.__getitem__))

    def _read_rows(self, names: Collection[str], where: str) -> ColumnBatch:
        decoders = [self._decoders[self._indices[name]] for name in names]
        selection = ", ".join(f"{decoder.sql} AS v{i}" for i, decoder in enumerate(decoders))
        arrays = self._database.fetch_columns(f"SELECT {selection} FROM fields WHERE {where}")
        return {
            name: decoder.decode(array)
            for name, decoder, array in zip(names, decoders, arrays, strict=True)
        }

    def read_all(self, names: Collection[str]) -> ColumnBatch:
        return self._read_rows(names, "true")

    def read_batches(self, names: Collection[str], batch_size: int) -> Iterator[ColumnBatch]:
        for start in range(self._database.first_row, self._database.last_row + 1, batch_size):
            yield self._read_rows(names, f"rowid >= {start} AND rowid < {start + batch_size}")


def _decode_integers(numbers: NDArray[np.float64]) -> Values:
    is_null = np.isnan(numbers)
    return attach_nulls(np.where(is_null, 0, numbers).astype(np.int64), is_null)


def _decode_large_integers(fields: NDArray[np.object_]) -> Values:
    integers = [int(field.partition(".")[0]) if field else None for field in fields.tolist()]
    return read_column("", np.array(integers, object))
