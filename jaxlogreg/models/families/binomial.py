"""Two classes, or proportions: one logit a row."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.backends.arrays import Array, get_epsilon, is_traced, xp
from jaxlogreg.backends.compilation import map_rows
from jaxlogreg.data.base import Block
from jaxlogreg.matrices.base import Design, Gram
from jaxlogreg.matrices.dense import Dense
from jaxlogreg.models.families.base import Derivatives, Family, Loss, differentiate


def logistic_loss(logit: Array, y: Array) -> Array:
    """−y·log(h) − (1 − y)·log(1 − h), where h = sigmoid(logit).

    Folding the logit onto its positive side needs one `exp`, and leaves nothing to cancel in the
    value or its derivatives. `where` keeps the slope right at 0, which `abs` would not.
    """
    is_positive = logit > 0
    distance = jnp.where(is_positive, logit, -logit)
    return _log1p(jnp.exp(-distance)) + distance * jnp.where(is_positive, 1 - y, y)


@jax.custom_jvp
def _log1p(x: jax.Array) -> jax.Array:
    """For x in [0, 1], as the series of 2·artanh(x / (2 + x)), to the last digit of a float64.

    XLA's own is a library call, which keeps the whole loss from being vectorized on the CPU.
    """
    ratio = x / (2 + x)
    power = ratio * ratio
    terms: list[jax.Array | float] = [2 / odd for odd in range(1, 33, 2)]
    # Summed in pairs (Estrin's scheme), so that no product waits for a long chain of others.
    while len(terms) > 1:
        terms = [low + high * power for low, high in zip(terms[::2], terms[1::2], strict=True)]
        power = power * power
    return ratio * terms[0]


_log1p.defjvp(
    lambda primals, tangents: (_log1p(*primals), jax.jvp(jnp.log1p, primals, tangents)[1])
)


def _differentiate_convex(loss: Loss, logit: Array, y: Array, weight: Array) -> Derivatives:
    """Rounding may leave a user's loss a curvature below 0, which has no square root."""
    result = differentiate(loss, logit, y, weight)
    return result._replace(second=jnp.where(result.second < 0, 0, result.second))


def compute_sigmoid(logit: Array) -> Array:
    """SciPy's is several times slower, and takes longer to import than to use."""
    if is_traced(logit):
        return jax.nn.sigmoid(logit)
    odds_against = np.negative(logit)
    with np.errstate(over="ignore"):
        np.exp(odds_against, out=odds_against)
    odds_against += 1
    return np.reciprocal(odds_against, out=odds_against)


@dataclass(frozen=True)
class Binomial(Family):
    """One logit a row, with the logistic loss or a user's."""

    loss: Loss = logistic_loss
    n_classes = 2
    logits_shape = ()
    n_outputs = 1

    @property
    def is_logistic(self) -> bool:  # type: ignore[override]
        return self.loss is logistic_loss

    @property
    def max_curvature(self) -> float:
        logits = np.tile(np.linspace(-30, 30, 601), 2)
        block = Block(Dense(np.empty((len(logits), 0))), np.repeat([0.0, 1.0], 601))
        return float(self.compute_derivatives(logits, block).second.max())

    def to_coefficients(self, params: Array) -> Array:
        return params

    def from_coefficients(self, coefficients: Array) -> Array:
        return coefficients

    def compute_derivatives(
        self, logits: Array, block: Block, logit_deltas: Array | None = None
    ) -> Derivatives:
        losses, slopes, second = map_rows(
            _differentiate_convex, self.loss, logits, block.y, block.weights, class_ndims=(0, 0, 0)
        )
        return Derivatives(
            losses, slopes, second if logit_deltas is None else second * logit_deltas
        )

    def compute_row_hessians(self, logits: Array, block: Block) -> Derivatives:
        return self.compute_derivatives(logits, block)

    def cache_curvature(self, logits: Array, block: Block) -> Block:
        return block._replace(weights=self.compute_derivatives(logits, block).second)

    def apply_logit_hessian(self, cached: Block, logit_deltas: Array) -> Array:
        return cached.weights * logit_deltas

    def compute_outer_products(self, slopes: Array) -> Array:
        return slopes * slopes

    def compute_gram(self, X: Design, row_matrices: Array, use_float32: bool = False) -> Gram:
        return X.gram(row_matrices, use_float32)

    def measure_logit_change(self, logit_deltas: Array) -> Array:
        return abs(logit_deltas)

    def find_flat_rows(self, logits: Array, block: Block) -> Array:
        return self.compute_derivatives(logits, block).second == 0

    def compute_margins(self, logit_deltas: Array, y: Array) -> Array:
        # A proportion stands for a row of each class.
        sides = xp.where(y > 0, logit_deltas, np.inf), xp.where(y < 1, -logit_deltas, np.inf)
        return xp.stack(sides)

    def compute_probabilities(self, logits: Array) -> Array:
        # Each class gets its own sigmoid, so that a tiny probability keeps its digits.
        return compute_sigmoid(np.array([[-1], [1]], logits.dtype) * logits)

    def compute_null_intercepts(self, class_weights: Array) -> Array:
        weights = xp.maximum(class_weights, get_epsilon(class_weights) * class_weights.sum())
        return xp.log(weights[1] / weights[0]) * self.is_logistic

    def compute_leave_one_out_deltas(self, derivatives: Derivatives, variances: Array) -> Array:
        variance = variances[0, 0]
        leverage = derivatives.second * variance
        return derivatives.slopes * variance / xp.maximum(1 - leverage, get_epsilon(variance))
