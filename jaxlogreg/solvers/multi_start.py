"""Searching for a lower local minimum of Firth's cost, which is not convex.

A row with an extreme x has great leverage if its logit is small, and the correction rewards that.
So each such row can have a basin of its own, apart from that of the maximum-likelihood fit.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxlogreg.backends.arrays import Array, PerMember, any_member, xp
from jaxlogreg.backends.control_flow import cond, select, while_loop
from jaxlogreg.data.base import Block, maximum
from jaxlogreg.matrices.base import to_square
from jaxlogreg.models import cost
from jaxlogreg.models.families.base import Family
from jaxlogreg.optimization.driver import minimize
from jaxlogreg.optimization.firth import FirthObjective, compute_logit_variances
from jaxlogreg.optimization.objective import Objective
from jaxlogreg.optimization.plan import thresholds
from jaxlogreg.optimization.solver import Solver


class Minimum(NamedTuple):
    params: Array
    cost: PerMember


class _Search(NamedTuple):
    n_starts: Array
    best: Minimum
    # The last minimum reached, and whether its remote rows are still to be examined.
    latest: Array
    is_new: PerMember


def find_lowest_minimum(solver: Solver, objective: Objective, first: Minimum) -> Minimum:
    """Return the lowest of `first` and of the minima that `solver` reaches from other starts.

    Those are the maximum-likelihood fit, and points that give a remote row a logit of 0.
    """
    if not isinstance(objective, FirthObjective):
        return first
    uncorrected = objective.uncorrected

    def start_at_likelihood() -> tuple[Array, PerMember]:
        loose = replace(uncorrected, tol=thresholds.LIKELIHOOD_START_TOL)
        params = minimize(
            solver, loose, first.params, thresholds.LIKELIHOOD_START_ITERATIONS
        ).point.params
        distance = uncorrected.compute_max_logit_change(
            first.params, (params - first.params)[None]
        )[0]
        return params, (distance > thresholds.MIN_RESTART_LOGIT_CHANGE) & (distance < np.inf)

    def try_start(search: _Search) -> _Search:
        def start_at_remote_row() -> tuple[Array, PerMember]:
            return cond(
                search.is_new,
                lambda: _start_at_remote_row(uncorrected, search.latest),
                lambda: (search.latest, search.is_new),
            )

        start, has_start = cond(search.n_starts == 1, start_at_likelihood, start_at_remote_row)

        def descend() -> tuple[Minimum, Array]:
            start_or_best = select(has_start, start, search.best.params)
            run = minimize(solver, objective, start_or_best, thresholds.MAX_RESTART_ITERATIONS)
            margin = objective.tol * abs(first.cost)
            is_lower = run.schedule.is_due & (run.point.cost < search.best.cost - margin)
            return select(is_lower, Minimum(*run.point[:2]), search.best), run.point.params

        best, latest = cond(has_start, descend, lambda: (search.best, search.latest))
        is_moved = abs(latest - search.latest).max(-1) > 1e-3
        return _Search(
            search.n_starts + 1, best, latest, is_moved | (search.is_new & (search.n_starts == 1))
        )

    def search_starts() -> Minimum:
        start = _Search(np.int32(0), first, first.params, xp.isfinite(first.cost))
        return while_loop(
            lambda search: search.n_starts < thresholds.N_FIRTH_STARTS, try_start, start
        ).best

    return cond(
        any_member(_may_have_other_minima(uncorrected, first.params)), search_starts, lambda: first
    )


def _get_inverse_cholesky(objective: Objective, params: Array) -> Array:
    objective.counter.add(objective.pass_size)
    return objective.factorize(to_square(objective.hessian(params)[1])).inverse_cholesky


def _compute_max_variance(block: Block, inverse_cholesky: Array) -> Array:
    return compute_logit_variances(block, inverse_cholesky).max(-1)


def _may_have_other_minima(objective: Objective, params: Array) -> PerMember:
    """The correction changes the log-likelihood by about 2 a parameter at most. If no point within
    that of the fit moves a logit by 0.5, the curvature there is too even for a second minimum.
    """
    inverse = _get_inverse_cholesky(objective, params)
    variance = objective.member_rows.reduce(_compute_max_variance, inverse, combine=maximum)
    return ~(4 * objective.n_params * variance < 0.25 * objective.total_weight)


def _score_rows(
    block: Block, family: Family, params: Array, inverse_cholesky: Array, count: PerMember
) -> tuple[Array, Array]:
    """Return about how far each row's basin lies below this one, and the size of a step to it."""
    logits = cost.compute_logits(block, family, params)
    variances = compute_logit_variances(block, inverse_cholesky)
    count = xp.asarray(count, logits.dtype)[..., None]
    gain = xp.log1p(block.weights * variances / 4) / 2
    # The quadratic model overstates the loss, so the gain counts twice.
    scores = 2 * gain - count * logits**2 / (2 * variances)
    return xp.where((abs(logits) > 2) & (scores > 0), scores, 0), logits / variances


def _compute_best_score(block: Block, *arguments: Family | Array) -> Array:
    return _score_rows(block, *arguments)[0].max(-1)  # type: ignore[arg-type]


def _sum_best_rows(block: Block, best: Array, *arguments: Family | Array) -> tuple[Array, Array]:
    scores, sizes = _score_rows(block, *arguments)  # type: ignore[arg-type]
    is_best = (scores > 0) & (scores >= best[..., None] * (1 - 1e-6))
    return block.X.rmatvec(xp.where(is_best, sizes, 0)), is_best.sum(-1).astype(best.dtype)


def _start_at_remote_row(objective: Objective, params: Array) -> tuple[Array, PerMember]:
    """Return the nearest point at which the most promising row's logit is 0, if there is one."""
    inverse, rows = _get_inverse_cholesky(objective, params), objective.member_rows
    arguments = objective.family, params, inverse, objective.total_weight
    best = rows.reduce(_compute_best_score, *arguments, combine=maximum)
    target, count = rows.reduce(_sum_best_rows, best, *arguments)
    step = xp.vecmat(xp.matvec(inverse, target / xp.maximum(count, 1)[..., None]), inverse)
    return params - step, best > 0
