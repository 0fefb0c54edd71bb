"""Drawing bootstrap resamples, as weights for the rows."""

from collections.abc import Iterator

import numpy as np

from jaxlogreg.backends.arrays import Array, Indices, Vector
from jaxlogreg.data.memory import Table
from jaxlogreg.inputs.clustering import (
    Clustering,
    RowLabels,
    read_clusterings,
    require_enough_clusters,
)
from jaxlogreg.inputs.containers import Container
from jaxlogreg.inputs.weights import WeightType, require_weight_type
from jaxlogreg.optimization.options import Model

# Each run of this many resamples has its own random stream, so that threads draw independently.
RESAMPLES_PER_STREAM = 32
# Small resamples are drawn this many weights at a call, since a call holds the interpreter's lock.
_WEIGHTS_PER_CALL = 2**17


class Resampler:
    """Draws sampling units with replacement: clusters, observations or rows.

    Within a stratum of n clusters it draws n − 1 and scales their weights by n / (n − 1), which is
    Rao and Wu's rescaling bootstrap. Drawing n would halve the variance where n is 2.
    """

    def __init__(
        self, table: Table, weight_type: WeightType, clustering: Clustering | None = None
    ) -> None:
        self.table, self.weight_type = table, weight_type
        self.is_stratified = clustering is not None and clustering.strata is not None
        self._splits_rows = weight_type == "counts" and clustering is None
        is_weighted = table.block.has_positive_weight
        self.n_units = int(np.count_nonzero(is_weighted))
        self._row_units: Indices | None = None if is_weighted.all() else is_weighted.cumsum() - 1
        if clustering is not None:
            self.n_units, self._row_units = clustering.cluster_count, clustering.codes
        self._unit_counts = None if clustering is None else clustering.counts
        # For each draw, the bounds of its stratum's units; and for each unit, its weight factor.
        self._draw_count = self.n_units
        self._bounds: tuple[int, int] | tuple[Indices, Indices] = 0, self.n_units
        self._unit_factors: Vector | None = None
        if clustering is not None and self.is_stratified:
            sizes = clustering.stratum_sizes
            ends = np.cumsum(sizes)
            self._draw_count = clustering.df
            self._bounds = np.repeat(ends - sizes, sizes - 1), np.repeat(ends, sizes - 1)
            self._unit_factors = np.repeat(sizes / (sizes - 1), sizes)

    def draw_weights(self, seed: int, resamples: range) -> Iterator[Vector]:
        """Yield the rows' weights as (resamples, rows), a few resamples at a time.

        `resamples` must start at a multiple of `RESAMPLES_PER_STREAM`.
        """
        batch_size = max(_WEIGHTS_PER_CALL // self.table.shape[0], 1)
        for first in resamples[::RESAMPLES_PER_STREAM]:
            rng = np.random.default_rng([seed, first])
            count = min(RESAMPLES_PER_STREAM, resamples.stop - first)
            for start in range(0, count, batch_size):
                yield self._draw_batch(rng, min(batch_size, count - start))

    def _draw_batch(self, rng: np.random.Generator, resample_count: int) -> Vector:
        weights, total_weight = self.table.block.weights, self.table.row_stats.total_weight
        if self._splits_rows:
            counts = rng.multinomial(int(total_weight), weights / total_weight, resample_count)
            return counts.astype(float)
        if (repeats := self._unit_counts) is not None:
            draws = rng.multinomial(round(repeats.sum()), repeats / repeats.sum(), resample_count)
            return np.asarray(weights * (draws / repeats)[:, self._row_units])
        units = rng.integers(*self._bounds, size=(resample_count, self._draw_count))
        units += self.n_units * np.arange(resample_count)[:, None]
        counts = np.bincount(units.ravel(), minlength=resample_count * self.n_units)
        factors: Array = counts.reshape(resample_count, self.n_units)
        if self._unit_factors is not None:
            factors = factors * self._unit_factors
        return np.asarray(
            weights * (factors if self._row_units is None else factors[:, self._row_units])
        )


def make_resampler(
    table: Table,
    model: Model,
    clusters: RowLabels | None,
    strata: RowLabels | None,
    X: Container,
    y: Container,
) -> Resampler:
    """Read `clusters` and `strata`, which may name columns of the user's table `X`."""
    weight_type = require_weight_type(table.row_stats, model.weights_are, "A bootstrap")
    clusterings = read_clusterings(clusters, strata, X, y, table, weight_type)
    if len(clusterings) > 1:
        raise ValueError("bootstrap takes one column of clusters, but clusters has two")
    for clustering in clusterings:
        counts = np.bincount(model.family.remove_redundancy().get_param_columns(table.shape[1] + 1))
        counts[0] *= model.intercept
        require_enough_clusters(clustering, table, counts)
    return Resampler(table, weight_type, *clusterings)
