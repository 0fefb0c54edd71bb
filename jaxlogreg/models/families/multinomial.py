"""The softmax model: a logit for each class."""

import functools
from dataclasses import dataclass, replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.backends.arrays import Array, Vector, dot, is_traced, xp
from jaxlogreg.backends.compilation import map_rows
from jaxlogreg.data.base import Block
from jaxlogreg.matrices.base import Design, Gram, to_square
from jaxlogreg.models.families.base import (
    Derivatives,
    Family,
    Loss,
    differentiate,
    make_first_order,
)
from jaxlogreg.models.penalties.base import Penalty
from jaxlogreg.models.penalties.elastic_net import ElasticNet

# A kernel with no second derivatives takes half the time, or in float32 a third. From this many
# logits in a block and this many classes, by the size of a float, that repays compiling it.
_MIN_FIRST_ORDER_LOGITS, _MIN_FIRST_ORDER_CLASSES = 2**15, {4: 32, 8: 128}
# XLA vectorises a long reduction only of integers, and a short one best with no conversion.
_MIN_INTEGER_CLASSES = 64


def softmax_loss(logits: Array, y: Array) -> Array:
    """−Σ y·log softmax(logits), where y is a class's index or a proportion for each class.

    It is measured from the largest logit, so that nothing cancels in it or its derivatives.
    """
    classes = jnp.arange(len(logits), dtype=logits.dtype)
    if len(logits) >= _MIN_INTEGER_CLASSES:
        classes, y = jnp.arange(len(logits), dtype=np.int32), y if jnp.ndim(y) else jnp.int32(y)
    is_largest = classes == jnp.min(jnp.where(logits == logits.max(), classes, len(logits)))
    distances = jnp.where(is_largest, 0, jnp.sum(jnp.where(is_largest, logits, 0)) - logits)
    other_odds = jnp.sum(jnp.where(is_largest, 0, jnp.exp(-distances)))
    observed = y * distances if jnp.ndim(y) else jnp.where(classes == y, distances, 0)
    return jnp.log1p(other_odds) + jnp.sum(observed)


def _differentiate_once(loss: Loss, logits: Array, y: Array, weight: Array) -> tuple[Array, Array]:
    logits, first_order = make_first_order(loss, logits, y, weight)
    return first_order(logits)


@functools.cache
def _make_helmert_basis(n_classes: int) -> Vector:
    """Return orthonormal columns that each contrast a class with all later ones."""
    n_later = np.arange(n_classes - 1, 0, -1)
    contrasts = np.eye(n_classes, n_classes - 1) * n_later - np.tri(n_classes, n_classes - 1, -1)
    return np.asarray(contrasts / np.sqrt(n_later * (n_later + 1)))


@functools.cache
def _make_triangle_indices(size: int) -> Array:
    """Return, for each entry of a symmetric matrix, its index in the upper triangle."""
    # JAX fails on an int64 array that it has seen both with and without `enable_x64`.
    indices, upper = np.empty((size, size), np.int32), np.triu_indices(size)
    indices[upper] = indices[upper[::-1]] = np.arange(len(upper[0]))
    return indices


@dataclass(frozen=True)
class Multinomial(Family):
    """Adding one vector to every class's coefficients changes no probability.

    `in_contrasts` leaves that direction out. An `l1` term, and the textbook's Adam, act on each
    class's own coefficients, so they need parameters for every class.
    """

    n_classes: int
    in_contrasts: bool = False
    loss = staticmethod(softmax_loss)
    is_logistic = True
    max_curvature = 0.5

    @property
    def logits_shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return (self.n_classes,)

    @property
    def n_outputs(self) -> int:  # type: ignore[override]
        return self.n_classes - self.in_contrasts

    def remove_redundancy(self) -> Self:
        return replace(self, in_contrasts=True)

    def get_redundant_mask(self, width: int) -> Array:
        return np.arange(self.n_outputs * width) >= (self.n_classes - 1) * width

    @property
    def _basis(self) -> Vector:
        return _make_helmert_basis(self.n_classes) if self.in_contrasts else np.eye(self.n_classes)

    def _to_outputs(self, by_class: Array) -> Array:
        return self._basis.T.astype(by_class.dtype) @ by_class if self.in_contrasts else by_class

    def to_coefficients(self, params: Array) -> Array:
        outputs = params.reshape(*params.shape[:-1], self.n_outputs, -1)
        return self._basis.astype(params.dtype) @ outputs if self.in_contrasts else outputs

    def from_coefficients(self, coefficients: Array) -> Array:
        return self._to_outputs(coefficients).reshape(*coefficients.shape[:-2], -1)

    def compute_derivatives(
        self, logits: Array, block: Block, logit_deltas: Array | None = None
    ) -> Derivatives:
        if logit_deltas is None:
            logit_deltas = np.zeros((self.n_classes, 1), logits.dtype)
        arrays = logits, block.y, block.weights, logit_deltas
        class_ndims = 1, block.y.ndim - 1, 0, 1
        return Derivatives(*map_rows(differentiate, self.loss, *arrays, class_ndims=class_ndims))

    def compute_slopes(self, logits: Array, block: Block) -> tuple[Array, Array]:
        min_classes = _MIN_FIRST_ORDER_CLASSES[logits.dtype.itemsize]
        is_small = self.n_classes < min_classes or logits.size < _MIN_FIRST_ORDER_LOGITS
        if is_small or is_traced(logits):
            return super().compute_slopes(logits, block)
        # Logits from a float32 product have no more digits to lose.
        arrays, class_ndims = (logits, block.y, block.weights), (1, block.y.ndim - 1, 0)
        losses, slopes = map_rows(
            _differentiate_once, self.loss, *arrays, class_ndims=class_ndims, dtype=logits.dtype
        )
        return losses.astype(float, copy=False), slopes

    def compute_row_hessians(self, logits: Array, block: Block) -> Derivatives:
        """`second` has the upper triangle of each, in the basis of the outputs."""
        upper = []
        for index, direction in enumerate(self._basis.T.astype(logits.dtype)):
            result = self.compute_derivatives(logits, block, direction[:, None])
            upper.append(self._to_outputs(result.second)[..., index:, :])
        return result._replace(second=xp.concatenate(upper, -2))

    def compute_outer_products(self, slopes: Array) -> Array:
        (first, second), outputs = np.triu_indices(self.n_outputs), self._to_outputs(slopes)
        return outputs[first] * outputs[second]

    def compute_gram(self, X: Design, row_matrices: Array, use_float32: bool = False) -> Gram:
        blocks = to_square(X.gram(row_matrices, use_float32))[
            ..., _make_triangle_indices(self.n_outputs), :, :
        ]
        size = self.n_outputs * X.shape[1]
        return blocks.swapaxes(-3, -2).reshape(*row_matrices.shape[:-2], size, size)

    def measure_logit_change(self, logit_deltas: Array) -> Array:
        return logit_deltas.max(-2) - logit_deltas.min(-2)

    def find_flat_rows(self, logits: Array, block: Block) -> Array:
        distinct = np.arange(self.n_classes, dtype=logits.dtype)[:, None]
        return (self.compute_derivatives(logits, block, distinct).second == 0).all(-2)

    def compute_margins(self, logit_deltas: Array, y: Array) -> Array:
        is_observed = y > 0 if y.ndim == 2 else np.arange(self.n_classes)[:, None] == y
        observed = xp.where(is_observed, logit_deltas, np.inf).min(0)
        return xp.where(is_observed & (is_observed.sum(0) == 1), np.inf, observed - logit_deltas)

    def compute_probabilities(self, logits: Array) -> Array:
        if is_traced(logits):
            return jax.nn.softmax(logits, 0)
        odds: Vector = np.subtract(logits, logits.max(axis=0), order="C")
        np.exp(odds, out=odds)
        odds /= odds.sum(axis=0)
        return odds

    def estimate_param_curvatures(self, logits: Array, block: Block) -> Array:
        if self.in_contrasts:
            return super().estimate_param_curvatures(logits, block)
        probabilities = self.compute_probabilities(xp.moveaxis(logits, -2, 0))
        weights = xp.broadcast_to(block.weights, probabilities.shape[1:])
        return xp.moveaxis(dot(probabilities, weights), 0, -1)

    def compute_null_intercepts(self, class_weights: Array) -> Array:
        logs = xp.log(xp.maximum(class_weights, 1e-16 * class_weights.sum()))
        return logs - logs.mean()

    def compute_leave_one_out_deltas(self, derivatives: Derivatives, variances: Array) -> Array:
        covariance = self._basis.T @ variances.transpose(2, 0, 1) @ self._basis
        leverage = covariance @ derivatives.second[
            _make_triangle_indices(self.n_outputs)
        ].transpose(2, 0, 1)
        target = covariance @ self._to_outputs(derivatives.slopes).T[..., None]
        return self._basis @ np.linalg.solve(np.eye(self.n_outputs) - leverage, target)[..., 0].T

    def regularize_hessian(self, hessian: Gram, penalty: Penalty) -> Gram:
        """The gradient has no part along the common shift, so curvature there changes no step."""
        if self.in_contrasts:
            return hessian
        square, count = to_square(hessian), self.n_outputs
        diagonal = xp.where(penalty.is_free, square.diagonal(0, -2, -1), 0)
        typical = diagonal.reshape(*diagonal.shape[:-1], count, -1).sum(-2) / count**2
        block = typical[..., None] * np.eye(typical.shape[-1], dtype=typical.dtype)
        return square + xp.tile(block, (count, count))

    def identify(self, coefficients: Array, penalty: Penalty, baseline: int = 0) -> Array:
        """With no penalty the baseline's row is zero. Otherwise unpenalised columns sum to
        zero, and those under the lasso alone have a median of zero.
        """
        shift = xp.where(penalty.is_free, coefficients.mean(-2), 0)
        if isinstance(penalty, ElasticNet) and not penalty.is_smooth:
            is_lasso = (penalty.curvature == 0) & ~penalty.is_free
            shift = xp.where(is_lasso, xp.median(coefficients, -2), shift)
        shift = xp.where(penalty.is_free.all(), coefficients[..., baseline, :], shift)
        return coefficients - shift[..., None, :]
