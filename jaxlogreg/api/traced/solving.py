"""`solve`, once its options are checked: build the problem, run, and attach the derivatives."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient

from jaxlogreg.api.traced import row_space
from jaxlogreg.api.traced.implicit import (
    HessianInverse,
    Inverse,
    attach_derivatives,
    attach_implicit_derivatives,
)
from jaxlogreg.api.traced.inputs import Inputs, mask_invalid
from jaxlogreg.api.traced.layout import StaticOptions, TracedLayout
from jaxlogreg.backends.arrays import Array, get_epsilon
from jaxlogreg.backends.control_flow import cond, select
from jaxlogreg.optimization import driver
from jaxlogreg.optimization.certificate import is_separating
from jaxlogreg.optimization.driver import Limits, Run, Supervisor
from jaxlogreg.optimization.options import SolverOptions
from jaxlogreg.optimization.plan import thresholds
from jaxlogreg.optimization.problem import Problem, build_problem
from jaxlogreg.optimization.solver import get_traits
from jaxlogreg.optimization.status import Status
from jaxlogreg.solvers.auto import DEFAULT_OPTIONS
from jaxlogreg.solvers.multi_start import Minimum, find_lowest_minimum
from jaxlogreg.solvers.newton import Newton


class Solution(NamedTuple):
    """JAX arrays. `status` is the integer value of a `Status`."""

    params: jax.Array
    cost: jax.Array
    converged: jax.Array
    status: jax.Array
    n_iter: jax.Array


class _Optimum(NamedTuple):
    """`params` are in the variables of `problem`, whose objective has the inputs' derivatives."""

    problem: Problem
    params: Array
    inverse: Inverse
    run: Run


class _TracedSupervisor(Supervisor):
    """Pauses at growing intervals to test whether the classes are separated."""

    def advance(self, run: Run) -> Run:
        objective, plan = self.objective, self.objective.plan
        limits = Limits(self.max_iter, thresholds.PAUSE_ITERATIONS + run.n_iter // 16)
        run = driver.advance(self.solver, objective, run, limits)
        if not (objective.family.is_logistic and objective.is_sum_over_rows):
            return run
        # Tied rows have logit changes of 0 only up to rounding. An outlier also makes the other
        # rows' changes tiny, so ties are allowed only if the column scales ignore outliers.
        allows_ties = plan.properties.precondition and not plan.unit_variance
        tolerance = max(100 * get_epsilon(run.point.params), 1e-8) * allows_ties
        is_unfinished = (run.status != Status.CONVERGED) & (run.status != Status.TOL_UNREACHABLE)
        is_separated = cond(
            is_unfinished, lambda: is_separating(objective, run.point, tolerance), lambda: np.False_
        )
        return run._replace(status=select(is_separated, np.int32(Status.SEPARATED), run.status))


def compute_solution(inputs: Inputs, static: StaticOptions, options: SolverOptions) -> Solution:
    """`options.max_iter` may be None, for a number that suits the method."""
    route = _solve_in_row_space if row_space.is_applicable(inputs, static) else _solve_directly
    problem, optimum, inverse, run = route(inputs, static, options)
    objective, status = problem.objective, jnp.asarray(run.status)
    params = attach_implicit_derivatives(objective, stop_gradient(optimum), inverse)
    cost = attach_derivatives(stop_gradient(run.point.cost), objective.evaluate(params).cost)
    coefficients = problem.identify(problem.to_original(params))
    results = static.family.to_public(coefficients), objective.to_original_units(cost)
    coefficients, cost = (mask_invalid(value, status != Status.INVALID_INPUT) for value in results)
    return Solution(coefficients, cost, status == Status.CONVERGED, status, run.n_iter)


def _solve_directly(inputs: Inputs, static: StaticOptions, options: SolverOptions) -> _Optimum:
    layout, traits = TracedLayout(inputs, static.on_accelerator), get_traits(options.solver)
    problem, max_iter = build_problem(layout, static.make_model(inputs), options), options.max_iter
    assert problem.solver_rows is not None
    if max_iter is None:
        is_newton = traits.is_second_order and problem.plan.has_hessian
        max_iter = thresholds.TRACED_NEWTON_ITERATIONS if is_newton else traits.max_iter
    objective = stop_gradient(replace(problem.objective, rows=problem.solver_rows))
    supervisor = _TracedSupervisor(options.solver, objective, jnp.int32(max_iter))
    start = stop_gradient(mask_invalid(problem.get_start(), inputs.is_valid))
    run = driver.run_solver(supervisor, supervisor.start(start))
    if not objective.is_sum_over_rows:
        first = Minimum(*run.point[:2])
        is_converged = run.status == Status.CONVERGED
        params, cost = cond(
            is_converged, lambda: find_lowest_minimum(Newton(), objective, first), lambda: first
        )
        run = run._replace(point=run.point._replace(params=params, cost=cost))
    return _Optimum(problem, run.point.params, HessianInverse(objective, run.point.params), run)


def _solve_in_row_space(inputs: Inputs, static: StaticOptions, options: SolverOptions) -> _Optimum:
    scaling, space, reduced_inputs = row_space.reduce_columns(stop_gradient(inputs), static)
    if options.init is not None:
        options = options._replace(init=space.project(scaling.from_original(options.init)))
    reduced = _solve_directly(reduced_inputs, static._replace(standardize=False), options)
    family, reduced_scaling = reduced.problem.objective.family, reduced.problem.scaling
    outputs = reduced_scaling.to_original(reduced.params.reshape(family.n_outputs, -1))
    layout = TracedLayout(inputs, static.on_accelerator)
    model = static.make_model(inputs)._replace(family=family)
    problem = build_problem(
        layout, model, DEFAULT_OPTIONS._replace(tol=options.tol), scaling=scaling
    )
    inverse = row_space.RowSpaceInverse(space, reduced_scaling, reduced.inverse)
    return _Optimum(problem, space.embed(outputs).ravel(), inverse, reduced.run)
