"""The options that `fit` and its relatives share: the one list of them, and their checks."""

import difflib
import inspect
from collections.abc import Callable
from typing import Any, TypedDict

import numpy as np
from numpy.typing import ArrayLike

from jaxlogreg.api.column_options import (
    ColumnValues,
    GroupLabels,
    read_bounds,
    read_groups,
    read_penalty_factors,
)
from jaxlogreg.api.record import FitRecord
from jaxlogreg.api.warm_start import match_params
from jaxlogreg.data.base import Source
from jaxlogreg.data.distributed import DistributedSource, run_collectively
from jaxlogreg.data.memory import Table
from jaxlogreg.data.placement import find_devices
from jaxlogreg.diagnosis.bounds import require_identified_bounds
from jaxlogreg.inputs import validation
from jaxlogreg.inputs.class_weights import ClassWeight
from jaxlogreg.inputs.containers import Container
from jaxlogreg.inputs.reading import Data, read_source, read_table
from jaxlogreg.inputs.schema import Schema
from jaxlogreg.inputs.streams import is_large_map
from jaxlogreg.inputs.weights import require_weight_type
from jaxlogreg.matrices.dense import Dense
from jaxlogreg.models.families.base import Family, Loss
from jaxlogreg.models.families.registry import make_family
from jaxlogreg.models.families.smoothing import smooth_labels
from jaxlogreg.models.penalties.base import PenaltyType
from jaxlogreg.models.penalties.elastic_net import ElasticNet
from jaxlogreg.optimization.options import Model, SolverOptions
from jaxlogreg.optimization.plan.thresholds import MAX_ITERATIONS
from jaxlogreg.optimization.solver import Solver, get_traits
from jaxlogreg.solvers.registry import get_solver_name, require_groups, require_l1, resolve_solver


class Options(TypedDict, total=False):
    """`fit` describes them. Each function declares `l1` and `l2` itself, as their types differ."""

    family: str | Family | None
    groups: ArrayLike | str | None
    standardize: bool
    penalty_factors: ColumnValues | None
    l1_groups: GroupLabels | None
    lower_bounds: ColumnValues | None
    upper_bounds: ColumnValues | None
    penalty_type: PenaltyType
    weights: ArrayLike | None
    weights_are: str | None
    offset: ArrayLike | None
    intercept: bool
    class_weight: ClassWeight | None
    label_smoothing: float
    positive: object
    baseline: object
    missing: str
    unseen: str
    firth: bool
    loss: Loss | None
    solver: object
    tol: float
    max_iter: int | None
    init: ArrayLike | FitRecord | None
    precondition: bool
    device: object


_DEFAULTS: dict[str, Any] = dict.fromkeys(Options.__annotations__) | {
    "standardize": False,
    "penalty_type": ElasticNet,
    "intercept": True,
    "label_smoothing": 0.0,
    "missing": "error",
    "unseen": "error",
    "firth": False,
    "solver": "auto",
    "tol": 1e-8,
    "precondition": True,
}
_DATA_OPTIONS = frozenset(Data._fields) & _DEFAULTS.keys()
# Keywords that other libraries' fitting functions take, and their equivalents.
_KEYWORD_ADVICE = {
    "C": "For scikit-learn's C, pass l2=1 / (C * rows).",
    "sample_weight": "Pass weights=.",
    "data": "Pass the table as the second argument, after the formula.",
    "cov": "Pass it to summary or to a function of jlr.stats.",
    "clusters": "Pass it to summary or to a function of jlr.stats.",
    "strata": 'Pass survey strata to summary. Matched sets need family="conditional" and groups=.',
}


def list_options[F: Callable[..., object]](*omitted: str, **defaults: object) -> Callable[[F], F]:
    """Make a function's signature show each of its `**options`, for `help` and for completion."""

    def decorate(function: F) -> F:
        signature = inspect.signature(function)
        options = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
            for name, default in (_DEFAULTS | defaults).items()
            if name not in omitted
        ]
        parameters = [*list(signature.parameters.values())[:-1], *options]
        function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        return function

    return decorate


def make_data(
    function: Callable[..., object],
    X: Container,
    y: Container,
    options: Options,
    reserved: tuple[object, ...] = (),
) -> Data:
    """Return the arguments that determine the rows. Raise if `function` has no such option."""
    parameters = function.__signature__.parameters  # type: ignore[attr-defined]
    for name in options:
        if name not in parameters:
            matches = difflib.get_close_matches(name, parameters, 1)
            advice = _KEYWORD_ADVICE.get(name, f"Did you mean {matches[0]!r}?" if matches else "")
            message = f"{function.__name__}() got an unexpected keyword argument {name!r}"
            raise TypeError(f"{message}. {advice}" if advice else message)
    given: dict[str, Any] = {
        name: value for name, value in options.items() if name in _DATA_OPTIONS
    }
    return Data(X, y, reserved=reserved, **given)


def read_rows(data: Data, options: Options, distributed: bool = False) -> tuple[Source, Schema]:
    """A large memmap is streamed, unless the solver needs all the rows in memory."""
    if is_large_map(data.X) and not distributed:
        solver = resolve_solver(options.get("solver", "auto"))
        if not get_traits(solver).runs_on_host:
            return read_table(data)
    return read_source(data, distributed)


def read_options(
    X: Container, source: Source, schema: Schema, **options: object
) -> tuple[Model, SolverOptions]:
    """Check `l1`, `l2` and the `Options` against the rows."""
    given = _DEFAULTS | options
    if isinstance(source, DistributedSource):
        return run_collectively(lambda: _read(X, source, schema, given), _describe)
    return _read(X, source, schema, given)


def _describe(options: tuple[Model, SolverOptions]) -> dict[str, Any]:
    """Return the plain values, which all processes must have in common."""
    fields = options[0]._asdict() | options[1]._asdict()
    fields["solver"] = fields.pop("solver_name")
    return {
        name: np.array(value).tolist()
        for name, value in fields.items()
        if isinstance(value, int | float | str | np.ndarray)
    }


def _read(
    X: Container, source: Source, schema: Schema, given: dict[str, Any]
) -> tuple[Model, SolverOptions]:
    l2, l1, factors = given.get("l2", 0.0), given.get("l1", 0.0), given["penalty_factors"]
    init, solver, max_iter = given["init"], resolve_solver(given["solver"]), given["max_iter"]
    validation.require_untraced("fit", l2, l1, init, factors)
    formula = schema.encoding and schema.encoding.formula
    intercept = validation.as_flag("intercept", given["intercept"])
    if formula and formula.has_intercept and not intercept:
        raise ValueError('with a formula, leave the intercept out by "- 1" in it')
    intercept = formula.has_intercept if formula else intercept
    family = make_family(source.n_classes, validation.as_loss(given["loss"]), given["family"])
    intercept = resolve_intercept(family, intercept)
    if schema.n_columns == 0 and not intercept:
        raise ValueError("X has no columns and intercept=False, so there is nothing to fit")
    if isinstance(init, FitRecord):
        init = match_params(init, schema, family, intercept)
    if init is not None:
        shape = family.get_public_columns(source.shape[1] + 1).shape
        init = family.from_public(validation.as_params("init", init, shape))
        if family.shares_slopes and not (np.diff(init[:, 0]) < 0).all():
            raise ValueError("init begins with the thresholds, which must increase")
        if not intercept and init[..., 0].any():
            raise ValueError("init[0] is the intercept, so with intercept=False it must be 0")
    lower_bounds, upper_bounds = read_bounds(given["lower_bounds"], given["upper_bounds"], schema)
    model = Model(
        family,
        validation.as_number("l2", l2),
        validation.as_number("l1", l1),
        read_penalty_factors(factors, schema),
        validation.as_flag("standardize", given["standardize"]),
        intercept,
        validation.as_flag("firth", given["firth"]),
        validation.as_choice("weights_are", given["weights_are"], ("counts", "sampling", None)),
        penalty_type=given["penalty_type"],
        lower_bounds=lower_bounds,
        upper_bounds=upper_bounds,
        l1_groups=read_groups(given["l1_groups"], schema),
        label_smoothing=validation.as_number(
            "label_smoothing", given["label_smoothing"], at_most=1
        ),
    )
    if schema.class_factors is not None:
        if model.weights_are == "counts":
            raise ValueError(
                'with class_weight the weights are no counts; omit weights_are="counts"'
            )
        model = model._replace(weights_are="sampling")
    max_iter = get_traits(solver).max_iter if max_iter is None else max_iter
    options = SolverOptions(
        solver,
        get_solver_name(solver),
        validation.as_number("tol", given["tol"], positive=True),
        min(validation.as_count("max_iter", max_iter, least=0), MAX_ITERATIONS),
        init,
        validation.as_flag("precondition", given["precondition"]),
        find_devices(given["device"], X),
    )
    _require_compatible(model, solver, source, schema)
    if (schema.matrix_family or family.has_groups) and len(options.devices) > 1:
        what = 'family="conditional"' if family.has_groups else "a matrix y"
        raise ValueError(f"{what} is fitted on one device, not on {len(options.devices)}")
    return model, options


def params_shape(source: Source) -> tuple[int, ...]:
    return *make_family(source.n_classes).logits_shape, source.shape[1] + 1


def require_compatible_terms(
    has_l1: bool, has_groups: bool, has_bounds: bool, firth: bool = False
) -> None:
    if has_groups and not has_l1:
        raise ValueError("l1_groups only groups the l1 penalty, so it needs l1 above 0")
    if has_bounds and (has_groups or firth):
        option = "l1_groups" if has_groups else "firth=True"
        raise ValueError(f"lower_bounds and upper_bounds cannot be combined with {option}")


def _require_compatible_penalty(model: Model, solver: Solver, source: Source) -> None:
    has_groups = model.l1_groups is not None
    require_compatible_terms(model.l1 > 0, has_groups, model.has_bounds, model.firth)
    if model.penalty_type is not ElasticNet and (has_groups or model.has_bounds):
        raise ValueError("penalty_type cannot be combined with l1_groups or with bounds")
    if model.l1 > 0 or model.has_bounds:
        require_l1(solver, "l1" if model.l1 > 0 else "bounds")
    if has_groups:
        require_groups(solver, not isinstance(source, Table) or isinstance(source.X, Dense))


def resolve_intercept(family: Family, intercept: bool) -> bool:
    """Return whether the model has an intercept. Those of matched groups are not estimated."""
    if family.shares_slopes and not intercept:
        raise ValueError('the thresholds of family="ordinal" are its intercepts, so it needs them')
    return intercept and not family.has_groups


def require_family_support(family: Family, solver: Solver, firth: bool) -> None:
    if not (family.shares_slopes or family.has_groups):
        return
    if firth:
        raise ValueError(f'firth=True is not for family="{family.name}"; for separation, use l2')
    if get_traits(solver).needs_sum_over_rows:
        reason = "splits groups" if family.has_groups else "cannot keep the thresholds in order"
        raise ValueError(
            f"solver {get_solver_name(solver)} steps on a few rows or columns at a time, which "
            f'{reason}, so it does not take family="{family.name}". Use "auto" or "lbfgs".'
        )


def _require_compatible(model: Model, solver: Solver, source: Source, schema: Schema) -> None:
    if model.label_smoothing:
        smooth_labels(model.family, model.label_smoothing)
        if model.firth:
            raise ValueError("firth=True keeps the fit finite by itself; omit label_smoothing")
    require_family_support(model.family, solver, model.firth)
    if model.family.n_classes > 2 and model.firth:
        raise ValueError(f"firth=True is for two classes, and y has {source.n_classes}")
    _require_compatible_penalty(model, solver, source)
    require_identified_bounds(model, schema)
    if get_traits(solver).needs_memory and not isinstance(source, Table):
        raise ValueError(
            f"solver {type(solver).__name__} needs all the rows in one process's memory. "
            'Use "auto" or "lbfgs".'
        )
    if model.weights_are == "counts" and source.row_stats.n_fractional_weights:
        raise ValueError('weights_are="counts", but some weights are not whole numbers')
    if model.weights_are and not source.row_stats.n_weighted and schema.class_factors is None:
        raise ValueError(f'weights_are="{model.weights_are}", but there are no weights')
    if schema.labels.baseline_index and model.is_penalised:
        raise ValueError(
            "a penalised fit gives every class its own coefficients, so it has no baseline"
        )
    if model.firth:
        if get_traits(solver).needs_sum_over_rows:
            raise ValueError(
                f"Firth's penalty is not a sum over rows, so solver {type(solver).__name__} cannot "
                'take it. Use "auto".'
            )
        if not model.family.is_logistic:
            raise ValueError("firth=True removes bias for the logistic loss only; leave loss unset")
        if model.is_penalised:
            raise ValueError("firth=True is a penalty of its own; use it or l2 or l1, not both")
        require_weight_type(source.row_stats, model.weights_are, "Firth's correction")
