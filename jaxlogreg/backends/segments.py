"""Sums over groups of entries, for both backends."""

import jax.numpy as jnp
import numpy as np

from jaxlogreg.backends.arrays import Array, is_traced, xp


def renumber_groups(labels: Array) -> Array:
    """Return equivalent integer labels that are less than `len(labels)`."""
    return xp.searchsorted(xp.sort(labels), labels)


def sum_within_groups(values: Array, labels: Array) -> Array:
    """Return each entry's group total along the last axis. `labels` are less than its length."""
    if is_traced(values, labels):
        return jnp.zeros(values.shape, values.dtype).at[..., labels].add(values)[..., labels]
    indices = labels
    if values.ndim > 1:
        indices = (np.arange(0, values.size, len(labels))[:, None] + labels).ravel()
    return np.bincount(indices, values.ravel()).take(indices).reshape(values.shape)
