"""Statistics of a variable that is read in batches, in bounded memory and exact up to rounding."""

import math
from collections.abc import Generator
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from jaxlogreg.backends.arrays import Vector

# Between batches, an accumulator holds at most about twice this many values.
CAPACITY = 2**18


class Accumulator(Protocol):
    def update(self, values: Vector, counts: Vector | None) -> None:
        """Add a non-empty batch of finite values, each of which occurs `counts` times."""


# Yields an accumulator for each pass over the rows that it needs, and then returns its result.
type MultiPass[T] = Generator[Accumulator, None, T]


class Moments:
    """The count, mean and sum of squared deviations of each column."""

    def __init__(self) -> None:
        self.count = 0.0
        self.mean: Vector | float = 0.0
        self.squared_deviations: Vector | float = 0.0

    def update(self, values: Vector, counts: Vector | None) -> None:
        batch_count = len(values) if counts is None else float(counts.sum())
        batch_mean = np.average(values, 0, counts)
        deviations = (values - batch_mean).T
        batch_squares = np.vecdot(deviations, deviations if counts is None else deviations * counts)
        fraction, delta = batch_count / (self.count + batch_count), batch_mean - self.mean
        self.squared_deviations += batch_squares + self.count * fraction * delta**2
        self.count += batch_count
        self.mean += fraction * delta


class OrthogonalPolynomials:
    """The recurrence p[k+1] = (x - alpha[k])·p[k] - (norm[k] / norm[k-1])·p[k-1], up to `degree`.

    Earlier batches are replaced by their Gaussian quadrature rule, whose `degree + 1` nodes have
    the same moments up to order `2·degree + 1`, and hence the same polynomials.
    """

    def __init__(self, degree: int) -> None:
        self._degree = degree
        self._nodes, self._weights = np.empty(0), np.empty(0)

    def update(self, values: Vector, counts: Vector | None) -> None:
        if len(self._nodes) > 64 * self._degree:
            self._compress()
        self._nodes = np.append(self._nodes, values)
        self._weights = np.append(self._weights, np.ones(len(values)) if counts is None else counts)

    def _compress(self) -> None:
        nodes, inverse = np.unique(self._nodes, return_inverse=True)
        self._nodes, self._weights = nodes, np.bincount(inverse, self._weights).astype(np.float64)
        if len(nodes) > self._degree + 1:
            alphas, squared_norms = self.compute_recurrence()
            off_diagonal = np.sqrt(squared_norms[1:] / squared_norms[:-1])
            self._nodes, vectors = np.linalg.eigh(np.diag(alphas) + np.diag(off_diagonal, -1))
            self._weights = squared_norms[0] * vectors[0] ** 2

    def count_distinct_nodes(self) -> int:
        """Return their number, which is exact only if it is at most `degree`."""
        head_count = len(np.unique(self._nodes[: 64 * self._degree]))
        return head_count if head_count > self._degree else len(np.unique(self._nodes))

    def compute_recurrence(self) -> tuple[Vector, Vector]:
        """Return alpha and the squared norms of the polynomials of degree 0 to `degree`."""
        alphas, squared_norms = np.zeros((2, self._degree + 1))
        previous, current = np.zeros(len(self._nodes)), np.ones(len(self._nodes))
        for degree in range(self._degree + 1):
            squares = self._weights * current**2
            squared_norms[degree] = squares.sum()
            alphas[degree] = squares @ self._nodes / squared_norms[degree]
            if degree == self._degree:
                break
            beta = squared_norms[degree] / squared_norms[degree - 1] if degree else 0
            previous, current = current, (self._nodes - alphas[degree]) * current - beta * previous
        return alphas, squared_norms


class Histogram:
    """Counts of the values in `bounds`, binned by the leading bits of their float64 encodings.

    `shift` is the number of trailing bits that are ignored. It is 0, so that each bin is one value,
    until earlier batches fill more than `capacity` bins. With `parent_bins`, only the values in
    those bins of a coarser histogram, whose shift is `parent_shift`, are counted.
    """

    def __init__(
        self,
        capacity: int,
        bounds: tuple[float, float] = (-math.inf, math.inf),
        parent_bins: NDArray[np.int64] | None = None,
        parent_shift: int = 0,
    ) -> None:
        self._capacity, self._bounds = capacity, bounds
        self._parent_bins, self._parent_shift = parent_bins, parent_shift
        self._parts: list[tuple[NDArray[np.int64], Vector]] = []
        self._entry_count = 0
        self.shift = 0

    def update(self, values: Vector, counts: Vector | None) -> None:
        if self._entry_count > 2 * self._capacity:
            self._coarsen()
        # Adding 0.0 turns -0.0 into 0.0.
        keys = _flip_negative_bits((values + 0.0).view(np.int64))
        is_counted = (values >= self._bounds[0]) & (values <= self._bounds[1])
        if self._parent_bins is not None:
            is_counted &= np.isin(keys >> self._parent_shift, self._parent_bins)
        counts = None if counts is None else counts[is_counted]
        self._parts.append(_sum_by_key(keys[is_counted] >> self.shift, counts))
        self._entry_count += len(self._parts[-1][0])

    def _coarsen(self) -> None:
        keys, counts = self.get_bins()
        extra_shift = 0
        while np.count_nonzero(np.diff(keys >> extra_shift)) >= self._capacity:
            extra_shift += 1
        self._parts = [_sum_by_key(keys >> extra_shift, counts)]
        self._entry_count, self.shift = len(self._parts[0][0]), self.shift + extra_shift

    def get_bins(self) -> tuple[NDArray[np.int64], Vector]:
        """Return the keys of the non-empty bins in ascending order, and their counts."""
        if len(self._parts) > 1:
            keys, counts = map(np.concatenate, zip(*self._parts, strict=True))
            self._parts = [_sum_by_key(keys, counts)]
        return self._parts[0]

    def get_values(self) -> Vector:
        """Return the value of each bin, provided that `shift` is 0."""
        return _flip_negative_bits(self.get_bins()[0]).view(np.float64)


def _flip_negative_bits(bits: NDArray[np.int64]) -> NDArray[np.int64]:
    """Map float64 bit patterns to integers in the order of the floats. It is its own inverse."""
    return bits ^ ((bits >> 63) & np.iinfo(np.int64).max)


def _sum_by_key(keys: NDArray[np.int64], counts: Vector | None) -> tuple[NDArray[np.int64], Vector]:
    if counts is None:
        distinct, sizes = np.unique(keys, return_counts=True)
        return distinct, sizes.astype(np.float64)
    distinct, inverse = np.unique(keys, return_inverse=True)
    return distinct, np.bincount(inverse, counts).astype(np.float64)


def compute_quantiles(probabilities: Vector, bounds: tuple[float, float]) -> MultiPass[Vector]:
    """Compute `np.quantile` of the values in `bounds`.

    One pass suffices for a single batch, or for up to `CAPACITY` distinct values. Otherwise each
    further pass counts only the bins that hold the required order statistics.
    """
    yield (histogram := Histogram(CAPACITY, bounds))
    if not (total := histogram.get_bins()[1].sum()):
        raise ValueError(
            f"no value lies between lower_bound={bounds[0]} and upper_bound={bounds[1]}"
        )
    positions = probabilities * (total - 1)
    ranks = np.stack([np.floor(positions), np.ceil(positions)])
    while True:
        keys, counts = histogram.get_bins()
        bin_ends = np.cumsum(counts)
        bin_indices = np.searchsorted(bin_ends, ranks, "right")
        if histogram.shift == 0:
            lower, upper = histogram.get_values()[bin_indices]
            return np.asarray(lower + (upper - lower) * (positions % 1))
        is_selected = np.bincount(bin_indices.ravel(), minlength=len(keys)) > 0
        ranks -= np.cumsum(counts * ~is_selected)[bin_indices]
        yield (histogram := Histogram(CAPACITY, bounds, keys[is_selected], histogram.shift))
