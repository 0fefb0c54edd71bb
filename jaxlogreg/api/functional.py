"""`cost`, `solve` and `covariance`, for JAX programs: pure, under jit, vmap and grad."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxlogreg.api.column_options import GroupLabels, number_labels
from jaxlogreg.api.options import (
    require_compatible_terms,
    require_family_support,
    resolve_intercept,
)
from jaxlogreg.api.traced.families import attach_groups, count_classes, read_family
from jaxlogreg.api.traced.inputs import (
    Arguments,
    Inputs,
    as_scalar,
    call_on_mesh,
    mask_invalid,
    read_inputs,
    require_column_order,
    to_traceable,
)
from jaxlogreg.api.traced.layout import StaticOptions, TracedLayout
from jaxlogreg.api.traced.solving import Solution, compute_solution
from jaxlogreg.backends.arrays import Array, is_traced
from jaxlogreg.backends.compilation import tracing_context
from jaxlogreg.data import placement
from jaxlogreg.inputs.validation import as_flag
from jaxlogreg.models.cost import compute_cost, compute_loss
from jaxlogreg.models.families.base import Family, Loss
from jaxlogreg.optimization.options import SolverOptions
from jaxlogreg.optimization.plan import thresholds
from jaxlogreg.optimization.problem import build_problem, check_hessian_size, describe_problem
from jaxlogreg.optimization.scaling import make_identity_scaling, standardize_block
from jaxlogreg.solvers.newton import Newton
from jaxlogreg.solvers.registry import get_solver_name, require_groups, require_l1, resolve_solver
from jaxlogreg.solvers.spec import SolverSpec, make_solver_spec


def cost(
    a: ArrayLike,
    X: ArrayLike,
    y: ArrayLike,
    l2: ArrayLike = 0.0,
    *,
    l1: ArrayLike | None = None,
    family: str | None = None,
    groups: ArrayLike | None = None,
    standardize: bool = False,
    penalty_factors: ArrayLike | None = None,
    l1_groups: GroupLabels | None = None,
    lower_bounds: ArrayLike | None = None,
    upper_bounds: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    loss: Loss | None = None,
) -> jax.Array:
    """J(a) = Σ wᵢ·loss(a₀ + xᵢ·a₁: + offsetᵢ, yᵢ) / Σ wᵢ + (l2/2)·‖a₁:‖² + l1·‖a₁:‖₁.

    `a` has the intercept first, X has no column of ones, and y lies in [0, 1]. If `a` has a row for
    each of K classes the model is softmax, and y holds class indices, or K proportions for each row
    of X. With `family` "ordinal" or "conditional", `a` is that family's `Fit.params`. The other
    options are `fit`'s.

    It works in the caller's dtypes. Bad values cannot raise under jit, so a y out of range, or a
    negative weight or penalty, makes the cost and its gradient NaN. Outside the bounds the cost is
    infinite.

    >>> import jaxlogreg as jlr
    >>> round(float(jlr.cost([0.0, 0.0], [[1.0], [2.0]], [0, 1])), 4)
    0.6931
    """
    a = to_traceable("a", a)
    static = _read_static(
        read_family(family, count_classes(a, X, family), loss), standardize=standardize
    )
    given = Arguments(
        X, y, weights, offset, l2, l1, penalty_factors, lower_bounds, upper_bounds
    ).to_traceable()
    given = attach_groups(given, static.family, groups, X, y)
    static = static._replace(l1_groups=_read_groups(l1_groups, X, given))
    return _call_compiled(_compute_cost, static, given, a)  # type: ignore[no-any-return]


def solve(
    X: ArrayLike,
    y: ArrayLike,
    l2: ArrayLike = 0.0,
    solver: object = "auto",
    *,
    l1: ArrayLike | None = None,
    n_classes: int | None = None,
    family: str | None = None,
    groups: ArrayLike | None = None,
    standardize: bool = False,
    penalty_factors: ArrayLike | None = None,
    l1_groups: GroupLabels | None = None,
    lower_bounds: ArrayLike | None = None,
    upper_bounds: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    intercept: bool = True,
    firth: bool = False,
    loss: Loss | None = None,
    tol: ArrayLike | None = None,
    max_iter: ArrayLike | None = None,
    init: ArrayLike | None = None,
    precondition: bool = True,
) -> Solution:
    """Minimise `cost`, in the dtype of X.

    y lies in [0, 1]. With `n_classes` it holds class indices, or proportions for each row of X, and
    `params` has a row for each class. Bad values never raise: they give NaN and
    `Status.INVALID_INPUT`. Separated or collinear data never reads as converged, and the first ends
    early with `Status.SEPARATED`. `tol` defaults to 1e-8 in float64 and 1e-5 in float32. With
    `firth`, weights are counts. `family="ordinal"` needs `n_classes`, and for "conditional", y and
    `groups` cannot be traced. The other options are `fit`'s.

    `params` and `cost` have derivatives, forward and reverse, with respect to X, y, `l2`, `l1`,
    `penalty_factors`, the bounds, `weights` and `offset`. They come from the implicit function
    theorem, so they keep nothing from the iterations, and mean something only where `converged` is
    true.

    >>> import jax, jaxlogreg as jlr
    >>> X, y, _ = jlr.datasets.two_bands()
    >>> bool(jax.grad(lambda l2: jlr.solve(X, y, l2).params[2])(0.01) < 0)
    True
    """
    solver, free_columns = resolve_solver(solver), _find_zeros(penalty_factors)
    given = Arguments(
        X, y, weights, offset, l2, l1, penalty_factors, lower_bounds, upper_bounds
    ).to_traceable()
    column_groups = _read_groups(l1_groups, X, given, firth)
    has_bounds = lower_bounds is not None or upper_bounds is not None
    if l1 is not None or has_bounds:
        require_l1(solver, "bounds" if l1 is None else "l1")
    if column_groups is not None:
        require_groups(solver, is_dense=True)
    if n_classes is None and np.ndim(given.y) == 2 and given.y.shape[1] > 1:
        n_classes = given.y.shape[1]
    static = _read_static(
        read_family(family, n_classes, loss),
        standardize=standardize,
        intercept=intercept,
        firth=firth,
        precondition=precondition,
    )._replace(free_columns=free_columns, l1_groups=column_groups)
    require_family_support(static.family, solver, firth)
    given = attach_groups(given, static.family, groups, X, y)
    if firth and (n_classes or loss):
        raise ValueError("firth=True is for the logistic loss of two classes")
    if firth and (l1 is not None or (not is_traced(l2) and np.any(l2))):
        raise ValueError("firth=True is a penalty of its own; use it or l2 or l1, not both")
    if has_bounds and n_classes and not family and l1 is None and not (is_traced(l2) or np.any(l2)):
        raise ValueError(
            "with n_classes, bounds apply to each class's coefficients and need l2 or l1"
        )
    solver_arguments = (
        make_solver_spec(solver).to_concrete(),
        tol,
        max_iter,
        to_traceable("init", init),
    )
    return _call_compiled(_compute_solution, static, given, *solver_arguments)  # type: ignore[no-any-return]


def covariance(
    a: ArrayLike,
    X: ArrayLike,
    y: ArrayLike,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    *,
    intercept: bool = True,
    family: str | None = None,
    groups: ArrayLike | None = None,
) -> jax.Array:
    """The inverse of the information at `a`. Its diagonal has the squares of the standard errors.

    The arguments are `cost`'s, and weights are counts. For K classes it is of `(a[1:] - a[0])`,
    flattened. It is NaN for bad values, and where the information is singular to within rounding.

    >>> import jax.numpy as jnp, jaxlogreg as jlr
    >>> X, y = [[0.0], [0.0], [1.0], [1.0]], [0, 1, 0, 1]
    >>> jnp.diag(jlr.covariance([0.0, 0.0], X, y)).round(3).tolist()
    [2.0, 4.0]
    """
    a = to_traceable("a", a)
    static = _read_static(
        read_family(family, count_classes(a, X, family), None), intercept=intercept
    )
    given = attach_groups(
        Arguments(X, y, weights, offset).to_traceable(), static.family, groups, X, y
    )
    return _call_compiled(_compute_covariance, static, given, a)  # type: ignore[no-any-return]


def _find_zeros(factors: ArrayLike | None) -> tuple[int, ...] | None:
    if is_traced(factors):
        return None
    return () if factors is None else tuple(np.flatnonzero(np.asarray(factors) == 0).tolist())


def _read_groups(
    labels: GroupLabels | None, X: ArrayLike, given: Arguments, firth: bool = False
) -> tuple[int, ...] | None:
    """Return the group of each column, which shapes the program and so cannot be traced."""
    has_bounds = given.lower_bounds is not None or given.upper_bounds is not None
    require_compatible_terms(given.l1 is not None, labels is not None, has_bounds, firth)
    if labels is None:
        return None
    if is_traced(labels):
        raise TypeError("l1_groups must be known when the function is traced; make it a constant")
    require_column_order("l1_groups", labels, X)
    n_columns = np.shape(given.X)[-1]
    if isinstance(labels, str) and labels != "classes":
        raise ValueError(f'l1_groups must be "classes" or a label for each column, not {labels!r}')
    groups = number_labels(range(n_columns) if isinstance(labels, str) else labels)
    if len(groups) != n_columns:
        raise ValueError(f"l1_groups has {len(groups)} labels, but X has {n_columns} columns")
    return tuple(groups.tolist())


def _read_static(family: Family, **flags: bool) -> StaticOptions:
    checked: dict[str, Any] = {name: as_flag(name, value) for name, value in flags.items()}
    checked["intercept"] = resolve_intercept(family, checked.get("intercept", True))
    return StaticOptions(family, on_accelerator=placement.is_accelerator(()), **checked)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _call_compiled[T](function: Callable[..., T], static: StaticOptions, *args: object) -> T:
    with tracing_context():
        return call_on_mesh(functools.partial(function, static), *args)


def _as_params(name: str, values: ArrayLike, inputs: Inputs, static: StaticOptions) -> jax.Array:
    """Return the coefficients that the public parameters `values` stand for."""
    family = static.family
    if np.shape(values) != (shape := family.get_public_columns(inputs.X.shape[1] + 1).shape):
        leading = "the thresholds and then " if family.shares_slopes else "the intercept and then "
        raise ValueError(
            f"{name} must have shape {shape}, {leading * (not family.has_groups)}a value for "
            "each column, "
            f"but X has shape {inputs.X.shape} and {name} has shape {np.shape(values)}"
        )
    return jnp.asarray(family.from_public(jnp.asarray(values).astype(inputs.X.dtype)))


def _compute_cost(static: StaticOptions, given: Arguments, a: ArrayLike) -> jax.Array:
    inputs, family = read_inputs(given, static.family, jnp.asarray(a)), static.family
    params = family.from_coefficients(_as_params("a", a, inputs, static))
    model, n_columns = static.make_model(inputs), inputs.X.shape[1]
    scaling = make_identity_scaling(n_columns, params.dtype)
    block = standardize_block(inputs.block, scaling, np.ones((), params.dtype))
    column_stds = TracedLayout(inputs, static.on_accelerator).compute_column_stds(model)
    penalty = model.make_penalty(n_columns, column_stds).take(
        family.get_param_columns(n_columns + 1)
    )
    return mask_invalid(
        compute_cost(compute_loss(block, family, params), penalty, params), inputs.is_valid
    )


def _compute_solution(
    static: StaticOptions,
    given: Arguments,
    solver_spec: SolverSpec,
    tol: ArrayLike | None,
    max_iter: ArrayLike | None,
    init: Array | None,
) -> Solution:
    inputs, solver = read_inputs(given, static.family), solver_spec.build_solver()
    dtype = inputs.X.dtype
    if static.firth:
        inputs = inputs._replace(is_valid=inputs.is_valid & (inputs.l2 == 0))
    if inputs.class_weights is not None:
        # Nothing would keep the thresholds around an absent class in order.
        inputs = inputs._replace(is_valid=inputs.is_valid & (inputs.class_weights > 0).all())
    tol = as_scalar("tol", (1e-8 if dtype == jnp.float64 else 1e-5) if tol is None else tol, dtype)
    if max_iter is not None:
        max_iter = jnp.minimum(as_scalar("max_iter", max_iter, dtype), thresholds.MAX_ITERATIONS)
    init = None if init is None else _as_params("init", init, inputs, static)
    options = SolverOptions(
        solver, get_solver_name(solver), tol, max_iter, init, static.precondition
    )
    return compute_solution(inputs, static, options)


def _compute_covariance(static: StaticOptions, given: Arguments, a: ArrayLike) -> jax.Array:
    inputs = read_inputs(given, static.family, jnp.asarray(a))
    options = SolverOptions(Newton(), "newton", init=_as_params("a", a, inputs, static))
    arguments = TracedLayout(inputs, static.on_accelerator), static.make_model(inputs), options
    check_hessian_size(
        describe_problem(*arguments), "covariance", "", thresholds.MAX_REQUIRED_HESSIAN_DIMENSION
    )
    problem = build_problem(*arguments)
    factorization = problem.objective.evaluate_with_hessian(problem.get_start()).factorization
    assert factorization is not None
    covariance_root = static.family.to_public(problem.to_original(factorization.inverse_cholesky))
    if covariance_root.ndim == 3:
        covariance_root = (covariance_root[:, 1:] - covariance_root[:, :1]).reshape(
            len(covariance_root), -1
        )
    return mask_invalid(
        covariance_root.T @ covariance_root / inputs.total_weight,
        inputs.is_valid & factorization.is_reliable,
    )
