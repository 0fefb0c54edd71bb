"""Preconditioned L-BFGS for when a Hessian costs too much, in low precision while that suffices."""

from typing import NamedTuple

import numpy as np

from jaxlogreg.backends.arrays import Array, PerMember, Solve, any_member, dot, scale_members, xp
from jaxlogreg.backends.control_flow import cond, while_loop
from jaxlogreg.optimization.certificate import estimate_penalty_bound
from jaxlogreg.optimization.class_centres import (
    ClassSums,
    centre_on_classes,
    compute_class_factors,
    compute_class_sums,
)
from jaxlogreg.optimization.driver import NO_SIGNAL, SLOW
from jaxlogreg.optimization.low_precision import lower_precision
from jaxlogreg.optimization.objective import Objective
from jaxlogreg.optimization.plan import thresholds
from jaxlogreg.optimization.point import Point
from jaxlogreg.optimization.preconditioners import Preconditioner, make_preconditioner
from jaxlogreg.solvers.lbfgs import History
from jaxlogreg.solvers.line_search import line_search


class _State(NamedTuple):
    preconditioner: Preconditioner
    class_sums: ClassSums | None
    history: History
    direction: Array
    next_refresh: Array
    is_low_precision: Array
    signal: Array


class _Search(NamedTuple):
    point: Point
    state: _State
    is_active: PerMember


class MatrixFreeLBFGS:
    """An iteration is many steps, and ends on a point that is evaluated in float64."""

    def init(self, objective: Objective, params: Array) -> tuple[Point, _State]:
        point = objective.evaluate(params)
        lowered = lower_precision(objective)
        sums = compute_class_sums(lowered)
        preconditioner = make_preconditioner(lowered, params, compute_class_factors(sums))
        history = History.make_empty(point, thresholds.LBFGS_MEMORY)
        is_low_precision = np.bool_(objective.plan.has_low_precision_passes)
        next_refresh = np.int32(objective.plan.properties.costs.first_refresh)
        state = _State(
            preconditioner, sums, history, point.grad, next_refresh, is_low_precision, NO_SIGNAL
        )
        return point, _update_direction(objective, point, state)

    def step(self, objective: Objective, point: Point, state: _State) -> tuple[Point, _State]:
        plan, is_active = objective.plan, point.grad.any(-1)
        point = point._replace(grad=point.smooth)
        before, first_step = _measure_remaining(objective, point, state), state.history.n_updates
        new, state, is_unfinished = _search(objective, _Search(point, state, is_active))
        if plan.has_low_precision_passes:
            new = cond(state.is_low_precision, lambda: objective.evaluate(new.params), lambda: new)
            state = _update_direction(objective, new, state)
        remaining, n_steps = _measure_remaining(objective, new, state), state.history.n_updates
        # Float32 is exhausted once it stops a search; TF32, once a new anchor does not help.
        has_descended = any_member(point.cost - new.cost > objective.tol / 100 * abs(new.cost))
        is_useful = (
            any_member(is_unfinished)
            if plan.search_precision == "float32"
            else any_member(remaining < before - 1) | (has_descended & (n_steps > first_step + 2))
        )
        state = state._replace(is_low_precision=state.is_low_precision & is_useful)
        if not plan.can_switch_to_hessian:
            return new, state
        # A step in low precision is half a pass. With few rows the curvature changes too fast for
        # the rate so far to predict the rest.
        cost, properties = plan.hessian_cost_in_passes, plan.properties
        # The first steps gain about twice as much as later ones.
        gain = (before - remaining) / (1 + (first_step == 0))
        will_be_slow = remaining * (n_steps - first_step) > gain * 2 * cost
        is_tall = properties.n_rows > 2 * properties.hessian_dimension
        is_slow = (remaining > 0) & ((will_be_slow & is_tall) | (n_steps >= cost))
        return new, state._replace(signal=SLOW * is_slow)

    def estimate_gap(self, objective: Objective, point: Point, state: _State) -> PerMember:
        return _estimate_gap(objective, point, state)

    def get_signal(self, objective: Objective, point: Point, state: _State) -> Array:
        return state.signal


def _estimate_gap(objective: Objective, point: Point, state: _State) -> PerMember:
    plan = objective.plan
    if not plan.properties.has_free_columns and "penalty" in plan.certificates:
        return estimate_penalty_bound(objective, point)
    gap = 10 * abs(dot(state.direction, point.grad))
    return gap if plan.has_hessian else xp.maximum(gap, estimate_penalty_bound(objective, point))


def _measure_remaining(objective: Objective, point: Point, state: _State) -> PerMember:
    """Return the natural logarithm of the factor by which the gap must still fall."""
    return xp.log(_estimate_gap(objective, point, state) / (0.7 * objective.tol * abs(point.cost)))


def _make_solve(objective: Objective, point: Point, state: _State) -> Solve:
    solve, sums = state.preconditioner.solve, state.class_sums
    return solve if sums is None else centre_on_classes(solve, objective, sums, point)


def _update_direction(objective: Objective, point: Point, state: _State) -> _State:
    solve = _make_solve(objective, point, state)
    return state._replace(direction=state.history.compute_direction(point.grad, solve))


def _search(objective: Objective, start: _Search) -> _Search:
    plan, lowered = objective.plan, lower_precision(objective, start.point)
    last_step = start.state.history.n_updates + plan.properties.costs.steps_per_iteration
    is_anchored = start.state.is_low_precision & (plan.search_precision == "tf32")
    resolution = thresholds.TF32_RESOLUTION * dot(start.point.grad, start.point.grad) * is_anchored

    def find_point(point: Point, direction: Array) -> Point:
        def search_exactly() -> Point:
            return line_search(objective.evaluate, point, direction)

        if not plan.has_low_precision_passes:
            return search_exactly()
        noise = thresholds.TF32_COST_ERROR * abs(start.point.cost / point.cost - 1) * is_anchored
        limits = noise + thresholds.LOW_PRECISION_NOISE, thresholds.LOW_PRECISION_TRIALS
        return cond(
            start.state.is_low_precision,
            lambda: line_search(lowered.evaluate, point, direction, *limits),
            search_exactly,
        )

    def refresh(point: Point, state: _State) -> _State:
        """The curvature changes most in the first steps."""
        preconditioner = make_preconditioner(
            lowered, point.params, compute_class_factors(state.class_sums)
        )
        next_refresh = plan.properties.costs.refresh_factor * state.history.n_updates + 2
        return _update_direction(
            objective,
            point,
            state._replace(preconditioner=preconditioner, next_refresh=next_refresh),
        )

    def take_step(search: _Search) -> _Search:
        point, old_state, is_active = search
        is_due = old_state.history.n_updates >= old_state.next_refresh
        state = cond(is_due, lambda: refresh(point, old_state), lambda: old_state)
        new = find_point(point, scale_members(is_active, state.direction))
        # A line search that fails has met TF32's error, which only a new anchor removes.
        slopes = dot(point.grad, state.direction), dot(new.grad, state.direction)
        is_active &= ~is_anchored | (slopes[1] >= 0.9 * slopes[0])
        solve = _make_solve(objective, new, state)
        history = state.history.update(point, new, solve)
        state = state._replace(
            history=history, direction=history.compute_direction(new.grad, solve)
        )
        is_active &= (_measure_remaining(objective, new, state) > 0) & (
            new.params != point.params
        ).any(-1)
        return _Search(new, state, is_active & (dot(new.grad, new.grad) > resolution))

    return while_loop(
        lambda search: search.is_active & (search.state.history.n_updates < last_step),
        take_step,
        start,
    )
