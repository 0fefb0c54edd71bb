"""Arrow tables, record batches and arrays."""

import sys
from collections.abc import Hashable, Sequence
from functools import cached_property

import numpy as np

from jaxlogreg.backends.arrays import Indices
from jaxlogreg.inputs.columns import (
    Factor,
    NullableArray,
    Values,
    attach_nulls,
    list_levels,
    make_dtype_error,
    make_factor,
)
from jaxlogreg.inputs.containers.base import Container, Frame, read_array, unbox_numbers


class ArrowFrame(Frame):
    dtype_attribute = "type"

    @property
    def keys(self) -> list[Hashable]:
        return list(self.table.column_names)

    @cached_property
    def _pandas_categoricals(self) -> set[str]:
        """The columns whose dictionary order is that of the pandas categories they came from."""
        columns = (self.table.schema.pandas_metadata or {}).get("columns", ())
        return {each["field_name"] for each in columns if each["pandas_type"] == "categorical"}

    def read_column(self, name: str, index: int) -> Values:
        column = self.read_series(name, self.table.column(index))
        if isinstance(column, Factor) and column.is_declared and name in self._pandas_categoricals:
            return column._replace(is_ordered=True, is_nominal=not column.is_ordered)
        return column

    def has_one_float_dtype(self, indices: Sequence[int]) -> bool:
        dtypes = self.table.schema.types
        dtype, *others = {dtypes[index] for index in indices}
        return not others and bool(sys.modules["pyarrow"].types.is_floating(dtype))

    @staticmethod
    def read_series(name: str, series: Container) -> Values:
        pa, dtype = sys.modules["pyarrow"], series.type
        if pa.types.is_dictionary(dtype):
            return _read_arrow_dictionary(series)._replace(
                is_declared=True, is_ordered=dtype.ordered
            )
        if str(dtype).removeprefix("large_").startswith(("string", "decimal")):
            return unbox_numbers(_read_arrow_dictionary(series.dictionary_encode()))
        if pa.types.is_fixed_size_list(dtype):
            lists = _combine_arrow_chunks(series)
            values = lists.values.slice(
                lists.offset * dtype.list_size, len(lists) * dtype.list_size
            )
            matrix = values.to_numpy(zero_copy_only=False).reshape(len(lists), dtype.list_size)
            if matrix.dtype.kind in "iuf":
                matrix = matrix.astype(np.result_type(matrix, np.float16), copy=False)
                return attach_nulls(matrix, np.asarray(lists.is_null()))
        if pa.types.is_nested(dtype):
            raise make_dtype_error(name, dtype)
        if series.null_count and (pa.types.is_integer(dtype) or pa.types.is_boolean(dtype)):
            values = np.asarray(series.fill_null(pa.scalar(0).cast(dtype)))
            return NullableArray(values, np.asarray(series.is_null()))
        return read_array(name, np.asarray(series))

    @staticmethod
    def select_rows(container: Container, rows: Indices) -> Container:
        pa = sys.modules["pyarrow"]
        if hasattr(container, "column_names"):
            columns = [ArrowFrame.select_rows(column, rows) for column in container.columns]
            return type(container).from_arrays(columns, schema=container.schema)
        # Arrow's `take` has no kernel for view types.
        plain_type = {"string_view": pa.large_string(), "binary_view": pa.large_binary()}
        if str(container.type) in plain_type:
            return container.cast(plain_type[str(container.type)]).take(rows).cast(container.type)
        return container.take(rows)


def _combine_arrow_chunks(series: Container) -> Container:
    if not hasattr(series, "chunks"):
        return series
    return series.chunk(0) if series.num_chunks == 1 else series.combine_chunks()


def _read_arrow_dictionary(series: Container) -> Factor:
    encoded = _combine_arrow_chunks(series)
    codes, dictionary = encoded.indices.cast("int64").fill_null(-1).to_numpy(), encoded.dictionary
    if sys.modules["pyarrow"].types.is_floating(dictionary.type):
        return make_factor(codes, list_levels(np.asarray(dictionary)))
    return make_factor(codes, dictionary.to_pylist())
