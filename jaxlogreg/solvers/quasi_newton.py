"""Newton's rate without Newton's cost: L-BFGS, preconditioned by a factored Hessian.

On tall data a sample gives the start and the Hessian, and each pass then gains two or three
digits. A batch shares one Hessian. A new one is formed when progress is too slow to do without.
"""

from typing import NamedTuple

from jaxlogreg.backends.arrays import Array, PerMember, any_member
from jaxlogreg.backends.control_flow import cond, select
from jaxlogreg.optimization.certificate import Certificate, certify_with_hessian
from jaxlogreg.optimization.driver import NO_SIGNAL, SEPARATED, SINGULAR, SLOW
from jaxlogreg.optimization.factorization import HessianFactorization
from jaxlogreg.optimization.objective import Objective
from jaxlogreg.optimization.plan.thresholds import LBFGS_MEMORY
from jaxlogreg.optimization.point import Point
from jaxlogreg.solvers import stale_hessian, subsample_warm_start
from jaxlogreg.solvers.lbfgs import History
from jaxlogreg.solvers.line_search import line_search
from jaxlogreg.solvers.newton import StretchedNewton
from jaxlogreg.solvers.stale_hessian import Progress


class _State(NamedTuple):
    factorization: HessianFactorization
    hessian_params: Array
    history: History
    direction: Array
    progress: Progress
    signal: Array


class QuasiNewton:
    """Its points have the Newton `step` that its Hessian gives."""

    def init(self, objective: Objective, params: Array) -> tuple[Point, _State]:
        if objective.plan.sample_rows:
            return _start_from_sample(objective, params)
        return _start_from_hessian(objective, params)

    def step(self, objective: Objective, point: Point, state: _State) -> tuple[Point, _State]:
        plan, solve = objective.plan, state.factorization.solve
        new = line_search(objective.evaluate, point.without_factorization(), state.direction)
        new = Point(new.params, new.cost, new.smooth, new.smooth, step=-solve(new.smooth))
        # A sample's Hessian has the right scale already, and one step says less about it.
        history = state.history.update(point, new, None if plan.sample_rows else solve)
        direction = history.compute_direction(new.grad, solve)
        progress = state.progress.add(new.decrement)
        state = state._replace(history=history, direction=direction, progress=progress)
        if not stale_hessian.can_renew_hessian(objective):
            return new, state
        is_stuck = (new.params == point.params).all(-1)
        is_slow = (
            is_stuck | stale_hessian.needs_new_hessian(objective, new, progress)
        ) & point.grad.any(-1)
        if plan.sample_rows:
            return new, state._replace(signal=SLOW * any_member(is_slow))
        member = stale_hessian.find_slowest_member(progress)
        return cond(
            is_slow,
            lambda: _start_from_hessian(objective, new.params, member),
            lambda: (new, state),
        )

    def estimate_gap(self, objective: Objective, point: Point, state: _State) -> PerMember:
        return stale_hessian.estimate_certified_gap(objective, point, state.progress)

    def certify(self, objective: Objective, point: Point, state: _State) -> Certificate:
        return certify_with_hessian(objective, point, state.factorization, state.hessian_params)

    def get_signal(self, objective: Objective, point: Point, state: _State) -> Array:
        return state.signal


def _make_state(
    point: Point, hessian_params: Array, direction: Array, signal: Array
) -> tuple[Point, _State]:
    assert point.factorization is not None
    history, progress = History.make_empty(point, LBFGS_MEMORY), Progress.start(point.decrement)
    state = _State(point.factorization, hessian_params, history, direction, progress, signal)
    return point._replace(factorization=None), state


def _start_from_hessian(
    objective: Objective, params: Array, member: Array | None = None
) -> tuple[Point, _State]:
    point, gram, hessian_params = objective.compute_shared_hessian(params, member)
    factorization = objective.factorize(gram)
    point = point.with_factorization(factorization)
    direction = StretchedNewton().compute_step(point)
    return _make_state(point, hessian_params, direction, SINGULAR * ~factorization.is_reliable)


def _start_from_sample(objective: Objective, params: Array) -> tuple[Point, _State]:
    """If the sample will not do, the point has only the parameters from which to start again."""
    fitted = subsample_warm_start.fit_sample(objective, params)
    guess, factorization = fitted.point, fitted.point.factorization
    assert factorization is not None
    is_separated = subsample_warm_start.is_separated(objective, guess, fitted.first_cost)
    is_usable = factorization.is_reliable & ~fitted.has_unsupported_columns & ~is_separated
    point = cond(is_usable, lambda: objective.evaluate(fitted.params), guess.without_factorization)
    point = point.with_factorization(factorization)
    noise = subsample_warm_start.estimate_sampling_noise(objective.hessian_objective)
    is_consistent = is_usable & (point.decrement <= 10 * noise * abs(point.cost))
    # An outlier that was not drawn can make a sample's optimum worse than the start.
    is_progress = (point.cost < 2 * fitted.first_cost) & (abs(fitted.params).max() < float("inf"))
    point = point._replace(params=select(is_consistent | is_progress, fitted.params, params))
    signal = select(is_consistent, NO_SIGNAL, select(factorization.is_reliable, SLOW, SINGULAR))
    signal = select(is_separated, SEPARATED, signal)
    assert point.step is not None
    return _make_state(point, guess.params, point.step, signal)
