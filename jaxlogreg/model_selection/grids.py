"""The penalties that `path` and `tune` try. A default grid follows the units of the columns."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxlogreg.backends.arrays import Vector
from jaxlogreg.backends.linalg import compute_inverse_cholesky
from jaxlogreg.data.base import Source
from jaxlogreg.inputs.validation import as_count, as_penalties
from jaxlogreg.matrices.base import to_square
from jaxlogreg.optimization.driver import minimize
from jaxlogreg.optimization.layouts import SourceLayout
from jaxlogreg.optimization.options import Model, SolverOptions
from jaxlogreg.optimization.plan import make_plan
from jaxlogreg.optimization.plan.thresholds import TYPICAL_ROWS
from jaxlogreg.optimization.problem import build_problem, describe_problem
from jaxlogreg.optimization.scaling import compute_moments, estimate_scaling
from jaxlogreg.solvers.auto import DEFAULT_OPTIONS
from jaxlogreg.solvers.newton import Newton
from jaxlogreg.solvers.proximal import HessianProximalNewton

# Past this many columns, each is judged alone, and not by what the others leave of it.
_MAX_COMPARED_COLUMNS = 2048
_MIN_COMPARED_ROWS = 2000
# A column of which the others leave a smaller fraction than this duplicates them.
_SPANNED = 1e-13
_MAX_NEWTON_STEPS = 30


class Grid(NamedTuple):
    """Both penalties of each fit, and the name of the one that leads."""

    penalty: str
    l1: Vector
    l2: Vector

    @property
    def values(self) -> Vector:
        return self.l1 if self.penalty == "l1" else self.l2

    def make_model(self, model: Model, index: int) -> Model:
        return model._replace(l1=float(self.l1[index]), l2=float(self.l2[index]))

    def with_values(self, values: Vector) -> "Grid":
        """For a grid in which the other penalty is constant."""
        given = {"l1": self.l1[:1], "l2": self.l2[:1]} | {self.penalty: values}
        return _make_pairs(self.penalty, **given)


class Request(NamedTuple):
    """The penalties as a user gave them, checked. None stands for "auto"."""

    penalty: str
    l1: Vector | None
    l2: Vector | None
    n_penalties: int

    @property
    def kinds(self) -> dict[str, float]:
        """A value of each, above 0 if any is, by which the other options are checked."""
        given = {"l1": self.l1, "l2": self.l2}
        return {name: 1.0 if v is None else float(v.max()) for name, v in given.items()}


def read_request(l1: ArrayLike | None, l2: ArrayLike | None, n_penalties: int) -> Request:
    def read_values(name: str, given: ArrayLike | None) -> Vector | None:
        if not isinstance(given, str):
            return as_penalties(name, 0 if given is None else given)
        if given != "auto":
            raise ValueError(f'{name} must be numbers or "auto", not {given!r}')
        return None

    first, second, count = (
        read_values("l1", l1),
        read_values("l2", l2),
        as_count("n_penalties", n_penalties),
    )
    sizes = [count if each is None else len(each) for each in (first, second)]
    if len(set(sizes) - {1}) > 1:
        raise ValueError(f"l1 has {sizes[0]} values and l2 has {sizes[1]}; they go in pairs")
    leads = first is None or np.asarray(l1).ndim > 0 or l2 is None
    return Request("l1" if leads else "l2", first, second, count)


def make_grid(request: Request, source: Source, model: Model, options: SolverOptions) -> Grid:
    penalty, l1, l2, count = request
    if l1 is not None and l2 is not None:
        return _make_pairs(penalty, l1, l2)
    if model.penalty_factors is not None and not model.penalty_factors.any():
        raise ValueError("penalty_factors are all 0, so no penalty has any effect")
    columns = _measure_columns(source, model, options)
    # Values that go in pairs with a user's cannot run on.
    is_paired = any(given is not None and len(given) > 1 for given in (l1, l2))
    spans = {}
    if l1 is None:
        spans["l1"] = _choose_l1_span(source, model, options, columns)
    if l2 is None:
        spans["l2"] = _choose_l2_span(source, columns)
    n_values = count if is_paired else max(span.n_values(count) for span in spans.values())
    found = {name: span.values(count, n_values) for name, span in spans.items()}
    return _make_pairs(penalty, **({"l1": l1, "l2": l2} | found))  # type: ignore[arg-type]


def _make_pairs(penalty: str, l1: Vector, l2: Vector) -> Grid:
    return Grid(penalty, *map(np.array, np.broadcast_arrays(l1, l2)))


class _Span(NamedTuple):
    """The values asked for run from `top` to `bottom`. More follow, until one is `enough`."""

    top: float
    bottom: float
    enough: float

    def n_values(self, count: int) -> int:
        strides = math.log(self.top / self.enough) / math.log(self.top / self.bottom) * (count - 1)
        return max(count, 1 + math.ceil(strides))

    def values(self, count: int, n_values: int) -> Vector:
        beyond = (n_values - count) / max(count - 1, 1)
        return np.geomspace(self.top, self.bottom * (self.bottom / self.top) ** beyond, n_values)


class _Columns(NamedTuple):
    """Those that are penalised and vary, in the units in which the penalty sees them."""

    variances: Vector
    # What is left of each variance when the other columns have explained what they can.
    residuals: Vector
    factors: Vector


def _measure_columns(source: Source, model: Model, options: SolverOptions) -> _Columns:
    layout = SourceLayout(source, options.devices)
    plan = make_plan(describe_problem(layout, model, options))
    mean, std = map(np.asarray, compute_moments(*layout.get_moment_rows(plan)))
    if not np.isfinite(mean).all():
        source.require_finite()
    variances = std**2 + (0 if model.intercept else mean**2)
    if model.standardize:
        variances /= np.where(std > 0, std, 1) ** 2
    factors = np.ones(len(mean)) if model.penalty_factors is None else model.penalty_factors
    if not (counts := (variances > 0) & (factors > 0)).any():
        return _Columns(*np.ones((3, 1)))
    residuals = variances * _compute_unexplained(source, model.intercept)
    return _Columns(variances[counts], residuals[counts], factors[counts])


def _compute_unexplained(source: Source, intercept: bool) -> Vector:
    """1 − R² of each column on the others, in a sample. It is 1 where that cannot be told."""
    n_columns = source.shape[1]
    fractions, max_columns = (
        np.ones(n_columns),
        min(_MAX_COMPARED_COLUMNS, source.row_stats.n_positive_weight // 2),
    )
    indices = (
        np.arange(n_columns)
        if n_columns <= max_columns
        else source.sample_design(TYPICAL_ROWS).dense_columns
    )
    if not 1 < len(indices) <= max_columns:
        return fractions
    sample: Any = source.sample_design(max(_MIN_COMPARED_ROWS, 4 * len(indices)))
    sample = sample if len(indices) == n_columns else sample.columns(indices)
    X, count = sample.standardized(*estimate_scaling(sample, intercept)), sample.shape[0]
    gram = to_square(X.gram(np.full(count, 1 / count)))
    products = gram[1:, 1:] - intercept * np.outer(gram[0, 1:], gram[0, 1:])
    varies = products.diagonal() > _SPANNED * gram.diagonal()[1:]
    if not varies.any():
        return fractions
    scale = 1 / np.sqrt(products.diagonal()[varies])
    correlations = products[np.ix_(varies, varies)] * np.outer(scale, scale)
    inverse_cholesky, is_duplicate = compute_inverse_cholesky(correlations, _SPANNED)
    fractions[indices[varies][~is_duplicate]] = (
        1 / np.square(inverse_cholesky[~is_duplicate]).sum(0)[~is_duplicate]
    )
    return fractions


def _choose_l2_span(source: Source, columns: _Columns) -> _Span:
    """A penalty equal to a column's curvature halves its coefficient."""
    proportions = source.class_weights / source.row_stats.total_weight
    curvature = np.mean(proportions * (1 - proportions)) / columns.factors
    whole, residual = curvature * columns.variances, curvature * columns.residuals
    return _Span(100 * whole.max(), 1e-5 * whole.min(), 4e-3 * residual.min())


def _choose_l1_span(
    source: Source, model: Model, options: SolverOptions, columns: _Columns
) -> _Span:
    top = 1.000001 * _compute_max_l1(source, model, options) or 1.0
    # Noise alone gives a column a gradient of about five times this.
    enough = 0.1 * np.sqrt(columns.residuals / source.row_stats.n_positive_weight) / columns.factors
    return _Span(top, top * (1e-4 if source.shape[0] > source.shape[1] else 1e-2), enough.min())


def _compute_max_l1(source: Source, model: Model, options: SolverOptions) -> float:
    """Return the least `l1` at which only the unpenalised coefficients differ from zero."""
    options = DEFAULT_OPTIONS._replace(tol=0.0, devices=options.devices)
    problem = build_problem(source, model._replace(l1=1.0, l2=0.0), options)
    objective, params = problem.objective, np.array(problem.get_start())
    # Bounds that exclude 0 hold a penalised coefficient away from it.
    is_held = (params * ~objective.penalty.is_free).any()
    free_columns = np.flatnonzero(problem.penalty.is_free)
    free, indices = objective.restrict_to_columns(free_columns, params if is_held else None)
    has_offset = is_held or source.row_stats.n_offsets
    is_null_optimal = free.width == 1 and model.family.is_logistic and not has_offset
    if not is_null_optimal and (free.absent_mask is None or not free.absent_mask.all()):
        # If there is no minimum, the path's first fit says why.
        solver = HessianProximalNewton() if model.has_bounds else Newton()
        free = replace(
            free.with_hessian_refinement(),
            plan=free.plan._replace(renews_hessian=True, float32_hessians=False),
        )
        point = minimize(solver, free, params[indices], _MAX_NEWTON_STEPS).point
        params[indices] = point.params
        if point.step is not None and point.decrement < 1e-12 * abs(point.cost):
            params[indices] += point.step
    ratios = objective.penalty.compute_dual_ratios(objective.evaluate(params).smooth)
    if not np.isfinite(ratios).all():
        raise ValueError(
            "The cost's gradient is not finite. Check loss, and the size of X's values."
        )
    return float(ratios.max())
