"""The change of variables that centres and scales the columns. It never moves the optimum."""

from typing import NamedTuple, cast

import numpy as np

from jaxlogreg.backends.arrays import Array, Mask, Scalar, dot, get_epsilon, xp
from jaxlogreg.data.base import Block, Rows
from jaxlogreg.matrices.base import HostDesign
from jaxlogreg.matrices.dense import Dense
from jaxlogreg.matrices.standardized import Standardized


class Scaling(NamedTuple):
    """Solvers work on the columns [1, X − centre] · factor.

    A factor of 0 holds a parameter at zero: an absent intercept, or a dropped column.
    """

    centre: Array
    factor: Array

    def to_original(self, coefficients: Array) -> Array:
        scaled = coefficients * self.factor
        intercept = scaled[..., 0] - dot(scaled[..., 1:], self.centre)
        return xp.concatenate([intercept[..., None], scaled[..., 1:]], -1)

    def from_original(self, coefficients: Array) -> Array:
        coefficients = coefficients * (self.factor != 0)
        intercept = coefficients[..., 0] + dot(coefficients[..., 1:], self.centre)
        return xp.concatenate([intercept[..., None], coefficients[..., 1:]], -1) / self._divisor

    @property
    def _divisor(self) -> Array:
        return self.factor + (self.factor == 0)

    def grad_to_original(self, grad: Array) -> Array:
        shift = xp.concatenate([0 * self.factor[:1], self.centre]) * grad[..., :1]
        return (grad / self._divisor + shift) * (self.factor != 0)

    def grad_from_original(self, grad: Array) -> Array:
        shift = xp.concatenate([0 * self.factor[:1], self.centre]) * grad[..., :1]
        return (grad - shift) * self.factor

    @property
    def scaled_centres(self) -> Array:
        """Each column's distance from zero, in its own deviations."""
        return abs(self.centre * self.factor[1:])

    def round_factors(self) -> "Scaling":
        """Return it with factors that are powers of 2, so that scaling a coefficient is exact."""
        mantissas = xp.frexp(self.factor * 0.5**0.5)[0]
        return self._replace(factor=self.factor * 0.5**0.5 / mantissas)

    def exclude(self, is_absent: Mask) -> "Scaling":
        """Return it with the columns `is_absent` held at zero. The first is the intercept's."""
        # Without an intercept to absorb it, a shift would change the model.
        return Scaling(self.centre * (not is_absent[0]), xp.where(is_absent, 0, self.factor))


def make_identity_scaling(n_columns: int, dtype: np.dtype[np.floating] | type = float) -> Scaling:
    return Scaling(np.zeros(n_columns, dtype), np.ones(n_columns + 1, dtype))


def estimate_scaling(sample: HostDesign, centred: bool = True, robust: bool = False) -> Scaling:
    """Centre each dense column of a few rows on its median, and bring it to about unit size.

    That is all that a method with a Hessian needs. A 0/1 column stays exact. If `robust`, the size
    is the median of the distances that are not 0, which ignores outliers.
    """
    indices, n_columns = sample.dense_columns, sample.shape[1]
    dense = sample if len(indices) == n_columns else sample.columns(indices)
    values = np.array(dense.to_dense().T, np.float64, order="C")
    values.sort()
    centre = values[:, (values.shape[1] - 1) // 2] * centred
    size = np.maximum(values[:, -1] - centre, centre - values[:, 0])
    if robust:
        distances = np.sort(abs(values - centre[:, None]))
        middle = values.shape[1] - 1 - np.count_nonzero(distances, axis=1) // 2
        size = distances[np.arange(len(values)), middle]
    if not size.all():
        size = np.where(size > 0, size, abs(centre) + (centre == 0))
    scaling = make_identity_scaling(n_columns)
    scaling.centre[indices], scaling.factor[1:][indices] = centre, 1 / size
    return scaling


def standardize_block(block: Block, scaling: Scaling, weight_factor: Scalar) -> Block:
    """Return it as passes take it: with the intercept's column, and normalized weights."""
    return Block(
        Standardized(cast(HostDesign, block.X), *scaling),
        block.y,
        block.weights * weight_factor,
        *block[3:],
    )


def copy_block(block: Block, use_float32: bool = False) -> Block:
    """Return it with the change of variables applied to a copy of X."""
    if isinstance(block.X, Standardized):
        return Block(block.X.copied(use_float32), *block[1:])
    return block._replace(X=cast(Dense, block.X).to_float32()) if use_float32 else block


def _sum_powers(block: Block) -> tuple[Array, Array]:
    weights = xp.broadcast_to(block.weights, np.shape(block.weights) or block.n_rows)
    X = copy_block(block).X
    # A row of weight 0 may hold a value whose square overflows.
    squares = X.apply(lambda x: xp.minimum(x * x, np.finfo(x.dtype).max))
    return X.rmatvec(weights)[..., 1:], squares.rmatvec(weights)[..., 1:]


def compute_moments(rows: Rows, scaling: Scaling) -> tuple[Array, Array]:
    """Return each column's weighted mean and standard deviation, in its own units.

    `rows` are standardised by `scaling`, which only keeps the digits.
    """
    mean, square = rows.reduce(_sum_powers)
    variance = square - mean * mean
    is_varying = variance > 8 * get_epsilon(square) * square
    std = xp.where(is_varying, xp.sqrt(xp.where(is_varying, variance, 1)), 0)
    factor = scaling._divisor[1:]
    return scaling.centre + mean / factor, std / factor


def make_unit_variance_scaling(mean: Array, std: Array, is_centred: Array, ridge: Array) -> Scaling:
    """Return one under which every parameter has about the same curvature."""
    centre = mean * is_centred
    # The loss's curvature is at most a quarter of the mean square; the penalty's is `ridge`.
    size = xp.hypot(xp.hypot(std, mean - centre), 2 * xp.sqrt(ridge))
    return Scaling(
        centre, xp.concatenate([np.ones(1, size.dtype), 1 / xp.where(size > 0, size, 1)])
    )
