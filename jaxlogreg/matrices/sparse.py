"""A SciPy CSR array."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, cast

import numpy as np

from jaxlogreg.backends.arrays import Array, Indices, Vector
from jaxlogreg.matrices.base import Design, RowCost, Selection
from jaxlogreg.matrices.dense import Dense, flatten_stack
from jaxlogreg.matrices.device import DeviceSparse
from jaxlogreg.matrices.hstack import hstack_designs

if TYPE_CHECKING:
    from scipy.sparse import csc_array, csr_array

type Csr = csr_array[np.float64, tuple[int, int]]
type Csc = csc_array[np.float64]

# Where dense products give a Gram matrix sooner, this many entries are densified at a time.
_DENSIFIED_ENTRIES = 2**20


def _multiply(matrix: Csr | Csc, vectors: Array) -> Vector:
    """Return `matrix` times each of `vectors`, in one read of its entries."""
    stack = flatten_stack(np.asarray(vectors))
    product = matrix @ stack[0] if len(stack) == 1 else (matrix @ stack.T).T
    return cast(Vector, product.reshape(*vectors.shape[:-1], matrix.shape[0]))


def _set_arrays[M: Csr | Csc](matrix: M, data: Array, indices: Array, indptr: Array) -> M:
    """SciPy's constructor, and so its transpose, would copy a view much smaller than its base."""
    vars(matrix).update(data=data, indices=indices, indptr=indptr)
    return matrix


@dataclass(slots=True)
class Sparse:
    matrix: Csr
    # A view of the same arrays. Constructing it holds the GIL for longer than a product does.
    _transpose: Csc | None = field(default=None, init=False, repr=False)

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix.shape

    @property
    def _entries_per_row(self) -> float:
        return len(self.matrix.data) / max(self.shape[0], 1)

    @property
    def _gram_costs(self) -> tuple[float, float]:
        """The cost per row of a sparse product, and of a dense one."""
        entry_count, n_columns = self._entries_per_row, self.shape[1]
        return 10 * entry_count + 4 * entry_count**2, 2 * n_columns + n_columns**2 / 50

    @property
    def row_cost(self) -> RowCost:
        return RowCost(2 + self._entries_per_row, min(self._gram_costs), 2 + self._entries_per_row)

    @property
    def dense_columns(self) -> Indices:
        """The columns that have almost no zeros, such as a year."""
        entry_counts = np.bincount(self.matrix.indices, minlength=self.shape[1])
        return np.flatnonzero(entry_counts > 0.99 * self.shape[0])

    def _get_transpose(self) -> Csc:
        if self._transpose is None:
            from scipy.sparse import csc_array

            X, empty = self.matrix, csc_array(self.shape[::-1])
            self._transpose = _set_arrays(empty, X.data, X.indices, X.indptr)
        return self._transpose

    def matvec(self, coef: Array) -> Array:
        return _multiply(self.matrix, coef)

    def rmatvec(self, values: Array) -> Array:
        return _multiply(self._get_transpose(), values)

    def gram(self, weights: Array, use_float32: bool = False) -> Array:
        (row_count, n_columns), (sparse_cost, dense_cost) = self.shape, self._gram_costs
        grams = np.zeros((*weights.shape[:-1], n_columns, n_columns))
        if dense_cost < sparse_cost:
            tile_size = max(_DENSIFIED_ENTRIES // max(n_columns, 1), n_columns)
            for start in range(0, row_count, tile_size):
                rows = slice(start, start + tile_size)
                grams += Dense(self.take(rows).to_dense()).gram(weights[..., rows], use_float32)
            return grams
        transpose, row_lengths = self._get_transpose().tocsr(), np.diff(self.matrix.indptr)
        for index in np.ndindex(weights.shape[:-1]):
            weighted = self._with_values(self.matrix.data * np.repeat(weights[index], row_lengths))
            (transpose @ weighted.matrix).toarray(out=grams[index])
        return grams

    def _with_values(self, data: Array) -> "Sparse":
        arrays = data, self.matrix.indices, self.matrix.indptr
        result = Sparse(_set_arrays(copy.copy(self.matrix), *arrays))
        result._transpose = _set_arrays(copy.copy(self._get_transpose()), *arrays)
        return result

    def take(self, rows: Selection) -> "Sparse":
        X = self.matrix
        if not isinstance(rows, slice) or rows.step is not None:
            return Sparse(X[cast(Indices, rows)])
        start, stop, _ = rows.indices(self.shape[0])
        entries = slice(X.indptr[start], X.indptr[stop])
        indptr = X.indptr[start : stop + 1] - entries.start
        empty = type(X)((stop - start, self.shape[1]))
        return Sparse(_set_arrays(empty, X.data[entries], X.indices[entries], indptr))

    def columns(self, indices: Array) -> "Sparse":
        return Sparse(self.matrix[:, np.asarray(indices)])

    def apply(self, function: Callable[[Array], Array]) -> "Sparse":
        return self._with_values(np.asarray(function(self.matrix.data), np.float64))

    def standardized(self, centre: Array, factor: Array, use_float32: bool = False) -> Design:
        """The columns that have a centre become dense."""
        centred, others = np.flatnonzero(centre), np.flatnonzero(centre == 0)
        values = self.columns(centred).to_dense() if len(centred) else np.empty((self.shape[0], 0))
        dense_indices = np.append(0, 1 + centred)
        dense = Dense(values).standardized(centre[centred], factor[dense_indices])
        X = self.columns(others) if len(centred) else self
        if ((factors := factor[1 + others]) != 1).any():
            X = X._with_values(X.matrix.data * factors[X.matrix.indices])
        return hstack_designs([dense, X], [dense_indices, 1 + others])

    def to_dense(self) -> Vector:
        return self.matrix.toarray()

    def vstack(self, others: Sequence["Sparse"]) -> "Sparse":
        from scipy.sparse import vstack

        return Sparse(vstack([self.matrix.copy(), *(part.matrix for part in others)], "csr"))

    def stored(self) -> list[Array]:
        return [self.matrix.data, self.matrix.indices, self.matrix.indptr]

    def for_device(self) -> Design:
        X, row_lengths = self.matrix, np.diff(self.matrix.indptr)
        row_indices = np.repeat(np.arange(self.shape[0], dtype=X.indptr.dtype), row_lengths)
        max_row_length = int(row_lengths.max())
        return DeviceSparse(X.data, row_indices, X.indices, X.indptr, self.shape[1], max_row_length)

    def find_nonfinite_entry(self) -> tuple[int, int, float] | None:
        X = self.matrix
        if (is_finite := np.isfinite(X.data)).all():
            return None
        entry = is_finite.argmin()
        row = np.searchsorted(X.indptr, entry, side="right") - 1
        return int(row), int(X.indices[entry]), float(X.data[entry])
