"""The areas under the ROC and precision-recall curves, with the fixed shapes that jit needs."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlogreg.backends.arrays import Array, Scalar


def _make_descending_keys(scores: Array) -> jax.Array:
    """Return integers that sort in reverse order of the scores. A GPU sorts those by radix."""
    bits = lax.bitcast_convert_type(jnp.where(scores == 0, 0, scores), np.uint64)
    return jnp.where(scores < 0, bits, bits ^ np.uint64(2**63 - 1))


def compute_ranking_areas(scores: Array, y: Array, weights: Scalar) -> tuple[Array, Array]:
    """Return the AUC and the average precision of float64 `scores`, which are NaN if undefined."""
    # One payload holds both a row's weight and its class.
    signed_weights = jnp.where(y, weights, -weights).astype(scores.dtype)
    keys, signed_weights = lax.sort(
        (_make_descending_keys(scores), signed_weights), is_stable=False, num_keys=1
    )
    cases = jnp.maximum(jnp.stack([-signed_weights, signed_weights]), 0)
    # Within a tie the curve stays at its previous point, which adds no area.
    is_tie_end = jnp.append(keys[1:] != keys[:-1], True)
    curve = lax.cummax(jnp.where(is_tie_end, cases.cumsum(1), 0), 1)
    (false_positives, true_positives), (widths, gains) = curve, jnp.diff(curve, prepend=0)
    negatives, positives = curve[:, -1]
    precisions = jnp.where(gains > 0, true_positives / (true_positives + false_positives), 0)
    auc = (widths * (true_positives - gains / 2)).sum() / (negatives * positives)
    return auc, (gains * precisions).sum() / positives
