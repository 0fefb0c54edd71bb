"""Proximal Newton: the solver for costs with a non-smooth term."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from jaxlogreg.backends.arrays import Array, PerMember, any_member, dot, scale_members, xp
from jaxlogreg.backends.conjugate_gradient import conjugate_gradients
from jaxlogreg.backends.control_flow import cond, select
from jaxlogreg.backends.linalg import set_diagonal
from jaxlogreg.backends.subset_solvers import SubsetSolver, SweptSolver, make_subset_solver
from jaxlogreg.matrices.base import Gram, to_square
from jaxlogreg.matrices.dense import flatten_stack
from jaxlogreg.optimization.certificate import (
    Certificate,
    certify_with_hessian,
    estimate_penalty_bound,
)
from jaxlogreg.optimization.driver import NO_SIGNAL, SLOW
from jaxlogreg.optimization.factorization import (
    HessianFactorization,
    factorize,
    factorize_independent,
)
from jaxlogreg.optimization.objective import Objective
from jaxlogreg.optimization.plan import thresholds
from jaxlogreg.optimization.point import Point
from jaxlogreg.optimization.solver import Traits
from jaxlogreg.solvers import stale_hessian, subsample_warm_start
from jaxlogreg.solvers.anderson import AndersonHistory
from jaxlogreg.solvers.group_subproblem import GroupModel, minimize_group_model
from jaxlogreg.solvers.l1_subproblem import QuadraticModel, minimize_model
from jaxlogreg.solvers.line_search import Evaluated, line_search
from jaxlogreg.solvers.newton_cg import compute_forcing_term
from jaxlogreg.solvers.stale_hessian import Progress

_TRAITS = Traits(
    500, max_stalled_iterations=2, takes_l1=True, runs_on_host=True, is_second_order=True
)


class _Hessian(NamedTuple):
    """Of all but the non-smooth term. In a batch it has the weakest ridge of any member."""

    matrix: Array
    # In float32, if the matrix is no more accurate than that.
    product_matrix: Array
    params: Array
    # The subset solver's matrix has a unit diagonal: its unknowns are the parameters over `scale`.
    scale: Array
    # None if the penalty has curvature of its own, which changes in every solve.
    solver: SubsetSolver | None

    def multiply(self, vector: Array) -> Array:
        matrix = self.product_matrix
        product = xp.asarray(flatten_stack(vector), matrix.dtype) @ matrix
        return xp.asarray(product.reshape(vector.shape), vector.dtype)


class _State(NamedTuple):
    hessian: _Hessian
    # The model's minimum, or an extrapolation from the last few.
    target: Array
    history: AndersonHistory | None
    progress: Progress
    signal: Array


class _PointWithHessian(NamedTuple):
    params: Array
    cost: PerMember
    grad: Array
    smooth: Array
    matrix: Array


@dataclass(frozen=True)
class HessianProximalNewton:
    """Each step minimises a quadratic model of the loss plus the exact non-smooth term."""

    traits: ClassVar = _TRAITS

    def init(self, objective: Objective, params: Array) -> tuple[Point, _State]:
        if objective.plan.sample_rows:
            return self._start_from_sample(objective, params)
        return _start_from_hessian(objective, params)

    def _start_from_sample(self, objective: Objective, params: Array) -> tuple[Point, _State]:
        sample = objective.hessian_objective
        run = subsample_warm_start.fit_to_sampling_error(self, sample, params)
        is_supported = ~subsample_warm_start.find_unsupported_params(sample).any()
        point = cond(is_supported, lambda: objective.evaluate(run.point.params), lambda: run.point)
        state = _make_state(objective, point, run.state.hessian)
        point = point._replace(params=select(is_supported, point.params, params))
        return point, state._replace(signal=SLOW * ~is_supported)

    def step(self, objective: Objective, point: Point, state: _State) -> tuple[Point, _State]:
        if objective.plan.renews_hessian:
            return _take_newton_step(objective, point, state)
        new = _search_towards(objective, objective.evaluate, point, state.target)
        new = new._replace(grad=objective.penalty.subgradient(new.params, new.smooth))
        state = _update_target(objective, new, state, (new.params == point.params).all(-1))
        if not stale_hessian.can_renew_hessian(objective):
            return new, state
        is_slow = stale_hessian.needs_new_hessian(objective, new, state.progress)
        is_slow &= point.grad.any(-1)
        if objective.plan.sample_rows:
            return new, state._replace(signal=SLOW * any_member(is_slow))
        member = stale_hessian.find_slowest_member(state.progress)
        return cond(
            is_slow,
            lambda: _start_from_hessian(objective, new.params, member),
            lambda: (new, state),
        )

    def estimate_gap(self, objective: Objective, point: Point, state: _State) -> PerMember:
        return stale_hessian.estimate_certified_gap(objective, point, state.progress)

    def certify(self, objective: Objective, point: Point, state: _State) -> Certificate:
        """A lasso may split a coefficient among duplicate columns. The step that balances the
        independent ones balances those too, and the certificate checks that it does.
        """
        penalty, hessian = objective.penalty, state.hessian
        if not penalty.is_piecewise_linear:
            return _certify_by_model_minimum(objective, point, state)
        rounding, is_batch = objective.hessian_objective.rounding, objective.plan.is_batch
        free_mask = objective.exclude_absent(~penalty.get_fixed_mask(point.params, point.grad))
        factorization = _bound_member_errors(hessian, free_mask, rounding) if is_batch else None
        if factorization is None:
            # The inverse on all members' parameters bounds the error of each member's.
            union = free_mask.reshape(-1, objective.n_params).any(0)
            factorization = factorize_independent(hessian.matrix, union, penalty.is_free, rounding)
            factorization = factorization._replace(error=(1 + is_batch) * factorization.error)
        free_mask = free_mask & factorization.free_mask
        grad = point.grad
        step = -(_solve(hessian, grad, free_mask) if is_batch else factorization.solve(grad))
        factorization = factorization._replace(free_mask=free_mask)
        return certify_with_hessian(
            objective, point._replace(step=step), factorization, hessian.params
        )

    def get_signal(self, objective: Objective, point: Point, state: _State) -> Array:
        return state.signal


def _bound_member_errors(
    hessian: _Hessian, masks: Array, rounding: float
) -> HessianFactorization | None:
    """Return the errors of a solve in each member's mask, with no factor; or None if they are
    too large. The union of the masks can be singular where no member's mask is.
    """
    solver, matrix = hessian.solver, hessian.matrix
    if isinstance(solver, SweptSolver):
        errors = solver.estimate_errors(np.asarray(masks), thresholds.MAX_INVERSE_ERROR)
        step_error = solver.step_rounding_error * hessian.scale
        is_useful = (errors < thresholds.MAX_INVERSE_ERROR).any()
    else:
        stacked = factorize(
            xp.broadcast_to(matrix, (len(masks), *matrix.shape)), 0 * matrix[0], ~masks, rounding
        )
        errors, step_error = 2 * stacked.error, stacked.step_rounding_error.sum(0)
        is_useful = (errors < thresholds.MAX_INVERSE_ERROR).all()
    return HessianFactorization(matrix[:0], masks, errors, step_error) if is_useful else None


def _certify_by_model_minimum(objective: Objective, point: Point, state: _State) -> Certificate:
    """The gradient at the model's minimum is dual feasible, even where the Hessian is singular.

    The certificate measures what an inexact minimum leaves in the penalised parameters. The others
    must be balanced exactly, so only they need a factorization.
    """
    penalty, hessian = objective.penalty, state.hessian
    model = _make_group_model(objective, hessian)
    smooth = point.smooth + model.matvec(state.target - point.params)
    remaining_gap = estimate_penalty_bound(
        objective, Point(state.target, point.cost, penalty.subgradient(state.target, smooth))
    )
    allowed_gap = thresholds.SUBPROBLEM_GAP_FRACTION * objective.tol * abs(point.cost)
    accuracy = allowed_gap / xp.maximum(remaining_gap, allowed_gap)
    end, smooth = minimize_group_model(model, penalty, state.target, smooth, accuracy)
    is_free, rounding = penalty.is_free, objective.hessian_objective.rounding
    free_mask = objective.exclude_absent(is_free)
    factorization = factorize_independent(hessian.matrix, free_mask, is_free, rounding)
    point = point._replace(step=end - point.params - factorization.solve(smooth))
    return certify_with_hessian(objective, point, factorization, hessian.params)


def _search_towards[P: Evaluated](
    objective: Objective, evaluate: Callable[[Array], P], point: P, target: Array
) -> P:
    """Search the line through `target`, projected into the penalty's domain."""
    step = target - point.params
    rounded = point.params + step

    def evaluate_projection(params: Array) -> P:
        # A full step must end exactly on the kinks that `target` is on.
        return evaluate(objective.penalty.project(xp.where(params == rounded, target, params)))

    return line_search(evaluate_projection, point, step)


def _take_newton_step(objective: Objective, point: Point, state: _State) -> tuple[Point, _State]:
    """The first trial is nearly always accepted, so each trial forms its Hessian."""

    def evaluate(params: Array) -> _PointWithHessian:
        trial, gram = objective.hessian(params)
        return _PointWithHessian(*trial[:4], _add_ridge(objective, gram))

    start = _PointWithHessian(*point[:4], state.hessian.matrix)
    end = _search_towards(objective, evaluate, start, state.target)
    new = Point(*end[:4])
    return new, _make_state(objective, new, _make_hessian(objective, end.matrix, new.params))


def _add_ridge(objective: Objective, gram: Gram) -> Array:
    ridge = objective.penalty.curvature.reshape(-1, objective.n_params).min(0)
    matrix = xp.array(to_square(gram))
    return set_diagonal(matrix, matrix.diagonal() + ridge)


def _start_from_hessian(
    objective: Objective, params: Array, member: Array | None = None
) -> tuple[Point, _State]:
    point, gram, hessian_params = objective.compute_shared_hessian(params, member)
    hessian = _make_hessian(objective, _add_ridge(objective, gram), hessian_params)
    return point, _make_state(objective, point, hessian)


def _get_jitter(objective: Objective) -> float:
    """With this on the diagonal, duplicate columns get a long step, which takes one to a kink."""
    rounding = objective.rounding
    return max(rounding, 1e-10) if objective.plan.is_batch else max(10 * rounding, 1e-13)


def _make_group_model(objective: Objective, hessian: _Hessian) -> GroupModel:
    ridges, matrix = objective.penalty.curvature, hessian.matrix
    ridge = ridges - ridges.reshape(-1, objective.n_params).min(0)
    return GroupModel(
        lambda vector: hessian.multiply(vector) + ridge * vector,
        hessian.scale**-2 + ridge,
        matrix,
        ridge,
        _get_jitter(objective),
    )


def _make_hessian(objective: Objective, matrix: Array, params: Array) -> _Hessian:
    is_batch, diagonal = objective.plan.is_batch, matrix.diagonal()
    scale = 1 / xp.sqrt(xp.where(diagonal > 0, diagonal, 1))
    is_float32, penalty = objective.plan.float32_hessians, objective.penalty
    product_matrix = matrix.astype(np.float32) if is_float32 else matrix
    if not penalty.is_piecewise_linear:
        return _Hessian(matrix, product_matrix, params, scale, None)
    jitter = _get_jitter(objective)
    factors = scale.astype(product_matrix.dtype)
    balanced = product_matrix * factors
    balanced *= factors[:, None]
    balanced = set_diagonal(balanced, 1 + jitter + 0 * scale)
    is_fixed = penalty.get_fixed_mask(params, 0 * params).reshape(-1, len(params)).all(0)
    base_mask = objective.exclude_absent(~is_fixed)
    return _Hessian(
        matrix,
        product_matrix,
        params,
        scale,
        make_subset_solver(balanced, base_mask, jitter, is_batch),
    )


def _solve(hessian: _Hessian, target: Array, mask: Array) -> Array:
    assert hessian.solver is not None
    return hessian.solver.solve(target * hessian.scale, mask) * hessian.scale


def _minimize_model(
    objective: Objective, point: Point, hessian: _Hessian, is_skipped: PerMember = np.False_
) -> tuple[Array, Array]:
    """Return the model's minimum, and the Hessian times the step to it."""
    is_exact = objective.plan.polish or objective.plan.renews_hessian
    accuracy = thresholds.SUBPROBLEM_ACCURACY if is_exact else thresholds.STALE_SUBPROBLEM_ACCURACY
    accuracy = select(is_skipped, 0 * point.cost + 1, 0 * point.cost + accuracy)
    arguments = objective.penalty, point.params, point.smooth, accuracy
    if objective.penalty.is_piecewise_linear:
        model = QuadraticModel(
            hessian.multiply,
            lambda target, mask: _solve(hessian, target, objective.exclude_absent(mask)),
            max_rank=objective.n_rows * objective.family.n_outputs,
        )
        end, smooth = minimize_model(model, *arguments)
    else:
        end, smooth = minimize_group_model(_make_group_model(objective, hessian), *arguments)
    return end, smooth - point.smooth


def _make_state(objective: Objective, point: Point, hessian: _Hessian) -> _State:
    target, hessian_step = _minimize_model(objective, point, hessian)
    step, history = target - point.params, None
    if not objective.plan.renews_hessian:
        history = AndersonHistory.make_empty(target).add(target, step, hessian_step)
    return _State(hessian, target, history, Progress.start(abs(dot(step, hessian_step))), NO_SIGNAL)


def _update_target(
    objective: Objective, point: Point, state: _State, is_stalled: PerMember
) -> _State:
    assert state.history is not None
    # A member that has not moved, as one that has converged does not, has the same minimum.
    latest, new = (
        state.history.get_latest(),
        _minimize_model(objective, point, state.hessian, is_stalled),
    )
    minimum, hessian_step = select(is_stalled, (latest[0], latest[2]), new)
    step = minimum - point.params
    history = state.history.add(minimum, step, hessian_step)
    # The extrapolation keeps the minimum's kinks, and must descend about as steeply.
    lower, upper = objective.penalty.get_interval(minimum, 0 * minimum)
    extrapolated = xp.minimum(xp.maximum(history.extrapolate(), lower), upper)
    is_descent = dot(point.grad, extrapolated - point.params) < dot(point.grad, step) / 4
    target = select(is_descent & ~is_stalled, extrapolated, minimum)
    progress = state.progress.add(abs(dot(step, hessian_step)))
    return state._replace(target=target, history=history, progress=progress)


@dataclass(frozen=True)
class MatrixFreeProximalNewton:
    """The same with Hessian-vector products. Its state is the first squared gradient norm."""

    traits: ClassVar = _TRAITS

    def init(self, objective: Objective, params: Array) -> tuple[Point, PerMember]:
        point = objective.evaluate(params)
        return point, dot(point.grad, point.grad)

    def step(self, objective: Objective, point: Point, state: PerMember) -> tuple[Point, PerMember]:
        penalty, matvec = objective.penalty, objective.hessian_at(point.params)
        accuracy = compute_forcing_term(point, state, 1e-2)

        def solve(target: Array, mask: Array) -> Array:
            mask = objective.exclude_absent(mask)
            limit = thresholds.MAX_SUBPROBLEM_PRODUCTS
            return conjugate_gradients(
                matvec, target, xp.maximum(accuracy, 0.1), mask, limit
            ).solution

        arguments = penalty, point.params, point.smooth, accuracy
        if penalty.is_piecewise_linear:
            model = QuadraticModel(matvec, solve, 0, thresholds.MAX_INEXACT_SOLVES)
            end = minimize_model(model, *arguments)[0]
        else:
            diagonal = _estimate_diagonal(matvec, point.grad)
            end = minimize_group_model(GroupModel(matvec, diagonal), *arguments)[0]
        return _search_towards(objective, objective.evaluate, point, end), state

    def estimate_gap(self, objective: Objective, point: Point, state: PerMember) -> PerMember:
        return estimate_penalty_bound(objective, point)


def _estimate_diagonal(matvec: Callable[[Array], Array], direction: Array) -> Array:
    """Return the curvature along `direction` for every parameter; the columns are of one size."""
    curvature = dot(direction, matvec(direction)) / dot(direction, direction)
    return scale_members(xp.where(curvature > 0, curvature, 1), xp.ones_like(direction))
