"""Average probabilities and average marginal effects, overall or within subgroups."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import ClassVar, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxlogreg.api.result import Fit
from jaxlogreg.backends.arrays import Vector
from jaxlogreg.backends.threads import host_compute_context
from jaxlogreg.inputs.clustering import RowLabels
from jaxlogreg.inputs.columns import Level
from jaxlogreg.inputs.containers import Container
from jaxlogreg.inputs.validation import as_choice
from jaxlogreg.stats.averages import Averager, Averages
from jaxlogreg.stats.covariance import CovarianceKind, ErrorOptions, FittedData, build_covariance
from jaxlogreg.stats.delta import apply_delta_method
from jaxlogreg.stats.distributions import compute_critical_value
from jaxlogreg.stats.estimates import Errors, Estimates, Layout
from jaxlogreg.stats.information import Covariance
from jaxlogreg.stats.likelihood import MAX_LISTED_LEVELS
from jaxlogreg.stats.parameters import (
    describe_probability,
    get_class_shape,
    get_coefficient_matrix,
    get_reported_classes,
    to_parameter_gradients,
)
from jaxlogreg.stats.subgroups import Subgroups, read_subgroups
from jaxlogreg.stats.variables import Scenario, Variables, require_variables

type Scale = Literal["difference", "ratio", "odds_ratio"]

_HEADINGS: dict[Scale, str] = {
    "difference": "Average marginal effects on",
    "ratio": "Marginal risk ratios of",
    "odds_ratio": "Marginal odds ratios of",
}


@dataclass(frozen=True, eq=False, repr=False)
class MarginalEffects(Estimates):
    """An entry for each numeric variable and each level but the baseline, in each subgroup."""

    # The name that a coefficient of that variable or level has.
    names: list[str]

    _estimate_heading: ClassVar = "effect"

    @property
    def effects(self) -> Vector:
        return self.estimates


@dataclass(frozen=True, eq=False, repr=False)
class MarginalRatios(MarginalEffects):
    """Tests are against a ratio of 1, and they and the intervals are on the log scale."""

    _estimate_heading: ClassVar = "ratio"

    @cached_property
    def z(self) -> Vector:
        return np.asarray(np.log(self.estimates) * self.estimates / self.std_errors)

    def conf_int(self, level: float = 0.95) -> Vector:
        factors = np.exp(compute_critical_value(level, self.df) * self.std_errors / self.estimates)
        return np.stack([self.estimates / factors, self.estimates * factors], axis=-1)


class _EffectLabel(NamedTuple):
    name: str
    term: str
    contrast: str


def estimate_averages(
    covariance: Covariance, averages: Averages
) -> tuple[Vector, Errors, list[str]]:
    """Return arrays whose last axis has the quantities, each for every subgroup."""
    fit = covariance.likelihood.fit
    shape = *get_class_shape(fit), averages.values.shape[0] * averages.values.shape[1]
    values = np.moveaxis(averages.values, 2, 0).reshape(shape)
    jacobian = to_parameter_gradients(fit, np.moveaxis(averages.jacobian, 2, 0))
    return apply_delta_method(covariance, values, jacobian.reshape(*shape, fit.params.size))


def _cross_labels(
    labels: dict[str, list[Level]], count: int, subgroups: Subgroups
) -> dict[str, list[Level]]:
    """Return label columns for `count` quantities, each repeated for every subgroup."""
    columns = {
        name: [value for value in values for _ in range(subgroups.size)]
        for name, values in labels.items()
    }
    for name, values in subgroups.labels.items():
        columns[f"{name}_observed" if name in columns else name] = values * count
    return columns


@host_compute_context()
def margins(
    fit: Fit,
    X: Container,
    y: ArrayLike | None = None,
    *,
    at: Mapping[str, Level | Iterable[Level]] | None = None,
    by: RowLabels | None = None,
    cov: CovarianceKind | None = None,
    clusters: RowLabels | None = None,
    strata: RowLabels | None = None,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
) -> Estimates:
    """The average probability when every fitted row is assigned each combination of values `at`.

    Args:
        at: maps variables to a value or a list of them. The first varies slowest.
        by: average within the subgroups of a column, a list of columns, or a label for each row.

    The other arguments are those of `summary`.

    >>> import jaxlogreg as jlr
    >>> X, y = [[0], [1]], [0.25, 0.75]
    >>> jlr.stats.margins(jlr.fit(X, y, weights=[40, 40]), X, y, at={"x0": [0, 1]}).estimates
    array([0.25, 0.75])
    """
    if not isinstance(at := {} if at is None else at, Mapping):
        raise TypeError(f"at must be a dict of {{variable: values}}, not {type(at).__name__}")
    fit.require_probabilities("margins")
    data = FittedData(X, y, weights, offset)
    covariance = build_covariance(fit, "margins", data, ErrorOptions(cov, clusters, strata))
    variables = Variables(covariance.likelihood)
    require_variables(at, variables.names, "at=")
    combinations = itertools.product(*(variables.read_values(name, at[name]) for name in at))
    scenarios = [dict(zip(at, values, strict=True)) for values in combinations]
    subgroups = read_subgroups(by, variables, data)
    averages = Averager(variables, subgroups).average_probabilities(scenarios)
    estimates, errors, notes = estimate_averages(covariance, averages)
    labels = {name: [scenario[name] for scenario in scenarios] for name in at}
    layout = Layout(
        f"Averages of {describe_probability(fit)}; errors {covariance.description}",
        _cross_labels(labels, len(scenarios), subgroups),
        fit.classes,
        notes,
    )
    return Estimates(estimates, errors, layout)


@host_compute_context()
def marginal_effects(
    fit: Fit,
    X: Container,
    y: ArrayLike | None = None,
    *,
    which: str | Sequence[str] | None = None,
    by: RowLabels | None = None,
    scale: Scale = "difference",
    cov: CovarianceKind | None = None,
    clusters: RowLabels | None = None,
    strata: RowLabels | None = None,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
) -> MarginalEffects:
    """How the average probability changes with each variable, through all its terms.

    A level's effect, or a 0/1 variable's, is the change from the baseline. A numeric variable's
    is a derivative.

    Args:
        which: the variables; by default all but fixed effects.
        by: average within the subgroups of a column, a list of columns, or a label for each row.
        scale: compare average probabilities by their "difference", "ratio" or "odds_ratio". For a
            numeric variable a ratio is per unit: exp of the derivative of the log risk or log-odds.

    The other arguments are those of `summary`.
    """
    fit.require_probabilities("marginal_effects")
    scale = as_choice("scale", scale, tuple(_HEADINGS))
    data, options = FittedData(X, y, weights, offset), ErrorOptions(cov, clusters, strata)
    covariance = build_covariance(fit, "marginal_effects", data, options)
    variables = Variables(covariance.likelihood)
    subgroups = read_subgroups(by, variables, data)
    averages, labels, omissions = _compute_effects(Averager(variables, subgroups), which, scale)
    estimates, errors, notes = estimate_averages(covariance, averages)
    columns = {
        "term": [label.term for label in labels],
        "contrast": [label.contrast for label in labels],
    }
    layout = Layout(
        f"{_HEADINGS[scale]} {describe_probability(fit)}; errors {covariance.description}",
        _cross_labels(columns, len(labels), subgroups),
        fit.classes,
        notes + omissions,
    )
    names = [label.name for label in labels for _ in range(subgroups.size)]
    if scale == "difference":
        return MarginalEffects(estimates, errors, layout, names)
    ratios = np.exp(estimates)
    errors = Errors(errors.std_errors * ratios, errors.cov * np.outer(ratios, ratios), errors.df)
    return MarginalRatios(ratios, errors, layout, names)


def _compute_effects(
    averager: Averager, which: str | Sequence[str] | None, scale: Scale
) -> tuple[Averages, list[_EffectLabel], list[str]]:
    """Return the effects (for ratios their logarithms), their labels, and notes on omissions."""
    variables, fit = averager.variables, averager.variables.likelihood.fit
    names = variables.names if which is None else [which] if isinstance(which, str) else list(which)
    require_variables(names, variables.names, "which=")
    list_columns = [name for name in names if which is None and variables.is_list_column(name)]
    levels_by_name = {
        name: variables.get_levels(name) for name in names if name not in list_columns
    }
    numeric = [name for name, levels in levels_by_name.items() if levels is None]
    indicators = set(itertools.compress(numeric, variables.are_indicators(numeric)))
    get_observed = cache(lambda: averager.average_probabilities([{}]))
    operator, slope = ("-", "dY/dX") if scale == "difference" else ("/", "per unit")

    def compare(scenarios: list[Scenario]) -> Averages:
        averages = averager.average_probabilities(scenarios)
        if scale != "difference":
            values, first, _ = _apply_link(averages.values, scale)
            averages = Averages(values, averages.jacobian * first[..., None, None])
        return averages.subtract_first()

    def rescale(derivative: Averages) -> Averages:
        if scale == "difference":
            return derivative
        _, first, second = _apply_link(get_observed().values, scale)
        jacobian = get_observed().jacobian * (second * derivative.values)[..., None, None]
        jacobian += derivative.jacobian * first[..., None, None]
        return Averages(derivative.values * first, jacobian)

    shape = 0, averager.subgroups.size, len(get_reported_classes(fit))
    parts = [Averages(np.empty(shape), np.empty(shape + get_coefficient_matrix(fit).shape))]
    labels = list[_EffectLabel]()
    notes = [f"Left out: {name}, which has a list in each row." for name in list_columns]
    for name, levels in levels_by_name.items():
        if levels is not None and which is None and len(levels) - 1 > MAX_LISTED_LEVELS:
            notes.append(f"Left out: the {len(levels):,} levels of {name}, unless which= names it.")
        elif levels is not None:
            parts.append(compare([{name: value} for value in levels.values()]))
            baseline, *others = levels
            labels += [
                _EffectLabel(f"{name}{level}", name, f"{level} {operator} {baseline}")
                for level in others
            ]
        elif name in indicators:
            parts.append(compare([{name: 0.0}, {name: 1.0}]))
            labels.append(_EffectLabel(name, name, f"1 {operator} 0"))
        elif variables.is_one_column(name):
            parts.append(rescale(averager.average_column_derivative(name)))
            labels.append(_EffectLabel(name, name, slope))
        elif secant := variables.make_secant(name):
            parts.append(rescale(averager.average_derivative(name, secant)))
            labels.append(_EffectLabel(name, name, slope))
        else:
            notes.append(f"Left out: {name}, which has a step or no finite slope. See its margins.")
    return Averages(*map(np.concatenate, zip(*parts, strict=True))), labels, notes


def _apply_link(probabilities: Vector, scale: Scale) -> tuple[Vector, Vector, Vector]:
    """Return the log risk or the log-odds, and its first and second derivatives."""
    values, first, second = np.log(probabilities), 1 / probabilities, -(probabilities**-2)
    if scale == "ratio":
        return values, first, second
    complements = 1 - probabilities
    return values - np.log(complements), first + 1 / complements, second + complements**-2
