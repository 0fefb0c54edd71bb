"""A fit's likelihood, rebuilt on its data and maximised to full precision."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from jaxlogreg.api.result import Fit
from jaxlogreg.backends.arrays import Array, Indices, Mask, Scalar, Vector
from jaxlogreg.backends.threads import host_compute_context
from jaxlogreg.data.base import Rows, RowStatistics, Source
from jaxlogreg.data.placement import find_devices
from jaxlogreg.inputs.containers import Container
from jaxlogreg.inputs.frames import Columns, as_columns, is_frame
from jaxlogreg.inputs.matching import read_matched_table
from jaxlogreg.inputs.reading import read_known
from jaxlogreg.inputs.streams import Stream
from jaxlogreg.inputs.validation import require_aligned
from jaxlogreg.optimization.certificate import compute_logit_rounding
from jaxlogreg.optimization.driver import minimize
from jaxlogreg.optimization.factorization import HessianFactorization
from jaxlogreg.optimization.firth import FirthObjective
from jaxlogreg.optimization.layouts import densify
from jaxlogreg.optimization.objective import Objective
from jaxlogreg.optimization.point import Point
from jaxlogreg.optimization.problem import (
    Problem,
    build_problem,
    check_hessian_size,
    describe_problem,
)
from jaxlogreg.optimization.scaling import copy_block, standardize_block
from jaxlogreg.solvers.auto import DEFAULT_OPTIONS
from jaxlogreg.solvers.constrained_newton import ConstrainedNewton
from jaxlogreg.solvers.multi_start import Minimum, find_lowest_minimum
from jaxlogreg.solvers.newton import Newton

_MAX_STEPS = 200
# The relative error that a Hessian's inverse may have.
INVERSE_ERROR = 1e-7
# A factor with more levels than this counts as fixed effects: their errors are not computed.
MAX_LISTED_LEVELS = 1000


def require_inference(fit: Fit, caller: str, *, allow_penalty: bool = False) -> None:
    fit.require_logistic(caller)
    if not fit.converged:
        raise ValueError(
            f"{caller} needs a fit that converged, and this one did not. {fit.status.message}"
        )
    if fit.is_regularized and not allow_penalty:
        raise make_penalty_error(caller)


def make_penalty_error(caller: str) -> ValueError:
    return ValueError(
        f"{caller} would mislead for a penalised fit, or one with bounds: its coefficients are "
        "biased, and standard errors and p-values take no account of that. Fit with neither, or "
        "with firth=True if the data is separated."
    )


@dataclass(frozen=True, eq=False)
class Likelihood:
    """Points are in the solver's variables. Coefficients are `fit.params`, flattened."""

    # With the coefficients at the exact maximum, unless it is penalised.
    fit: Fit
    problem: Problem
    mle_point: Point
    # The user's table, if X is one.
    columns: Columns | None

    @property
    def source(self) -> Source:
        return self.problem.source

    @property
    def objective(self) -> Objective:
        return self.problem.objective

    @property
    def uncorrected_objective(self) -> Objective:
        """The objective without Firth's correction."""
        if isinstance(self.objective, FirthObjective):
            return self.objective.uncorrected.with_hessian_refinement(INVERSE_ERROR)
        return self.objective

    @cached_property
    def _uncorrected_point(self) -> Point:
        if not self.fit.firth:
            return self.mle_point
        return self.uncorrected_objective.evaluate_with_hessian(self.mle_point.params)

    @property
    def information(self) -> HessianFactorization:
        """The factored information matrix, per unit of weight."""
        assert self._uncorrected_point.factorization is not None
        return self._uncorrected_point.factorization

    @property
    def mean_loss(self) -> float:
        return float(
            self._uncorrected_point.cost - self.objective.penalty.value(self.mle_point.params)
        )

    @property
    def host_rows(self) -> Rows:
        """The objective's rows on the host, where a pass may run any Python function."""
        weight_factor = 1 / self.source.row_stats.total_weight
        return (
            densify(self.source)
            .map(standardize_block, self.problem.scaling, weight_factor)
            .map(copy_block)
        )

    @property
    def input_indices(self) -> Indices:
        """Each row's index in the user's X, which includes the rows that were dropped."""
        return self.source.to_input_indices(np.arange(self.source.shape[0]))

    @property
    def is_fixed_effect(self) -> Mask:
        """Which of the flat parameters are levels of a factor that is too large to list."""
        diagonal = None if self.fit.is_regularized else self.information.diagonal_inverse
        if diagonal is None or np.count_nonzero(diagonal) <= MAX_LISTED_LEVELS:
            return np.zeros(self.fit.params.size, bool)
        return np.asarray(diagonal > 0)

    def to_solver_gradients(self, jacobian: Vector) -> Vector:
        """Convert a Jacobian in the flat parameters to one in the solver's variables."""
        by_class = jacobian.reshape(len(jacobian), *self.fit.params.shape)
        by_class = np.asarray(self.fit.family.spread_public_gradients(by_class))
        if self.fit.params.ndim == 2:
            # Each coefficient is measured from the baseline's.
            by_class = by_class.copy()
            by_class[:, self.fit.labels.baseline_index] -= by_class.sum(1)
        scaled = self.problem.scaling.grad_from_original(by_class)
        return np.asarray(self.objective.family.backpropagate(scaled))

    @cached_property
    def _exact_objective(self) -> Objective:
        return replace(self.objective, tol=1e-14)

    def make_constrained_solver(self, jacobian: Vector, values: Scalar) -> ConstrainedNewton:
        """Return a solver that keeps `jacobian` times the flat parameters at `values`."""
        return ConstrainedNewton(self.to_solver_gradients(jacobian), values, self.mle_point.cost)

    def find_local_minimum(self, solver: ConstrainedNewton, start: Vector) -> Point:
        objective = self._exact_objective
        run = minimize(solver, objective, start, _MAX_STEPS)
        if not solver.estimate_gap(objective, run.point, run.state) <= 1e-10 * abs(run.point.cost):
            raise RuntimeError(
                "the likelihood is too flat to maximise with these coefficients fixed"
            )
        return run.point._replace(cost=run.point.cost - max(-(run.state @ run.point.grad) / 2, 0))

    def find_global_minimum(self, solver: ConstrainedNewton, local: Point) -> Point:
        """Return `local`, or a lower one of the several minima that Firth's cost may have."""
        lowest = find_lowest_minimum(solver, self._exact_objective, Minimum(*local[:2]))
        return self.find_local_minimum(solver, lowest.params) if lowest.cost < local.cost else local

    def minimize_without(self, indices: Indices, near: Point | None = None) -> Point:
        """Return the minimum of the same cost with the flat parameters at `indices` held at 0.

        The search starts with a Newton step from `near`, by default from the null model.
        """
        near = near or self._null_point
        solver = self.make_constrained_solver(make_unit_rows(indices, self.fit.params.size), 0)
        local = self.find_local_minimum(solver, near.params + solver.compute_step(near))
        return self.find_global_minimum(solver, local)

    def compute_null_loss(self) -> float:
        """Return the mean loss of the best model that has no columns."""
        objective, indices = self.uncorrected_objective.restrict_to_columns(np.zeros(1, np.intp))
        start = self.problem.get_null_start()[indices]
        return float(minimize(Newton(), replace(objective, tol=0.0), start, _MAX_STEPS).point.cost)

    @cached_property
    def _null_point(self) -> Point:
        return self.objective.evaluate_with_hessian(self.problem.get_null_start())

    def compute_deviance_difference(self, point: Point) -> float:
        return max(float(2 * self.objective.total_weight * (point.cost - self.mle_point.cost)), 0.0)


def make_unit_rows(indices: Iterable[int], size: int) -> Vector:
    """Return the Jacobian of the coefficients at `indices`."""
    columns = np.fromiter(indices, np.intp)
    rows = np.zeros((len(columns), size))
    rows[np.arange(len(columns)), columns] = 1
    return rows


def _make_mismatch_error(evidence: str) -> ValueError:
    return ValueError(
        f"This is not the data that was fitted: {evidence}. Pass the same X, y, weights and "
        "offset, or use evaluate to judge the model on other data."
    )


def _describe_row_counts(n_rows: int, fitted: RowStatistics) -> str:
    return f"X has {n_rows:,} rows, and the fit's had {fitted.n_rows:,}"


def describe_mismatch(actual: RowStatistics, fitted: RowStatistics) -> str | None:
    """Return how the rows, labels or weights differ from those that were fitted, if they do."""
    if actual.n_rows != fitted.n_rows:
        return _describe_row_counts(actual.n_rows, fitted)
    if actual.n_events != fitted.n_events:
        return "y is not the same"
    checksums = {actual.weight_checksum, fitted.weight_checksum} - {0}
    if (
        actual.n_positive_weight != fitted.n_positive_weight
        or not math.isclose(actual.total_weight, fitted.total_weight, rel_tol=1e-9)
        or len(checksums) > 1
    ):
        if not actual.n_weighted:
            return "the fit had weights, and none were passed (a saved model does not hold them)"
        return "the weights are not the same, or were changed in place"
    return None


def _read_fitted_rows(
    fit: Fit,
    X: Container,
    y: ArrayLike | None,
    weights: ArrayLike | None,
    offset: ArrayLike | None,
    distributed: bool,
) -> tuple[Source, Columns | None]:
    training, columns = fit.training, None
    if not isinstance(X, Stream):
        if weights is None:
            weights = dict(fit.schema.named).get("weights", training.weights)
        offset = training.offset if offset is None else offset
        require_aligned(X=X, y=y, weights=weights, offset=offset)
        columns = as_columns(X) if is_frame(X) else None
        # Without this check, the error would report the length of the fit's own weights.
        shape = np.shape(X) if columns is None else (len(columns),)
        if shape[:1] not in ((), training.row_stats[:1]) and not (
            distributed or fit.schema.drops_missing
        ):
            raise _make_mismatch_error(_describe_row_counts(shape[0], training.row_stats))
    X = X if columns is None else columns
    source: Source
    if not fit.family.has_groups:
        source = read_known(fit.schema, X, y, weights, offset, distributed)
    elif training.groups is None:
        raise ValueError(
            "A saved model does not hold its groups. Fit with groups= as the name of a column."
        )
    else:
        source = read_matched_table(fit.schema, training.groups, X, y, weights, offset)
    if evidence := describe_mismatch(source.row_stats, training.row_stats):
        raise _make_mismatch_error(evidence)
    return source, columns


@host_compute_context()
def rebuild_likelihood(
    fit: Fit,
    X: Container,
    y: ArrayLike | None,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    distributed: bool = False,
    *,
    needs_hessian: bool = True,
) -> Likelihood:
    """Check that this data was fitted. With `needs_hessian`, take the last Newton steps."""
    fit.require_likelihood("Inference")
    source, columns = _read_fitted_rows(fit, X, y, weights, offset, distributed)
    devices = fit.training.devices or find_devices(None, X)
    options = DEFAULT_OPTIONS._replace(init=fit.coefficients, devices=devices)
    if needs_hessian:
        options = options._replace(solver=Newton(), solver_name="newton")
        properties = describe_problem(source, fit.model, options)
        check_hessian_size(properties, "A standard error", "Use fewer columns.")
    problem = build_problem(source, fit.model, options)
    if not fit.firth:
        problem = replace(
            problem, objective=problem.objective.with_hessian_refinement(INVERSE_ERROR)
        )
    objective, start = problem.objective, problem.get_start()
    point = (objective.evaluate_with_hessian if needs_hessian else objective.evaluate)(start)
    if not np.isfinite(point.cost):
        source.require_finite()
    cost = float(objective.to_original_units(point.cost))
    rounding = compute_logit_rounding(objective, start)
    if not abs(cost - fit.cost) <= (1e-10 + fit.training.tol) * abs(fit.cost) + rounding:
        raise _make_mismatch_error(f"its cost is {cost:.10g}, and the fit's was {fit.cost:.10g}")
    if needs_hessian:
        point = minimize(_PolishingNewton(point), objective, start, _MAX_STEPS).point
        assert point.step is not None
        cost, params = point.cost - point.decrement / 2, point.params + point.step
        point = point._replace(params=params, cost=cost, step=0 * params)
        params = problem.identify(problem.to_original(params), fit.labels.baseline_index)
        fit = replace(fit, params=fit.family.to_public(params))
    return Likelihood(fit, problem, point, columns)


@dataclass(frozen=True)
class _PolishingNewton(Newton):
    """It converges when one more step changes the information and the estimates negligibly."""

    first_point: Point

    def init(self, objective: Objective, params: Array) -> tuple[Point, None]:
        return self.first_point, None

    def estimate_gap(self, objective: Objective, point: Point, state: object) -> float:
        assert point.step is not None
        # No row's curvature changes by a larger fraction than its logit moves.
        change = objective.compute_max_logit_change(point.params, point.step[None])[0]
        remaining_errors = change * np.sqrt(objective.total_weight * point.decrement)
        is_polished = change < (1e-7 if objective.plan.polish else 1e-3) and remaining_errors < 1e-3
        return 0 if is_polished or point.decrement < 1e-26 * abs(point.cost) else math.inf
