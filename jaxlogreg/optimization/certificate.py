"""Certifying that a point is within `tol` of the optimum. docs/convergence.md has the argument."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxlogreg.backends.arrays import (
    Array,
    PerMember,
    dot,
    get_epsilon,
    negate,
    scale_members,
    set_entries,
    xp,
)
from jaxlogreg.backends.conjugate_gradient import conjugate_gradients
from jaxlogreg.backends.control_flow import cond, select
from jaxlogreg.data.base import Block, maximum
from jaxlogreg.models import cost
from jaxlogreg.models.families.base import Family
from jaxlogreg.optimization.factorization import HessianFactorization
from jaxlogreg.optimization.objective import Objective
from jaxlogreg.optimization.plan import thresholds
from jaxlogreg.optimization.plan.thresholds import MAX_LOGIT_CHANGE
from jaxlogreg.optimization.point import Point


class Certificate(NamedTuple):
    """J − J* ≤ `bound`, which is infinite where nothing could be shown.

    J − J* is about `gain`, to a relative `error`. `step` is a Newton step that is sure to gain
    that, or is zero.
    """

    bound: PerMember
    gain: PerMember
    error: PerMember
    step: Array
    is_singular: PerMember
    is_estimate: PerMember


def make_plain_certificate(point: Point, bound: PerMember, is_estimate: PerMember) -> Certificate:
    """Return one that comes with no Newton step."""
    never = xp.zeros_like(bound, bool)[()]
    return Certificate(
        bound, bound / 2, xp.ones_like(bound), 0 * point.params, never, never | is_estimate
    )


def is_within(gap: PerMember, point: Point, tol: PerMember) -> PerMember:
    """Return whether `gap` is at most `tol` times the optimum that it implies."""
    return (gap <= tol * (point.cost - gap)) | (gap <= -tol * point.cost)


def compute_logit_rounding(objective: Objective, params: Array) -> PerMember:
    """Return how far rounding the coefficients moves the logits.

    It matters when large terms cancel: the intercept against a column far from zero, or two
    nearly collinear columns against each other.
    """
    unit = get_epsilon(params) / objective.family.n_outputs
    return unit * dot(abs(params), objective.sensitivity)


def compute_min_tol(objective: Objective, point: Point) -> PerMember:
    """Return the smallest relative gap that this arithmetic can certify."""
    rounding = compute_logit_rounding(objective, point.params)
    return 4 * get_epsilon(point.params) + rounding * rounding / abs(8 * point.cost)


def estimate_penalty_bound(objective: Objective, point: Point) -> PerMember:
    """Return about the bound that the penalty alone gives, with no pass over the rows."""
    unpenalised = point.grad * objective.penalty.is_free
    bound = objective.penalty.bound_gap(point.params, point.grad - unpenalised, point.cost)
    return bound + dot(unpenalised, unpenalised)


def certify_convergence(
    objective: Objective,
    point: Point,
    from_solver: Callable[[], Certificate] | None,
    tol: PerMember,
    tol_factor: PerMember,
) -> Certificate:
    """Try the plan's kinds of certificate until a relative gap is within `tol_factor` × `tol`."""
    kinds, properties = objective.plan.certificates, objective.plan.properties
    certificate: Certificate | None = None

    def attempt(is_likely: PerMember, certify: Callable[[], Certificate]) -> Certificate:
        best = certificate or make_plain_certificate(point, np.inf + 0 * tol, np.False_)
        is_needed = negate(is_within(best.bound, point, tol_factor * tol)) & is_likely
        return cond(is_needed, lambda: select(is_needed, certify(), best), lambda: best)

    if point.factorization is not None:
        certificate = certify_with_hessian(objective, point, point.factorization)
    elif from_solver is not None and "solver" in kinds:
        certificate = from_solver()
    is_fresh = certificate is not None and (
        point.factorization is not None or objective.plan.renews_hessian
    )
    needs_hessian = "hessian" in kinds and not is_fresh
    if certificate is None and not objective.plan.has_hessian:
        certificate = _certify_with_penalty(objective, point)
    elif "penalty" in kinds and (properties.has_l1 or properties.has_l2):
        is_likely = is_within(estimate_penalty_bound(objective, point), point, tol)
        certificate = attempt(is_likely, lambda: _certify_with_penalty(objective, point))
    if needs_hessian or certificate is None:
        certificate = attempt(
            np.bool_(needs_hessian), lambda: _certify_with_new_hessian(objective, point)
        )
    if objective.family.is_logistic and objective.is_sum_over_rows:
        return certificate
    return certificate._replace(
        bound=2 * certificate.bound, is_estimate=certificate.is_estimate | True
    )


def _certify_with_new_hessian(objective: Objective, point: Point) -> Certificate:
    penalty = objective.penalty
    fixed_mask = None if penalty.is_smooth else penalty.get_fixed_mask(point.params, point.grad)
    point = objective.evaluate_with_hessian(point.params, fixed_mask)
    assert point.factorization is not None
    return certify_with_hessian(objective, point, point.factorization)


def certify_with_hessian(
    objective: Objective,
    point: Point,
    factorization: HessianFactorization,
    hessian_params: Array | None = None,
) -> Certificate:
    """Certify by the Newton step `point.step`, of which `factorization` gives the accuracy.

    With `hessian_params`, the Hessian is that of `objective.hessian_objective` at those parameters.
    """
    step, penalty = point.step, objective.penalty
    assert step is not None
    # Far enough along a separating direction, its gradient is lost in the other rows' rounding.
    rounding_error = factorization.step_rounding_error
    growth: PerMember
    if hessian_params is None:
        source, hessian_params, growth = objective, point.params, 1
        change, noise = source.compute_max_logit_change(
            point.params, xp.array([step, rounding_error])
        )
    else:
        source, drift = objective.hessian_objective, point.params - hessian_params
        changes = source.compute_max_logit_change(
            hessian_params, xp.vstack([rounding_error, step, drift])
        )
        noise, (change, drift) = changes[0], changes[1:].reshape(2, *step.shape[:-1])
        growth = xp.exp(drift)
    # Divided by this, the Hessian gives no row more curvature than it has now.
    curvature_ratio = source.multiplicity * growth
    change, decrement = curvature_ratio * (change + noise), point.decrement
    bound = curvature_ratio * decrement / (1 - change) * (0.5 + thresholds.MAX_INVERSE_ERROR)
    error = change + growth - 1
    is_safe = error < MAX_LOGIT_CHANGE
    if not penalty.is_smooth:
        # The step leaves the gradient of the fixed parameters unbalanced.
        product, is_balanced = source.hessian_product(hessian_params, step), factorization.free_mask
        if not penalty.is_piecewise_linear:
            # It also leaves the change in the term's own gradient, and may be inexact.
            is_balanced = is_balanced & penalty.is_free
            excess = xp.maximum(dot(step, product) - decrement, 0)
            bound += curvature_ratio * excess / (1 - change)
        residual = penalty.subgradient(point.params, point.smooth + product) * ~is_balanced
        bound += penalty.bound_gap(point.params, residual, point.cost)
        lower, upper = penalty.get_smooth_interval(point.params, point.grad)
        is_safe &= ((lower <= point.params + step) & (point.params + step <= upper)).all(-1)
    if source.multiplicity > 1:
        error, is_safe = (
            0 * error + 3 * math.sqrt(objective.n_params / source.n_rows),
            is_safe & False,
        )
    is_valid = factorization.is_reliable & (change < MAX_LOGIT_CHANGE)
    step, never = scale_members(is_valid & is_safe, step), is_valid & np.False_
    bound = select(is_valid, bound, np.inf + 0 * point.cost)
    return Certificate(
        bound, decrement / 2, error, step, never | negate(factorization.is_reliable), never
    )


def _certify_with_penalty(objective: Objective, point: Point) -> Certificate:
    source = _thin_for_intercepts(objective)
    first = _certify_free_step(objective, source, point)
    if source is objective or not objective.plan.properties.has_row_weights:
        return first
    # A sample may miss the few rows that have nearly all the weight.
    has_failed = negate(is_within(first.bound, point, objective.tol))
    return cond(has_failed, lambda: _certify_free_step(objective, objective, point), lambda: first)


def _certify_free_step(objective: Objective, source: Objective, point: Point) -> Certificate:
    """Return the gap that the penalty allows, after a Newton step in the unpenalised parameters.

    The step has the Hessian of the rows of `source`.
    """
    params, penalty = point.params, objective.penalty
    is_free = objective.exclude_absent(penalty.is_free)
    restricted, indices = source, np.arange(objective.n_params)
    columns = objective.free_columns
    if columns is not None and len(columns) < objective.width:
        restricted, indices = source.restrict_to_columns(columns, params)
    has_hessian = (
        columns is not None
        and len(columns) > 1
        and restricted.plan.properties.is_hessian_within_limit()
    )
    if has_hessian:
        own = restricted.with_hessian_refinement(math.inf).evaluate_with_hessian(
            params[..., indices]
        )
        assert own.factorization is not None
        step, is_solved = own.step, own.factorization.is_reliable
        steps = xp.stack([step, own.factorization.step_rounding_error])
        change = restricted.compute_max_logit_change(own.params, steps).sum(0)
    else:
        arguments = params[..., indices], point.grad[..., indices], is_free[indices]
        step, is_solved, change = _solve_by_products(restricted, *arguments)
    step = set_entries(xp.zeros_like(params), (..., indices), step)
    product = source.hessian_product(params, step)
    residual = penalty.subgradient(params, point.smooth + product)
    change, gain = source.multiplicity * change, source.multiplicity * abs(dot(step, product)) / 2
    bound = gain / (1 - change) + penalty.bound_gap(params, residual * ~penalty.is_free, point.cost)
    is_estimate = (is_free & (objective.param_columns > 0)).any() & (not has_hessian)
    if not has_hessian:
        by_distance = thresholds.MAX_INTERCEPT_DISTANCE * (abs(residual) * is_free).sum(-1)
        bound += select(is_estimate, gain, by_distance)
    bound = select(is_solved & (change < MAX_LOGIT_CHANGE), bound, np.inf + 0 * point.cost)
    return make_plain_certificate(point, bound, is_estimate)


def _thin_for_intercepts(objective: Objective) -> Objective:
    """The dual point may differ from the probabilities on any subset of the rows."""
    properties = objective.plan.properties
    n_rows = max(
        thresholds.INTERCEPT_ROWS_PER_CLASS * properties.n_classes, thresholds.MIN_INTERCEPT_ROWS
    )
    # A sample could miss the rows of a free column.
    is_suited = properties.is_dense and not (properties.has_free_columns or properties.has_l1)
    is_suited &= properties.can_sample
    stride = objective.n_rows // n_rows if is_suited else 1
    return objective.thin(stride) if stride > 1 else objective


def _sum_param_curvatures(block: Block, family: Family, params: Array) -> Array:
    return family.estimate_param_curvatures(cost.compute_logits(block, family, params), block)


def _solve_for_intercepts(
    objective: Objective,
    params: Array,
    matvec: Callable[[Array], Array],
    target: Array,
    mask: Array,
) -> Array:
    """Unless they are scaled, classes of very unequal weight take hundreds of products."""
    scale = xp.ones_like(target)
    if objective.family.n_outputs > 1:
        sums = objective.member_rows.reduce(_sum_param_curvatures, objective.family, params)
        relative = sums / (sums.max(-1, keepdims=True) + np.finfo(sums.dtype).tiny)
        scale = scale / xp.sqrt(relative + get_epsilon(target)).astype(target.dtype)
    result = conjugate_gradients(
        lambda step: scale * matvec(scale * step), scale * target, 1e-9, mask
    )
    return scale * result.solution


def _solve_by_products(
    objective: Objective, params: Array, grad: Array, free_mask: Array
) -> tuple[Array, PerMember, PerMember]:
    """Return the Newton step by conjugate gradients, whether it is valid, and its logit change."""
    # Left free, a redundant direction lets rounding send the step far along it.
    free_mask = free_mask & ~objective.family.get_redundant_mask(objective.width)
    matvec = objective.hessian_at(params)
    if objective.width == 1:
        step = _solve_for_intercepts(objective, params, matvec, -grad, free_mask)
    else:
        step = conjugate_gradients(matvec, -grad, 1e-6, free_mask).solution
    change = objective.compute_max_logit_change(params, step[None])[0]
    is_short = change < MAX_LOGIT_CHANGE
    if objective.width == 1 or not objective.family.is_logistic:
        return step, is_short, change

    def is_unseparated() -> PerMember:
        # The gradient along a separating direction is soon too small for the solve to notice. At
        # zero every row has a gradient towards its class, and separated rows have no curvature.
        target = objective.evaluate(0 * params + objective.family.get_origin(objective.width)).grad
        result = conjugate_gradients(matvec, target, 1e-9, free_mask)
        is_solved = result.squared_residual <= 1e-17 * dot(target, target)
        response = objective.compute_max_logit_change(params, result.solution[None])[0]
        return is_solved & (thresholds.SEPARATION_PERTURBATION * response < MAX_LOGIT_CHANGE)

    has_columns = (free_mask & (objective.param_columns > 0)).any()
    return step, cond(has_columns & is_short, is_unseparated, lambda: is_short), change


def _compute_margin_range(block: Block, family: Family, directions: Array) -> Array:
    """For each direction, return the largest loss and the largest gain of a row's margin."""
    ranges = []
    for deltas in cost.compute_logit_deltas(block, family, directions):
        margins = xp.where(block.weights > 0, family.compute_block_margins(deltas, block), np.inf)
        ranges.append(xp.stack([-margins.min(), xp.where(margins < np.inf, margins, 0).max()]))
    return xp.stack(ranges)


def is_separating(objective: Objective, point: Point, tolerance: float) -> PerMember:
    """Return whether the unpenalised parameters, or their Newton step, move rows towards their
    classes, and none away by more than `tolerance` of that.
    """
    objective.counter.add(objective.pass_size)
    directions = xp.stack([vector for vector in (point.params, point.step) if vector is not None])
    directions = objective.penalty.clip_to_free_directions(directions)
    arguments = objective.family, directions
    losses, gains = objective.rows.reduce(_compute_margin_range, *arguments, combine=maximum).T
    # One outlier can gain far more than the others, so the scale is an ordinary row's change.
    ordinary = xp.minimum(gains, abs(directions).max(-1))
    return ((gains > 0.5) & (losses <= tolerance * ordinary)).any()
