"""A NumPy array of any dtype and strides, multiplied by BLAS."""

import functools
import math
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, cast

import numpy as np
from numpy.typing import NDArray

from jaxlogreg.backends.arrays import Array, Indices, Vector
from jaxlogreg.matrices.base import Design, RowCost, Selection, estimate_dense_row_cost
from jaxlogreg.matrices.device import DeviceDense

type Matrix = NDArray[np.floating]

# NumPy has a fixed cost for each contiguous inner loop, so a narrower copy is column-major.
_MIN_ROW_MAJOR_COLUMNS = 48
# A temporary of this many values stays in a core's L2 cache.
_CACHED_ENTRIES = 2**17
# A smaller weight would put subnormal numbers, which are slow, into a float32 product.
_MIN_FLOAT32_WEIGHT = 1e-24

# `numpy.matmul` keeps the GIL if its result has at most this many entries, however long it runs.
_MAX_LOCKED_RESULT_SIZE = 500

_FLOAT64 = np.dtype(np.float64)
_last_conversion = threading.local()


def _choose_tile_size(X: Matrix, vector_count: int) -> int:
    """Return the row count of the tiles in which to multiply a few vectors, or 0 for no tiles.

    OpenBLAS multiplies small matrices in place. It packs larger ones first, which for a few
    vectors takes longer than the product.
    """
    if not (1 < vector_count <= 16 and X.flags.c_contiguous and X.shape[1] >= 24):
        return 0
    size = min(2**10, 2**19 // X.shape[1]) // vector_count
    return int(size) if 16 <= size <= len(X) // 2 else 0


def _view_as_tiles(matrix: Matrix, size: int) -> Matrix:
    """Return a view of (rows, columns) as (tiles, rows, columns), without the remaining rows."""
    return matrix[: len(matrix) // size * size].reshape(-1, size, matrix.shape[1])


def _multiply(X: Matrix, coef: Matrix) -> Matrix:
    if not (size := _choose_tile_size(X, len(coef))):
        # `dot` has less overhead and uses BLAS for a single column, but it copies a strided X.
        return cast(Matrix, coef.dot(X.T) if X.flags.forc else coef @ X.T)
    logits, end = np.empty((len(coef), len(X)), X.dtype), len(X) // size * size
    np.matmul(coef, _view_as_tiles(X, size).mT, out=_view_as_tiles(logits.T, size).mT)
    logits[:, end:] = coef @ X[end:].T
    return logits


def _multiply_transposed(X: Matrix, values: Matrix) -> Matrix:
    """Return `values @ X` with the GIL released, which `matmul` does only for a large result."""
    if not (size := _choose_tile_size(X, len(values))):
        if X.flags.forc:
            return cast(Matrix, np.dot(values, X))
        # `dot` would copy this X. The results of enough tiles are large.
        n_tiles = _MAX_LOCKED_RESULT_SIZE // max(len(values) * X.shape[1], 1) + 1
        if n_tiles == 1 or (size := len(X) // n_tiles) < 64:
            return values @ X
    end = len(X) // size * size
    tile_products = _view_as_tiles(values.T, size).mT @ _view_as_tiles(X, size)
    return cast(Matrix, tile_products.sum(0) + values[:, end:] @ X[end:])


def flatten_stack[A: Array](vectors: A) -> A:
    """Reshape (..., n) to a matrix, so that a product is one GEMM rather than a loop of them."""
    return cast(A, vectors.reshape(math.prod(vectors.shape[:-1]), vectors.shape[-1]))


@functools.lru_cache(16)
def _get_upper_triangle(size: int) -> tuple[Indices, Indices]:
    return np.triu_indices(size)


@dataclass(slots=True, weakref_slot=True)
class Dense:
    """Products are in float64, unless `is_float32` marks the values as a float32 approximation.

    The logits of several vectors then stay in float32, since converting them takes a pass.
    """

    values: Matrix
    is_float32: bool = False
    # Whether BLAS can read `values` without a copy, once that has been checked.
    _is_operand: bool = field(default=False, init=False, repr=False, compare=False)

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape

    @property
    def row_cost(self) -> RowCost:
        return estimate_dense_row_cost(self.values.shape[1])

    @property
    def dense_columns(self) -> Indices:
        return np.arange(self.values.shape[1])

    def _get_blas_operand(self) -> Matrix:
        """A pass multiplies each block twice, so each thread caches its last conversion.

        The key is the design, since a user may modify the array between calls.
        """
        X = self.values
        if self._is_operand or self.is_float32:
            return X
        flags = X.flags
        has_unit_stride = flags.forc or (8 in X.strides and min(X.strides) > 0)
        if has_unit_stride and flags.aligned and X.dtype == _FLOAT64:
            self._is_operand = True
            return X
        if getattr(_last_conversion, "source", lambda: None)() is not self:
            _last_conversion.source, _last_conversion.copy = lambda: None, None
            _last_conversion.copy = X.astype(np.float64, order="K")
            _last_conversion.source = weakref.ref(self)
        return cast(Matrix, _last_conversion.copy)

    def matvec(self, coef: Array) -> Array:
        X = self._get_blas_operand()
        vectors = np.asarray(coef, X.dtype)
        if vectors.ndim == 1:
            return np.asarray(X.dot(vectors) if X.flags.forc else X @ vectors, _FLOAT64)
        logits = _multiply(X, flatten_stack(vectors))
        return logits.reshape(*vectors.shape[:-1], len(X))

    def rmatvec(self, values: Array) -> Array:
        X = self._get_blas_operand()
        vectors = np.asarray(values, X.dtype)
        if vectors.ndim == 1 and X.flags.forc:
            return np.asarray(vectors.dot(X), _FLOAT64)
        sums = _multiply_transposed(X, flatten_stack(vectors))
        return np.asarray(sums.reshape(*vectors.shape[:-1], X.shape[1]), _FLOAT64)

    def cross(self, other: Design, weights: Array) -> Array:
        """Return X' · diag(weights) · `other`."""
        return other.rmatvec(
            np.multiply(self._get_blas_operand().T, weights[..., None, :], order="C")
        )

    def gram(self, weights: Array, use_float32: bool = False) -> Array:
        weights, n_columns = np.asarray(weights), self.values.shape[1]
        if use_float32 or self.is_float32:
            weights = np.where(np.abs(weights) < _MIN_FLOAT32_WEIGHT, 0, weights).astype(np.float32)
        else:
            weights = np.asarray(weights, _FLOAT64)
        if weights.ndim == 1:
            return self._compute_symmetric_gram(weights)
        stack = flatten_stack(weights)
        if len(stack) > 1 and 2 * len(stack) >= n_columns:
            grams = self._compute_grams_from_pairs(stack)
        else:
            grams = np.empty((len(stack), n_columns, n_columns))
            for index, vector in enumerate(stack):
                is_nonnegative = vector.min(initial=0) == 0
                compute = self._compute_symmetric_gram if is_nonnegative else self._compute_gram
                grams[index] = compute(vector)
        return grams.reshape(*weights.shape[:-1], n_columns, n_columns)

    def _compute_symmetric_gram(self, weights: Matrix) -> Vector:
        """For non-negative `weights`. SYRK takes half the operations of GEMM."""
        scaled = np.multiply(self.values.T, np.sqrt(weights), dtype=weights.dtype)
        return np.asarray(scaled.dot(scaled.T), _FLOAT64)

    def _compute_gram(self, weights: Matrix) -> Vector:
        X = np.asarray(self.values, weights.dtype)
        return np.asarray(np.dot(X.T * weights, X), _FLOAT64)

    def _compute_grams_from_pairs(self, weights: Matrix) -> Vector:
        """Many weight vectors take one GEMM with the products of all pairs of columns."""
        columns, n_columns = np.ascontiguousarray(self.values.T, weights.dtype), self.shape[1]
        first, second = _get_upper_triangle(n_columns)
        sums = np.zeros((len(weights), len(first)))
        tile_size = max(_CACHED_ENTRIES // max(len(first), 1), 256)
        for start in range(0, columns.shape[1], tile_size):
            tile = columns[:, start : start + tile_size]
            pairs, stop = np.empty((len(first), tile.shape[1]), weights.dtype), 0
            for index, column in enumerate(tile):
                np.multiply(column, tile[index:], pairs[stop : (stop := stop + n_columns - index)])
            sums += weights[:, start : start + tile_size] @ pairs.T
        grams = np.empty((len(weights), n_columns, n_columns))
        grams[:, first, second] = grams[:, second, first] = sums
        return grams

    def take(self, rows: Selection) -> "Dense":
        X = self.values
        if isinstance(rows, slice):
            return Dense(X[rows], self.is_float32)
        indices = cast(Indices, rows)
        if X.flags.c_contiguous:
            return Dense(X.take(indices, 0), self.is_float32)
        return Dense(
            X.T.take(indices, 1).T if X.flags.f_contiguous else X[indices], self.is_float32
        )

    def columns(self, indices: Array) -> "Dense":
        X = self.values
        return Dense(
            X.take(indices, 1) if X.flags.c_contiguous else X.T[indices].T, self.is_float32
        )

    def apply(self, function: Callable[[Array], Array]) -> "Dense":
        X = self._get_blas_operand()
        return Dense(np.asarray(function(X), X.dtype), self.is_float32)

    def standardized(self, centre: Array, factor: Array, use_float32: bool = False) -> "Dense":
        (row_count, n_columns), (row_stride, column_stride) = self.shape, self.values.strides
        is_row_major = n_columns >= _MIN_ROW_MAJOR_COLUMNS and abs(row_stride) >= abs(column_stride)
        order: Literal["C", "F"] = "C" if is_row_major else "F"
        copy = np.empty((row_count, n_columns + 1), np.float32 if use_float32 else _FLOAT64, order)
        copy[:, 0] = 1
        np.subtract(self.values, centre, out=copy[:, 1:], order=order)
        copy *= np.asarray(factor, copy.dtype)
        return Dense(copy, use_float32)

    def to_float32(self) -> "Dense":
        return Dense(self.values.astype(np.float32, copy=False), True)

    def to_dense(self) -> Array:
        return self.values

    def vstack(self, others: Sequence["Dense"]) -> "Dense":
        return Dense(np.concatenate([part.values for part in (self, *others)]), self.is_float32)

    def stored(self) -> list[Array]:
        return [self.values]

    def for_device(self) -> Design:
        return DeviceDense(self.values)

    def find_nonfinite_entry(self) -> tuple[int, int, float] | None:
        if (is_finite := np.isfinite(self.values)).all():
            return None
        row, column = np.argwhere(~is_finite)[0].tolist()
        return row, column, float(self.values[row, column])
