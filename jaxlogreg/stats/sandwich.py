"""Robust covariances: sums of squared influences over rows, or over clusters within strata."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxlogreg.backends.arrays import Array, Indices, Vector, xp
from jaxlogreg.data.base import Block
from jaxlogreg.inputs.clustering import Clustering
from jaxlogreg.inputs.weights import count_observations
from jaxlogreg.matrices.base import Arrowhead, Design, Gram
from jaxlogreg.models import cost
from jaxlogreg.models.families.base import Family
from jaxlogreg.optimization.factorization import HessianFactorization
from jaxlogreg.optimization.plan.thresholds import MAX_HESSIAN_DIMENSION
from jaxlogreg.solvers.constrained_newton import unwhiten, whiten
from jaxlogreg.stats.information import CHUNK_ENTRIES, Covariance, LogitCovariance, iter_chunks
from jaxlogreg.stats.likelihood import INVERSE_ERROR

# One pass holds the sums of this many clusters times quantities. More take further passes.
_MAX_SUM_ENTRIES = 2**21


class _Grouping(NamedTuple):
    """The covariance includes Σ factor · s·sᵀ over groups, where s is a group's total influence."""

    codes: Indices
    factors: Vector


@dataclass(frozen=True, eq=False)
class Sandwich(Covariance):
    kind: str
    # None, one, or two followed by their intersection.
    clusterings: list[Clustering]

    @property
    def description(self) -> str:
        counts = " and ".join(
            f"{clustering.df + len(clustering.stratum_sizes):,}"
            for clustering in self.clusterings[:2]
        )
        description = f"robust ({self.kind})" + (f", in {counts} clusters" if counts else "")
        if self.clusterings and self.clusterings[0].strata is not None:
            description += f" within {len(self.clusterings[0].stratum_sizes):,} strata"
        return description

    @property
    def df(self) -> float:
        return min((clustering.df for clustering in self.clusterings), default=math.inf)

    def _get_correction[T: (float, Vector)](self, unit_count: T) -> T:
        """Return the small-sample factor for a sum over `unit_count` independent units."""
        if self.kind not in ("HC1", "sampling"):
            return unit_count**0
        correction = unit_count / (unit_count - 1)
        if self.kind == "HC1":
            count = count_observations(self.likelihood.source.row_stats, self.weight_type)
            correction *= (count - 1) / (count - int(self.likelihood.information.free_mask.sum()))
        return correction

    @property
    def _score_arguments(self) -> tuple[Family, Array, float | None, HessianFactorization | None]:
        """The arguments of `_compute_scores` after the block."""
        likelihood = self.likelihood
        unit_weight = 1 / self.total_weight if self.weight_type == "counts" else None
        information = likelihood.information if self.kind == "HC3" else None
        return likelihood.objective.family, likelihood.mle_point.params, unit_weight, information

    def compute_matrix(self, whitened_rows: Vector) -> Vector:
        if len(whitened_rows) > (size := whitened_rows.shape[1]):
            # The sums over rows take time in proportion to the number of quantities.
            return whitened_rows @ self.compute_matrix(np.eye(size)) @ whitened_rows.T
        directions = unwhiten(self.likelihood.information, whitened_rows)
        if self.clusterings:
            return self._sum_over_clusters(directions)
        unit_count = count_observations(self.likelihood.source.row_stats, self.weight_type)
        return self._get_correction(unit_count) * self._sum_over_rows(directions)

    def _iter_influences(self, block: Block, directions: Vector) -> Iterator[Vector]:
        """Yield each row's influence on each quantity as (quantities, rows), in chunks of rows."""
        by_class = self.likelihood.objective.family.to_coefficients(directions)
        for chunk in iter_chunks(block, by_class.size // by_class.shape[-1]):
            influences = np.asarray(chunk.X.matvec(by_class))
            influences *= _compute_scores(chunk, *self._score_arguments, bool(self.clusterings))
            yield influences if influences.ndim == 2 else influences.sum(axis=1)

    @cached_property
    def _meat(self) -> Gram:
        likelihood = self.likelihood
        if self.kind != "HC3":
            return likelihood.objective.rows.reduce(_sum_squared_scores, *self._score_arguments)

        def sum_block(block: Block) -> Gram:
            width = len(likelihood.information.inverse_cholesky) * likelihood.source.n_classes
            first, *rest = (
                _sum_squared_scores(chunk, *self._score_arguments)
                for chunk in iter_chunks(block, width)
            )
            return sum(rest, first)

        return likelihood.host_rows.reduce(sum_block)

    def _sum_over_rows(self, directions: Vector) -> Vector:
        matrix, magnitudes = _compute_quadratic_form(directions, self._meat)
        if np.isnan(matrix).any():
            raise ValueError(
                'cov="HC3" is undefined, since a row has a leverage of 1: it alone determines some '
                'coefficient. Use cov="HC1".'
            )
        if (magnitudes * np.finfo(float).eps <= INVERSE_ERROR * matrix.diagonal()).all():
            return matrix
        # Nearly collinear columns keep their digits only if they are combined before squaring.
        ones = np.broadcast_to(1.0, self.likelihood.source.shape[0])
        return self._sum_squared_influences(directions, ones)

    def _sum_squared_influences(self, directions: Vector, row_factors: Vector) -> Vector:
        def sum_block(block: Block) -> Vector:
            matrix, start = np.zeros((len(directions),) * 2), block.first_row
            for influences in self._iter_influences(block, directions):
                factors = row_factors[start : (start := start + influences.shape[1])]
                matrix += (influences * factors) @ influences.T
            return matrix

        return self.likelihood.host_rows.reduce(sum_block)

    @cached_property
    def _groupings(self) -> list[_Grouping]:
        """Two clusterings subtract their intersection. Centring within strata subtracts, for each
        stratum of n clusters, 1 / n times its total's square.
        """
        groupings = []
        for sign, clustering in zip((1, 1, -1), self.clusterings, strict=False):
            sizes = clustering.stratum_sizes
            if (counts := clustering.counts) is not None:
                # The influence of each of c identical clusters is 1 / c of their total.
                factors = self._get_correction(float(counts.sum())) / counts
                groupings.append(_Grouping(clustering.codes, factors))
                continue
            factors = sign * self._get_correction(sizes.astype(float))
            groupings.append(_Grouping(clustering.codes, np.repeat(factors, sizes)))
            if clustering.strata is not None:
                groupings.append(_Grouping(clustering.strata[clustering.codes], -factors / sizes))
        return groupings

    def _sum_over_clusters(self, directions: Vector) -> Vector:
        """Groupings with few groups share a pass, and one of single rows needs no sums. Others take
        a pass for each range of groups.
        """
        range_size = max(_MAX_SUM_ENTRIES // len(directions), 1)
        small = [grouping for grouping in self._groupings if len(grouping.factors) <= range_size]
        matrix = np.zeros((len(directions),) * 2)
        if small:
            matrix += self._sum_groups(directions, small)
        for codes, factors in self._groupings:
            if len(factors) <= range_size:
                continue
            if np.bincount(codes).max() == 1:
                matrix += self._sum_squared_influences(directions, factors[codes])
                continue
            for start in range(0, len(factors), range_size):
                grouping = _Grouping(codes, factors[start : start + range_size])
                matrix += self._sum_groups(directions, [grouping], start)
        return matrix

    def _sum_groups(
        self, directions: Vector, groupings: list[_Grouping], first_code: int = 0
    ) -> Vector:
        """The factors are those of the codes from `first_code`. Rows of other codes are skipped."""

        def sum_block(block: Block) -> tuple[_GroupSums, ...]:
            codes = [grouping.codes[block.row_slice] - first_code for grouping in groupings]
            rows = np.flatnonzero((codes[0] >= 0) & (codes[0] < len(groupings[0].factors)))
            if len(rows) < block.n_rows:
                block, codes = block.take(rows), [column[rows] for column in codes]
            sums = [
                _GroupSums.allocate(column, len(grouping.factors), len(directions))
                for column, grouping in zip(codes, groupings, strict=True)
            ]
            start = 0
            for influences in self._iter_influences(block, directions):
                chunk = slice(start, start := start + influences.shape[1])
                for group_sums, column in zip(sums, codes, strict=True):
                    group_sums.add_rows(column[chunk], influences)
            return tuple(sums)

        matrix = np.zeros((len(directions),) * 2)
        totals = self.likelihood.host_rows.reduce(sum_block)
        for sums, (_, factors) in zip(totals, groupings, strict=True):
            sums.values *= np.sqrt(abs(factors[sums.groups]))
            matrix += np.sign(factors[0]) * (sums.values @ sums.values.T)
        return matrix

    def make_logit_covariance(self) -> LogitCovariance:
        information, family = self.likelihood.information, self.likelihood.objective.family
        size = whiten(information, np.asarray(information.inverse_cholesky[:0])).shape[1]

        def compute_directly(X: Design) -> Vector:
            matrix = self.compute_matrix(whiten(information, np.asarray(X.to_dense())))
            return matrix.diagonal()[None, None]

        if information.diagonal_inverse is not None and size > MAX_HESSIAN_DIMENSION:
            return _apply_in_chunks(compute_directly, 8 * CHUNK_ENTRIES // size)
        full_matrix = self.compute_matrix(np.eye(size))
        by_class = family.to_coefficients(unwhiten(information, np.eye(size)))

        def compute_from_matrix(X: Design) -> Vector:
            rows = X.matvec(by_class).reshape(size, -1, X.shape[0])
            return np.asarray(np.einsum("kar,kbr->abr", rows, np.tensordot(full_matrix, rows, 1)))

        return _apply_in_chunks(compute_from_matrix, CHUNK_ENTRIES // size)


def _apply_in_chunks(function: LogitCovariance, chunk_size: int) -> LogitCovariance:
    def apply(X: Design) -> Vector:
        starts = range(0, X.shape[0], chunk_size)
        return np.concatenate([function(X.take(slice(s, s + chunk_size))) for s in starts], -1)

    return apply


@dataclass
class _GroupSums:
    """A column of `values` for each of `groups`, which ascend, out of `count`. It adds in place."""

    groups: Indices
    values: Vector
    count: int

    @classmethod
    def allocate(cls, codes: Indices, count: int, quantity_count: int) -> "_GroupSums":
        groups = np.arange(count) if count <= len(codes) else np.flatnonzero(np.bincount(codes))
        return cls(groups, np.zeros((quantity_count, len(groups))), count)

    def add_rows(self, codes: Indices, influences: Vector) -> None:
        indices = codes if len(self.groups) == self.count else self.groups.searchsorted(codes)
        for sums, row in zip(self.values, influences, strict=True):
            sums += np.bincount(indices, row, len(sums))

    def __add__(self, other: "_GroupSums") -> "_GroupSums":
        if len(self.groups) < self.count:
            values = np.zeros((len(self.values), self.count))
            values[:, self.groups] = self.values
            self.groups, self.values = np.arange(self.count), values
        self.values[:, slice(None) if len(other.groups) == self.count else other.groups] += (
            other.values
        )
        return self


def _compute_scores(
    block: Block,
    family: Family,
    params: Array,
    unit_weight: float | None,
    information: HessianFactorization | None,
    is_summed: bool = False,
) -> Array:
    """Return each row's gradient in its logits, scaled to be summed or else to be squared.

    With a `unit_weight`, a row is a count of independent observations of that weight. With the
    `information`, the gradient is the one that an observation has when it is left out of the fit.
    """
    observation = block
    if unit_weight is not None:
        observation = block._replace(weights=xp.minimum(block.weights, unit_weight))
    logits = cost.compute_logits(block, family, params)
    scores = family.compute_derivatives(logits, observation).slopes
    if information is not None:
        variances = information.compute_variances(
            block.X, family.to_coefficients(information.inverse_cholesky)
        )
        # A leverage of 1 shows as a score that grows without bound, which an exact 0 would hide.
        scores = np.where(scores == 0, 1e-100, scores)
        derivatives = family.compute_row_hessians(logits, observation)._replace(slopes=scores)
        logit_deltas = family.compute_leave_one_out_deltas(derivatives, variances)
        score_deltas = family.compute_derivatives(logits, observation, logit_deltas).second
        magnitudes = np.abs(scores).reshape(-1, block.n_rows).max(0)
        scores = np.where(abs(score_deltas) > 1e8 * magnitudes, np.nan, scores + score_deltas)
    if unit_weight is None:
        return scores
    return scores * (block.weights / unit_weight) ** (1 if is_summed else 0.5)


def _sum_squared_scores(
    block: Block,
    family: Family,
    params: Array,
    unit_weight: float | None,
    information: HessianFactorization | None,
) -> Gram:
    scores = _compute_scores(block, family, params, unit_weight, information)
    return family.compute_gram(block.X, family.compute_outer_products(scores))


def _compute_quadratic_form(directions: Vector, meat: Gram) -> tuple[Vector, Vector]:
    """Return directions·meat·directionsᵀ, and the diagonal that the meat's diagonal alone gives."""
    if not isinstance(meat, Arrowhead):
        return directions @ meat @ directions.T, directions**2 @ meat.diagonal()
    levels = slice(meat.diagonal_start, meat.diagonal_start + len(meat.diagonal))
    outside, inside = np.delete(directions, levels, axis=1), directions[:, levels]
    corner, magnitudes = _compute_quadratic_form(outside, meat.corner)
    cross, diagonal = outside @ (meat.edge @ inside.T), (inside * meat.diagonal) @ inside.T
    return corner + cross + cross.T + diagonal, magnitudes + diagonal.diagonal()
