"""The conversion boundary: the only package that knows pandas, polars and Arrow.

None of them is imported here, since a caller who passes one of their objects has imported it.
"""

from collections.abc import Hashable, Mapping
from functools import cached_property

import numpy as np

from jaxlogreg.backends.arrays import Indices
from jaxlogreg.backends.dlpack import import_array
from jaxlogreg.inputs.columns import (
    Factor,
    NullableArray,
    Values,
    attach_nulls,
    count_rows,
    take_rows,
)
from jaxlogreg.inputs.containers.arrow_frames import ArrowFrame
from jaxlogreg.inputs.containers.base import Container, Frame, is_bfloat16_dtype, read_array
from jaxlogreg.inputs.containers.pandas_frames import (
    PandasFrame,
    get_row_index,
    is_positional_match,
)
from jaxlogreg.inputs.containers.polars_frames import PolarsFrame
from jaxlogreg.matrices.base import is_sparse

__all__ = [
    "Container",
    "get_row_index",
    "is_bfloat16_dtype",
    "is_positional_match",
    "is_series",
    "is_table",
    "open_frame",
    "read_column",
    "select_rows",
]


def read_column(name: str, container: Container) -> Values:
    """Convert a series, array, sequence or scalar to a typed column, without a copy if possible."""
    if type(container) is np.ndarray:
        return read_array(name, container)
    if isinstance(container, Factor | NullableArray):
        return container
    library = _get_library(container)
    if library is not None and hasattr(container, library.dtype_attribute):
        return library.read_series(name, container)
    if isinstance(container, np.ma.MaskedArray) and container.ndim == 1:
        is_null = np.ma.getmaskarray(container)
        if container.dtype.kind in "biuf":
            return attach_nulls(container.data, is_null)
        return read_array(name, np.where(is_null, np.array(None), container.data.astype(object)))
    try:
        array = np.asarray(import_array(name, container))
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from None
    if isinstance(container, list | tuple) and array.dtype.kind in "Uf":
        # NumPy converts a NaN among strings to "nan", and rounds large integers beside a NaN.
        objects = np.array(container, object)
        value_types = set(map(type, objects.flat))
        if len(value_types) > 1 and (array.dtype.kind == "U" or np.isnan(array).any()):
            array = objects
    return read_array(name, array)


class _MappingFrame(Frame):
    """A dict of columns, in which a single value is broadcast to every row."""

    @property
    def keys(self) -> list[Hashable]:
        return list(self.table)

    @cached_property
    def _columns(self) -> list[Values]:
        return [read_column(str(key), container) for key, container in self.table.items()]

    @cached_property
    def row_count(self) -> int:
        lengths = set(map(count_rows, self._columns))
        if len(lengths - {1}) > 1:
            raise ValueError(f"the columns {', '.join(map(str, self.table))} differ in length")
        return max(lengths - {1} or lengths, default=0)

    def read_column(self, name: str, index: int) -> Values:
        column = self._columns[index]
        if count_rows(column) == self.row_count:
            return column
        return take_rows(column, np.zeros(self.row_count, np.intp))


_LIBRARIES: dict[str, type[Frame]] = {
    "pandas": PandasFrame,
    "polars": PolarsFrame,
    "pyarrow": ArrowFrame,
}


def _get_library(container: Container) -> type[Frame] | None:
    if hasattr(type(container), "iloc"):
        return PandasFrame
    packages = (base.__module__.partition(".")[0] for base in type(container).__mro__)
    return next((_LIBRARIES[package] for package in packages if package in _LIBRARIES), None)


def is_table(container: Container) -> bool:
    if isinstance(container, Mapping):
        return not is_sparse(container)
    container_type = type(container)
    if hasattr(container_type, "iloc"):
        return bool(container.ndim == 2)
    return hasattr(container_type, "collect_schema") or hasattr(container_type, "column_names")


def open_frame(table: Container) -> Frame:
    if isinstance(table, Mapping):
        return _MappingFrame(table)
    if hasattr(type(table), "collect"):
        raise TypeError("X is a lazy frame; collect it, or pass its batches as a Stream")
    if (library := _get_library(table)) is None:
        raise TypeError(f"X must be a pandas, polars or Arrow table, not {type(table).__name__}")
    return library(table)


def select_rows(container: Container, rows: Indices) -> Container:
    """Return rows of a user's table, series or array in the same container type."""
    if isinstance(container, Factor | NullableArray):
        return take_rows(container, rows)
    if is_sparse(container):
        return container.tocsr()[rows]
    if isinstance(container, Mapping):
        return {key: select_rows(column, rows) for key, column in container.items()}
    if isinstance(container, list | tuple | range):
        return [container[row] for row in rows.tolist()]
    return (_get_library(container) or Frame).select_rows(container, rows)


def is_series(container: Container) -> bool:
    return hasattr(type(container), "to_frame")
