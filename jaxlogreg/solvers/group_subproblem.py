"""Minimising a quadratic model plus a sum of norms, by an active-set Newton method.

A proximal gradient step moves groups off zero. The cost is smooth in the nonzero groups, so a
Newton step follows, in which a group that would pass through zero stops there.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxlogreg.backends.arrays import Array, PerMember, dot, get_epsilon, scale_members, xp
from jaxlogreg.backends.conjugate_gradient import conjugate_gradients
from jaxlogreg.backends.control_flow import cond, select, while_loop
from jaxlogreg.backends.linalg import set_diagonal
from jaxlogreg.backends.subset_solvers import make_subset_solver, update_members
from jaxlogreg.models.penalties.base import Penalty
from jaxlogreg.models.penalties.curvature import BlockCurvature
from jaxlogreg.optimization.plan import thresholds
from jaxlogreg.solvers.subproblem import Move, backtrack, compute_stop_threshold


class GroupModel(NamedTuple):
    """The quadratic's Hessian H, which is `matrix` + diag(`ridge`) if there is a matrix."""

    matvec: Callable[[Array], Array]
    # The diagonal of H, or a positive estimate of it.
    diagonal: Array
    matrix: Array | None = None
    ridge: Array | float = 0.0
    # The relative amount that a direct solve adds to the diagonal.
    jitter: float = 0.0


class _Point(NamedTuple):
    """Parameters, with the quadratic's gradient there."""

    params: Array
    smooth: Array


class _Search(NamedTuple):
    point: _Point
    n_iterations: Array
    should_continue: PerMember
    # After a shortened Newton step no group enters, or the same groups could enter and leave again.
    allows_entry: PerMember


def minimize_group_model(
    model: GroupModel, penalty: Penalty, params: Array, smooth: Array, accuracy: PerMember
) -> tuple[Array, Array]:
    """Descend from `params`, where the gradient is `smooth`, until the subgradient falls by the
    factor `accuracy`. Return the end, and the quadratic's gradient there.
    """
    target, is_far = compute_stop_threshold(penalty, params, smooth, accuracy)
    max_iterations = (
        thresholds.MAX_INEXACT_GROUP_STEPS if model.matrix is None else thresholds.MAX_GROUP_STEPS
    )

    def iterate(search: _Search) -> _Search:
        is_active, point = search.should_continue, search.point
        is_entering = is_active & search.allows_entry
        point = cond(
            is_entering,
            lambda: select(is_entering, _take_proximal_step(model, penalty, point), point),
            lambda: point,
        )
        move = _find_newton_move(model, penalty, point, is_active, target)
        is_lower = is_active & (move.cost_change < 0)
        point = select(is_lower, _Point(move.params, point.smooth + move.hessian_step), point)
        grad = penalty.subgradient(*point)
        has_moved = (point.params != search.point.params).any(-1) | ~search.allows_entry
        is_active &= has_moved & (dot(grad, grad) > target) & (search.n_iterations < max_iterations)
        return _Search(point, search.n_iterations + 1, is_active, (move.size == 1) | ~is_lower)

    start = _Search(_Point(params, smooth), np.ones((), np.int32), is_far, is_far)
    return while_loop(lambda search: search.should_continue, iterate, start).point


def _take_proximal_step(model: GroupModel, penalty: Penalty, point: _Point) -> _Point:
    params, smooth = point
    end = penalty.prox(params - smooth / model.diagonal, 1 / model.diagonal)
    step = end - params
    hessian_step = model.matvec(step)
    # By convexity, a fraction of the step gains at least that fraction of this, less the curvature.
    gain = xp.maximum(-dot(smooth, step) - penalty.compute_term_change(params, end), 0)
    curvature = dot(step, hessian_step)
    # The whole step is preferred, since only it gives exact zeros.
    is_whole = curvature <= 1.5 * gain
    size = xp.where(is_whole, 1, gain / xp.where(is_whole, 1, curvature))
    return _Point(params + scale_members(size, step), smooth + scale_members(size, hessian_step))


def _find_newton_move(
    model: GroupModel, penalty: Penalty, point: _Point, is_active: PerMember, target: PerMember
) -> Move:
    """`target` is the squared gradient norm beyond which no linear solve need go."""
    params, smooth = point
    curvature = penalty.compute_term_curvature(params)
    is_moving = (curvature.diagonal > 0) | (penalty.l1 == 0)
    grad = scale_members(is_active, penalty.subgradient(params, smooth) * is_moving)
    radii = curvature.compute_radial_components(params)

    def solve(gradient: Array, mask: Array) -> Array:
        return -_solve_newton_system(model, curvature, gradient * mask, mask, target)

    def compute_kink_distances(step: Array) -> Array:
        """Return the multiple of `step` at which each group's radial component reaches zero."""
        speeds = -curvature.compute_radial_components(step)
        is_falling = (speeds > 0) & (curvature.diagonal > 0)
        return xp.where(is_falling, radii / xp.where(is_falling, speeds, 1), np.inf)

    def evaluate(end: Array, size: PerMember) -> Move:
        hessian_step = model.matvec(end - params)
        change = dot(end - params, smooth + hessian_step / 2)
        return Move(end, hessian_step, change + penalty.compute_term_change(params, end), size)

    step, one = solve(grad, is_moving), 1 + 0 * target
    distances = compute_kink_distances(step)
    is_stopped = distances <= 1
    has_stopped = is_stopped.any(-1)

    def solve_without_stopped() -> Array:
        gradient = scale_members(has_stopped, grad - model.matvec(params * is_stopped))
        new = select(has_stopped, solve(gradient, is_moving & ~is_stopped), step)
        return xp.where(is_stopped | (compute_kink_distances(new) <= 1), 0, params + new)

    full = evaluate(cond(has_stopped, solve_without_stopped, lambda: params + step), one)

    def try_size(size: PerMember) -> Move:
        end = xp.where(distances <= size[..., None], 0, params + scale_members(size, step))
        return evaluate(end, size)

    return backtrack(try_size, full, distances, is_active)


def _solve_newton_system(
    model: GroupModel, curvature: BlockCurvature, gradient: Array, mask: Array, target: PerMember
) -> Array:
    """Solve (H + `curvature`)·x = `gradient` in `mask`, directly where that is the quicker way."""
    dimension, matrix = gradient.shape[-1], model.matrix
    if matrix is None:
        max_products = thresholds.MAX_SUBPROBLEM_PRODUCTS
        return _solve_iteratively(model, curvature, gradient, mask, target, max_products)[0]

    def solve_directly(diagonal: Array, radial: Array, gradient: Array, mask: Array) -> Array:
        total = matrix + BlockCurvature(diagonal, radial, curvature.groups).to_matrix()
        scale = 1 / xp.sqrt(xp.where(total.diagonal() > 0, total.diagonal(), 1))
        balanced = set_diagonal(total * scale * scale[:, None], 1 + model.jitter + 0 * scale)
        solver = make_subset_solver(balanced, mask, model.jitter, is_batch=False)
        return solver.solve(gradient * scale, mask) * scale

    arguments = curvature.diagonal + model.ridge, curvature.radial, gradient, mask
    if gradient.ndim == 1 and dimension <= thresholds.MAX_DIRECT_GROUP_DIMENSION:
        return solve_directly(*arguments)
    max_products = thresholds.MAX_SUBPROBLEM_PRODUCTS + dimension // 10
    solution, is_solved = _solve_iteratively(model, curvature, gradient, mask, target, max_products)
    return update_members(solve_directly, arguments, ~is_solved, solution)


def _solve_iteratively(
    model: GroupModel,
    curvature: BlockCurvature,
    gradient: Array,
    mask: Array,
    target: PerMember,
    max_products: int,
) -> tuple[Array, PerMember]:
    """Return the solution by conjugate gradients, and whether it is as accurate as was asked.

    The variables are those in which `curvature` plus the diagonal of H is the identity.
    """
    scale = mask / xp.sqrt(model.diagonal + curvature.diagonal)
    scaled = curvature._replace(radial=curvature.radial * scale)
    remainder = 1 - scaled.compute_radial_components(scaled.radial)
    root = xp.sqrt(xp.maximum(remainder, get_epsilon(gradient)))
    stretch = scaled.radial / (root * (1 + root))

    def stretch_radially(vector: Array) -> Array:
        return vector + stretch * scaled.compute_radial_components(vector)

    def multiply(vector: Array) -> Array:
        step = scale * stretch_radially(vector)
        return vector + stretch_radially(scale * (model.matvec(step) - model.diagonal * step))

    squared_norm, right_side = dot(gradient, gradient), stretch_radially(scale * gradient)
    needed = xp.sqrt(target / xp.maximum(squared_norm, target)) / 2
    accuracy = xp.maximum(needed, thresholds.GROUP_SOLVE_ACCURACY)
    result = conjugate_gradients(multiply, right_side, accuracy, True, max_products)
    is_solved = result.squared_residual <= accuracy**2 * dot(right_side, right_side)
    return scale * stretch_radially(result.solution), is_solved
