"""Damped Newton, which for this model is iteratively reweighted least squares."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from jaxlogreg.backends.arrays import Array, PerMember, negate, scale_members, xp
from jaxlogreg.backends.control_flow import cond, select
from jaxlogreg.optimization.objective import Objective
from jaxlogreg.optimization.plan.thresholds import MAX_UNRELIABLE_STEP
from jaxlogreg.optimization.point import Point
from jaxlogreg.optimization.solver import Traits
from jaxlogreg.solvers.line_search import line_search


@dataclass(frozen=True)
class Newton:
    """a ← a − t·H⁻¹g, with t from a line search. An iteration costs about m·n² operations.

    Its state is the mask of the parameters that stay fixed, if there are any.
    """

    traits: ClassVar = Traits(
        200,
        max_stalled_iterations=1,
        runs_on_host=True,
        forms_matrix=True,
        needs_hessian=True,
        is_second_order=True,
    )

    def init(self, objective: Objective, params: Array) -> tuple[Point, Array | None]:
        if objective.plan.is_batch:
            params = xp.broadcast_to(params, (*objective.batch_shape, objective.n_params))
        return objective.evaluate_with_hessian(params), None

    def step(
        self, objective: Objective, point: Point, fixed_mask: Array | None
    ) -> tuple[Point, Array | None]:
        evaluate = partial(objective.evaluate_with_hessian, fixed_mask=fixed_mask)
        return line_search(evaluate, point, self.compute_step(point)), fixed_mask

    def compute_step(self, point: Point) -> Array:
        step, factorization = point.step, point.factorization
        assert step is not None
        assert factorization is not None

        def shorten() -> Array:
            max_length, length = MAX_UNRELIABLE_STEP + abs(point.params).max(-1), abs(step).max(-1)
            is_kept = factorization.is_reliable | (length <= max_length)
            return scale_members(select(is_kept, 1 + 0 * max_length, max_length / length), step)

        return cond(negate(factorization.is_reliable), shorten, lambda: step)

    def estimate_gap(self, objective: Objective, point: Point, state: object) -> PerMember:
        # Firth's Hessian is only near the true one, so its closing step gains less.
        return point.decrement * (2 if objective.is_sum_over_rows else 1e8)


@dataclass(frozen=True)
class StretchedNewton(Newton):
    """Newton's early steps fall short, since curvature falls as the logits grow.

    At the intercept-only start the decrement is the R² of a least-squares fit, and for normal
    classes the optimum lies 1 / (1 − R²) steps away. Near the optimum the stretch vanishes.
    """

    def compute_step(self, point: Point) -> Array:
        decrement = point.decrement
        stretch = 1 / select(decrement < 0.6, 1 - decrement, 0.4 + 0 * decrement)
        return scale_members(stretch, super().compute_step(point))
