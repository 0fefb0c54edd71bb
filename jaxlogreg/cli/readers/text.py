"""A text table, parsed once by DuckDB into a temporary database that spills to disk.

User text never enters a query: columns are numbered, and the path and options are parameters.
"""

__lazy_modules__ = ["jaxlogreg.cli.readers.excel", "jaxlogreg.cli.readers.text_columns"]

import contextlib
import glob
import itertools
import re
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Self

from jaxlogreg.cli.readers.base import (
    ColumnReader,
    FileOptions,
    FileTable,
    ReadType,
    open_file,
    require_file,
)
from jaxlogreg.cli.readers.dialect import (
    HEADER_SEARCH_LINE_COUNT,
    WHITESPACE,
    WIDTH_ADVICE,
    Dialect,
    collapse_spaces,
    detect_dialect,
)
from jaxlogreg.cli.readers.excel import convert_worksheet
from jaxlogreg.cli.readers.text_columns import TextColumnReader
from jaxlogreg.cli.readers.text_database import TextDatabase
from jaxlogreg.imports import import_optional

# DuckDB casts 18_24 to 1824, and Nan to NaN. By character: the condition that finds such a field,
# which runs only if the file contains the character.
_FALSE_NUMBER_CONDITIONS = {"_": "contains(c{0}, '_')", "n": "isnan(x{0})", "N": "isnan(x{0})"}
_CHUNK_SIZE = 2**20
# DuckDB parses a buffer on one thread. It must hold the longest line, which may have 2 MB.
_BUFFER_SIZE = 2**22
# Above this, the database spills to disk.
_MEMORY_LIMIT_MB = 1000
_DATABASE_CONFIG = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}


class _TextTable(FileTable):
    def __init__(self, database: TextDatabase, options: FileOptions, directory: Path) -> None:
        self._database, self._options, self.path = database, options, options.file
        self._copy_path = directory / "text"
        self._is_cancelled = threading.Event()

    def load(self, header_name: str) -> Self:
        with self._open_text(header_name) as text:
            dialect, characters = self._copy_text(text, header_name)
        self.names, database = dialect.names, self._database
        self._options = self._options._replace(separator=dialect.separator)
        self._parse_copy(dialect)
        for condition in {_FALSE_NUMBER_CONDITIONS[character] for character in characters}:
            database.invalidate_numbers(range(len(self.names)), condition)
        has_duplicates = "SELECT count(DISTINCT c0) < count(*) FROM fields"
        if dialect.has_row_names and database.fetch_rows(has_duplicates)[0][0]:
            raise ValueError(
                f"the rows of {self.path} have one field more than the header, and the first is "
                f"not a unique row name. {WIDTH_ADVICE}"
            )
        self._delete_skipped_rows()
        database.index_fields(len(self.names))
        return self

    def cancel(self) -> None:
        self._is_cancelled.set()
        self._database.interrupt()

    def is_empty_column(self, index: int) -> bool:
        text = self._database.make_text_sql(f"c{index}")
        return not self._database.fetch_rows(f"FROM fields WHERE {text} NOTNULL LIMIT 1")

    def select_columns(
        self, indices: Mapping[str, int], read_types: Mapping[str, ReadType]
    ) -> ColumnReader:
        if self._database.row_count == 0:
            raise ValueError(f"{self.path} has a header and no rows")
        return TextColumnReader(self._database, self._options, indices, read_types)

    def _open_text(self, header_name: str) -> contextlib.AbstractContextManager[IO[str]]:
        if self._options.format == "excel":
            return convert_worksheet(self._options, header_name)
        return open_file(self.path, self._options.encoding)

    def _copy_text(self, text: IO[str], header_name: str) -> tuple[Dialect, set[str]]:
        """Write the rows as UTF-8. Also return the keys of _FALSE_NUMBER_CONDITIONS in them."""
        options, characters = self._options, set[str]()
        lines = list(itertools.islice(text, HEADER_SEARCH_LINE_COUNT + (options.skip or 0)))
        dialect = detect_dialect("".join(lines).removeprefix("\ufeff"), header_name, options)
        # Blank lines replace the preamble, so that DuckDB's line numbers are those of the file.
        chunk = "\n" * dialect.preamble_line_count
        chunk += "".join(lines[dialect.preamble_line_count :]).removeprefix("\ufeff")
        with self._copy_path.open("w", encoding="utf-8") as copy:
            while chunk and not self._is_cancelled.is_set():
                characters.update(key for key in _FALSE_NUMBER_CONDITIONS if key in chunk)
                copy.write(_normalize_spaces(chunk, dialect.separator, options.quote))
                chunk = text.read(_CHUNK_SIZE) + text.readline()
        return dialect, characters

    def _parse_copy(self, dialect: Dialect) -> None:
        options, execute = self._options, self._database.fetch_rows
        columns = [f"c{index}" for index in range(len(self.names))]
        # Each column also has buffers that cannot spill.
        execute(f"SET memory_limit = '{_MEMORY_LIMIT_MB + len(columns)}MB'")
        csv_options: dict[str, object] = {
            "columns": dict.fromkeys(columns, "VARCHAR"),
            "delim": dialect.separator,
            "quote": options.quote,
            "escape": options.quote,
            "buffer_size": _BUFFER_SIZE,
        }
        if options.skip_last:
            # Footnotes may be short rows. Only the fields that they lack are then NULL.
            csv_options |= {"null_padding": True, "parallel": False, "nullstr": "\x01"}
        constants = "auto_detect = false, header = false, hive_partitioning = false"
        placeholders = "".join(f", {name} = ?" for name in csv_options)
        source = f"read_csv(?, {constants}, new_line = '\\n'{placeholders})"
        parameters = glob.escape(str(self._copy_path.absolute())), *csv_options.values()
        numbers = ", ".join(
            f"try_cast({column} AS DOUBLE) AS x{index}" for index, column in enumerate(columns)
        )
        has_content = f"trim(concat({', '.join(columns)}), '{WHITESPACE}') <> ''"
        has_content = f"if(ascii(c0) BETWEEN 33 AND 159, true, {has_content})"
        create_table = f"CREATE TABLE fields AS SELECT *, {numbers} FROM {source}"
        if options.keeps_empty_rows:
            execute(create_table, *parameters)
            # In a file of one column, the blank lines that replace the preamble are rows too.
            first_row = dialect.preamble_line_count * (len(columns) == 1)
            last_row = f"SELECT coalesce(max(rowid), -1) FROM fields WHERE {has_content}"
            execute(f"DELETE FROM fields WHERE rowid NOT BETWEEN {first_row} AND ({last_row})")
        else:
            execute(f"{create_table} WHERE {has_content}", *parameters)
        self._copy_path.unlink()

    def _delete_skipped_rows(self) -> None:
        options, execute = self._options, self._database.fetch_rows
        for count, order in ((options.skip_first, "ASC"), (options.skip_last, "DESC")):
            if count:
                row_ids = f"SELECT rowid FROM fields ORDER BY rowid {order} LIMIT ?"
                execute(f"DELETE FROM fields WHERE rowid IN ({row_ids})", count)
        if options.skip_last:
            last_column = f"c{len(self.names) - 1}"
            for (field,) in execute(f"SELECT c0 FROM fields WHERE {last_column} IS NULL LIMIT 1"):
                raise ValueError(f"the row that starts with {field!r} is short. {WIDTH_ADVICE}")


def _normalize_spaces(lines: str, separator: str, quote: str) -> str:
    """DuckDB reads a line of spaces as a short row, and each space in a run as a separator."""
    lines = lines if lines.endswith("\n") else f"{lines}\n"
    if separator == " ":
        return collapse_spaces(lines, quote)
    if " " in lines or "\t" in lines:
        return re.sub(r"\n[ \t]+(?=\n)", "\n", f"\n{lines}")[1:]
    return lines


@contextlib.contextmanager
def load_in_background(options: FileOptions, header_name: str) -> Iterator[Callable[[], FileTable]]:
    """Parse the file in another thread, and yield a function that waits for the table."""
    # Imported here, since two threads that import large packages at once can deadlock.
    duckdb = import_optional("duckdb", "tables", "Reading a file")
    require_file(options.file)
    if options.format == "excel":
        options = options._replace(separator=",")
    with tempfile.TemporaryDirectory(prefix="jaxlogreg-") as directory:
        try:
            # A database file would compress every field, which takes three times the parsing.
            with (
                duckdb.connect(
                    config=_DATABASE_CONFIG | {"temp_directory": directory}
                ) as connection,
                ThreadPoolExecutor(1) as executor,
            ):
                connection.execute("SET enable_progress_bar = false")
                table = _TextTable(TextDatabase(connection), options, Path(directory))
                try:
                    yield executor.submit(table.load, header_name).result
                finally:
                    table.cancel()
        except duckdb.Error as error:
            message = _summarize_duckdb_error(str(error))
            raise ValueError(f"cannot read {options.file}: {message}") from None


def _summarize_duckdb_error(message: str) -> str:
    """Replace DuckDB's advice, which names its own options."""
    cause = re.split(r"Possible [Ff]ix|Possible [Ss]olution|\n\s*(?:file =|LINE \d)", message)[0]
    cause = " ".join(cause.partition("Error: ")[2].split()).rstrip(".")
    cause = cause if len(cause) < 400 else f"{cause[:250]} ... {cause[-100:]}"
    if "quote" in cause[-100:]:
        return f"{cause}. Close the quote, or pass --quote '' if fields are not quoted."
    if "CSV" in cause:
        return f"{cause}. {WIDTH_ADVICE} --skip-last skips footnotes."
    return cause
