"""polars tables and series."""

import sys
from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import NDArray

from jaxlogreg.backends.arrays import Indices
from jaxlogreg.inputs.columns import (
    Factor,
    NullableArray,
    Values,
    make_dtype_error,
)
from jaxlogreg.inputs.containers.base import Container, Frame, read_array, unbox_numbers


class PolarsFrame(Frame):
    @property
    def keys(self) -> list[Hashable]:
        return list(self.table.columns)

    def read_column(self, name: str, index: int) -> Values:
        return self.read_series(name, self.table.to_series(index))

    def has_one_float_dtype(self, indices: Sequence[int]) -> bool:
        dtypes = self.table.dtypes
        dtype, *others = {dtypes[index] for index in indices}
        return not others and bool(dtype.is_float())

    def read_matrix(self, indices: Sequence[int]) -> NDArray[np.floating]:
        is_all = list(indices) == list(range(self.table.width))
        return np.asarray((self.table if is_all else self.table[:, list(indices)]).to_numpy())

    @staticmethod
    def read_series(name: str, series: Container) -> Values:
        pl, dtype = sys.modules["polars"], series.dtype
        if dtype == pl.String:
            encoded = series.cast(pl.Enum(series.unique().drop_nulls()))
            return Factor(_read_polars_codes(encoded), encoded.dtype.categories.to_list())
        if dtype == pl.Enum:
            return Factor(_read_polars_codes(series), dtype.categories.to_list(), True, True)
        if dtype == pl.Categorical:
            # Its codes are shared with other columns, so each level is read from one of its rows.
            codes = _read_polars_codes(series)
            row_of_code = np.full(codes.max(initial=0) + 2, -1)
            row_of_code[codes] = np.arange(len(codes))
            is_used = np.append(row_of_code[:-1] >= 0, False)
            levels = series.gather(row_of_code[is_used]).to_list()
            return Factor(np.where(is_used, np.cumsum(is_used) - 1, -1).take(codes), levels, True)
        if dtype == pl.Array and len(dtype.shape) == 1 and dtype.inner.is_numeric():
            return np.asarray(series.to_numpy())
        if dtype.is_nested():
            raise make_dtype_error(name, dtype)
        if dtype.is_decimal() or str(dtype) in ("Int128", "UInt128"):
            levels = series.unique().drop_nulls().sort()
            codes = (series.rank("dense").cast(pl.Int64).fill_null(0) - 1).to_numpy()
            return unbox_numbers(Factor(codes, levels.to_list()))
        if series.has_nulls() and (dtype.is_integer() or dtype == pl.Boolean):
            values = series.fill_null(strategy="zero").to_numpy()
            return NullableArray(values, series.is_null().to_numpy())
        return read_array(name, series.to_numpy())


def _read_polars_codes(series: Container) -> Indices:
    return np.asarray(series.to_physical().cast(int).fill_null(-1).to_numpy())
