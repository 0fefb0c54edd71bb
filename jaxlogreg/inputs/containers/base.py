"""The interface of a table library's adapter, and the conversions that adapters share."""

import numbers
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxlogreg.backends.arrays import Indices
from jaxlogreg.inputs.columns import (
    Factor,
    Values,
    attach_nulls,
    convert_to_factor,
    make_dtype_error,
)

# A user's table, series, array or sequence, from a library that may not be installed.
type Container = Any


def read_array(name: str, array: NDArray[Any]) -> Values:
    kind = array.dtype.kind
    if array.ndim != 1:
        array = array.reshape(-1) if array.shape[1:] in ((), (1,)) else array
    if kind in "biufmM":
        return array
    if kind in "US" and array.ndim == 1:
        return convert_to_factor(array)
    if is_bfloat16_dtype(array.dtype):
        return array.astype(np.float32)
    if kind not in "OT" or array.ndim != 1:
        raise make_dtype_error(name, f"{array.dtype} of shape {array.shape}")
    try:
        factor = convert_to_factor(array)
    except TypeError:
        raise make_dtype_error(name, "unhashable objects") from None
    return unbox_numbers(factor)


def is_bfloat16_dtype(dtype: object) -> bool:
    return isinstance(dtype, np.dtype) and dtype.type.__name__ == "bfloat16"


def unbox_numbers(factor: Factor) -> Values:
    """Convert a column of Python numbers or booleans to an array, keeping integers exact."""
    levels = factor.levels
    if not all(isinstance(level, numbers.Number) and not level.imag for level in levels):  # type: ignore[attr-defined]
        return factor
    if levels and all(isinstance(level, bool) for level in levels):
        array = np.array([*levels, False])
    elif any(not isinstance(level, float) for level in levels) and all(map(_is_integer, levels)):
        integers = [*map(int, levels), 0]
        array = np.array(integers, np.int64 if max(map(abs, integers)) < 2**63 else object)
    else:
        array = np.array([*map(float, levels), np.nan])
    return attach_nulls(array.take(factor.codes), factor.codes < 0)


def _is_integer(number: Any) -> bool:
    return bool(abs(number) < float("inf") and number == int(number))


class Frame(ABC):
    """A user's table. Each subclass holds all that is specific to one library."""

    # The attribute by which the library's series are recognised.
    dtype_attribute = "dtype"

    def __init__(self, table: Container) -> None:
        self.table = table

    @property
    @abstractmethod
    def keys(self) -> list[Hashable]:
        """The column labels, which need not be strings."""

    @property
    def row_count(self) -> int:
        return len(self.table)

    @abstractmethod
    def read_column(self, name: str, index: int) -> Values: ...

    def has_one_float_dtype(self, indices: Sequence[int]) -> bool:
        """Return whether `read_matrix` can read these columns."""
        return False

    def read_matrix(self, indices: Sequence[int]) -> NDArray[np.floating]:
        """Read float columns as one matrix, which may share the table's memory."""
        return np.array([self.read_column("", index) for index in indices]).T

    @staticmethod
    def read_series(name: str, series: Container) -> Values:
        raise NotImplementedError

    @staticmethod
    def select_rows(container: Container, rows: Indices) -> Container:
        """Return rows of a table or series in its own container type."""
        return container[rows]
