"""Each row's metrics, from probabilities of shape (classes, rows).

y has class indices, or proportions in the shape of the probabilities.
"""

import numpy as np

from jaxlogreg.backends.arrays import Array, make_range, xp


def compute_squared_errors(probabilities: Array, y: Array) -> Array:
    """Return the Brier score, summed over the classes. Proportions stand for a case of each."""
    squares = xp.einsum("ki,ki->i", probabilities, probabilities)
    if y.ndim == 2:
        return squares - 2 * np.einsum("ki,ki->i", probabilities, y) + y.sum(0)
    own = probabilities[y, make_range(y, len(y))]
    return (squares - own * own) + (1 - own) ** 2


def compute_top_k_hits(probabilities: Array, y: Array, k: int) -> Array:
    """Return how much of y is on the `k` most probable classes. Of tied ones, the first count."""
    if y.ndim == 2:
        top_classes = np.argsort(-probabilities, 0, stable=True)[:k]
        return np.take_along_axis(np.asarray(y), top_classes, 0).sum(0)
    own = probabilities[y, make_range(y, len(y))]
    is_earlier = np.arange(len(probabilities))[:, None] < y
    is_ahead = (probabilities > own) | ((probabilities == own) & is_earlier)
    return 1.0 * (is_ahead.sum(0) < k)


def compute_top_log_odds(probabilities: Array) -> Array:
    """Return the log-odds that the most probable class is the true one."""
    top = probabilities.max(0)
    return xp.log(top / xp.maximum(1 - top, 2.0**-53))
