"""Dense and sparse matrices in the form that jit traces."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import cast

import jax
import jax.numpy as jnp
from jax import lax

from jaxlogreg.backends.arrays import STATIC, Array
from jaxlogreg.matrices.base import (
    Design,
    Gram,
    RowCost,
    Selection,
    Window,
    estimate_dense_row_cost,
    select_rows,
)

# A Gram matrix needs a weighted copy of its rows, so it is summed over windows of this size.
_GRAM_WINDOW_ENTRIES = 2**23
# A product accumulates sequentially, and in float32 a longer sum can hide collinear columns.
_MAX_SUM_LENGTH = 1024


def _contract(subscripts: str, left: Array, right: Array) -> Array:
    """Return `einsum` at the full precision of the dtype.

    Only float32 on an accelerator defaults to a lower precision. On the CPU, "highest" makes
    JAX 0.12 select a kernel that is ten times slower.
    """
    product = partial(jnp.einsum, subscripts, precision="default")
    if left.dtype == jnp.float64:
        return product(left, right)
    precise = partial(product, precision="highest")
    return lax.platform_dependent(left, right, cpu=product, default=precise)


def _contract_in_tf32(subscripts: str, left: Array, right: Array) -> Array:
    """Return `einsum` with ten bits in each factor. The CPU rounds as a GPU's tensor cores do."""
    product = partial(jnp.einsum, subscripts, precision="default")

    def round_and_multiply(*factors: Array) -> Array:
        return product(*(lax.reduce_precision(factor, 8, 10) for factor in factors))

    factors = left.astype(jnp.float32), right.astype(jnp.float32)
    result = lax.platform_dependent(*factors, cpu=round_and_multiply, default=product)
    return cast(Array, result.astype(left.dtype))


def sum_by_index(values: Array, indices: Array, size: int) -> Array:
    """Return the segment sums of `values` along the last axis, for `indices` below `size`."""
    zeros = jnp.zeros((*values.shape[:-1], size), values.dtype)
    return zeros.at[..., indices].add(values, mode="promise_in_bounds", wrap_negative_indices=False)


def reduce_windows[T](
    row_count: int,
    max_size: int,
    compute_term: Callable[[Window, Array], T],
    combine: Callable[[T, T], T],
) -> T:
    """Combine `compute_term(rows, is_new)` over equal windows of rows, starting from zero.

    The last window overlaps its predecessor to stay in bounds; `is_new` is false in the overlap.
    """
    n_windows = -(-row_count // max_size)
    size = -(-row_count // n_windows)

    @jax.jit  # so that `eval_shape` and the loop share one trace
    def compute_window(index: jax.Array) -> T:
        start = jnp.minimum(index * size, row_count - size)
        return compute_term(Window(start, size), start + jnp.arange(size) >= index * size)

    def accumulate(index: jax.Array, total: T) -> T:
        return combine(total, compute_window(index))

    zeros = jax.tree.map(jnp.zeros_like, compute_window.eval_shape(0))
    return cast(T, lax.fori_loop(0, n_windows, accumulate, zeros))


def compute_gram_in_windows[D: Design](X: D, weights: Array, copy: Callable[[D], Design]) -> Gram:
    """Return the Gram matrix of `copy(X)`, copying one window of rows at a time."""
    width = X.shape[1] - X.row_cost.n_diagonal
    max_size = max(_GRAM_WINDOW_ENTRIES // (max(width, 1) * math.prod(weights.shape[:-1])), width)
    if X.shape[0] <= max_size:
        return copy(X).gram(weights)

    def compute_term(rows: Window, is_new: Array) -> Gram:
        window_weights = jnp.where(is_new, select_rows(weights, rows, -1), 0)
        return copy(cast(D, X.take(rows))).gram(window_weights)

    return reduce_windows(X.shape[0], max_size, compute_term, operator.add)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DeviceDense:
    """Products are in the dtype of the other operand."""

    array: Array
    # A window is sliced only where it is read, since XLA would copy it to enter a loop or a branch.
    start: Array | None = None
    size: int = field(default=0, metadata=STATIC)
    is_tf32: bool = field(default=False, metadata=STATIC)

    @property
    def values(self) -> Array:
        return (
            self.array
            if self.start is None
            else select_rows(self.array, Window(self.start, self.size))
        )

    @property
    def shape(self) -> tuple[int, int]:
        return self.size or len(self.array), self.array.shape[1]

    @property
    def row_cost(self) -> RowCost:
        return estimate_dense_row_cost(self.shape[1])

    def to_tf32(self) -> "DeviceDense":
        return replace(self, is_tf32=True)

    def _contract(self, subscripts: str, left: Array, right: Array) -> Array:
        return (_contract_in_tf32 if self.is_tf32 else _contract)(subscripts, left, right)

    def _multiply(self, other: Array, axis: int) -> Array:
        def multiply_by_contraction(other: Array, X: Array) -> Array:
            subscripts = "...c,rc->...r" if axis else "...r,rc->...c"
            return self._contract(subscripts, other, X.astype(other.dtype))

        def multiply_by_sum(other: Array, X: Array) -> Array:
            # For one vector, a contraction writes X out in float64; a sum converts as it reads.
            return jnp.sum(X.astype(other.dtype) * jnp.expand_dims(other, 1 - axis), axis)

        if other.ndim > 1 or other.dtype != jnp.float64:
            return multiply_by_contraction(other, self.values)
        return lax.platform_dependent(
            other, self.values, cpu=multiply_by_contraction, default=multiply_by_sum
        )

    def matvec(self, coef: Array) -> Array:
        return self._multiply(coef, 1)

    def rmatvec(self, values: Array) -> Array:
        return self._multiply(values, 0)

    def cross(self, other: Design, weights: Array) -> Array:
        return other.rmatvec(self.values.T * weights[..., None, :])

    def gram(self, weights: Array, use_float32: bool = False) -> Array:
        """Ignores `use_float32`: without TF32, a GPU multiplies float64 about as fast."""
        X, (row_count, n_columns) = self.values.astype(weights.dtype), self.shape
        sum_length = max(_MAX_SUM_LENGTH, 4 * n_columns)
        if row_count <= 8 * sum_length or self.is_tf32:
            # Without the barrier, XLA fuses the transpose into a product that is a third slower.
            weighted = lax.optimization_barrier(X.T * weights[..., None, :])
            return self._contract("...ar,rb->...ab", weighted, X)

        def split_rows(values: Array) -> Array:
            padding = [(0, 0)] * (values.ndim - 2) + [(0, -row_count % sum_length), (0, 0)]
            return jnp.pad(values, padding).reshape(*values.shape[:-2], -1, sum_length, n_columns)

        parts = self._contract(
            "...pra,prb->p...ab", split_rows(X * weights[..., None]), split_rows(X)
        )
        return jnp.sum(parts, 0)

    def take(self, rows: Selection) -> "DeviceDense":
        if isinstance(rows, slice):
            return DeviceDense(self.values[rows], is_tf32=self.is_tf32)
        if not isinstance(rows, Window):
            indices = rows if self.start is None else self.start + rows
            return DeviceDense(self.array[indices], is_tf32=self.is_tf32)
        start = rows.start if self.start is None else self.start + rows.start
        return DeviceDense(self.array, start, rows.size, self.is_tf32)

    def columns(self, indices: Array) -> "DeviceDense":
        return DeviceDense(self.values[:, indices])

    def column(self, index: Array) -> Array:
        return lax.dynamic_index_in_dim(self.values, index, 1, keepdims=False)

    def apply(self, function: Callable[[Array], Array]) -> "DeviceDense":
        return DeviceDense(function(self.values))

    def standardized(
        self, centre: Array, factor: Array, use_float32: bool = False
    ) -> "DeviceDense":
        centred = self.values.astype(centre.dtype) - centre
        padded = jnp.pad(centred, ((0, 0), (1, 0)), constant_values=1)
        return DeviceDense(padded * factor, is_tf32=self.is_tf32)

    def to_dense(self) -> Array:
        return self.values


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DeviceSparse:
    """COO format sorted by row. `row_starts` has the index of each row's first entry.

    `shift` is added to every row, so that centring adds no entries.
    """

    values: Array
    row_indices: Array
    column_indices: Array
    row_starts: Array
    n_columns: int = field(metadata=STATIC)
    max_row_length: int = field(metadata=STATIC)
    shift: Array | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.row_starts) - 1, self.n_columns

    @property
    def row_cost(self) -> RowCost:
        # An entry count of 0 makes all rows one block, since `take` pads each row to the longest.
        return RowCost(self.max_row_length, self.n_columns**2 / 100, 0)

    def matvec(self, coef: Array) -> Array:
        gathered = jnp.asarray(coef).at[..., self.column_indices].get(mode="promise_in_bounds")
        sums = sum_by_index(gathered * self.values, self.row_indices, self.shape[0])
        return sums if self.shift is None else sums + (coef @ self.shift)[..., None]

    def rmatvec(self, values: Array) -> Array:
        gathered = jnp.asarray(values).at[..., self.row_indices].get(mode="promise_in_bounds")
        sums = sum_by_index(gathered * self.values, self.column_indices, self.n_columns)
        return sums if self.shift is None else sums + values.sum(-1, keepdims=True) * self.shift

    def gram(self, weights: Array, use_float32: bool = False) -> Gram:
        return compute_gram_in_windows(self, weights, lambda X: DeviceDense(X.to_dense()))

    def take(self, rows: Selection) -> "DeviceSparse":
        assert not isinstance(rows, slice)
        first, end = (
            select_rows(jnp.asarray(ends), rows)
            for ends in (self.row_starts[:-1], self.row_starts[1:])
        )
        row_count, width = len(first), self.max_row_length
        entries = first[:, None] + jnp.arange(width, dtype=first.dtype)
        # Padding takes the column indices of the next entries, to avoid scatter contention.
        values, columns = (
            jnp.take(array, entries, mode="wrap") for array in (self.values, self.column_indices)
        )
        return replace(
            self,
            values=jnp.where(entries < end[:, None], values, 0).ravel(),
            row_indices=jnp.repeat(jnp.arange(row_count, dtype=first.dtype), width),
            column_indices=columns.ravel(),
            row_starts=jnp.arange(row_count + 1, dtype=first.dtype) * width,
        )

    def columns(self, indices: Array) -> Design:
        if len(indices) == 0:
            return DeviceDense(jnp.zeros((self.shape[0], 0)))
        # The entries of removed columns become zeros, distributed over the remaining columns.
        new_indices = (
            (jnp.arange(self.n_columns) % len(indices)).at[indices].set(jnp.arange(len(indices)))
        )
        is_kept = jnp.zeros(self.n_columns, bool).at[indices].set(True)
        return replace(
            self,
            values=jnp.where(is_kept[self.column_indices], self.values, 0),
            column_indices=new_indices[self.column_indices],
            n_columns=len(indices),
            shift=None if self.shift is None else self.shift[indices],
        )

    def apply(self, function: Callable[[Array], Array]) -> "DeviceSparse":
        if self.shift is None:
            return replace(self, values=function(self.values))
        shifts = self.shift[self.column_indices]
        values = 1.0 * function(self.values + shifts) - 1.0 * function(shifts)
        return replace(self, values=values, shift=1.0 * function(self.shift))

    def standardized(
        self, centre: Array, factor: Array, use_float32: bool = False
    ) -> "DeviceSparse":
        return replace(
            self,
            values=self.values * jnp.asarray(factor)[self.column_indices + 1],
            column_indices=self.column_indices + 1,
            n_columns=self.n_columns + 1,
            shift=jnp.append(1, -centre) * factor,
        )

    def to_dense(self) -> Array:
        dense = jnp.zeros(self.shape).at[self.row_indices, self.column_indices].add(self.values)
        return dense if self.shift is None else dense + self.shift
