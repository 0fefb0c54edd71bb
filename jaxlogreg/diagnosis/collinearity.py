"""Constant columns, and columns that are linear combinations of earlier ones."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jaxlogreg.backends.arrays import Array, Indices, Mask, Vector
from jaxlogreg.data.base import Block, Rows, Source
from jaxlogreg.data.memory import Table
from jaxlogreg.data.placement import colocate_with_design
from jaxlogreg.diagnosis import gram_rank, matrix_free_rank
from jaxlogreg.matrices.base import take_dense_rows
from jaxlogreg.optimization.options import Model
from jaxlogreg.optimization.scaling import Scaling, copy_block, estimate_scaling, standardize_block

# A column this many standard deviations from 0 is centred before a product, to keep its digits.
_MAX_UNCENTRED_DISTANCE = 100
# The matrix-free search holds at most this many entries of null vectors at once.
_MAX_PROBE_ENTRIES = 2**22


def find_constant_columns(source: Source) -> list[int]:
    """Return the constant columns among the dense ones; empty sparse columns are normal."""
    sample = source.sample_design(16)
    candidates = sample.dense_columns
    first_row = take_dense_rows(sample.columns(candidates), slice(1))[0]

    for row_count in (16, 4096, None):
        if not len(candidates):
            break
        if row_count:
            X = sample if row_count == 16 else source.sample_design(row_count)
            varies = _find_varying(Block(X, np.zeros(X.shape[0])), candidates, first_row)
        else:
            rows = colocate_with_design(source) if isinstance(source, Table) else source
            varies = rows.reduce(_find_varying, candidates, first_row)
        candidates, first_row = candidates[varies == 0], first_row[varies == 0]
    return list(candidates.tolist())


def _find_varying(block: Block, columns: Indices, values: Vector) -> Array:
    """Return 1 for each of `columns` in which a row that has weight differs from `values`."""
    differs = block.X.columns(columns).to_dense() != values
    if block.has_row_weights:
        differs &= (block.weights > 0)[:, None]  # type: ignore[index]
    return differs.any(0).astype(int)


def compute_robust_scaling(source: Source, intercept: bool) -> Scaling:
    return estimate_scaling(source.sample_design(1000), intercept, robust=True).exclude(
        np.arange(source.shape[1] + 1) < (not intercept)
    )


def normalize_row_weights(block: Block) -> Block:
    """Weight each row to unit norm. Weights and outliers change the condition, but not the rank."""
    squared_norms = block.X.apply(np.square).matvec(np.ones(block.X.shape[1]))
    return block._replace(weights=block.has_positive_weight / np.maximum(squared_norms, 1))


def _with_unit_weights(block: Block) -> Block:
    return block._replace(weights=1.0 * block.has_positive_weight)


def _select_columns(block: Block, indices: Indices) -> Block:
    return block if len(indices) == block.X.shape[1] else block._replace(X=block.X.columns(indices))


@dataclass(frozen=True)
class ScaledColumns:
    """The intercept and the `columns` of X, centred and scaled. Masks and vectors span those."""

    source: Source
    scaling: Scaling
    columns: Indices

    @cached_property
    def param_indices(self) -> Indices:
        return np.append(0, 1 + self.columns)

    @cached_property
    def has_gram(self) -> bool:
        return gram_rank.is_gram_within_limit(self.source.sample_design(1).columns(self.columns))

    @cached_property
    def rows(self) -> Rows:
        rows = self.source.map(standardize_block, self.scaling, 1.0)
        rows = rows.map(_select_columns, self.param_indices)
        if self.has_gram:
            return rows.map(copy_block).map(normalize_row_weights)
        if self.scaling.scaled_centres.max(initial=0) > _MAX_UNCENTRED_DISTANCE:
            rows = rows.map(copy_block)
        return rows.map(_with_unit_weights)

    def get_fixed_mask(self, aliased: tuple[int, ...] = ()) -> Mask:
        """Return the mask of the `aliased` columns, and of the intercept if there is none."""
        is_absent = self.scaling.factor[self.param_indices] == 0
        return np.asarray(np.isin(self.param_indices - 1, aliased) | is_absent)

    def estimate_rounding_errors(self, norms: Vector) -> Vector:
        """Data is only as exact as its dtype: x + 1.7e9 repeats x though its last digits differ."""
        arrays = self.source.sample_design(1).stored()
        is_float32 = any(self.source.all_gather(lambda: any(a.dtype == np.float32 for a in arrays)))
        distances = np.append(0, self.scaling.scaled_centres)[self.param_indices]
        epsilon = np.finfo(np.float32 if is_float32 else np.float64).eps
        return np.asarray(epsilon * np.hypot(norms, distances * norms[0]))


def find_aliased_columns(source: Source, model: Model, columns: Indices) -> list[int]:
    """Return those of `columns`, besides `model.aliased`, that the intercept and earlier ones span.

    A factor with many levels counts as coming first.
    """
    scaling = compute_robust_scaling(source, model.intercept)
    design = ScaledColumns(source, scaling, np.setdiff1d(columns, model.aliased).astype(np.intp))
    return sorted(_search_by_gram(design) if design.has_gram else _search_matrix_free(design))


def _search_by_gram(design: ScaledColumns) -> list[int]:
    gram, fixed_mask = gram_rank.compute_gram(design.rows), design.get_fixed_mask()
    norms, is_aliased = (
        gram_rank.get_column_norms(gram),
        gram_rank.find_candidates(gram, fixed_mask),
    )
    # Indicator columns are exact, so their residual is either zero or far above the tolerance.
    is_dense = np.isin(design.param_indices - 1, design.source.sample_design(1).dense_columns)
    if len(candidates := np.flatnonzero(is_aliased & is_dense & (norms > 0))):
        rounding_errors = design.estimate_rounding_errors(norms)
        is_aliased[candidates] = gram_rank.confirm_candidates(
            design.rows, gram, fixed_mask | is_aliased, candidates, rounding_errors
        )
    return list((design.param_indices[is_aliased] - 1).tolist())


def _search_matrix_free(design: ScaledColumns, probe_count: int = 1) -> list[int]:
    """A random vector's projection on the null space is nonzero in every column of a dependency.

    So a design of full rank costs one linear solve. Otherwise the search narrows to those columns.
    """
    source, scaling, columns = design.source, design.scaling, design.columns
    norms = matrix_free_rank.compute_column_norms(design.rows)
    aliased = columns[norms[1:] == 0].tolist()
    free_mask = (norms > 0) & ~design.get_fixed_mask()
    probes = np.random.default_rng(0).normal(size=(probe_count, len(norms))) * free_mask
    null_vectors = matrix_free_rank.project_on_null_space(design.rows, norms, probes, free_mask)
    if not (magnitudes := abs(null_vectors).max(axis=0)).any():
        return list(aliased)
    # A generous support only costs time, while a column that is missed hides a dependency.
    is_involved = magnitudes[1:] > 1e-3 * matrix_free_rank.SUPPORT_TOLERANCE * magnitudes.max()
    support = ScaledColumns(source, scaling, columns[is_involved])
    if support.has_gram:
        return [*aliased, *_search_by_gram(support)]
    sample = source.sample_design(1).columns(support.columns)
    redundant = support.columns[
        matrix_free_rank.find_disconnected_levels(
            source.map(_select_columns, support.columns), Block(sample, np.zeros(sample.shape[0]))
        )
    ]
    if not len(redundant):
        redundant = design.param_indices[matrix_free_rank.find_last_pivots(null_vectors)] - 1
        probe_count = max(min(4 * probe_count, _MAX_PROBE_ENTRIES // len(norms)), 1)
    remainder = ScaledColumns(source, scaling, np.setdiff1d(support.columns, redundant))
    return [*aliased, *redundant.tolist(), *_search_matrix_free(remainder, probe_count)]
