"""Entry-by-entry access to the rows and columns of a design on a device."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlogreg.backends.arrays import Array, Indices
from jaxlogreg.matrices.base import Design
from jaxlogreg.matrices.categorical import CategoricalDesign
from jaxlogreg.matrices.device import DeviceDense, DeviceSparse
from jaxlogreg.matrices.hstack import HStackDesign


def get_item(array: Array, index: Array, axis: int = 0) -> jax.Array:
    """Return `array[index]` for a traced, non-negative `index`, without a gather."""
    item = lax.dynamic_index_in_dim(array, index, axis, False, allow_negative_indices=False)
    return cast(jax.Array, item)


def set_item(array: Array, index: Array, value: Array) -> jax.Array:
    """Return `array` with `value` at `index`, without a scatter. A loop does this in place."""
    updated = lax.dynamic_update_index_in_dim(array, value, index, 0, allow_negative_indices=False)
    return cast(jax.Array, updated)


def run_stages[T](is_enabled: Array, stages: Sequence[Callable[[T], T]], carry: T) -> T:
    """Apply `stages` to `carry` in turn, each in a branch of its own, if the traced `is_enabled`.

    On the CPU, XLA compiles a loop to one kernel only if neither its body nor any branch has more
    than eight kernels. Otherwise it schedules them on threads, at about 2 µs an iteration.
    """
    if not stages:
        return carry

    def run_remaining(carry: T) -> T:
        return run_stages(is_enabled, stages[1:], stages[0](carry))

    return cast(T, lax.cond(is_enabled, run_remaining, lambda carry: carry, carry))


class CompressedMatrix(NamedTuple):
    """CSR or CSC storage. Row or column i has the entries from `starts[i]` up to `stops[i]`."""

    starts: Array
    stops: Array
    indices: Array
    values: Array

    def fold_entries[T](
        self, major_index: Array, function: Callable[[T, Array, Array], T], carry: T
    ) -> T:
        """Apply `carry = function(carry, index, value)` to each entry of one row or column.

        XLA compiles a loop of scalar operations to one CPU kernel, so no row needs padding.
        """

        def apply_to_entry(entry_index: Array, carry: T) -> T:
            index, value = get_item(self.indices, entry_index), get_item(self.values, entry_index)
            return function(carry, index, value)

        start, stop = get_item(self.starts, major_index), get_item(self.stops, major_index)
        return cast(T, lax.fori_loop(start, stop, apply_to_entry, carry))


class SparseBlock(NamedTuple):
    """Adjacent sparse columns, stored by row. An entry outside every row has index `n_columns`."""

    csr: CompressedMatrix
    row_indices: Array
    # The position of its first column in `SplitDesign.sparse_columns`.
    first_column: int
    n_columns: int

    def count_entries(self) -> jax.Array:
        """Return the number of stored entries in each column."""
        counts = jnp.zeros(self.n_columns + 1, self.csr.indices.dtype).at[self.csr.indices]
        return counts.add(1, mode="promise_in_bounds", wrap_negative_indices=False)[:-1]


class SplitDesign(NamedTuple):
    """A design as one dense block and any sparse blocks, with their column indices in it."""

    dense: Design
    dense_columns: Indices
    sparse_blocks: list[SparseBlock]
    sparse_columns: Indices

    def to_csc(self) -> CompressedMatrix:
        """Return all the sparse blocks stored by column, through a counting sort."""
        blocks, n_columns = self.sparse_blocks, len(self.sparse_columns)
        columns = jnp.concatenate(
            [
                jnp.where(csr.indices < width, csr.indices + first_column, n_columns)
                for csr, _, first_column, width in blocks
            ]
        )
        counts = jnp.bincount(columns, length=n_columns + 1)
        stops = jnp.cumsum(counts)

        def assign_position(cursors: jax.Array, column: jax.Array) -> tuple[jax.Array, jax.Array]:
            cursors = set_item(cursors, column, get_item(cursors, column) + 1)
            return cursors, get_item(cursors, column) - 1

        positions = lax.scan(assign_position, stops - counts, columns)[1]

        def sort_entries(arrays: list[Array]) -> jax.Array:
            entries = jnp.concatenate(arrays)
            return jnp.empty_like(entries).at[positions].set(entries, unique_indices=True)

        row_indices = sort_entries([block.row_indices for block in blocks])
        values = sort_entries([block.csr.values for block in blocks])
        return CompressedMatrix(stops - counts, stops, row_indices, values)


def split_design(X: Design, use_sparsity: bool) -> SplitDesign:
    """Split X into its blocks. Without `use_sparsity`, or after centring, all of X is dense."""
    if use_sparsity and isinstance(X, HStackDesign):
        (dense, dense_columns), *others = X.iter_parts()
        others = [(part, columns) for part, columns in others if _has_entries(part)]
        if isinstance(dense, DeviceDense) and others:
            widths = [len(columns) for _, columns in others]
            blocks = [
                _to_sparse_block(part, sum(widths[:index]))
                for index, (part, _) in enumerate(others)
            ]
            sparse_columns = np.concatenate([columns for _, columns in others])
            if len(dense_columns) + len(sparse_columns) == X.shape[1]:
                return SplitDesign(dense, dense_columns, blocks, sparse_columns)
    return SplitDesign(X, np.arange(X.shape[1]), [], np.arange(0))


def _has_entries(part: Design) -> bool:
    """Return whether `part` stores at least one entry, and is zero elsewhere."""
    if isinstance(part, DeviceSparse):
        return part.shift is None and len(part.values) > 0
    return isinstance(part, CategoricalDesign) and part.n_columns > 0


def _to_sparse_block(part: DeviceSparse | CategoricalDesign, first_column: int) -> SparseBlock:
    if isinstance(part, DeviceSparse):
        csr = CompressedMatrix(
            part.row_starts[:-1], part.row_starts[1:], part.column_indices, part.values
        )
        return SparseBlock(csr, part.row_indices, first_column, part.n_columns)
    row_indices, has_entry = jnp.arange(part.shape[0]), part.codes > 0
    columns = jnp.where(has_entry, part.codes.astype(int) - 1, part.n_columns)
    values = part.matvec(jnp.ones_like(part.scale))
    csr = CompressedMatrix(row_indices, row_indices + has_entry, columns, values)
    return SparseBlock(csr, row_indices, first_column, part.n_columns)
