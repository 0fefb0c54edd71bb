"""Which functions of the coefficients the data determines, when columns are aliased.

Adding a null vector of the design to the coefficients changes no fitted value. A function is
estimable if it does not change either, that is, if its gradient is orthogonal to the null space.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jaxlogreg.backends.arrays import Indices, Mask, Vector
from jaxlogreg.data.base import Block, Source
from jaxlogreg.data.memory import Table
from jaxlogreg.diagnosis import gram_rank, matrix_free_rank
from jaxlogreg.diagnosis.collinearity import ScaledColumns, compute_robust_scaling
from jaxlogreg.matrices.base import HostDesign
from jaxlogreg.optimization.options import Model
from jaxlogreg.optimization.scaling import Scaling

# A gradient that is not orthogonal to the null space is almost surely not orthogonal to a random
# null vector. With three, all the products are small only with negligible probability.
_PROBE_COUNT = 3
# The relative error of a null vector: at least the first, and for rounded data up to the second.
_MIN_TOLERANCE, _MAX_TOLERANCE = 1e-7, 1e-4
# The relative error of a gradient's entries, which may be differences of larger terms.
_GRADIENT_ROUNDING = 1e-12


@dataclass(frozen=True)
class NullSpace:
    """Null vectors of [1, X − centre] · factor / `norms`, each with a largest entry of 1.

    A gradient is in the coefficients of [1, X], with shape (logits, columns + 1).
    """

    vectors: Vector
    norms: Vector
    scaling: Scaling
    tolerance: float

    @cached_property
    def _error_bounds(self) -> Vector:
        """Of a product with a null vector, per unit of each entry of the scaled gradient."""
        return np.asarray(self.tolerance * self.vectors.any(axis=0) + _GRADIENT_ROUNDING)

    def _scale_gradients(self, gradients: Vector) -> Vector:
        return np.asarray(self.scaling.grad_from_original(gradients) / self.norms)

    def is_estimable(self, gradients: Vector) -> Mask:
        scaled = self._scale_gradients(gradients)
        products = abs(scaled @ self.vectors.T).max(axis=(-2, -1))
        return np.asarray(products <= (abs(scaled) @ self._error_bounds).max(axis=-1))

    def find_estimable_rows(self, X: HostDesign) -> Mask:
        """Return which rows of X have an estimable linear predictor."""
        scaled = X.standardized(*self.scaling)
        products = np.abs(scaled.matvec(self.vectors / self.norms)).max(axis=0)
        return np.asarray(products <= scaled.apply(np.abs).matvec(self._error_bounds / self.norms))

    @cached_property
    def estimable_mask(self) -> Mask:
        """Of the intercept and each column's coefficient."""
        is_estimable = ~self.vectors.any(axis=0)
        is_estimable[0] = self.is_estimable(np.eye(1, len(is_estimable)))
        return np.asarray(is_estimable)

    def find_estimable_combinations(self, gradients: Vector) -> Vector:
        """Return a basis C of the combinations for which the rows of C · `gradients` are estimable.

        There must be at least as many null vectors as gradients, unless they span the null space.
        """
        scaled = self._scale_gradients(gradients)
        norms = np.linalg.norm(scaled, axis=(1, 2))
        products = (scaled @ self.vectors.T).reshape(len(scaled), -1) / norms[:, None]
        products[self.is_estimable(gradients)] = 0
        left, singular_values, _ = np.linalg.svd(products)
        rank = np.count_nonzero(singular_values > self.tolerance * singular_values[0])
        return np.asarray(left[:, rank:].T / norms)


def find_null_space(source: Source, model: Model, vector_count: int = _PROBE_COUNT) -> NullSpace:
    """Return `vector_count` random null vectors, or a basis if that has no more vectors."""
    column_count, aliased = source.shape[1], 1 + np.array(model.aliased, np.intp)
    is_free = np.ones(column_count, bool)
    if model.is_penalised:
        is_free &= model.penalty_factors is not None and model.penalty_factors == 0
    design = ScaledColumns(
        source, compute_robust_scaling(source, model.intercept), np.flatnonzero(is_free)
    )
    mixing = np.eye(len(aliased)) if len(aliased) <= vector_count else None
    if mixing is None:
        mixing = np.random.default_rng(0).normal(size=(vector_count, len(aliased)))
    starts = np.zeros((len(mixing), len(design.param_indices)))
    starts[:, np.searchsorted(design.param_indices, aliased)] = mixing
    solve = _solve_by_gram if design.has_gram else _solve_matrix_free
    local_vectors, local_norms, errors = solve(design, design.get_fixed_mask(model.aliased), starts)

    magnitudes = abs(local_vectors).max(axis=1)
    tolerance = float(np.clip(100 * (errors / magnitudes).max(), _MIN_TOLERANCE, _MAX_TOLERANCE))
    vectors, norms = np.zeros((len(starts), 1 + column_count)), np.ones(1 + column_count)
    vectors[:, design.param_indices] = local_vectors / magnitudes[:, None]
    norms[design.param_indices] = local_norms
    is_zero = abs(vectors).max(axis=0) <= tolerance
    is_zero[aliased] = False
    return NullSpace(vectors * ~is_zero, norms, design.scaling, tolerance)


def _solve_by_gram(
    design: ScaledColumns, fixed_mask: Mask, starts: Vector
) -> tuple[Vector, Vector, Vector]:
    """Return null vectors that equal `starts` in `fixed_mask`, the columns' norms, and residuals.

    A sample of the rows has the same null space as all of them, if it has the same rank.
    """
    source, sample_size = design.source, 1000 + 10 * len(fixed_mask)
    designs = [design]
    if source.shape[0] > 4 * sample_size:
        sample = source.sample_design(sample_size)
        table = Table(Block(sample, np.zeros(sample.shape[0], bool)))
        designs.insert(0, ScaledColumns(table, design.scaling, design.columns))
    for subset in designs:
        gram = gram_rank.compute_gram(subset.rows)
        if subset is design or not gram_rank.find_candidates(gram, fixed_mask).any():
            break
    norms = gram_rank.get_column_norms(gram)
    rounding_errors, norms = subset.estimate_rounding_errors(norms), np.where(norms > 0, norms, 1)
    vectors, residual_gram, _ = gram_rank.minimize_residuals(
        subset.rows, gram, fixed_mask, starts / norms, rounding_errors
    )
    return vectors * norms, norms, np.sqrt(residual_gram.diagonal())


def _solve_matrix_free(
    design: ScaledColumns, fixed_mask: Mask, starts: Vector
) -> tuple[Vector, Vector, Vector]:
    norms = matrix_free_rank.compute_column_norms(design.rows)
    vectors = matrix_free_rank.project_on_null_space(design.rows, norms, starts, ~fixed_mask)
    return vectors, np.where(norms > 0, norms, 1), np.zeros(len(starts))


def find_inestimable_indices(source: Source, model: Model) -> Indices:
    """Return the indices in [intercept, *columns] of the retained coefficients that depend on which
    columns were dropped.
    """
    if not model.aliased:
        return np.arange(0)
    is_estimable = find_null_space(source, model).estimable_mask
    return np.setdiff1d(np.flatnonzero(~is_estimable), 1 + np.array(model.aliased))
