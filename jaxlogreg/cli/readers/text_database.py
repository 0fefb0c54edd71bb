"""The DuckDB tables that hold a parsed text file."""

import itertools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from jaxlogreg.cli.readers.dialect import WHITESPACE

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection
    from numpy.typing import NDArray

_NULL_STRINGS = "('', 'NA', 'N/A', 'n/a', '#N/A', 'NaN', 'nan', 'NULL', 'null')"


class TextDatabase:
    """Two tables, in which the file's columns are identified by index.

    `fields` has each field as text (c0, c1, ...) and, if a plain cast reads it, as a number
    (x0, x1, ...). `strings` has each distinct other field of each `column_index`: its `text`,
    trimmed or NULL if missing, its `row_count` and its `first_row`. Type inference reads `strings`,
    so a column of plain numbers adds no work.
    """

    def __init__(self, connection: "DuckDBPyConnection") -> None:
        self._connection = connection
        self.row_count = self.first_row = self.last_row = 0

    def interrupt(self) -> None:
        self._connection.interrupt()

    def fetch_rows(self, query: str, *parameters: object) -> list[tuple[Any, ...]]:
        return self._connection.execute(query, parameters).fetchall()

    def fetch_columns(self, query: str) -> "list[NDArray[Any]]":
        """The rows are in the order of the file."""
        with self._connection.cursor() as cursor:
            return list(cursor.execute(query).fetchnumpy().values())

    def select_per_column(self, expressions: dict[int, str], where: str = "true") -> dict[int, Any]:
        """Evaluate one expression a column, in a query on `fields` that returns one row."""
        if not expressions:
            return {}
        query = f"SELECT {', '.join(expressions.values())} FROM fields WHERE {where}"
        return dict(zip(expressions, self.fetch_rows(query)[0], strict=True))

    @staticmethod
    def make_text_sql(field: str) -> str:
        """Return SQL for a field as trimmed text, or NULL if it is missing."""
        trimmed = f"trim({field}, '{WHITESPACE}')"
        return f"if({trimmed} IN {_NULL_STRINGS}, NULL, {trimmed})"

    def index_fields(self, column_count: int) -> None:
        """Count the rows of `fields`, and create `strings`."""
        counts = ", ".join(f"count(x{index})" for index in range(column_count))
        ((self.row_count, self.first_row, self.last_row, *number_counts),) = self.fetch_rows(
            f"SELECT count(*), min(rowid), max(rowid), {counts} FROM fields"
        )
        self.fetch_rows(
            "CREATE TABLE strings (column_index INT, text VARCHAR, row_count BIGINT, "
            "first_row BIGINT)"
        )
        self._insert_strings(
            index for index, count in enumerate(number_counts) if count < self.row_count
        )

    def invalidate_numbers(self, indices: Sequence[int], condition: str) -> list[int]:
        """Set the number to NULL where `condition` holds, and return the changed columns."""
        conditions = {index: f"x{index} NOTNULL AND {condition.format(index)}" for index in indices}
        has_match = self.select_per_column(
            {index: f"bool_or({sql})" for index, sql in conditions.items()}
        )
        changed_indices = list(itertools.compress(indices, has_match.values()))
        for index in changed_indices:
            self.fetch_rows(f"UPDATE fields SET x{index} = NULL WHERE {conditions[index]}")
        return changed_indices

    def invalidate_decimal_points(self, indices: Sequence[int]) -> None:
        """Move the fields that contain a point to `strings`, for a file with decimal commas."""
        for index in self.invalidate_numbers(indices, "contains(c{0}, '.')"):
            self.fetch_rows(f"DELETE FROM strings WHERE column_index = {index}")
            self._insert_strings([index])

    def _insert_strings(self, indices: Iterable[int]) -> None:
        for index in indices:
            self.fetch_rows(
                f"INSERT INTO strings SELECT {index}, {self.make_text_sql(f'c{index}')}, count(*), "
                f"min(rowid) FROM fields WHERE x{index} IS NULL GROUP BY c{index}"
            )
