"""The exact conditional likelihood of matched groups, given each group's number of cases."""

import math
from dataclasses import dataclass
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlogreg.backends.arrays import Array, Indices, xp
from jaxlogreg.backends.compilation import map_rows
from jaxlogreg.data.base import Block
from jaxlogreg.data.matched_groups import Bucket, MatchedGroups
from jaxlogreg.inputs.columns import Level
from jaxlogreg.matrices.base import Design, Gram
from jaxlogreg.models.families.base import MAX_PADDING_LOGIT, Derivatives, Family
from jaxlogreg.models.families.binomial import logistic_loss
from jaxlogreg.models.families.multinomial import softmax_loss

# A Hessian is formed from dense columns of X, this many entries at a time.
_MAX_COLUMN_ENTRIES = 2**22
# In groups of one case and up to this many slots, this many columns share one linearization.
_MAX_TILED_SLOTS, _TANGENTS_PER_TILE = 65, 8
# An intercept this close to the root leaves the observed count near the mode of its distribution.
_INTERCEPT_TOLERANCE = 0.125
_MAX_BISECTIONS = 64


def conditional_loss(logits: Array, signs: Array, minority_slots: int) -> Array:
    """−log P(these rows are the cases | their number), for one group in a `Bucket`'s layout.

    Under any common intercept, that probability is P₀ / Σⱼ Pⱼ, where Pⱼ is the probability that
    exactly j cases and j controls have the other label. The intercept at which the expected
    number of cases is the observed one keeps that sum in range, for any size of group. All terms
    are positive, so nothing cancels. With one case it is the softmax.
    """
    logits, is_real = logits * signs, signs != 0
    if minority_slots == 1:
        padding = -math.sqrt(np.finfo(logits.dtype).max)
        return softmax_loss(jnp.where(is_real, logits, padding), jnp.zeros((), logits.dtype))
    is_minority = jnp.arange(len(logits)) < minority_slots
    # A kernel is traced with jit disabled, which would unroll the loops.
    with jax.disable_jit(False):
        logits = logits + _find_intercept(lax.stop_gradient(logits), is_real, is_minority)
        log_odds = jnp.where(is_minority, -logits, logits)
        losses = jnp.where(is_real, logistic_loss(log_odds, jnp.zeros_like(log_odds)), 0)
        trials = jnp.stack([jnp.exp(-losses), jnp.where(is_real, jax.nn.sigmoid(log_odds), 0)], 1)
        first, second = (
            _compute_count_probabilities(part, minority_slots)
            for part in (trials[:minority_slots], trials[minority_slots:])
        )
    others = jnp.sum(first[1:] * second[1:])
    # The second derivative of the logarithm divides by the square of its argument.
    is_negligible = others < float(np.finfo(logits.dtype).tiny) ** 0.45
    log_ratio = jnp.log(jnp.where(is_negligible, 1, others)) + losses.sum()
    return jnp.where(is_negligible, 0, logistic_loss(log_ratio, jnp.zeros_like(log_ratio)))


def _find_intercept(logits: Array, is_real: Array, is_minority: Array) -> Array:
    """Return about the one at which the probabilities sum to the minority's count, by bisection."""
    count, reach = jnp.sum(is_real & is_minority), math.log(len(logits))

    def is_wide(state: tuple[Array, Array, int]) -> Array:
        return (state[1] - state[0] > 2 * _INTERCEPT_TOLERANCE) & (state[2] < _MAX_BISECTIONS)

    def bisect(state: tuple[Array, Array, int]) -> tuple[Array, Array, int]:
        low, high, n_bisections = state
        middle = (low + high) / 2
        is_high = jnp.sum(jnp.where(is_real, jax.nn.sigmoid(logits + middle), 0)) >= count
        return jnp.where(is_high, low, middle), jnp.where(is_high, middle, high), n_bisections + 1

    low, high, _ = lax.while_loop(is_wide, bisect, (-logits.max() - reach, reach - logits.min(), 0))
    return (low + high) / 2


def _compute_count_probabilities(trials: Array, max_count: int) -> Array:
    """Return P(0 to `max_count` successes), given each trial's (P(failure), P(success))."""

    def add_trial(probabilities: jax.Array, trial: jax.Array) -> tuple[jax.Array, None]:
        return probabilities * trial[0] + jnp.pad(probabilities[:-1], (1, 0)) * trial[1], None

    return lax.scan(
        add_trial, jnp.eye(1, max_count + 1, dtype=trials.dtype)[0], jnp.asarray(trials)
    )[0]


def _differentiate_group(
    minority_slots: int, logits: Array, signs: Array, weight: Array, tangents: Array
) -> tuple[Array, ...]:
    """Return the weighted loss, its gradient, and its Hessian times each of `tangents`."""
    logits = jnp.where(weight == 0, jnp.clip(logits, -MAX_PADDING_LOGIT, MAX_PADDING_LOGIT), logits)
    signs, weight = jnp.asarray(signs, logits.dtype), jnp.asarray(weight, logits.dtype)
    first_order = jax.value_and_grad(
        lambda logits: weight * conditional_loss(logits, signs, minority_slots)
    )
    if len(tangents) == 1:
        # For the loops of a group with several cases, this compiles sooner.
        (value, slopes), (_, second) = jax.jvp(first_order, (logits,), (tangents[0],))
        return value, slopes, second[None]
    (value, slopes), linear = jax.linearize(first_order, logits)
    # Without the barrier, XLA computes the loss again for each tangent.
    return value, slopes, jax.vmap(lax.optimization_barrier(linear))(tangents)[1]


def _get_groups(block: Block) -> MatchedGroups:
    if block.groups is None:
        raise ValueError('family="conditional" needs whole groups, and these rows split a group')
    return block.groups


def _differentiate_bucket(
    bucket: Bucket, block: Block, logits: Array, tangents: Array
) -> Derivatives:
    """`tangents` and the resulting `second` end in the axes (tangents, slots, groups)."""
    weights = xp.take(block.weights, bucket.rows[0], -1) if block.has_row_weights else block.weights
    arrays = bucket.gather(logits), bucket.signs, weights, tangents
    key = bucket.minority_slots.value
    return Derivatives(*map_rows(_differentiate_group, key, *arrays, class_ndims=(1, 1, 0, 2)))


def _differentiate_buckets(
    logits: Array, block: Block, logit_deltas: Array | None = None
) -> list[Derivatives]:
    results = []
    for bucket in _get_groups(block).buckets:
        tangents: Array = np.zeros((len(bucket.rows), 1), logits.dtype)
        if logit_deltas is not None:
            tangents = bucket.gather(logit_deltas)
        result = _differentiate_bucket(bucket, block, logits, tangents[..., None, :, :])
        results.append(result._replace(second=result.second[..., 0, :, :]))
    return results


def _multiply_columns(cached: Block, columns: Array) -> Array:
    """Return the Hessian in the logits times each of `columns`, as (*batch, columns, rows)."""
    groups, logits, parts = _get_groups(cached), cast(Array, cached.offset), []
    batch_axes = (None,) * (max(logits.ndim, np.ndim(cached.weights)) - 1)
    for bucket in groups.buckets:
        # A kernel has a minimum number of lanes, which a few large groups would leave empty.
        is_small = bucket.minority_slots.value == 1 and len(bucket.rows) <= _MAX_TILED_SLOTS
        size, gathered = _TANGENTS_PER_TILE if is_small else 1, bucket.gather(columns)
        if n_padding := -len(columns) % size:
            gathered = xp.pad(gathered, ((0, n_padding), (0, 0), (0, 0)))
        tiles = gathered.reshape(-1, size, *bucket.rows.shape)[:, *batch_axes]
        products = xp.moveaxis(_differentiate_bucket(bucket, cached, logits, tiles).second, 0, -4)
        products = products.reshape(*products.shape[:-4], -1, *bucket.rows.shape)
        parts.append(products[..., : len(columns), :, :])
    return groups.scatter(parts)


@dataclass(frozen=True)
class Conditional(Family):
    """One logit a row and no intercept. A group's loss is reported at its first row.

    A group's Hessian couples its rows, so `compute_gram` takes a result of `cache_curvature`.
    """

    name = "conditional"
    loss = staticmethod(conditional_loss)  # type: ignore[assignment]
    n_classes = 2
    logits_shape = ()
    n_outputs = 1
    is_logistic = True
    has_groups = True
    # The labels of a group are negatively correlated, which at most doubles each one's 1/4.
    max_curvature = 0.5

    def to_coefficients(self, params: Array) -> Array:
        return params

    def from_coefficients(self, coefficients: Array) -> Array:
        return coefficients

    def to_public(self, coefficients: Array) -> Array:
        return coefficients[..., 1:]

    def from_public(self, params: Array) -> Array:
        return xp.concatenate([np.zeros((*params.shape[:-1], 1), params.dtype), params], -1)

    def backpropagate_public(self, coefficient_gradients: Array) -> Array:
        return self.to_public(coefficient_gradients)

    def spread_public_gradients(self, gradients: Array) -> Array:
        return self.from_public(gradients)

    def get_public_columns(self, width: int) -> Indices:
        return np.arange(1, width)

    def get_public_names(self, names: list[str], classes: list[Level]) -> list[str]:
        return names[1:]

    def compute_derivatives(
        self, logits: Array, block: Block, logit_deltas: Array | None = None
    ) -> Derivatives:
        groups, results = _get_groups(block), _differentiate_buckets(logits, block, logit_deltas)
        losses = [
            xp.where(np.arange(slopes.shape[-2])[:, None] == 0, values[..., None, :], 0)
            for values, slopes, _ in results
        ]
        slopes = groups.scatter([result.slopes for result in results])
        second = 0 * slopes
        if logit_deltas is not None:
            second = groups.scatter([result.second for result in results])
        return Derivatives(groups.scatter(losses), slopes, second)

    def apply_logit_hessian(self, cached: Block, logit_deltas: Array) -> Array:
        assert cached.offset is not None
        results = _differentiate_buckets(cached.offset, cached, logit_deltas)
        return _get_groups(cached).scatter([result.second for result in results])

    def compute_row_hessians(self, logits: Array, block: Block) -> Derivatives:
        cached = cast(Array, self.cache_curvature(logits, block))
        return self.compute_derivatives(logits, block)._replace(second=cached)

    def compute_gram(self, X: Design, row_matrices: Array, use_float32: bool = False) -> Gram:
        cached, (row_count, width) = cast(Block, row_matrices), X.shape
        logits, size = cast(Array, cached.offset), max(_MAX_COLUMN_ENTRIES // row_count, 1)
        # The first column is the intercept's, on which the loss does not depend.
        first, parts = min(1, width - 1), []
        for start in range(first, width, size):
            columns = X.matvec(np.eye(min(size, width - start), width, start, logits.dtype))
            parts.append(X.rmatvec(_multiply_columns(cached, columns)))
        return xp.concatenate([0 * parts[0][..., :first, :], *parts], -2)

    def compute_outer_products(self, slopes: Array) -> Array:
        raise ValueError("the rows of a group are not independent, so their scores must be summed")

    def measure_logit_change(self, logit_deltas: Array) -> Array:
        return abs(logit_deltas)

    def measure_steps(self, block: Block, params: Array, steps: Array) -> Array:
        """The loss is a softmax over the subsets of k rows, whose logits are sums of k logits. The
        range of their changes is at most k times that of the rows' changes.
        """
        deltas, changes = self.multiply(block.X, steps), []
        for bucket in _get_groups(block).buckets:
            gathered, counts = bucket.gather(deltas), bucket.signs[: bucket.minority_slots.value]
            changes.append((gathered.max(-2) - gathered.min(-2)) * abs(counts).sum(0))
        return xp.concatenate(changes, -1).astype(steps.dtype)

    def find_flat_rows(self, logits: Array, block: Block) -> Array:
        """It has an entry for each group, as `measure_steps` has."""
        distinct = xp.cumsum(xp.ones_like(block.y, logits.dtype))
        results = _differentiate_buckets(logits, block, distinct)
        return xp.concatenate([(result.second == 0).all(-2) for result in results], -1)

    def compute_margins(self, logit_deltas: Array, y: Array) -> Array:
        """`logit_deltas` are measured from each row's rival."""
        return xp.where(y > 0, logit_deltas, -logit_deltas)[None]

    def compute_block_margins(self, logit_deltas: Array, block: Block) -> Array:
        rivals = _get_groups(block).find_rivals(logit_deltas)
        return self.compute_margins(logit_deltas - xp.take(logit_deltas, rivals), block.y)

    def compute_probabilities(self, logits: Array) -> Array:
        raise ValueError(
            'family="conditional" estimates no intercepts, so a row has a probability only within '
            "its group. Use predict_proba(X, groups=...), or the odds ratios."
        )

    def compute_null_intercepts(self, class_weights: Array) -> Array:
        return 0 * class_weights[0]

    def compute_leave_one_out_deltas(self, derivatives: Derivatives, variances: Array) -> Array:
        raise ValueError('family="conditional" cannot leave out one row of a group')
