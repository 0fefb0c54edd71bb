"""A start, and a first Hessian, from a sample of the rows."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jaxlogreg.backends.arrays import Array, PerMember
from jaxlogreg.backends.control_flow import cond, select
from jaxlogreg.data.base import Block
from jaxlogreg.optimization.driver import Run, minimize
from jaxlogreg.optimization.objective import Objective
from jaxlogreg.optimization.plan import thresholds
from jaxlogreg.optimization.point import Point
from jaxlogreg.optimization.solver import Solver
from jaxlogreg.solvers.newton import StretchedNewton


class SampleFit(NamedTuple):
    # The last point that was evaluated on the sample, and the start for all the rows.
    point: Point
    params: Array
    first_cost: Array
    has_unsupported_columns: Array


def estimate_sampling_noise(sample: Objective) -> float:
    """Return about twice the decrement between a sample's optimum and the true one, over J."""
    return 4 * sample.n_params / sample.n_rows


def fit_to_sampling_error(solver: Solver, sample: Objective, params: Array) -> Run:
    """Stopping there also keeps a sample that happens to be separated from diverging."""
    loose = replace(
        sample, tol=estimate_sampling_noise(sample), plan=sample.plan._replace(polish=False)
    )
    return minimize(
        solver, loose, params, thresholds.MAX_SAMPLE_ITERATIONS * (not sample.starts_near)
    )


def is_separated(sample: Objective, point: Point, first_cost: Array) -> PerMember:
    is_possible = sample.plan.properties.has_free_columns and sample.family.is_logistic
    return (point.cost < thresholds.SEPARATED_COST_RATIO * first_cost) & is_possible


def _count_nonzeros(block: Block) -> Array:
    return block.X.apply(lambda x: 1.0 * (x != 0)).rmatvec(1.0 * block.ones)


def find_unsupported_params(sample: Objective) -> Array:
    """Return the mask of the parameters about which `sample` says too little."""
    is_unsupported = sample.rows.reduce(_count_nonzeros) < thresholds.MIN_COLUMN_SUPPORT
    return sample.exclude_absent(is_unsupported[sample.param_columns])


class _SampleState(NamedTuple):
    fixed_mask: Array
    first_cost: Array
    n_extra_steps: Array


@dataclass(frozen=True)
class _SampleNewton:
    """A rare column's coefficient can be far off at little cost, and its curvature with it. So a
    few more steps follow convergence, while they are long.
    """

    max_extra_steps: int
    # The caller's start, which may be better than the sample's optimum.
    origin: Array
    # The cost at `origin`, if an earlier stage has evaluated it.
    first_cost: Array | None
    # An earlier stage's mask of unsupported parameters. More rows can only support more.
    fixed_mask: Array | None
    traits = StretchedNewton.traits

    def init(self, sample: Objective, params: Array) -> tuple[Point, _SampleState]:
        fixed_mask = self.fixed_mask
        if fixed_mask is None or fixed_mask.any():
            fixed_mask = find_unsupported_params(sample)
        point = sample.evaluate_with_hessian(params, fixed_mask)
        first_cost = point.cost if self.first_cost is None else self.first_cost
        return point, _SampleState(fixed_mask, first_cost, np.int32(0))

    def step(
        self, sample: Objective, point: Point, state: _SampleState
    ) -> tuple[Point, _SampleState]:
        is_extra_step = point.decrement <= sample.tol * abs(point.cost)
        point = StretchedNewton().step(sample, point, state.fixed_mask)[0]
        return point, state._replace(n_extra_steps=state.n_extra_steps + is_extra_step)

    def estimate_gap(self, sample: Objective, point: Point, state: _SampleState) -> PerMember:
        step, decrement, short = point.step, point.decrement, thresholds.SHORT_SAMPLE_STEP
        assert step is not None
        may_continue = (state.n_extra_steps < self.max_extra_steps) & (abs(step).max() > short)
        may_continue &= (point.params != self.origin).any()
        is_long = cond(
            may_continue & (decrement <= sample.tol * abs(point.cost)),
            lambda: sample.compute_max_logit_change(point.params, step[None])[0] > short,
            lambda: np.False_,
        )
        gap = select(is_long, np.inf + 0 * decrement, decrement)
        return select(is_separated(sample, point, state.first_cost), 0 * decrement, gap)


def fit_sample(objective: Objective, params: Array) -> SampleFit:
    """Fit the plan's sample, after a smaller one if that is large enough to be informative."""
    sample, start = objective.hessian_objective, params
    stages = [(sample, thresholds.MAX_EXTRA_SAMPLE_STEPS)]
    if objective.plan.thins_sample and not objective.starts_near:
        stages.insert(0, (sample.thin(thresholds.SAMPLE_THINNING), 0))
    first_cost = fixed_mask = None
    for stage, max_extra_steps in stages:
        run = fit_to_sampling_error(
            _SampleNewton(max_extra_steps, params, first_cost, fixed_mask), stage, start
        )
        fixed_mask, first_cost, _ = run.state
        # The last step is as accurate as the sample, and needs no evaluation there. A start with
        # which the sample finds no fault may be better still.
        is_unmoved = (run.point.params == params).all()
        start = select(is_unmoved, params, run.point.params + run.point.step)
    return SampleFit(run.point, start, run.state.first_cost, run.state.fixed_mask.any())
