"""Formats that store column types: Parquet, Stata and ARFF. `Columns` converts what they read."""

import contextlib
import struct
from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from jaxlogreg.cli.readers.base import (
    ColumnBatch,
    ColumnReader,
    FileOptions,
    FileTable,
    ReadType,
    open_file,
    require_file,
)
from jaxlogreg.cli.readers.levels import parse_levels, reorder_levels
from jaxlogreg.errors import LevelsError
from jaxlogreg.imports import import_optional
from jaxlogreg.inputs.columns import Factor, convert_to_factor
from jaxlogreg.inputs.containers import read_column
from jaxlogreg.inputs.frames import Columns


class _TypedTable(FileTable):
    row_count: int

    @abstractmethod
    def read_table(self, names: list[str]) -> Columns: ...

    @abstractmethod
    def read_tables(self, names: list[str], batch_size: int) -> Iterator[Columns]: ...

    def check_column(self, name: str) -> None:
        """Raise if the column looks numeric but has a categorical type."""

    def select_columns(
        self, indices: Mapping[str, int], read_types: Mapping[str, ReadType]
    ) -> ColumnReader:
        if self.row_count == 0:
            raise ValueError(f"{self.path} has no rows")
        file_names = {name: self.names[index] for name, index in indices.items()}
        categorical_names = {name for name in read_types if read_types[name] == "category"}
        return _TypedReader(self, file_names, categorical_names)


class _TypedReader(ColumnReader):
    def __init__(
        self, table: _TypedTable, file_names: dict[str, str], categorical_names: set[str]
    ) -> None:
        self._table, self._file_names, self.row_count = table, file_names, table.row_count
        self._categorical_names = categorical_names

    def _get_file_names(self, names: Collection[str]) -> list[str]:
        return list(dict.fromkeys(self._file_names[name] for name in names))

    def _convert(self, table: Columns, names: Collection[str]) -> ColumnBatch:
        columns = {name: table[self._file_names[name]] for name in names}
        for name in columns.keys() & self._categorical_names:
            factor = convert_to_factor(columns[name])
            factor = factor if factor.is_declared else factor.drop_unused_levels()
            columns[name] = factor._replace(is_declared=True)
        return columns

    def read_all(self, names: Collection[str]) -> ColumnBatch:
        return self._convert(self._table.read_table(self._get_file_names(names)), names)

    def read_batches(self, names: Collection[str], batch_size: int) -> Iterator[ColumnBatch]:
        for table in self._table.read_tables(self._get_file_names(names), batch_size):
            yield self._convert(table, names)

    def check_inferred_types(self) -> None:
        for name, file_name in self._file_names.items():
            if name not in self._categorical_names:
                self._table.check_column(file_name)


class _ParquetTable(_TypedTable):
    def __init__(self, options: FileOptions) -> None:
        self.path = options.file
        self._parquet = import_optional("pyarrow.parquet", "tables", "Reading Parquet")
        with _report_errors(options), self._parquet.ParquetFile(self.path) as file:
            self.names, self.row_count = file.schema_arrow.names, file.metadata.num_rows

    def read_table(self, names: list[str]) -> Columns:
        with self._parquet.ParquetFile(self.path) as file:
            return Columns(file.read(names))

    def read_tables(self, names: list[str], batch_size: int) -> Iterator[Columns]:
        with self._parquet.ParquetFile(self.path) as file:
            yield from map(Columns, file.iter_batches(batch_size, columns=names))


class _MemoryTable(_TypedTable):
    def __init__(self, path: str, columns: Columns) -> None:
        self.path, self._columns = path, columns
        self.names, self.row_count = columns.names, len(columns)

    def read_table(self, names: list[str]) -> Columns:
        return self._columns

    def read_tables(self, names: list[str], batch_size: int) -> Iterator[Columns]:
        selection = Columns({name: self._columns[name] for name in names})
        for start in range(0, self.row_count, batch_size):
            yield selection.take(np.arange(start, min(start + batch_size, self.row_count)))

    def check_column(self, name: str) -> None:
        # A Stata column may label only some values, as in 99 = "refused" among ages.
        if isinstance(column := self._columns[name], Factor):
            levels = column.get_used_levels()
            labels = [level for level in levels if isinstance(level, str)]
            if 0 < len(labels) < len(levels):
                raise LevelsError(name, f"holds numbers, but also the value label {labels[0]!r}")


@contextlib.contextmanager
def _report_errors(options: FileOptions, *error_types: type[Exception]) -> Iterator[None]:
    """Name the file in a ValueError, an OSError, or one of the library's `error_types`."""
    error_types += OSError, ValueError
    try:
        yield
    except error_types as error:
        raise ValueError(f"cannot read {options.file} as {options.format}: {error}") from None


def _read_stata(options: FileOptions) -> _MemoryTable:
    pandas = import_optional("pandas", "tables", "Reading a Stata file")
    with open_file(options.file) as stream, _report_errors(options, struct.error):
        frame = pandas.read_stata(stream)
    # Stata's missing string is the empty one.
    return _MemoryTable(options.file, Columns(frame.replace("", None)))


def _read_arff(options: FileOptions) -> _MemoryTable:
    # SciPy's reader refuses string attributes, sparse rows, and quotes that the first row lacks.
    arff = import_optional("arff", "tables", "Reading an ARFF file")
    with open_file(options.file, options.encoding) as stream:
        text = stream.read().removeprefix("\ufeff")
    with _report_errors(options, arff.ArffException):
        dataset = arff.loads(text)
    values = np.array(dataset["data"], object).reshape(-1, len(dataset["attributes"]))
    columns = {}
    for (name, attribute_type), raw_column in zip(dataset["attributes"], values.T, strict=True):
        columns[name] = read_column(name, raw_column)
        # The type of a nominal attribute is the list of its levels, which declares no order.
        if isinstance(attribute_type, list):
            factor = convert_to_factor(columns[name])
            columns[name] = parse_levels(name, reorder_levels(factor, sorted(factor.levels)))
    return _MemoryTable(options.file, Columns(columns))


def open_typed_table(options: FileOptions) -> FileTable:
    require_file(options.file)
    readers = {"parquet": _ParquetTable, "stata": _read_stata, "arff": _read_arff}
    return readers[options.format](options)
