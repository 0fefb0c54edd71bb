"""`build_problem`: from rows, a model and options to the plan, the scaling and the objective."""

import functools
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from jaxlogreg.backends.arrays import Array, Mask, PerMember, make_zeros, set_entries, xp
from jaxlogreg.backends.compilation import Static
from jaxlogreg.backends.fork_safety import require_unforked_runtime
from jaxlogreg.data.base import Rows, Source
from jaxlogreg.models import cost
from jaxlogreg.models.families.smoothing import smooth_labels
from jaxlogreg.models.penalties.base import Penalty
from jaxlogreg.optimization.firth import FirthObjective
from jaxlogreg.optimization.layouts import Layout, SourceLayout
from jaxlogreg.optimization.objective import Objective
from jaxlogreg.optimization.options import Model, SolverOptions, Workload
from jaxlogreg.optimization.plan import Plan, ProblemProperties, make_plan, thresholds
from jaxlogreg.optimization.scaling import (
    Scaling,
    compute_moments,
    make_identity_scaling,
    make_unit_variance_scaling,
)
from jaxlogreg.optimization.solver import get_traits

_ONE_FIT = Workload()
_ALL_COLUMNS, _INTERCEPT_ONLY = Static(None), Static((0,))


@dataclass(frozen=True)
class Problem:
    source: Source
    layout: Layout
    model: Model
    options: SolverOptions
    scaling: Scaling
    # Each column's standard deviation, if the penalty is on standardised columns.
    column_stds: Array | None
    objective: Objective
    # The rows that the solver reads, if those are not the ones that the checks read.
    solver_rows: Rows | None = None

    @property
    def plan(self) -> Plan:
        return self.objective.plan

    @property
    def penalty(self) -> Penalty:
        """For the intercept and each column, in the columns' own units."""
        return self.model.make_penalty(self.plan.properties.n_columns, self.column_stds)

    @property
    def coefficient_shape(self) -> tuple[int, ...]:
        return *self.model.family.logits_shape, len(self.scaling.factor)

    def to_original(self, params: Array) -> Array:
        return self.scaling.to_original(self.objective.family.to_coefficients(params))

    def from_original(self, coefficients: Array) -> Array:
        return self.objective.family.from_coefficients(self.scaling.from_original(coefficients))

    def to_original_gradient(self, grad: Array) -> Array:
        """Return it in the public parameters, and in the columns' own units."""
        family = self.objective.family
        spread = family.spread_public_gradients if family.shares_slopes else family.to_coefficients
        return family.backpropagate_public(self.scaling.grad_to_original(spread(grad)))

    def identify(self, coefficients: Array, baseline: int = 0) -> Array:
        """Fix the directions that the cost ignores, by the family's convention."""
        family = self.objective.family
        if not family.logits_shape:
            return coefficients
        return family.identify(coefficients, self.layout.freeze(self.penalty), baseline)

    def get_start(self) -> Array:
        """Return `init`, or for `auto` the intercept-only fit, or zero; moved within any bounds."""
        if self.options.init is not None:
            start = self.from_original(self.options.init)
        elif get_traits(self.options.solver).starts_at_null_model:
            start = self.get_null_start()
        else:
            zeros, family = xp.zeros_like(self.objective.sensitivity), self.objective.family
            start = (zeros + family.get_origin(self.objective.width)).astype(zeros.dtype)
        return self.objective.penalty.project(start)

    def get_null_start(self) -> Array:
        """Return parameters near the best model that has no columns."""
        family, factor = self.objective.family, self.scaling.factor
        start = make_zeros(factor, self.coefficient_shape)
        if self.model.intercept:
            class_weights, offset = self.layout.compute_null_model_inputs()
            start = set_entries(
                start, (..., 0), family.compute_null_intercepts(class_weights) - offset
            )
        return family.from_coefficients(start)

    def with_start(self, coefficients: Array, is_near: bool = False) -> "Problem":
        # On the JAX backend another kind of start would be another program.
        objective = replace(self.objective, starts_near=is_near and self.plan.backend == "numpy")
        return replace(self, options=self.options._replace(init=coefficients), objective=objective)

    def with_penalties(self, l2: PerMember, l1: PerMember) -> "Problem":
        """Return it with other strengths of the same kinds of penalty. Arrays make a batch."""
        return replace(self, model=self.model._replace(l2=l2, l1=l1))._rebuild_penalty()

    def with_member_weights(
        self, factors: Array, n_observations: PerMember, indices: Array | None = None
    ) -> "Problem":
        """Return a batch whose members multiply the rows' normalized weights by `factors`, or by
        `factors[indices]`.
        """
        objective = replace(
            self.objective,
            member_weights=factors,
            weight_indices=indices,
            total_weight=n_observations,
        )
        problem = replace(self, objective=objective)
        if self.column_stds is None:
            return problem
        # Each member has its own standard deviations, and so its own penalty.
        rows, scaling = self.layout.get_moment_rows(self.plan)
        stds = compute_moments(replace(objective, rows=rows).member_rows, scaling)[1]
        return replace(problem, column_stds=stds)._rebuild_penalty()

    def _rebuild_penalty(self) -> "Problem":
        penalty = _scale_penalty(self.penalty, self.scaling, self.objective.param_columns)
        return replace(self, objective=replace(self.objective, penalty=penalty))


def build_problem(
    source: Source | Layout,
    model: Model,
    options: SolverOptions,
    workload: Workload = _ONE_FIT,
    scaling: Scaling | None = None,
) -> Problem:
    """Every fit, refit and covariance starts here. Traced rows come as their own `Layout`.

    `scaling` replaces the variables that the plan would choose.
    """
    require_unforked_runtime()
    layout = SourceLayout(source, options.devices) if isinstance(source, Source) else source
    plan = _make_checked_plan(describe_problem(layout, model, options, workload), options)
    n_columns = plan.properties.n_columns
    default_scaling, column_stds = _choose_scaling(layout, model, plan)
    scaling = scaling or default_scaling
    is_absent: Mask | None = None
    if model.aliased or not model.intercept:
        is_absent = np.append(not model.intercept, np.isin(np.arange(n_columns), model.aliased))
        scaling = scaling.exclude(is_absent)

    amount = model.label_smoothing
    family = smooth_labels(model.family, amount) if amount else model.family
    family = family.remove_redundancy() if plan.removes_redundancy else family
    param_columns, arranged = family.get_param_columns(n_columns + 1), layout.arrange(scaling, plan)
    sensitivity = xp.concatenate([np.ones(1, scaling.factor.dtype), 1 + scaling.scaled_centres])
    objective = (FirthObjective if model.firth else Objective)(
        arranged.rows,
        family,
        _scale_penalty(model.make_penalty(n_columns, column_stds), scaling, param_columns),
        None if is_absent is None else is_absent[param_columns],
        options.tol,
        layout.count_observations(model.weights_are),
        sensitivity[param_columns],
        plan,
        plan.properties.n_rows,
        _find_unpenalised_columns(model),
        draw_sample=arranged.draw_sample,
        get_search_rows=arranged.get_search_rows,
    )
    if plan.has_fixed_gram:
        get_rows = arranged.get_search_rows or (lambda: arranged.rows)
        objective.get_gram = functools.cache(lambda: get_rows().reduce(cost.compute_weighted_gram))
    if isinstance(objective, FirthObjective):
        factors = scaling.factor if is_absent is None else scaling.factor[~is_absent]
        objective.log_volume = xp.log(factors).sum()
    source = cast(Source, source)
    return Problem(
        source, layout, model, options, scaling, column_stds, objective, arranged.solver_rows
    )


def describe_problem(
    source: Source | Layout, model: Model, options: SolverOptions, workload: Workload = _ONE_FIT
) -> ProblemProperties:
    layout = SourceLayout(source, options.devices) if isinstance(source, Source) else source
    traits = get_traits(options.solver)
    family = model.family
    # A sample would split groups, or could miss the class that keeps two thresholds apart.
    is_coupled = family.shares_slopes or family.has_groups
    settings: dict[str, object] = {
        # Logits that share their slopes cost what one logit does.
        "n_classes": 2 if family.shares_slopes else family.n_classes,
        "can_sample": not is_coupled,
        "has_l2": model.has_l2,
        "has_l1": model.has_l1,
        "has_bounds": model.has_bounds,
        "has_free_columns": model.has_free_columns,
        "firth": model.firth,
        "n_members": workload.n_members,
        "has_member_weights": workload.has_member_weights,
        "has_member_targets": workload.has_member_targets,
        "solver": options.solver_name,
        "solver_is_traced": workload.is_for_compiled_solver or not traits.runs_on_host,
        "solver_is_traceable": traits.is_traceable,
        "solver_needs_hessian": traits.needs_hessian,
        "solver_scales_itself": traits.is_second_order,
        "precondition": options.precondition,
    }
    properties = layout.describe(settings, workload.n_fits)
    if is_coupled and properties.row_cost.n_diagonal:
        # Their Hessians are square matrices, with no diagonal block to eliminate.
        return properties._replace(row_cost=properties.row_cost._replace(n_diagonal=0))
    return properties


def check_hessian_size(
    properties: ProblemProperties,
    what: str,
    advice: str,
    limit: int = thresholds.MAX_HESSIAN_DIMENSION,
) -> None:
    if properties.is_hessian_within_limit(limit):
        return
    actual, allowed = f"X has {properties.n_columns:,}", f"{limit:,} columns"
    if properties.n_classes > 2:
        actual += f" columns and y has {properties.n_classes:,} classes"
        allowed += f" times classes after the first, and {thresholds.MAX_HESSIAN_CLASSES} classes"
    raise ValueError(
        f"{what} forms an n × n matrix, so it takes at most {allowed}; {actual}. {advice}"
    )


def _make_checked_plan(properties: ProblemProperties, options: SolverOptions) -> Plan:
    """Raise if the solver, or Firth's correction, would need too large a matrix."""
    if (traits := get_traits(options.solver)).forms_matrix:
        # Only a Hessian is diagonal in a category's levels.
        row_cost = properties.row_cost
        row_cost = row_cost if traits.needs_hessian else row_cost._replace(n_diagonal=0)
        check_hessian_size(
            properties._replace(row_cost=row_cost),
            f"solver {properties.solver}",
            'Use "auto" or "lbfgs".',
            thresholds.MAX_REQUIRED_HESSIAN_DIMENSION,
        )
    if properties.firth:
        check_hessian_size(properties, "firth=True", "Use l2.")
    return make_plan(properties)


def _choose_scaling(layout: Layout, model: Model, plan: Plan) -> tuple[Scaling, Array | None]:
    """Return it, and the standard deviations by which the penalty is scaled."""
    properties, column_stds = plan.properties, None
    has_unit_variance = properties.precondition and plan.unit_variance
    if model.standardize or has_unit_variance:
        mean, std = compute_moments(*layout.get_moment_rows(plan))
        column_stds = std if model.standardize else None
    if has_unit_variance:
        ridge = model.make_penalty(properties.n_columns, column_stds).curvature[1:]
        is_centred = layout.find_dense_columns() & model.intercept
        scaling = make_unit_variance_scaling(mean, std, is_centred, ridge)
    elif properties.precondition:
        scaling = layout.estimate_scaling(model.intercept)
    else:
        scaling = make_identity_scaling(properties.n_columns, layout.dtype)
    scaling = layout.freeze(scaling)
    return scaling.round_factors() if model.has_bounds else scaling, column_stds


def _scale_penalty(penalty: Penalty, scaling: Scaling, param_columns: Array) -> Penalty:
    penalty = penalty.rescale(scaling.factor)
    return penalty if len(param_columns) == len(scaling.factor) else penalty.take(param_columns)


def _find_unpenalised_columns(model: Model) -> Static | None:
    if model.is_traced:
        return None
    if not model.is_penalised:
        return _ALL_COLUMNS
    if model.penalty_factors is None:
        return _INTERCEPT_ONLY
    return Static((0, *(1 + np.flatnonzero(model.penalty_factors == 0)).tolist()))
