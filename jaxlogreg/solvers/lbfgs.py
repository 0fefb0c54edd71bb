"""Limited-memory BFGS."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from jaxlogreg.backends.arrays import (
    Array,
    PerMember,
    Solve,
    dot,
    make_zeros,
    scale_members,
    set_entries,
    xp,
)
from jaxlogreg.backends.control_flow import select
from jaxlogreg.inputs.validation import as_count
from jaxlogreg.optimization.objective import Objective
from jaxlogreg.optimization.point import Point
from jaxlogreg.optimization.solver import Traits
from jaxlogreg.solvers.line_search import line_search


class History(NamedTuple):
    """A ring buffer of the secant pairs (s, y), in Byrd, Nocedal and Schnabel's compact form.

    With R the triangle of the products sᵢ'yⱼ for i no newer than j, the two-loop recursion is four
    matrix-vector products. R⁻¹ is kept, since dropping the oldest pair only removes its row.
    """

    param_deltas: Array
    grad_deltas: Array
    s_dot_y: Array
    inverse_triangle: Array
    # The multiple of the initial inverse Hessian that best agrees with the newest pair.
    scale: PerMember
    n_updates: PerMember

    @staticmethod
    def make_empty(point: Point, memory: int) -> "History":
        *batch, size = point.grad.shape
        zeros = [make_zeros(point.grad, (*batch, memory, n)) for n in (size, size, memory)]
        return History(
            zeros[0], zeros[1], zeros[2][..., 0] + 0, zeros[2], 1 + 0 * point.cost, np.int32(0)
        )

    def update(self, old: Point, new: Point, solve: Solve | None) -> "History":
        """Add a step. Without `solve`, the initial inverse Hessian keeps its own scale.

        A step that did not move clears the history, which rounding has then spoiled.
        """
        s, y = new.params - old.params, new.smooth - old.smooth
        s_dot_y, memory = dot(s, y), self.s_dot_y.shape[-1]
        is_valid, slot = s_dot_y > 0, self.n_updates % memory
        weight, is_slot = select(is_valid, 1 / s_dot_y, 0 * s_dot_y), np.arange(memory) == slot
        param_deltas = set_entries(self.param_deltas, (..., slot, slice(None)), s)
        grad_deltas = set_entries(self.grad_deltas, (..., slot, slice(None)), y)
        is_kept = ~is_slot & s.any(-1)[..., None]
        inverse = self.inverse_triangle * is_kept[..., None] * is_kept[..., None, :]
        column = scale_members(weight, is_slot - xp.matvec(inverse, xp.matvec(param_deltas, y)))
        scale = self.scale
        if solve is not None:
            scale = s_dot_y / dot(y, solve(y))
            scale = select(is_valid & (scale > 0), scale, 1 + 0 * weight)
        return History(
            param_deltas,
            grad_deltas,
            set_entries(self.s_dot_y, (..., slot), s_dot_y),
            set_entries(inverse, (..., slot), column),
            scale,
            self.n_updates + 1,
        )

    def compute_direction(self, grad: Array, solve: Solve) -> Array:
        """Return −H⁻¹·grad, where H starts as what `solve` inverts."""
        alphas = xp.matvec(self.inverse_triangle, xp.matvec(self.param_deltas, grad))
        step = scale_members(self.scale, solve(grad - xp.vecmat(alphas, self.grad_deltas)))
        residuals = self.s_dot_y * alphas - xp.matvec(self.grad_deltas, step)
        return -step - xp.vecmat(xp.vecmat(residuals, self.inverse_triangle), self.param_deltas)


@dataclass(frozen=True)
class LBFGS:
    """Directions from the last `memory` steps, with the shared line search."""

    memory: int = 20
    traits: ClassVar = Traits(20_000, max_stalled_iterations=2, runs_on_host=True)

    def __post_init__(self) -> None:
        as_count("memory", self.memory)

    def init(self, objective: Objective, params: Array) -> tuple[Point, History]:
        point = objective.evaluate(params)
        return point, History.make_empty(point, self.memory)

    def step(self, objective: Objective, point: Point, history: History) -> tuple[Point, History]:
        first_scale = 1 / xp.maximum(xp.sqrt(dot(point.grad, point.grad)), 1)
        history = history._replace(
            scale=select(history.inverse_triangle.any(), history.scale, first_scale)
        )
        new = line_search(
            objective.evaluate, point, history.compute_direction(point.grad, xp.asarray)
        )
        return new, history.update(point, new, xp.asarray)
