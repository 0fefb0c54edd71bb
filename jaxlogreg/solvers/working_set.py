"""A lasso on wide data, solved on the few columns that are nonzero or about to enter."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxlogreg.backends.arrays import Array, Indices, Mask, PerMember, Vector, xp
from jaxlogreg.data.base import Block
from jaxlogreg.optimization.certificate import (
    Certificate,
    estimate_penalty_bound,
    make_plain_certificate,
)
from jaxlogreg.optimization.driver import Run, Supervisor, minimize, run_solver
from jaxlogreg.optimization.objective import Objective
from jaxlogreg.optimization.plan import thresholds
from jaxlogreg.optimization.point import Point
from jaxlogreg.optimization.status import Status
from jaxlogreg.solvers.proximal import HessianProximalNewton, MatrixFreeProximalNewton


def _sum_squares(block: Block) -> Array:
    return block.X.apply(xp.square).rmatvec(xp.broadcast_to(block.weights, (block.n_rows,)))


def compute_ratio_margins(objective: Objective) -> Vector:
    """Return how far each dual ratio at the optimum may exceed that at a point within a gap of 1.

    The gradient there differs by at most √(2·L·gap), where L bounds the loss's curvature in each
    parameter. If no ratio outside a working set can exceed 1, the optimum on that set is the
    optimum of all the columns, and its certificate holds for them.
    """
    squares = np.asarray(objective.rows.reduce(_sum_squares))[objective.param_columns]
    changes = np.sqrt(2 * objective.family.max_curvature * squares)
    return np.maximum(*map(objective.penalty.compute_dual_ratios, (changes, -changes)))


class _State(NamedTuple):
    margins: Vector
    # Of the parameters in the last working set; and its certified gap, or infinity.
    is_included: Mask
    bound: float
    is_estimate: bool
    # The factor by which the next working set may exceed the columns in use.
    growth: float = thresholds.WORKING_SET_GROWTH


class WorkingSetNewton:
    """An iteration is a fit of one working set, and a pass that checks all the other columns."""

    def init(self, objective: Objective, params: Array) -> tuple[Point, _State]:
        objective.counter.add(objective.pass_size / 2)
        state = _State(compute_ratio_margins(objective), np.asarray(params != 0), np.inf, False)
        return objective.evaluate(params), state

    def step(self, objective: Objective, point: Point, state: _State) -> tuple[Point, _State]:
        ratios = _compute_ratios(objective, point, state)
        columns = _choose_columns(objective, point, ratios, state.growth)
        restricted, indices = objective.restrict_to_columns(columns)
        is_included = np.zeros(objective.n_params, bool)
        is_included[indices] = True
        # While new columns keep entering, an exact fit of this set would be wasted.
        is_unchanged = not (point.grad * ~(state.is_included & is_included)).any()
        run = _fit_working_set(restricted, objective, point.params[indices], is_unchanged)
        params = np.zeros(objective.n_params)
        params[indices] = run.point.params
        gap = np.inf
        if run.status in (Status.CONVERGED, Status.TOL_UNREACHABLE):
            gap = float(objective.tol if np.isnan(run.bounds.gap) else run.bounds.gap)
        bound, is_estimate = (
            gap * abs(run.point.cost) / (1 + gap) if gap < np.inf else gap,
            np.isnan(run.bounds.gap),
        )
        growth = _choose_growth(objective, point.params[indices], run.point.params)
        state = _State(state.margins, is_included, bound, is_estimate, growth)
        return objective.evaluate(params), state

    def estimate_gap(self, objective: Objective, point: Point, state: _State) -> PerMember:
        return min(_get_bound(objective, point, state), estimate_penalty_bound(objective, point))

    def certify(self, objective: Objective, point: Point, state: _State) -> Certificate:
        bound = np.float64(_get_bound(objective, point, state))
        certificate = make_plain_certificate(point, bound, state.is_estimate)
        return certificate._replace(gain=np.float64(0)) if bound < np.inf else certificate


def _compute_ratios(objective: Objective, point: Point, state: _State) -> Array:
    bound = state.bound if state.bound < np.inf else 0.0
    return objective.penalty.compute_dual_ratios(point.smooth) + bound**0.5 * state.margins


def _get_bound(objective: Objective, point: Point, state: _State) -> float:
    if state.bound == np.inf:
        return np.inf
    is_safe = (_compute_ratios(objective, point, state)[~state.is_included] <= 1).all()
    return state.bound if is_safe else np.inf


def _choose_growth(objective: Objective, before: Array, after: Array) -> float:
    """If most of the new columns stayed, they are not substitutes, and many more will follow."""
    has_stayed = (
        np.count_nonzero(after[before == 0]) > thresholds.KEPT_FRACTION * (before == 0).sum()
    )
    # Half as many columns as rows make a poor model of the cost.
    max_growth = objective.n_rows / 2 / max(int(np.count_nonzero(after)), 1)
    growth = min(thresholds.FAST_WORKING_SET_GROWTH, max_growth) if has_stayed else 0
    return max(growth, thresholds.WORKING_SET_GROWTH)


def _choose_columns(objective: Objective, point: Point, ratios: Array, growth: float) -> Indices:
    """Return the columns in use, and those whose gradients are furthest past entry."""
    param_columns, is_used = objective.param_columns, np.zeros(objective.width, bool)
    is_used[param_columns[(point.params != 0) | objective.penalty.is_free]] = True
    entering = np.flatnonzero(
        (ratios * thresholds.WORKING_SET_MARGIN > 1) & ~is_used[param_columns]
    )
    violations = abs(point.smooth[entering]) * (
        thresholds.WORKING_SET_MARGIN - 1 / ratios[entering]
    )
    columns = param_columns[entering[np.argsort(-violations)]]
    columns = columns[np.sort(np.unique(columns, return_index=True)[1])]
    count = max(int((growth - 1) * is_used.sum()), thresholds.MIN_WORKING_SET_GROWTH)
    is_used[columns[:count]] = True
    if objective.plan.placement == "device":
        count = int(is_used.sum())
        size = max(1 << (count - 1).bit_length(), thresholds.MIN_DEVICE_WORKING_SET)
        nearest = np.zeros(objective.width)
        np.maximum.at(nearest, param_columns, ratios)
        is_used[np.argsort(np.where(is_used, np.inf, -nearest))[: size - count]] = True
    return find_coupled_columns(objective, is_used)


def find_coupled_columns(objective: Objective, column_mask: Mask) -> Indices:
    """Return the columns in `column_mask`, and those that enter only together with one of them."""
    param_columns, column_mask = objective.param_columns, column_mask.copy()
    column_mask[param_columns[objective.penalty.include_coupled(column_mask[param_columns])]] = True
    return np.flatnonzero(column_mask)


def _fit_working_set(restricted: Objective, full: Objective, params: Array, is_exact: bool) -> Run:
    plan = restricted.plan._replace(working_set=False, polish=full.plan.polish)
    is_within_limit = plan.properties.is_hessian_within_limit(thresholds.MAX_WORKING_SET_DIMENSION)
    is_cheap = (
        is_within_limit and plan.hessian_cost_in_passes <= thresholds.MAX_WORKING_SET_HESSIAN_COST
    )

    def fit(params: Array, has_hessian: bool) -> Run:
        solver = HessianProximalNewton() if has_hessian else MatrixFreeProximalNewton()
        objective = replace(restricted, plan=plan._replace(has_hessian=has_hessian))
        if not is_exact:
            return minimize(solver, objective, params, thresholds.PROVISIONAL_ITERATIONS)
        supervisor = Supervisor(solver, objective, thresholds.MAX_WORKING_SET_ITERATIONS)
        return run_solver(supervisor, supervisor.start(params))

    run = fit(params, is_cheap)
    # Where rounding stops the products short of a certificate, a Hessian may still give one.
    return (
        fit(run.point.params, True)
        if run.status == Status.STALLED and is_within_limit > is_cheap
        else run
    )
