"""The interfaces through which a pass reads data: `Block`, `Rows` and `Source`."""

import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jax.tree_util import Partial
from numpy.typing import NDArray

from jaxlogreg.backends.arrays import Array, Indices, Mask, Scalar, Vector, is_traced, xp
from jaxlogreg.data.matched_groups import MatchedGroups
from jaxlogreg.matrices.base import Design, HostDesign, RowCost, Selection, Window, select_rows

# Merges the results of two blocks. It must be associative.
type Combine = Callable[[Any, Any], Any]


class Block(NamedTuple):
    """Consecutive rows: the unit on which every formula is written.

    y is 0 or 1, a proportion, or a class index; or class proportions of shape (classes, rows).
    `weights` is a scalar, a vector, or an array of shape (batch, rows).
    """

    X: Design
    y: Array
    weights: Scalar = 1.0
    offset: Array | None = None
    # The index of the first row among this process's rows.
    first_row: int = 0
    # For a loss over groups of rows. Such rows are never divided into smaller blocks.
    groups: MatchedGroups | None = None

    def take(self, rows: Selection) -> "Block":
        X, y, weights, offset, first_row, groups = self
        start = rows.start if isinstance(rows, slice | Window) else None
        return Block(
            X.take(rows),
            y := select_rows(y, rows, -1),
            select_rows(cast(Array, weights), rows, -1) if self.has_row_weights else weights,
            None if offset is None else select_rows(offset, rows, -1),
            first_row if start is None else cast(int, first_row + start),
            None if groups is None else groups.take(rows, y),
        )

    def select(self, values: Array) -> Array:
        """Return this block's part of `values`, whose last axis has all of the process's rows."""
        if is_traced(self.first_row):
            return select_rows(values, Window(cast(Array, self.first_row), self.n_rows), -1)
        return values[..., self.row_slice]

    @property
    def n_rows(self) -> int:
        return cast(int, self.y.shape[-1])

    @property
    def row_slice(self) -> slice:
        """The indices of the block's rows among this process's rows."""
        return slice(self.first_row, self.first_row + self.n_rows)

    @property
    def ones(self) -> Array:
        """A 1 for each row, on the block's backend."""
        return xp.ones_like(self.y if self.y.ndim == 1 else self.y[0], int)

    @property
    def has_row_weights(self) -> bool:
        """Whether `weights` has an axis for the rows."""
        return getattr(self.weights, "ndim", 0) > 0

    @property
    def weight_vector(self) -> Vector:
        return np.broadcast_to(self.weights, self.n_rows)

    @property
    def has_positive_weight(self) -> Mask:
        return self.weight_vector > 0

    @property
    def strata(self) -> NDArray[np.integer]:
        """Each row's class index. A proportion is rounded, and of several the largest counts."""
        if (y := np.asarray(self.y)).ndim == 2:
            return y.argmax(0)
        return y if y.dtype.kind == "i" else (y > 0.5 if y.dtype.kind == "f" else y).view("u1")


def add[T](first: T, second: T) -> T:
    """Add two results: tuples element by element, and lists by concatenation."""
    if type(first) is tuple:
        return tuple(map(operator.add, first, second))  # type: ignore[call-overload,return-value]
    return first + second  # type: ignore[operator,no-any-return]


def maximum(first: Array, second: Array) -> Array:
    return xp.maximum(first, second)


class Rows(ABC):
    """The data of a pass, independent of its placement and storage format.

    On a device `function` is a cache key: define it at module level, with what varies in `args`.
    """

    @abstractmethod
    def reduce[T](self, function: Callable[..., T], *args: object, combine: Combine = add) -> T:
        """Return `function(block, *args)` of all blocks, combined in block order."""

    def map(self, function: Callable[..., Block], *args: object, cache: bool = False) -> "Rows":
        """Return the rows whose blocks are `function(block, *args)`.

        They are computed on every pass, unless `cache` is set and the rows are in memory.
        """
        return MappedRows(self, Partial(function), args)

    def gather(self, function: Callable[..., Block], *args: object) -> "Rows":
        """Like `map`, for a function that selects few enough rows to keep on a device too."""
        return self.map(function, *args, cache=True)

    def for_batch(self, n_members: int) -> "Rows":
        """Return the same rows, in blocks sized for the logits of `n_members` fits."""
        return self

    def take(self, rows: Array) -> "Rows":
        raise ValueError("batches are drawn from all the rows, which must be on one device")

    def get_all_rows(self) -> Block:
        """Return all rows as one block."""
        raise ValueError("this needs all the rows in memory, on one device")


def _call_on_mapped[T](
    block: Block,
    transform: Callable[..., Block],
    transform_args: tuple[object, ...],
    function: Callable[..., T],
    *args: object,
) -> T:
    return function(transform(block, *transform_args), *args)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class MappedRows(Rows):
    """`transform(block, *transform_args)` of each block of `rows`, computed when it is read."""

    rows: Rows
    transform: Callable[..., Block]
    transform_args: tuple[object, ...]

    def reduce[T](self, function: Callable[..., T], *args: object, combine: Combine = add) -> T:
        stages = self.transform, self.transform_args, Partial(function)
        return cast(T, self.rows.reduce(_call_on_mapped, *stages, *args, combine=combine))

    def map(self, function: Callable[..., Block], *args: object, cache: bool = False) -> Rows:
        stages = self.transform, self.transform_args, Partial(function)
        return self.rows.map(_call_on_mapped, *stages, *args, cache=cache)

    def gather(self, function: Callable[..., Block], *args: object) -> Rows:
        stages = self.transform, self.transform_args, Partial(function)
        return self.rows.gather(_call_on_mapped, *stages, *args)

    def for_batch(self, n_members: int) -> Rows:
        return MappedRows(self.rows.for_batch(n_members), self.transform, self.transform_args)

    def take(self, rows: Array) -> Rows:
        return MappedRows(self.rows.take(rows), self.transform, self.transform_args)

    def get_all_rows(self) -> Block:
        return self.transform(self.rows.get_all_rows(), *self.transform_args)


class RowStatistics(NamedTuple):
    """Row counts and the total weight. The statistics of disjoint sets of rows add."""

    n_rows: int
    n_positive_weight: int
    # Rows with a target above 0: a cheap check that two fits had the same y.
    n_events: int
    total_weight: float
    n_weighted: int
    n_fractional_weights: int
    n_proportions: int
    n_offsets: int
    # Independent of the row order. 0 if it is unknown.
    weight_checksum: int = 0
    # Rows that were dropped for missing values, and a checksum of their indices.
    n_dropped: int = 0
    dropped_checksum: int = 0
    # Rows whose proportion times weight is no integer, so that the weight is no number of trials.
    n_fractional_events: int = 0

    def with_weights(
        self, n_positive: int, total: float, n_fractional: int, checksum: int, n_events: int
    ) -> "RowStatistics":
        """Return those of the same rows, given the result of `summarize_weights`."""
        return self._replace(
            n_positive_weight=int(n_positive),
            total_weight=float(total),
            n_weighted=self.n_rows,
            n_fractional_weights=int(n_fractional),
            weight_checksum=int(checksum),
            n_fractional_events=int(n_events),
        )

    def __add__(self, other: "RowStatistics") -> "RowStatistics":  # type: ignore[override]
        return RowStatistics(*map(operator.add, self, other))


class Sample(NamedTuple):
    """Rows with inverse-probability weights. `multiplicity` is the largest inverse probability."""

    rows: Rows
    n_rows: int
    multiplicity: float


def _sum_offsets(block: Block) -> float:
    return 0.0 if block.offset is None else float(np.sum(block.weights * block.offset))


class Source(Rows):
    """A user's rows on the host, where a pass may run any Python function."""

    n_classes: int
    # The input indices of the rows that were dropped for missing values.
    dropped: Indices | None = None

    @property
    @abstractmethod
    def row_stats(self) -> RowStatistics: ...

    @property
    @abstractmethod
    def class_weights(self) -> Vector: ...

    @abstractmethod
    def sample_design(self, size: int) -> HostDesign:
        """Return up to about `size` rows of X, evenly spaced in cumulative weight."""

    @abstractmethod
    def sample(self, size: int) -> Sample:
        """Return about `size` rows whose weighted sums estimate those of all rows."""

    @abstractmethod
    def get_fingerprint_rows(self) -> Block:
        """Return this process's rows at the indices that `choose_fingerprint_rows` gives."""

    @abstractmethod
    def require_finite(self) -> None:
        """Raise a ValueError that locates a NaN or an infinity in X, if there is one."""

    @functools.cached_property
    def row_cost(self) -> RowCost:
        return self.sample_design(256).row_cost

    @functools.cached_property
    def shape(self) -> tuple[int, int]:
        return self.row_stats.n_rows, self.sample_design(1).shape[1]

    @functools.cached_property
    def weighted_offset_sum(self) -> float:
        return self.reduce(_sum_offsets) if self.row_stats.n_offsets else 0.0

    def all_gather[T](self, function: Callable[[], T]) -> list[T]:
        """Return the result of `function` in each process that holds rows, in process order."""
        return [function()]

    def to_input_indices(self, rows: Indices) -> Indices:
        """Return the indices that `rows` had in the input, before any row was dropped."""
        if (dropped := self.dropped) is None:
            return rows
        return rows + np.searchsorted(dropped - np.arange(len(dropped)), rows, "right")

    def require_weight(self) -> None:
        if not 1e-290 < (total := self.row_stats.total_weight) < 1e290:
            raise ValueError(f"weights must have a positive, finite sum, but they sum to {total}")
