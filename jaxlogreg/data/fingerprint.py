"""A small linear sketch of a design, which shows whether one model is nested in another.

Every column is mapped by the same linear function of the rows, so linear relations between the
columns of two designs survive. The function depends only on the row count, and each of its outputs
mixes at least two rows. It is part of the saved-model format and must not change.
"""

import functools
import itertools
from typing import Literal, NamedTuple, cast

import numpy as np

from jaxlogreg.backends.arrays import Indices, Mask, Vector
from jaxlogreg.data.base import Block
from jaxlogreg.matrices.base import HostDesign

_MAX_ROWS, _MAX_BUCKETS = 1024, 128
# Buckets beyond the number of sketched columns, without which any vector would lie in their span.
_SPARE_BUCKETS = 2
# Relative to a column's norm about its mean. It covers a column that was rounded to float32.
_SPAN_TOLERANCE = 1e-5
_CHECKSUM_TOLERANCE = 1e-11


class Fingerprint(NamedTuple):
    """`checksums` has a weighted sum of each column of X, and `sketch` has one for each bucket of
    rows: of the intercept, and then of the `sketched_columns`, which are all if there are few.
    """

    y_checksum: float
    offset_checksum: float
    checksums: Vector
    sketched_columns: Indices
    sketch: Vector


@functools.cache
def _get_hashes() -> Vector:
    """Return two fixed pseudorandom vectors in [0, 1), which no NumPy version changes."""
    factors = [48271] * (2 * _MAX_ROWS)
    residues = itertools.accumulate(factors, lambda state, factor: state * factor % (2**31 - 1))
    return np.fromiter(residues, float).reshape(2, -1) / 2**31


@functools.lru_cache(16)
def choose_fingerprint_rows(row_count: int) -> Indices:
    """Return one row from each of equal intervals. A fixed stride could alias with a period."""
    if row_count <= _MAX_ROWS:
        return np.arange(row_count)
    return np.asarray((np.arange(_MAX_ROWS) + _get_hashes()[0]) * (row_count / _MAX_ROWS), np.intp)


@functools.lru_cache(16)
def _get_projection(row_count: int) -> tuple[Vector, Indices]:
    """Return each row's multiplier, and the first row of each bucket."""
    bucket_count = max(min(row_count // 2, _MAX_BUCKETS), 1)
    return 1 + _get_hashes()[1, :row_count], np.arange(bucket_count) * row_count // bucket_count


def compute_fingerprint(block: Block) -> Fingerprint:
    """`block` has the rows that `choose_fingerprint_rows` chose."""
    X, (multipliers, starts) = cast(HostDesign, block.X), _get_projection(block.n_rows)
    if np.ndim(block.weights):
        multipliers = multipliers * (block.weights > 0)
    max_columns = max(len(starts) - _SPARE_BUCKETS - 1, 0)
    is_complete = X.shape[1] <= max_columns
    columns = np.arange(X.shape[1]) if is_complete else X.dense_columns[:max_columns]
    products = np.empty((1 + len(columns), block.n_rows))
    products[0] = multipliers
    np.multiply((X if is_complete else X.columns(columns)).to_dense().T, multipliers, products[1:])
    sketch = np.add.reduceat(products, starts, axis=1)
    return Fingerprint(
        float((block.y @ multipliers).sum()),
        0.0 if block.offset is None else float((block.offset @ multipliers).sum()),
        sketch[1:].sum(axis=1) if is_complete else np.asarray(X.rmatvec(multipliers)),
        columns,
        sketch,
    )


def find_unspanned_column(
    reduced: Fingerprint, full: Fingerprint, has_intercepts: tuple[bool, bool]
) -> tuple[int, Literal["absent", "unknown"]] | None:
    """Return the index in [1, X] of a column of `reduced` that `full` is not shown to span.

    It is "absent" if that is proved, and "unknown" if either design is too wide for its sketch.
    """
    is_unmatched = np.append(
        has_intercepts[0] > has_intercepts[1], ~_match_checksums(reduced, full)
    )
    if not is_unmatched.any():
        return None
    indices = np.append(0, 1 + reduced.sketched_columns)
    is_spanned = _are_spanned(reduced.sketch, full.sketch[int(not has_intercepts[1]) :])
    if len(absent := indices[is_unmatched[indices] & ~is_spanned]):
        is_proved = len(full.sketched_columns) == len(full.checksums)
        return int(absent[0]), "absent" if is_proved else "unknown"
    is_unmatched[indices] = False
    return (int(is_unmatched.argmax()), "unknown") if is_unmatched.any() else None


def _match_checksums(reduced: Fingerprint, full: Fingerprint) -> Mask:
    """Return which columns of `reduced` are zero, or are columns of `full`."""
    known = np.sort(np.append(full.checksums, 0))
    slack = _CHECKSUM_TOLERANCE * abs(reduced.checksums)
    lower = known.searchsorted(reduced.checksums - slack)
    return np.asarray(lower < known.searchsorted(reduced.checksums + slack, "right"))


def _are_spanned(vectors: Vector, basis: Vector) -> Mask:
    """The first row of `vectors` is the intercept's."""
    scaled = basis / np.linalg.norm(basis, axis=1, keepdims=True).clip(1e-300)
    residuals = vectors - np.linalg.lstsq(scaled.T, vectors.T, 1e-14)[0].T @ scaled
    ones = vectors[0] / max(float(np.linalg.norm(vectors[0])), 1e-300)
    centred = vectors - np.outer(vectors @ ones, ones)
    tolerances = _SPAN_TOLERANCE * np.linalg.norm(centred, axis=1)
    tolerances += _CHECKSUM_TOLERANCE * np.linalg.norm(vectors, axis=1)
    return np.asarray(np.linalg.norm(residuals, axis=1) <= tolerances)
