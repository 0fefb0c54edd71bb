"""The line search that the built-in solvers share. In a batch each member has its own step size."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxlogreg.backends.arrays import Array, PerMember, dot, get_epsilon, negate, scale_members, xp
from jaxlogreg.backends.control_flow import cond, select, while_loop

# The constants of the weak Wolfe conditions.
_SUFFICIENT_DECREASE, _SUFFICIENT_FLATTENING = 1e-4, 0.9
_FIRST_TRIAL = np.int32(1)


class Evaluated(Protocol):
    """A `Point`, or another named tuple that has these of its fields."""

    @property
    def params(self) -> Array: ...
    @property
    def cost(self) -> PerMember: ...
    @property
    def grad(self) -> Array: ...


class _Trial(NamedTuple):
    size: PerMember
    cost: PerMember
    derivative: PerMember


class _Search(NamedTuple):
    best: Any
    short: _Trial
    long: _Trial
    size: PerMember
    n_trials: PerMember
    should_continue: PerMember


def line_search[P: Evaluated](
    evaluate: Callable[[Array], P],
    point: P,
    step: Array,
    noise: PerMember = None,
    max_trials: int = 40,
) -> P:
    """Return a point along `step` that meets the weak Wolfe conditions, trying all of it first.

    Failing that it gives the furthest point that lowered the cost, which may be `point` itself.
    Costs within a relative `noise` count as equal, and the directional derivative decides.
    """
    zero, derivative = 0 * point.cost, dot(point.grad, step)
    initial = _Trial(zero, point.cost, derivative)
    cost_noise = (get_epsilon(step) ** 0.5 if noise is None else noise) * abs(point.cost)

    def try_size(search: _Search) -> _Search:
        new = evaluate(point.params + scale_members(search.size, step))
        trial = _Trial(search.size, new.cost, dot(new.grad, step))
        is_lower = _is_decrease(initial, trial, cost_noise) & search.should_continue
        short, long = select(is_lower, (trial, search.long), (search.short, trial))
        is_done = is_lower & (trial.derivative >= _SUFFICIENT_FLATTENING * derivative)
        should_continue = search.should_continue & negate(is_done) & (search.n_trials < max_trials)

        def choose_size() -> PerMember:
            size = select(long.size < np.inf, _interpolate(short, long, cost_noise), 4 * short.size)
            return select(should_continue, size, search.size)

        size = cond(should_continue, choose_size, lambda: search.size)
        best = select(is_lower, new, search.best)
        return _Search(best, short, long, size, search.n_trials + 1, should_continue)

    descends = derivative < 0
    start = _Search(
        point,
        initial,
        _Trial(zero + np.inf, zero, zero),
        select(descends, zero + 1, zero),
        _FIRST_TRIAL,
        descends,
    )
    return while_loop(lambda search: search.should_continue, try_size, start).best  # type: ignore[no-any-return]


def _is_decrease(initial: _Trial, trial: _Trial, cost_noise: PerMember) -> PerMember:
    change = trial.cost - initial.cost
    by_cost = change <= _SUFFICIENT_DECREASE * trial.size * initial.derivative
    # Near the optimum a change in cost is lost in rounding, but the derivative is not.
    by_derivative = (change <= cost_noise) & (trial.derivative <= -initial.derivative / 2)
    return (abs(trial.derivative) < np.inf) & (by_cost | by_derivative)


def _interpolate(short: _Trial, long: _Trial, cost_noise: PerMember) -> PerMember:
    """Return the next size to try, between one that is too short and one that is too long."""
    width, derivative_delta = long.size - short.size, long.derivative - short.derivative
    # The secant is exact for a parabola. The tangents meet at the corner of a V, which is what
    # the cost looks like from afar, or where one outlier's loss begins.
    secant = -short.derivative / derivative_delta
    corner = (long.derivative - (long.cost - short.cost) / width) / derivative_delta
    # A change in cost that is lost in rounding gives no corner.
    corner = xp.where(abs(derivative_delta) * width > cost_noise, corner, secant)
    fraction = xp.minimum(xp.maximum(secant, 0.1), corner)
    fraction = xp.where((secant < 1e-3) & (corner > 0.1), corner, fraction)
    fraction = xp.where(xp.isfinite(fraction), xp.clip(fraction, 1e-6, 0.99), 1e-3)
    return short.size + fraction * width
