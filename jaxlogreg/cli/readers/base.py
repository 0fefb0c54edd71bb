"""What all file formats share: their options, decompression, and the interface to a table."""

__lazy_modules__ = ["compression.zstd", "jaxlogreg.inputs.columns", "lzma", "zlib"]

import contextlib
import importlib
import lzma
import zlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

import compression.zstd

from jaxlogreg.errors import format_column_list
from jaxlogreg.inputs.columns import Values

FORMAT_SUFFIXES = {
    "text": (),
    "parquet": (".parquet", ".pq"),
    "excel": (".xlsx", ".xlsm", ".xls"),
    "stata": (".dta",),
    "arff": (".arff",),
    "libsvm": (".libsvm", ".svm"),
}
COMPRESSION_MODULES = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma", ".zst": "compression.zstd"}

# How to read a column; one without a read type has its type inferred.
# "numeric": numbers or booleans. "text": as written. "category": categorical, with inferred levels.
# "code": as written, but a missing-value marker among numbers, such as ?, is a null.
type ReadType = Literal["numeric", "text", "category", "code"]
type ColumnBatch = dict[str, Values]


class FileOptions(NamedTuple):
    """The command-line options that describe a file."""

    file: str
    format: str
    encoding: str = "utf-8"
    sheet: str | None = None
    no_header: bool = False
    separator: str | None = None
    quote: str = '"'
    decimal: str | None = None
    skip: int | None = None
    skip_first: int | None = None
    skip_last: int | None = None
    # Whether an empty row before the last is a row of nulls, so that output rows match input rows.
    keeps_empty_rows: bool = False


def infer_format(file_name: str) -> str:
    path = Path(file_name.lower())
    suffix = Path(path.stem).suffix if path.suffix in COMPRESSION_MODULES else path.suffix
    return next((name for name, suffixes in FORMAT_SUFFIXES.items() if suffix in suffixes), "text")


def require_file(path: str) -> None:
    if not Path(path).exists():
        raise ValueError(f"file {path} does not exist")


@contextlib.contextmanager
def open_file(path: str, encoding: str | None = None) -> Iterator[IO[Any]]:
    """Open for bytes, or with an `encoding` for text. The suffix selects the decompression."""
    require_file(path)
    module = importlib.import_module(COMPRESSION_MODULES.get(Path(path).suffix.lower(), "io"))
    try:
        with module.open(path, "rt" if encoding else "rb", encoding=encoding) as stream:
            yield stream
    except UnicodeError:
        raise ValueError(
            f"{path} is not {encoding} text. If it is text, pass --encoding, such as cp1252 or "
            f"utf-16. The values of --format are {', '.join(FORMAT_SUFFIXES)}."
        ) from None
    except (
        EOFError,
        LookupError,
        OSError,
        compression.zstd.ZstdError,
        lzma.LZMAError,
        zlib.error,
    ) as error:
        raise ValueError(f"cannot read {path}: {error}") from None


def make_column_error(path: str, name: str, names: list[str]) -> ValueError:
    message = f"{path} has no column {name}; it has {format_column_list(names, 30)}"
    if {part.strip() for part in name.split(",")} <= set(names):
        message += ". Several columns in --target need --family multilabel or multinomial"
    return ValueError(message)


class ColumnReader(ABC):
    """Selected columns of a file, which can be read any number of times."""

    row_count: int

    @abstractmethod
    def read_all(self, names: Collection[str]) -> ColumnBatch: ...

    @abstractmethod
    def read_batches(self, names: Collection[str], batch_size: int) -> Iterator[ColumnBatch]:
        """Yield the rows in order, at most `batch_size` at a time."""

    @abstractmethod
    def check_inferred_types(self) -> None:
        """Raise if a column without a read type looks numeric but would be read as categorical."""


class FileTable(ABC):
    """A file's header, from which columns are selected."""

    path: str
    # An unnamed column has the empty string.
    names: list[str]

    def find_column(self, name: str) -> int:
        """Return a column's index. Case matters only between names that differ in nothing else."""
        indices = [index for index, other in enumerate(self.names) if other == name] or [
            index for index, other in enumerate(self.names) if other.casefold() == name.casefold()
        ]
        if len(indices) > 1:
            raise ValueError(f"{self.path} has {len(indices)} columns named {name}")
        if not indices:
            raise make_column_error(self.path, name, self.names)
        return indices[0]

    def is_empty_column(self, index: int) -> bool:
        """Return whether the column is only padding, as a trailing separator creates."""
        return False

    @abstractmethod
    def select_columns(
        self, indices: Mapping[str, int], read_types: Mapping[str, ReadType]
    ) -> ColumnReader:
        """`indices` gives each selected column the name by which it is read."""
