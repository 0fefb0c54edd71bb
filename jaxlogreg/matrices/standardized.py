"""[1, X − centre] · factor, with no copy of X."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax

from jaxlogreg.backends.arrays import Array, dot, is_traced, xp
from jaxlogreg.matrices.base import Design, Gram, HostDesign, RowCost, Selection
from jaxlogreg.matrices.device import compute_gram_in_windows


@jax.tree_util.register_dataclass
@dataclass(slots=True)
class Standardized:
    """Products transform the coefficients. A Gram matrix needs a copy, to avoid cancellation."""

    # On a device, the result of its `for_device`.
    X: HostDesign
    centre: Array
    factor: Array

    @property
    def shape(self) -> tuple[int, int]:
        return self.X.shape[0], len(self.factor)

    @property
    def row_cost(self) -> RowCost:
        return self.X.row_cost

    def copied(self, use_float32: bool = False) -> Design:
        return self.X.standardized(self.centre, self.factor, use_float32)

    def matvec(self, coef: Array) -> Array:
        scaled = coef * self.factor
        logits = self.X.matvec(scaled[..., 1:])
        logits += (scaled[..., 0] - dot(scaled[..., 1:], self.centre))[..., None]
        return logits

    def rmatvec(self, values: Array) -> Array:
        total, sums = values.sum(-1, keepdims=True), self.X.rmatvec(values)
        sums -= total * self.centre
        sums = xp.concatenate([total, sums], -1)
        sums *= self.factor
        return sums

    def gram(self, weights: Array, use_float32: bool = False) -> Gram:
        if is_traced(weights):
            return compute_gram_in_windows(self, weights, Standardized.copied)
        return self.copied(use_float32).gram(weights, use_float32)

    def take(self, rows: Selection) -> "Standardized":
        return Standardized(self.X.take(rows), self.centre, self.factor)

    def columns(self, indices: Array) -> "Standardized":
        """`indices` must include 0, the intercept."""
        column_indices = indices[1:] - 1
        return Standardized(
            self.X.columns(column_indices), self.centre[column_indices], self.factor[indices]
        )

    def vstack(self, others: Sequence["Standardized"]) -> "Standardized":
        return Standardized(self.X.vstack([part.X for part in others]), self.centre, self.factor)

    def apply(self, function: Callable[[Array], Array]) -> Design:
        return self.copied().apply(function)

    def to_dense(self) -> Array:
        return self.copied().to_dense()
