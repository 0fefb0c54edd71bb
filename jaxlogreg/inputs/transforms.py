"""Formula transforms whose state (means, knots) is learned from the training rows and then kept.

Each state is learned here, from batches and with counts. formulaic applies it, but for `ns`.
"""

import copy
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxlogreg.backends.arrays import Vector
from jaxlogreg.imports import import_module, import_optional
from jaxlogreg.inputs import accumulators
from jaxlogreg.inputs.accumulators import MultiPass

# Numbers, arrays and dicts of them, under the keys that formulaic uses.
type State = dict[Any, Any]


@functools.cache
def get_formulaic_transforms() -> dict[str, Any]:
    return dict(import_optional("formulaic.transforms", "tables", "A formula").TRANSFORMS)


def _learn_scale(
    center: bool | ArrayLike = True, scale: bool | ArrayLike = True, ddof: float = 1
) -> MultiPass[State]:
    moments = accumulators.Moments()
    if center is True or scale is True:
        yield moments
    origin: Any = moments.mean if center is True else None if center is False else np.array(center)
    if scale is not True:
        return {
            "ddof": ddof,
            "center": origin,
            "scale": None if scale is False else np.array(scale),
        }
    bias = moments.mean - (0 if origin is None else origin)
    variance = (moments.squared_deviations + moments.count * bias**2) / (moments.count - ddof)
    return {"ddof": ddof, "center": origin, "scale": np.sqrt(variance)}


def _learn_center() -> MultiPass[State]:
    return _learn_scale(scale=False)


def _learn_standardize(
    center: bool | ArrayLike = True, rescale: bool | ArrayLike = True, ddof: float = 0
) -> MultiPass[State]:
    return _learn_scale(center, rescale, ddof)


def _learn_poly(degree: int = 1, raw: bool = False) -> MultiPass[State]:
    if raw:
        return {}
    yield (polynomials := accumulators.OrthogonalPolynomials(degree))
    if (distinct_count := polynomials.count_distinct_nodes()) <= degree:
        raise ValueError(f"degree={degree} needs more than {distinct_count} distinct values")
    alphas, squared_norms = polynomials.compute_recurrence()
    return {"alpha": dict(enumerate(alphas[:-1])), "norms2": dict(enumerate(squared_norms))}


def _learn_knots(
    df: int | None,
    min_df: int,
    knots: Sequence[float] | None,
    lower_bound: float | None,
    upper_bound: float | None,
) -> MultiPass[tuple[float, Vector, float]]:
    """Return the bounds and, between them, `knots` or `df - min_df` knots at quantiles."""
    if df is not None and knots is not None:
        raise ValueError("pass df or knots, not both")
    if df is not None and df < min_df:
        raise ValueError(f"df must be at least {min_df}, but is {df}")
    lower = -math.inf if lower_bound is None else float(lower_bound)
    upper = math.inf if upper_bound is None else float(upper_bound)
    quantiles = np.array([lower, upper])
    if df is not None or lower_bound is None or upper_bound is None:
        probabilities = np.linspace(0, 1, 2 if df is None else df - min_df + 2)
        quantiles = yield from accumulators.compute_quantiles(probabilities, (lower, upper))
    return (
        float(quantiles[0]) if lower_bound is None else lower,
        quantiles[1:-1] if knots is None else np.sort(np.array(knots, np.float64, ndmin=1)),
        float(quantiles[-1]) if upper_bound is None else upper,
    )


def _learn_bs(
    df: int | None = None,
    knots: Sequence[float] | None = None,
    degree: int = 3,
    include_intercept: bool = False,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
    extrapolation: str = "extend",
) -> MultiPass[State]:
    min_df = degree + include_intercept
    lower, inner, upper = yield from _learn_knots(df, min_df, knots, lower_bound, upper_bound)
    all_knots = np.pad([lower, *inner, upper], degree, mode="edge")
    return {"lower_bound": lower, "upper_bound": upper, "knots": all_knots}


def _learn_ns(
    df: int | None = None,
    knots: Sequence[float] | None = None,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
) -> MultiPass[State]:
    lower, inner, upper = yield from _learn_knots(df, 1, knots, lower_bound, upper_bound)
    is_inside = (inner > lower) & (inner < upper)
    if lower >= upper or not (is_inside.all() or (knots is None and is_inside.any())):
        raise ValueError(
            f"the knots {inner.tolist()} must lie strictly between {lower} and {upper}"
        )
    if not is_inside.all():
        # A quantile that ties with a bound moves an eighth of the way to the nearest inner knot.
        first, last = inner[is_inside][[0, -1]]
        inner[inner == lower] += (first - lower) / 8
        inner[inner == upper] -= (upper - last) / 8
    return {"knots": np.array([lower, *inner, upper])}


def _apply_ns(values: Vector, state: State) -> Vector:
    """Return R's natural spline basis: cubic B-splines that are linear from the bounds on."""
    knots = np.pad(state["knots"], 3, mode="edge")
    bounds = knots[[0, -1]]
    spline_type = import_module("scipy.interpolate").BSpline
    # The first B-spline is omitted, since the model has an intercept.
    coefficients = np.eye(len(knots) - 4)[:, 1:]
    # Adding 0.0 turns -0.0 into 0.0, whose sign would otherwise choose the Householder reflection.
    curvatures = spline_type(knots, coefficients, 3)(bounds, nu=2) + 0.0
    null_space = np.linalg.qr(curvatures.T, mode="complete").Q[:, 2:]
    basis = spline_type(knots, coefficients @ null_space, 3)
    clipped = np.clip(values, *bounds)
    slopes = basis(bounds, nu=1)[(values > bounds[1]).astype(np.intp)]
    return np.asarray(basis(clipped) + (values - clipped)[:, None] * slopes)


def _learn_cubic_spline(name: str, *args: object, **kwargs: object) -> MultiPass[State]:
    """Learn `cr` or `cc`, whose knots are quantiles of the distinct values."""
    capacity = 4 * accumulators.CAPACITY
    yield (histogram := accumulators.Histogram(capacity))
    if histogram.shift:
        raise ValueError(
            f"{name}() needs every distinct value in memory, and this stream has more than "
            f"{capacity:,}. Use ns() or bs(), or round the values."
        )
    values, transform = histogram.get_values(), get_formulaic_transforms()[name]
    # formulaic checks the arguments and fills in the state on a sample, since it is slow.
    state: State = {}
    transform(
        np.append(values[:: 1 + len(values) // 2048], values[-1]), *args, _state=state, **kwargs
    )
    if kwargs.get("knots", args[1] if len(args) > 1 else None) is None:
        inside = values[(values >= state["lower_bound"]) & (values <= state["upper_bound"])]
        state["knots"][1:-1] = np.quantile(inside, np.linspace(0, 1, len(state["knots"]))[1:-1])
    if any(isinstance(value, str) and value == "center" for value in (*args, *kwargs.values())):
        basis = transform(values, *args, _state=state | {"constraints": None}, **kwargs)
        counts = histogram.get_bins()[1]
        state["constraints"] = np.average(_stack_columns(basis), 0, counts, keepdims=True)
    return state


# Each takes the transform's arguments after the first.
STATE_LEARNERS: dict[str, Callable[..., MultiPass[State]]] = {
    "center": _learn_center,
    "scale": _learn_scale,
    "standardize": _learn_standardize,
    "poly": _learn_poly,
    "bs": _learn_bs,
    "ns": _learn_ns,
    "cr": functools.partial(_learn_cubic_spline, "cr"),
    "cc": functools.partial(_learn_cubic_spline, "cc"),
}


def apply_transform(
    name: str, state: State, values: ArrayLike, *args: object, **kwargs: object
) -> Vector:
    """Apply a transform with a learned state, giving one column or a matrix."""
    data: Any = np.asarray(values, np.float64)
    if name == "ns":
        return _apply_ns(data, state)
    if name == "bs":
        # As in R, a new row may lie beyond the range of the training rows.
        kwargs.setdefault("extrapolation", "extend")
    if state and all(isinstance(key, int) for key in state):
        # Format 2 has a separate state for each column of a spline that is transformed again.
        data = dict(zip(sorted(state), data.T, strict=True))
    used_state = copy.deepcopy(state)
    result = get_formulaic_transforms()[name](data, *args, _state=used_state, **kwargs)
    if used_state.keys() != state.keys():
        # formulaic has filled in the state from these rows, in place of the training rows.
        raise ValueError(f"the model lacks part of the state of {name}()")
    return _stack_columns(result)


def _stack_columns(result: Any) -> Vector:
    # formulaic wraps its results in a proxy, and returns a spline as a dict of columns.
    result = getattr(result, "__wrapped__", result)
    return np.array(list(result.values())).T if isinstance(result, dict) else np.asarray(result)
