"""The proportional-odds model: P(y ≤ k) = sigmoid(thresholds[k] − x·coef)."""

import itertools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlogreg.backends.arrays import Array, Indices, get_epsilon, xp
from jaxlogreg.backends.compilation import map_rows
from jaxlogreg.data.base import Block
from jaxlogreg.inputs.columns import Level
from jaxlogreg.matrices.base import Design, Gram, to_square
from jaxlogreg.models.families.base import (
    MAX_PADDING_LOGIT,
    Derivatives,
    Family,
)
from jaxlogreg.models.families.binomial import compute_sigmoid, logistic_loss

# One row's values at the thresholds below and above its class.
type Ends = tuple[Array, Array]


def interval_loss(ends: Ends, has_ends: Ends) -> Array:
    """−log(sigmoid(lower) − sigmoid(upper)), for the log-odds `ends` of y ≥ k and of y > k.

    That difference is sigmoid(lower)·sigmoid(−upper)·(1 − exp(upper − lower)), in which nothing
    cancels. The first class has no lower end and the last no upper one. The loss is infinite if
    the thresholds are out of order.
    """
    (lower, upper), (has_lower, has_upper) = ends, has_ends
    is_interior = has_lower & has_upper
    width = jnp.where(is_interior, jnp.maximum(lower - upper, 0), 1)
    return (
        jnp.where(has_lower, logistic_loss(lower, jnp.ones_like(lower)), 0)
        + jnp.where(has_upper, logistic_loss(upper, jnp.zeros_like(upper)), 0)
        - jnp.where(is_interior, jnp.log(-jnp.expm1(-width)), 0)
    )


def _select_ends(values: Array, y: Array) -> Ends:
    indices = jnp.arange(len(values), dtype=values.dtype)
    return jnp.where(indices == y - 1, values, 0).sum(), jnp.where(indices == y, values, 0).sum()


def _place_ends(ends: Ends, y: Array, size: int) -> Array:
    """Apply the transpose of `_select_ends`."""
    indices = jnp.arange(size, dtype=y.dtype)
    return jnp.where(indices == y - 1, ends[0], jnp.where(indices == y, ends[1], 0))


def _differentiate_ends(
    logits: Array, y: Array, weight: Array, *tangents: Ends
) -> tuple[Array, Ends, list[Ends]]:
    """Return the weighted loss, its gradient in the ends, and that gradient's change along each
    of `tangents`.
    """
    ends, weight = _select_ends(logits, y), jnp.asarray(weight, logits.dtype)
    # Padding can have any logits, and an infinite loss times a weight of 0 is NaN.
    is_used = (weight != 0) | (jnp.maximum(abs(ends[0]), abs(ends[1])) <= MAX_PADDING_LOGIT)
    ends = jnp.where(is_used, ends[0], 0), jnp.where(is_used, ends[1], 0)
    has_ends = (y > 0) & is_used, (y < len(logits)) & is_used
    first_order = jax.value_and_grad(lambda ends: weight * interval_loss(ends, has_ends))
    # Without the barriers, XLA computes the loss again for each threshold of each result.
    (value, slopes), linear = jax.linearize(first_order, lax.optimization_barrier(ends))
    results = value, slopes, [linear(tangent)[1] for tangent in tangents]
    return lax.optimization_barrier(results)  # type: ignore[no-any-return]


def _differentiate_row(
    size: int, logits: Array, y: Array, weight: Array, tangents: Array
) -> tuple[Array, ...]:
    y = jnp.asarray(y, logits.dtype)
    value, slopes, [second] = _differentiate_ends(logits, y, weight, _select_ends(tangents, y))
    return value, _place_ends(slopes, y, size), _place_ends(second, y, size)


def _compute_row_hessian(size: int, logits: Array, y: Array, weight: Array) -> tuple[Array, ...]:
    y, zero, one = (jnp.asarray(value, logits.dtype) for value in (y, 0, 1))
    value, slopes, (sums, by_upper) = _differentiate_ends(
        logits, y, weight, (one, one), (zero, one)
    )
    matrix = [_place_ends(ends, y, size) for ends in (sums, (by_upper[0], zero))]
    return value, _place_ends(slopes, y, size), *matrix


@dataclass(frozen=True)
class Ordinal(Family):
    """Logit k is x·coef − thresholds[k], the log-odds of y > k. The parameters are the thresholds
    and then `coef`.

    A row's matrix in its logits is tridiagonal. It is held as its row sums, followed by each
    logit's entry with the next logit.
    """

    n_classes: int
    name = "ordinal"
    loss = staticmethod(interval_loss)  # type: ignore[assignment]
    n_outputs = 1
    is_logistic = True
    shares_slopes = True
    # Along a shift of all the logits, which is all that a column does.
    max_curvature = 0.5

    @property
    def n_thresholds(self) -> int:
        return self.n_classes - 1

    @property
    def logits_shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return (self.n_thresholds,)

    def _split(self, params: Array) -> tuple[Array, Array]:
        return params[..., : self.n_thresholds], params[..., self.n_thresholds :]

    def get_param_columns(self, width: int) -> Indices:
        return np.arange(1 - self.n_thresholds, width).clip(0)

    def get_column_params(self, width: int) -> slice:
        return slice(self.n_thresholds - 1, None)

    def get_origin(self, width: int) -> Array:
        thresholds = -self.compute_null_intercepts(np.ones(self.n_classes))
        return np.append(thresholds, np.zeros(width - 1))

    def to_coefficients(self, params: Array) -> Array:
        thresholds, coef = self._split(params)
        slopes = xp.broadcast_to(coef[..., None, :], (*thresholds.shape, coef.shape[-1]))
        return xp.concatenate([-thresholds[..., None], slopes], -1)

    def from_coefficients(self, coefficients: Array) -> Array:
        return xp.concatenate([-coefficients[..., 0], coefficients[..., 0, 1:]], -1)

    def backpropagate(self, coefficient_gradients: Array) -> Array:
        by_slope = coefficient_gradients[..., 1:].sum(-2)
        return xp.concatenate([-coefficient_gradients[..., 0], by_slope], -1)

    to_public, from_public, backpropagate_public = from_coefficients, to_coefficients, backpropagate

    def spread_public_gradients(self, gradients: Array) -> Array:
        spread = self.to_coefficients(gradients)
        return spread / np.where(np.arange(spread.shape[-1]) > 0, self.n_thresholds, 1)

    get_public_columns = get_param_columns

    def get_public_names(self, names: list[str], classes: list[Level]) -> list[str]:
        return [f"{low}|{high}" for low, high in itertools.pairwise(classes)] + names[1:]

    def _multiply_slopes(self, X: Design, params: Array) -> Array:
        coef = self._split(params)[1]
        return X.matvec(xp.concatenate([xp.zeros_like(params[..., :1]), coef], -1))

    def multiply(self, X: Design, params: Array) -> Array:
        return self._multiply_slopes(X, params)[..., None, :] - self._split(params)[0][..., None]

    def multiply_transposed(self, X: Design, logit_gradients: Array) -> Array:
        by_slope = X.rmatvec(logit_gradients.sum(-2))[..., 1:]
        return xp.concatenate([-logit_gradients.sum(-1), by_slope], -1)

    def compute_derivatives(
        self, logits: Array, block: Block, logit_deltas: Array | None = None
    ) -> Derivatives:
        if logit_deltas is None:
            logit_deltas = np.ones((self.n_thresholds, 1), logits.dtype)
        arrays = logits, block.y, block.weights, logit_deltas
        return Derivatives(
            *map_rows(_differentiate_row, self.n_thresholds, *arrays, class_ndims=(1, 0, 0, 1))
        )

    def compute_row_hessians(self, logits: Array, block: Block) -> Derivatives:
        losses, slopes, *parts = map_rows(
            _compute_row_hessian,
            self.n_thresholds,
            logits,
            block.y,
            block.weights,
            class_ndims=(1, 0, 0),
        )
        return Derivatives(losses, slopes, xp.concatenate(parts, -2))

    def compute_outer_products(self, slopes: Array) -> Array:
        following = xp.concatenate([slopes[1:], 0 * slopes[:1]])
        return xp.concatenate([slopes * slopes.sum(0), slopes * following])

    def to_tridiagonal(self, matrices: Array) -> tuple[Array, Array]:
        """Return the diagonal and the superdiagonal of matrices that lie along the last axis."""
        row_sums, couplings = self._split(matrices)
        return row_sums - couplings - xp.roll(couplings, 1, -1), couplings[..., :-1]

    def _to_square(self, matrices: Array) -> Array:
        diagonal, size = self.to_tridiagonal(matrices)[0], self.n_thresholds
        upper = matrices[..., size:, None] * np.eye(size, k=1, dtype=matrices.dtype)
        return diagonal[..., None] * np.eye(size, dtype=matrices.dtype) + upper + upper.mT

    def compute_gram(self, X: Design, row_matrices: Array, use_float32: bool = False) -> Gram:
        row_sums = row_matrices[..., : self.n_thresholds, :]
        corner = self._to_square(row_matrices.sum(-1))
        edge = -X.rmatvec(row_sums)[..., 1:]
        slopes = to_square(X.gram(xp.maximum(row_sums.sum(-2), 0), use_float32))[..., 1:, 1:]
        rows = xp.concatenate([corner, edge], -1), xp.concatenate([edge.mT, slopes], -1)
        return xp.concatenate(rows, -2)

    def measure_logit_change(self, logit_deltas: Array) -> Array:
        return abs(logit_deltas).max(-2)

    def measure_steps(self, block: Block, params: Array, steps: Array) -> Array:
        """The curvature of the term −log(1 − exp(−width)) changes at the relative rate
        coth(width / 2), so a change in an interval's width counts that many times.
        """
        shifts, threshold_steps = self._multiply_slopes(block.X, steps), self._split(steps)[0]
        lowest, highest = threshold_steps.min(-1)[..., None], threshold_steps.max(-1)[..., None]
        changes = xp.maximum(shifts - lowest, highest - shifts)
        if self.n_thresholds == 1:
            return changes
        by_width = abs(xp.diff(threshold_steps) / xp.tanh(xp.diff(self._split(params)[0]) / 2))
        return xp.maximum(changes, by_width.max(-1)[..., None])

    def find_flat_rows(self, logits: Array, block: Block) -> Array:
        return (self.compute_row_hessians(logits, block).second == 0).all(-2)

    def compute_margins(self, logit_deltas: Array, y: Array) -> Array:
        indices = np.arange(self.n_thresholds)[:, None]
        lower = xp.where(indices + 1 == y, logit_deltas, np.inf).min(0)
        return xp.stack([lower, xp.where(indices == y, -logit_deltas, np.inf).min(0)])

    def compute_probabilities(self, logits: Array) -> Array:
        ones = np.ones((1, logits.shape[-1]), logits.dtype)
        at_least = xp.concatenate([ones, compute_sigmoid(logits)])
        at_most = xp.concatenate([compute_sigmoid(-logits), ones])
        widths = xp.concatenate([ones, -xp.expm1(logits[1:] - logits[:-1]), ones])
        return at_least * at_most * widths

    def score_classes(self, logits: Array) -> Array:
        return self.compute_probabilities(logits)

    def compute_null_intercepts(self, class_weights: Array) -> Array:
        weights = xp.maximum(class_weights, 4 * get_epsilon(class_weights) * class_weights.sum())
        return xp.log(xp.cumsum(weights[::-1])[-2::-1] / xp.cumsum(weights)[:-1])

    def compute_leave_one_out_deltas(self, derivatives: Derivatives, variances: Array) -> Array:
        covariance = variances.transpose(2, 0, 1)
        leverage = covariance @ self._to_square(derivatives.second.T)
        target = covariance @ derivatives.slopes.T[..., None]
        return np.linalg.solve(np.eye(self.n_thresholds) - leverage, target)[..., 0].T
