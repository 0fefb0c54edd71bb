"""Average probabilities to the resolution of a figure, from stratified samples of many rows.

Exact averages take a pass over the rows for each point of each curve. Rows with similar logits add
similar terms, so one row from each of a few thousand strata of those gives the same picture.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from jaxlogreg.backends.arrays import Indices, Vector
from jaxlogreg.data.memory import Table
from jaxlogreg.stats.averages import Averager, Averages
from jaxlogreg.stats.variables import Scenario

# Two consecutive samples must agree to this fraction of the largest average: under a pixel. The
# larger one, which is drawn, has a half to a quarter of that error.
_TOLERANCE = 2e-3
# The rows of the first sample, for each subgroup. Each further sample is this many times as large.
_MIN_SAMPLE_SIZE, _GROWTH_FACTOR = 2048, 4
# Noise in a Jacobian from n rows widens a band by about parameters / 2n, which is then under 0.5%.
_MIN_ROWS_PER_PARAMETER = 25
# Rows are binned by the rise of their logit along the curve, and then by its height. The product
# is 2¹⁶, since NumPy sorts 16-bit integers in linear time.
_RISE_BIN_COUNT, _HEIGHT_BIN_COUNT = 64, 1024


def approximate_probabilities(averager: Averager, scenarios: Sequence[Scenario]) -> Averages:
    """Return `averager.average_probabilities(scenarios)`, to within `_TOLERANCE`."""
    likelihood = averager.variables.likelihood
    table, max_size = likelihood.source, likelihood.source.shape[0] / averager.subgroups.size / 2
    size = max(_MIN_SAMPLE_SIZE, _MIN_ROWS_PER_PARAMETER * likelihood.fit.params.size)
    if isinstance(table, Table) and _GROWTH_FACTOR * size <= max_size:
        orders, previous = _sort_subgroups(averager, scenarios), None
        totals = [np.cumsum(table.block.weight_vector[order]) for order in orders]
        rng = np.random.default_rng(0)
        while size <= max_size:
            fractions = (np.arange(size) + rng.random(size)) / size
            parts = [
                order[total.searchsorted(fractions * total[-1])]
                for order, total in zip(orders, totals, strict=True)
            ]
            sampled = replace(averager, sample=np.concatenate(parts))
            averages = sampled.average_probabilities(scenarios)
            values = averages.values
            if previous is not None and abs(values - previous).max() <= _TOLERANCE * values.max():
                return averages
            previous, size = values, size * _GROWTH_FACTOR
    return averager.average_probabilities(scenarios)


def _sort_subgroups(averager: Averager, scenarios: Sequence[Scenario]) -> list[Indices]:
    """Return each subgroup's rows, in an order in which neighbours have similar curves."""
    first, last = averager.compute_row_logits([scenarios[0], scenarios[-1]])
    keys = _assign_bins(last - first, _RISE_BIN_COUNT) * np.uint16(_HEIGHT_BIN_COUNT)
    order = np.argsort(keys + _assign_bins(first + last, _HEIGHT_BIN_COUNT), kind="stable")
    if (codes := averager.subgroups.codes) is None:
        return [order]
    codes = codes[order]
    return [order[codes == group] for group in range(averager.subgroups.size)]


def _assign_bins(values: Vector, bin_count: int) -> NDArray[np.uint16]:
    """The bins widen away from the median, so that outliers do not coarsen the others."""
    low, median, high = np.quantile(values[:: 1 + len(values) // 1000], [0.1, 0.5, 0.9])
    deviations = (values - median).astype(np.float32)
    # The floor puts values that differ only by rounding into one bin.
    deviations /= abs(deviations) + np.float32(max(high - low, 1e-3))
    return np.asarray((deviations + 1) * ((bin_count - 1) / 2), np.uint16)
