"""Predictions within matched groups. A row whose logit is NaN takes no part."""

import numpy as np

from jaxlogreg.backends.arrays import Indices, Mask, Vector
from jaxlogreg.inputs.containers import Container
from jaxlogreg.inputs.vectors import read_group_labels


def read_grouped_logits(
    logits: Vector, groups: Container, X: Container, drops_missing: bool
) -> tuple[Vector, Indices]:
    """Return the logits and each row's group. If `drops_missing`, a row with none gets NaN."""
    optional_rows = np.flatnonzero(np.isnan(logits) | drops_missing)
    codes = read_group_labels("groups", groups, len(logits), X, optional_rows).codes
    return np.where(codes < 0, np.nan, logits), codes.astype(np.intp).clip(0)


def find_group_maxima(logits: Vector, codes: Indices) -> Mask:
    """Return the mask of the first row of each group that has the group's largest logit."""
    order = np.lexsort((-logits, codes))
    is_maximum = np.zeros(len(logits), bool)
    is_maximum[order[np.flatnonzero(np.diff(codes[order], prepend=-1))]] = True
    return is_maximum


def compute_group_probabilities(logits: Vector, codes: Indices) -> Vector:
    """Return (1 − p, p) for each row, where p is the softmax of the logits in its group."""
    maxima = np.full(codes.max(initial=0) + 1, -np.inf)
    np.fmax.at(maxima, codes, logits)
    odds = np.exp(logits - maxima[codes])
    # Summing the others apart from the largest keeps the digits of 1 − p where p is near 1.
    is_maximum = find_group_maxima(logits, codes)
    rest = np.bincount(codes, np.nan_to_num(odds) * ~is_maximum)[codes]
    return np.asarray(np.stack([rest + (1 - odds), odds], 1) / (1 + rest)[:, None])
