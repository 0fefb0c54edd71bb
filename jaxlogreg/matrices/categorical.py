"""A one-hot matrix stored as codes. Its product is a gather, and its transpose a segment sum."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.backends.arrays import STATIC, Array, is_traced, xp
from jaxlogreg.matrices.base import Design, RowCost, Selection, select_rows
from jaxlogreg.matrices.dense import flatten_stack
from jaxlogreg.matrices.device import sum_by_index


def _sum_by_code(values: Array, codes: Array, size: int) -> Array:
    if is_traced(values, codes):
        return sum_by_index(values, codes, size)
    if values.ndim == 1:
        return np.bincount(codes, values, size)
    indices = np.asarray(codes, np.intp)
    sums = np.array([np.bincount(indices, vector, size) for vector in flatten_stack(values)], float)
    return sums.reshape(*values.shape[:-1], size)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class CategoricalDesign:
    """A row with code c has one entry, in column c − 1; with code 0 it has none.

    The entry is its column's `scale` times the row's value, which is 1 if there are no `values`.
    It is always a part of an `HStackDesign`.
    """

    codes: Array
    scale: Array
    values: Array | None
    n_columns: int = field(metadata=STATIC)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.n_columns

    @property
    def row_cost(self) -> RowCost:
        return RowCost(1.5, 2, 2, self.n_columns)

    def _multiply_by_values(self, row_values: Array) -> Array:
        return row_values if self.values is None else row_values * self.values

    def _gather_by_code(self, column_values: Array) -> Array:
        zeros = np.zeros((*column_values.shape[:-1], 1), column_values.dtype)
        namespace = jnp if is_traced(column_values, self.codes) else np
        table: Array = namespace.concatenate([zeros, column_values], -1)
        return table.take(self.codes, -1, mode="clip")

    def matvec(self, coef: Array) -> Array:
        return self._multiply_by_values(self._gather_by_code(coef * self.scale))

    def rmatvec(self, values: Array) -> Array:
        return (
            _sum_by_code(self._multiply_by_values(values), self.codes, self.n_columns + 1)[..., 1:]
            * self.scale
        )

    def compute_gram_diagonal(self, weights: Array) -> Array:
        return self.rmatvec(self._multiply_by_values(weights)) * self.scale

    def gram(self, weights: Array, use_float32: bool = False) -> Array:
        return self.compute_gram_diagonal(weights)[..., None] * np.eye(self.n_columns)

    def cross(self, other: Design, weights: Array) -> Array:
        """Return X' · diag(weights) · `other`: a contingency table."""
        assert isinstance(other, CategoricalDesign)
        shape = self.n_columns + 1, other.n_columns + 1
        pair_codes = self.codes * shape[1] + other.codes
        table = _sum_by_code(
            other._multiply_by_values(self._multiply_by_values(weights)),
            pair_codes,
            shape[0] * shape[1],
        )
        table = table.reshape(*weights.shape[:-1], *shape)[..., 1:, 1:]
        return table * self.scale[:, None] * other.scale

    def take(self, rows: Selection) -> "CategoricalDesign":
        values = None if self.values is None else select_rows(self.values, rows)
        return CategoricalDesign(select_rows(self.codes, rows), self.scale, values, self.n_columns)

    def columns(self, indices: Array) -> "CategoricalDesign":
        new_codes = np.zeros(self.n_columns, np.intp)
        new_codes[indices] = 1 + np.arange(len(indices))
        return CategoricalDesign(
            self._gather_by_code(new_codes), self.scale[indices], self.values, len(indices)
        )

    def apply(self, function: Callable[[Array], Array]) -> "CategoricalDesign":
        if self.values is None:
            return replace(self, scale=function(self.scale).astype(float))
        ones = xp.ones_like(self.scale)
        return replace(self, scale=ones, values=function(self.matvec(ones)).astype(float))

    def scale_columns(self, factor: Array) -> "CategoricalDesign":
        return replace(self, scale=self.scale * factor)

    def to_dense(self) -> Array:
        is_entry = self.codes[:, None] == np.arange(1, self.n_columns + 1)
        return is_entry * self.matvec(xp.ones_like(self.scale))[:, None]

    def vstack(self, others: Sequence["CategoricalDesign"]) -> "CategoricalDesign":
        parts = self, *others
        values = None if self.values is None else np.concatenate([part.values for part in parts])
        return replace(self, codes=np.concatenate([part.codes for part in parts]), values=values)

    def stored(self) -> list[Array]:
        return [self.codes] if self.values is None else [self.codes, self.values]

    def for_device(self) -> "CategoricalDesign":
        return self

    def find_nonfinite_entry(self) -> tuple[int, int, float] | None:
        if self.values is None or (is_finite := np.isfinite(self.values)).all():
            return None
        row = int(is_finite.argmin())
        return row, max(int(self.codes[row]) - 1, 0), float(self.values[row])
