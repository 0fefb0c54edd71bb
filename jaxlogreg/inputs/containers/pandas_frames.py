"""pandas tables and series, with NumPy, nullable or Arrow storage."""

import sys
from collections.abc import Hashable, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from jaxlogreg.backends.arrays import Indices
from jaxlogreg.inputs.columns import (
    Factor,
    Values,
    attach_nulls,
    list_levels,
    make_dtype_error,
    make_factor,
)
from jaxlogreg.inputs.containers.arrow_frames import ArrowFrame
from jaxlogreg.inputs.containers.base import Container, Frame, read_array, unbox_numbers


class PandasFrame(Frame):
    @property
    def keys(self) -> list[Hashable]:
        return list(self.table.columns)

    def read_column(self, name: str, index: int) -> Values:
        return self.read_series(name, self.table[self.table.columns[index]])

    @cached_property
    def _dtypes(self) -> list[object]:
        return list(self.table.dtypes)

    def has_one_float_dtype(self, indices: Sequence[int]) -> bool:
        dtype, *others = {self._dtypes[index] for index in indices}
        return not others and isinstance(dtype, np.dtype) and dtype.kind == "f"

    def read_matrix(self, indices: Sequence[int]) -> NDArray[np.floating]:
        is_all = list(indices) == list(range(len(self._dtypes)))
        return np.asarray((self.table if is_all else self.table.iloc[:, indices]).to_numpy())

    @staticmethod
    def read_series(name: str, series: Container) -> Values:
        dtype = series.dtype
        if isinstance(dtype, np.dtype) and dtype.kind != "O":
            return read_array(name, series.to_numpy())
        # A MultiIndex has dtype object, and no `array`.
        array: Container = (
            series if isinstance(dtype, np.dtype) else getattr(series, "array", series)
        )
        if dtype.name == "category":
            categories = array.categories
            is_float = categories.dtype.kind == "f"
            levels = list_levels(categories.to_numpy()) if is_float else categories.tolist()
            return Factor(array.codes.astype(np.intp), levels, True, True, None, not array.ordered)
        if hasattr(dtype, "pyarrow_dtype"):
            return ArrowFrame.read_series(name, sys.modules["pyarrow"].array(array))
        if dtype.kind in "biuf" and hasattr(dtype, "numpy_dtype"):
            values = array.to_numpy(dtype.numpy_dtype, na_value=dtype.numpy_dtype.type(0))
            return attach_nulls(values, array.isna())
        if dtype.kind == "M":
            return read_array(name, array.to_numpy(f"datetime64[{array.unit}]"))
        if dtype.kind != "O":
            return read_array(name, np.asarray(array))
        try:
            codes, levels = array.factorize()
        except TypeError:
            raise make_dtype_error(name, "unhashable objects") from None
        return unbox_numbers(make_factor(codes, levels.tolist()))

    @staticmethod
    def select_rows(container: Container, rows: Indices) -> Container:
        return container.iloc[rows] if hasattr(container, "iloc") else container[rows]


def get_row_index(container: Container) -> Container | None:
    """Return the index of a pandas table or series."""
    return container.index if hasattr(type(container), "iloc") else None


def is_positional_match(index: Container, other: Container) -> bool:
    """Return whether two pandas indexes leave position as the only way to match rows."""
    if len(index) != len(other) or index.equals(other):
        return True
    default = np.arange(len(index))
    return any(
        np.array_equal(first, default) and not (second.is_unique and second.isin(default).all())
        for first, second in ((index, other), (other, index))
    )
