"""When a Hessian from an earlier point, a sample or another member still serves."""

from typing import NamedTuple

import numpy as np

from jaxlogreg.backends.arrays import Array, PerMember, xp
from jaxlogreg.backends.control_flow import select
from jaxlogreg.optimization.certificate import estimate_penalty_bound
from jaxlogreg.optimization.objective import Objective
from jaxlogreg.optimization.plan import thresholds
from jaxlogreg.optimization.point import Point


class Progress(NamedTuple):
    """The last four Newton decrements since the Hessian was formed, the latest last."""

    decrements: tuple[PerMember, ...]
    n_steps: PerMember

    @staticmethod
    def start(decrement: PerMember) -> "Progress":
        return Progress((decrement,) * 4, np.int32(0))

    def add(self, decrement: PerMember) -> "Progress":
        return Progress((*self.decrements[1:], decrement), self.n_steps + 1)


def estimate_certified_gap(objective: Objective, point: Point, progress: Progress) -> PerMember:
    """Return about the gap at which a certificate will both hold and end the run."""
    plan, decrement = objective.plan, progress.decrements[-1]
    if plan.certificates == ("penalty",):
        return estimate_penalty_bound(objective, point)
    ratio = objective.hessian_objective.multiplicity / objective.multiplicity
    gap = decrement * (thresholds.SHARED_CURVATURE_RATIO if plan.is_batch else 0.75 * ratio)
    if not plan.polish or plan.renews_hessian:
        return gap
    # A stale Hessian's closing step is inexact, so the point itself must be polished.
    accuracy = thresholds.BATCH_POLISH_FACTOR if plan.is_batch else thresholds.POLISH_FACTOR
    polished = xp.maximum(
        gap, objective.n_rows * decrement * abs(point.cost) / (accuracy * objective.tol)
    )
    return select((progress.n_steps > 0) | (plan.is_batch or ratio > 1), polished, gap)


def needs_new_hessian(objective: Objective, point: Point, progress: Progress) -> PerMember:
    """Return whether a new Hessian is a quicker way to the optimum than more steps like these."""
    plan, decrements = objective.plan, progress.decrements
    gap = estimate_certified_gap(objective, point, progress)
    remaining = xp.log(gap / (objective.tol * abs(point.cost)))
    rate = xp.log(decrements[0] / decrements[-1]) / xp.minimum(progress.n_steps, 3).astype(
        gap.dtype
    )
    n_passes = 1 + plan.hessian_cost_in_passes + remaining / thresholds.NEWTON_RATE
    # One Hessian cannot be exact for all members, so a batch judges it over more steps.
    min_steps = (
        thresholds.MIN_SHARED_STEPS if plan.is_batch else min(plan.hessian_cost_in_passes / 4, 3)
    )
    return (progress.n_steps >= min_steps) & ~(remaining <= xp.maximum(rate, 0) * n_passes)


def can_renew_hessian(objective: Objective) -> bool:
    """A batch's certificate may rest on the one Hessian with which it began."""
    # Resamples start at the optimum of all the rows, so theirs is the best that they can share.
    is_bootstrap = objective.member_weights is not None and objective.weight_indices is None
    plan = objective.plan
    return not plan.is_batch or (plan.certificates[0] != "solver" and not is_bootstrap)


def find_slowest_member(progress: Progress) -> Array | None:
    decrement = progress.decrements[-1]
    return decrement.argmax() if decrement.ndim else None
