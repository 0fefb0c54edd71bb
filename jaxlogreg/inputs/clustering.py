"""The clusters and strata that rows were sampled in."""

from typing import NamedTuple

import numpy as np

from jaxlogreg.backends.arrays import Array, Indices, Mask, Vector
from jaxlogreg.data.base import Block, Source
from jaxlogreg.data.distributed import DistributedSource
from jaxlogreg.data.memory import Table
from jaxlogreg.inputs.columns import Factor, format_level
from jaxlogreg.inputs.containers import Container
from jaxlogreg.inputs.frames import as_columns, is_frame
from jaxlogreg.inputs.validation import require_aligned
from jaxlogreg.inputs.vectors import read_group_labels
from jaxlogreg.inputs.weights import WeightType

# A label for each row, or a column's name; for clusters also a list or table of two such.
type RowLabels = Container

# With this many degrees of freedom, one coefficient's error is usable in a model of any size.
# Survey designs commonly have about 15, and their strata rule out misread cluster IDs.
_SUFFICIENT_DF, _SUFFICIENT_STRATIFIED_DF = 30, 10


class Clustering(NamedTuple):
    """`codes` has each row's cluster, from 0 to `cluster_count` − 1. Some may have no rows."""

    codes: Indices
    cluster_count: int
    # Each cluster's stratum, in ascending order; or None without strata.
    strata: Indices | None = None
    # The number of identical, independent clusters that each stands for, if not one.
    counts: Vector | None = None

    @property
    def stratum_sizes(self) -> Indices:
        """The number of clusters in each stratum."""
        return np.array([self.cluster_count]) if self.strata is None else np.bincount(self.strata)

    @property
    def df(self) -> int:
        count = self.cluster_count if self.counts is None else round(self.counts.sum())
        return count - len(self.stratum_sizes)


def read_row_labels(
    name: str, labels: RowLabels, X: Container, y: Container, source: Source
) -> Factor:
    """Return a label for each row of X. Only a row that `source` dropped may lack one."""
    require_aligned(**{"X": X, "y": y, name: labels})
    row_count = source.shape[0] + source.row_stats.n_dropped
    return read_group_labels(name, labels, row_count, X, source.dropped)


def drop_rows[T: Array](values: T, source: Source) -> T:
    """Remove the entries of the rows that `source` dropped for missing values."""
    return values if source.dropped is None else np.delete(values, source.dropped)  # type: ignore[return-value]


def get_weighted_mask(source: Source) -> Mask:
    """Return which rows of `source` have a positive weight."""
    if source.row_stats.n_positive_weight == source.row_stats.n_rows:
        return np.ones(source.row_stats.n_rows, bool)
    return np.concatenate(source.reduce(lambda block: [block.has_positive_weight]))


def read_clusterings(
    clusters: RowLabels | None,
    strata: RowLabels | None,
    X: Container,
    y: Container,
    source: Source,
    weight_type: WeightType,
) -> list[Clustering]:
    """Return none, one, or two clusterings followed by their intersection.

    In a survey design (strata or sampling weights), a row that was dropped or has weight 0 is
    outside the subpopulation, but its cluster was sampled and so still counts.
    """
    groups = source.stored_block.groups if isinstance(source, Table) else None
    if groups is None:
        return _read_row_clusterings(clusters, strata, X, y, source, weight_type)
    if clusters is not None:
        clusterings = _read_row_clusterings(clusters, strata, X, y, source, weight_type)
        for clustering in clusterings:
            groups.require_whole("clusters", clustering.codes)
        return clusterings
    # Matched groups are the independent units. A row that was dropped is in none.
    codes = np.full(source.shape[0] + source.row_stats.n_dropped, -1)
    codes[source.to_input_indices(np.arange(source.shape[0]))] = groups.codes
    if strata is None:
        codes, distinct = renumber_codes(np.where(groups.is_matched, groups.codes, -1))
        weights = source.get_all_rows().weight_vector
        sizes = np.bincount(codes, weights > 0)
        counts = np.bincount(codes, weights) / sizes if weight_type == "counts" else None
        return [Clustering(codes, len(distinct), counts=counts)]
    if weight_type == "counts":
        raise ValueError('with weights_are="counts", strata needs clusters= too')
    labels = read_row_labels("strata", strata, X, y, source)
    groups.require_whole("strata", drop_rows(labels.codes, source))
    return [_stratify(Factor(codes, list(range(codes.max() + 1))), labels, source)]


def _read_row_clusterings(
    clusters: RowLabels | None,
    strata: RowLabels | None,
    X: Container,
    y: Container,
    source: Source,
    weight_type: WeightType,
) -> list[Clustering]:
    if clusters is None and strata is None:
        return []
    if isinstance(source, DistributedSource):
        raise ValueError("clusters and strata need all the rows in one process")
    columns = [] if clusters is None else _split_columns(clusters, X)
    factors = [read_row_labels("clusters", column, X, y, source) for column in columns]
    if strata is not None:
        if len(factors) == 2:
            raise ValueError("strata takes one column of clusters, but clusters has two")
        if not factors and weight_type == "counts":
            raise ValueError(
                "strata without clusters treats each row as one sampled unit, but "
                'weights_are="counts" makes it several. Pass clusters=, or repeat the rows.'
            )
        stratum_labels = read_row_labels("strata", strata, X, y, source)
        return [_stratify(factors[0] if factors else None, stratum_labels, source)]
    codes = [factor.codes.astype(np.intp, copy=False) for factor in factors]
    if len(codes) == 2:
        codes.append(_intersect(codes[0], codes[1], len(factors[1].levels)))
    if weight_type != "sampling":
        is_weighted = get_weighted_mask(source)
        codes = [np.where(is_weighted, drop_rows(column, source), -1) for column in codes]
    clusterings = []
    for column in codes:
        dense_codes, distinct = renumber_codes(column)
        if len(distinct) < 2:
            raise ValueError("clusters must have at least two distinct values")
        dense_codes = drop_rows(dense_codes, source) if weight_type == "sampling" else dense_codes
        clusterings.append(Clustering(dense_codes, len(distinct)))
    return clusterings


def _split_columns(clusters: RowLabels, X: Container) -> list[RowLabels]:
    columns = [clusters]
    if is_frame(clusters):
        require_aligned(X=X, clusters=clusters)
        table = as_columns(clusters)
        columns = [table[name] for name in table.names]
    elif type(clusters) in (list, tuple) and len(clusters) <= 2:
        columns = list(clusters)
    elif getattr(clusters, "ndim", 1) == 2:
        columns = list(clusters.T)
    if len(columns) not in (1, 2):
        raise ValueError(f"clusters must have one or two columns, not {len(columns)}")
    return columns


def _intersect(major: Indices, minor: Indices, minor_count: int) -> Indices:
    return np.where((major < 0) | (minor < 0), -1, major * minor_count + minor)


def renumber_codes(codes: Indices) -> tuple[Indices, Indices]:
    """Return consecutive codes, and the old code of each. A missing code (−1) becomes 0."""
    if codes.max() > 4 * len(codes):
        distinct, dense_codes = np.unique(codes, return_inverse=True)
        return (dense_codes - (distinct[0] < 0)).clip(0), distinct[distinct >= 0]
    is_used = np.zeros(codes.max() + 2, bool)
    is_used[codes] = True
    new_codes = np.append(np.cumsum(is_used[:-1]) - 1, 0)
    return new_codes.take(codes), np.flatnonzero(is_used[:-1])


def _stratify(clusters: Factor | None, strata: Factor, source: Source) -> Clustering:
    """Clusters nest within strata, so equal cluster IDs in two strata are two clusters."""
    row_count = len(strata.codes)
    cluster_ids = np.arange(row_count) if clusters is None else clusters.codes
    id_count = row_count if clusters is None else len(clusters.levels)
    codes, distinct = renumber_codes(
        _intersect(strata.codes.astype(np.intp), cluster_ids, id_count)
    )
    cluster_strata, stratum_codes = renumber_codes(distinct // id_count)
    clustering = Clustering(drop_rows(codes, source), len(distinct), cluster_strata)
    if len(singletons := stratum_codes[clustering.stratum_sizes == 1]):
        label, unit = format_level(strata.levels[singletons[0]]), "cluster" if clusters else "row"
        others = f" (as do {len(singletons) - 1:,} more)" * (len(singletons) > 1)
        raise ValueError(
            f"stratum {label!r} has only one {unit}{others}, so its variance cannot be estimated. "
            "Merge it with a similar stratum. To analyse a subpopulation, keep all the rows and "
            "give the others weight 0."
        )
    return clustering


def require_enough_clusters(clustering: Clustering, source: Source, counts: Indices) -> None:
    """Raise if there are fewer degrees of freedom than coefficients, and few in absolute terms.

    `counts` has the number of estimated coefficients for the intercept and for each column. Those
    of a column that is nonzero in only one cluster, such as a fixed effect, are not counted.
    """
    is_stratified = clustering.strata is not None
    sufficient_df = _SUFFICIENT_STRATIFIED_DF if is_stratified else _SUFFICIENT_DF
    if clustering.df >= min(int(counts.sum()), sufficient_df):
        return

    def sum_moments(block: Block) -> Vector:
        codes = clustering.codes[block.row_slice]
        powers = codes ** np.arange(3.0)[:, None] * block.has_positive_weight
        return np.asarray(block.X.apply(lambda values: values != 0).rmatvec(powers))

    row_counts, sums, squares = source.reduce(sum_moments)
    # The variance of the codes of a column's nonzero rows is 0, or at least about 1 / their count.
    spans_clusters = squares - sums**2 / np.maximum(row_counts, 1) > 0.25
    if clustering.df < (count := counts[0] + counts[1:] @ spans_clusters):
        advice = (
            "If cluster IDs repeat across the strata of a survey, pass strata= too. Otherwise use"
        )
        raise ValueError(
            f"too few clusters: {clustering.cluster_count:,} give {clustering.df:,} degrees of "
            f"freedom for {count:,} coefficients, so standard errors would be far too small. "
            f"{'Use' if is_stratified else advice} fewer coefficients, or smaller clusters."
        )
