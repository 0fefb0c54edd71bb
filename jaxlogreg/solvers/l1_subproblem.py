"""Minimising a quadratic model plus a piecewise linear penalty, by an active-set method.

While no parameter crosses a kink the problem is a plain quadratic, which one linear solve minimises
however correlated the columns are; coordinate descent is slow there. Between solves, parameters
that would cross a kink stop exactly on it and others leave theirs: block principal pivoting.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxlogreg.backends.arrays import Array, PerMember, dot, negate, scale_members, xp
from jaxlogreg.backends.control_flow import cond, select, while_loop
from jaxlogreg.models.penalties.base import Penalty
from jaxlogreg.optimization.plan.thresholds import MAX_PIVOTS, MAX_SUBPROBLEM_SOLVES
from jaxlogreg.solvers.subproblem import Move, backtrack, compute_stop_threshold


class QuadraticModel(NamedTuple):
    # Unless `max_repeats` is 0, it also takes a stack of its usual arguments.
    matvec: Callable[[Array], Array]
    # From a target and a mask to the x with H·x = target in the mask, and 0 outside it.
    solve: Callable[[Array, Array], Array]
    # The solves that one step may repeat, as more parameters stop on kinks.
    max_repeats: int = MAX_SUBPROBLEM_SOLVES
    max_solves: int = MAX_SUBPROBLEM_SOLVES
    # A bound on the rank of H if it has no ridge. A solve in more parameters is singular.
    max_rank: float = math.inf


class _Descent(NamedTuple):
    """The search's point, with the quadratic's gradient there."""

    params: Array
    smooth: Array
    n_solves: PerMember
    should_continue: PerMember
    # A parameter leaves a kink only if its gradient is at least this fraction of the largest.
    entry_threshold: PerMember


class _Candidate(NamedTuple):
    """The quadratic's minimum on one linear piece of the penalty, between `lower` and `upper`."""

    params: Array
    lower: Array
    upper: Array
    # The gradient at the search's point, with that piece's slope.
    grad: Array
    n_solves: PerMember

    @property
    def is_crossing(self) -> Array:
        return (self.params < self.lower) | (self.params > self.upper)

    @property
    def clipped(self) -> Array:
        return xp.minimum(xp.maximum(self.params, self.lower), self.upper)


def minimize_model(
    model: QuadraticModel, penalty: Penalty, params: Array, smooth: Array, accuracy: PerMember
) -> tuple[Array, Array]:
    """Descend from `params`, where the gradient is `smooth`, until the subgradient falls by the
    factor `accuracy`. Return the end, and the quadratic's gradient there.
    """
    target, is_far = compute_stop_threshold(penalty, params, smooth, accuracy)

    def iterate(state: _Descent) -> _Descent:
        move, is_full, n_solves = _find_move(model, penalty, state)
        is_lower = (move.cost_change < 0) & state.should_continue
        params, smooth = select(
            is_lower, (move.params, state.smooth + move.hessian_step), state[:2]
        )
        grad, threshold = penalty.subgradient(params, smooth), state.entry_threshold
        should_continue = is_lower & (dot(grad, grad) > target) & (n_solves < model.max_solves)
        # Too many entering at once can leave no useful Newton step.
        threshold = select(is_full, 0.8 * threshold, (1 + threshold) / 2)
        return _Descent(params, smooth, n_solves, should_continue, threshold)

    start = _Descent(params, smooth, np.int32(0), is_far, 0 * target)
    return while_loop(lambda state: state.should_continue, iterate, start)[:2]


def _find_entry_cutoff(
    model: QuadraticModel, penalty: Penalty, sizes: Array, is_at_kink: Array
) -> Array | float:
    """Return the gradient size at which entering parameters take half of the unused rank."""
    if model.max_rank >= sizes.shape[-1]:
        return 0.0
    counts = xp.maximum((int(model.max_rank) - (~is_at_kink).sum(-1, keepdims=True)) // 2, 1)
    cutoff = xp.take_along_axis(xp.sort(sizes * is_at_kink), sizes.shape[-1] - counts, -1)
    return cutoff * (penalty.curvature == 0).all(-1, keepdims=True)


def _pivot(
    model: QuadraticModel, penalty: Penalty, state: _Descent, first: _Candidate, max_pivots: int
) -> _Candidate:
    """Solve again until no parameter crosses a kink. In the first `max_pivots` solves parameters
    also leave kinks, which can cycle; so they do not once a step has failed.
    """
    allows_entry = state.should_continue & (state.entry_threshold == 0)

    def solve_again(candidate: _Candidate) -> _Candidate:
        end, lower, upper, grad, n_solves = candidate
        clipped, is_changed, entering = candidate.clipped, candidate.is_crossing, 0 * end
        is_fixed = is_changed | (lower == upper)
        # Each solve starts afresh, since `end` may lie far along a direction with no curvature.
        start = xp.where(is_fixed, clipped, state.params)
        if max_pivots:
            shift, product = model.matvec(xp.array([start, end]) - state.params[None])
            entering = penalty.subgradient(clipped, state.smooth + product) * (lower == upper)
            sizes = abs(entering)
            entering *= sizes >= _find_entry_cutoff(model, penalty, sizes, is_fixed)
            entering = scale_members(
                allows_entry & (n_solves < first.n_solves + max_pivots), entering
            )
            is_changed |= entering != 0
            grad = xp.where(entering != 0, entering - product, grad)
        else:
            shift = model.matvec(start - state.params)
        new_lower, new_upper = penalty.get_interval(clipped, entering)
        lower = xp.where(is_changed, new_lower, lower)
        upper = xp.where(is_changed, new_upper, upper)
        has_changed = is_changed.any(-1)
        step = model.solve(scale_members(has_changed, grad + shift), lower < upper)
        return _Candidate(select(has_changed, start - step, end), lower, upper, grad, n_solves + 1)

    limit = first.n_solves + model.max_repeats
    return while_loop(lambda c: c.is_crossing.any() & (c.n_solves < limit), solve_again, first)


def _find_move(
    model: QuadraticModel, penalty: Penalty, state: _Descent
) -> tuple[Move, PerMember, PerMember]:
    """Return it, whether it is a full Newton step, and the number of solves so far."""
    params = state.params
    grad = scale_members(state.should_continue, penalty.subgradient(params, state.smooth))
    lower, upper = penalty.get_interval(params, grad)
    is_at_kink, size = (params == lower) | (params == upper), abs(grad)
    min_size = scale_members(state.entry_threshold, size.max(-1, keepdims=True))
    min_size = xp.maximum(min_size, _find_entry_cutoff(model, penalty, size, is_at_kink))
    is_held = is_at_kink & (size < min_size)
    lower, upper = xp.where(is_held, params, lower), xp.where(is_held, params, upper)
    newton = _Candidate(
        params - model.solve(grad, lower < upper), lower, upper, grad, state.n_solves + 1
    )

    def evaluate_move(new: Array, size: PerMember) -> Move:
        step = new - params
        hessian_step = model.matvec(step)
        # The piece's own slope keeps more digits, so the term serves only for what leaves it.
        inside = xp.minimum(xp.maximum(new, lower), upper)
        change = dot(inside - params, grad) + dot(step, hessian_step) / 2
        if not penalty.is_smooth:
            change += dot(new - inside, state.smooth) + penalty.compute_term_change(inside, new)
        return Move(new, hessian_step, change, size)

    one = 1 + 0 * state.entry_threshold
    feasible = _pivot(model, penalty, state, newton, MAX_PIVOTS * bool(model.max_repeats))
    full = evaluate_move(feasible.clipped, one)
    is_full = (full.cost_change < 0) | negate(state.should_continue)

    def find_partial_move() -> tuple[Move, PerMember]:
        # Only those on a kink are stopped now, so this descends until another reaches one.
        limits = xp.where(is_at_kink, lower, -np.inf), xp.where(is_at_kink, upper, np.inf)
        first = _Candidate(newton.params, *limits, grad, feasible.n_solves)
        last = _pivot(model, penalty, state, first, 0)
        end = last.clipped
        kinks, step = newton._replace(params=end).clipped, end - params
        distances = xp.where(kinks != end, (kinks - params) / step, np.inf)

        def try_size(size: PerMember) -> Move:
            new = xp.where(distances <= size[..., None], kinks, params + scale_members(size, step))
            return evaluate_move(new, size)

        move = backtrack(try_size, try_size(one), distances, negate(is_full))
        return select(is_full, full, move), last.n_solves

    move, n_solves = cond(negate(is_full), find_partial_move, lambda: (full, feasible.n_solves))
    return move, is_full, n_solves
