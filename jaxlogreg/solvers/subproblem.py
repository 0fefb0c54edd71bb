"""What the minimisers of a quadratic model plus a non-smooth term have in common."""

from collections.abc import Callable
from typing import NamedTuple

from jaxlogreg.backends.arrays import Array, PerMember, dot, get_epsilon, negate, take_larger, xp
from jaxlogreg.backends.control_flow import select, while_loop
from jaxlogreg.models.penalties.base import Penalty
from jaxlogreg.optimization.plan.thresholds import MIN_BACKTRACKED_STEP


class Move(NamedTuple):
    """The end of a step, the Hessian times that step, and the fraction of a Newton step it is."""

    params: Array
    hessian_step: Array
    cost_change: PerMember
    size: PerMember


def compute_stop_threshold(
    penalty: Penalty, params: Array, smooth: Array, accuracy: PerMember
) -> tuple[PerMember, PerMember]:
    """Return the squared subgradient at which to stop, and whether any step is needed."""
    first = penalty.subgradient(params, smooth)
    squared_norm = dot(first, first)
    # Reducing the gradient's rounding error would lead far along a direction with no curvature.
    floor = get_epsilon(smooth) ** 2 * (1 + dot(smooth, smooth))
    threshold = take_larger(accuracy**2 * squared_norm, floor)
    return threshold, squared_norm > threshold


def backtrack(
    try_size: Callable[[PerMember], Move], move: Move, distances: Array, is_active: PerMember
) -> Move:
    """Shorten `move` until it descends. `distances` are the sizes at which it meets each kink."""
    nearest = xp.minimum(distances.min(-1), 1)

    def is_too_long(move: Move) -> PerMember:
        is_long = move.size > MIN_BACKTRACKED_STEP * nearest
        return negate(move.cost_change < 0) & is_long & is_active

    def shorten(move: Move) -> Move:
        size = xp.maximum(move.size / 3 * (move.size > MIN_BACKTRACKED_STEP), nearest)
        # After an inexact solve, the cost may rise again before the nearest kink.
        size = select(move.size > nearest, size, move.size / 3)
        return select(is_too_long(move), try_size(size), move)

    return while_loop(is_too_long, shorten, move)
