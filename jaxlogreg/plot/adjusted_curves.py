"""Average predicted probabilities along one variable, adjusted for the model's other variables."""

import itertools
from typing import NamedTuple

import numpy as np

from jaxlogreg.api.result import Fit
from jaxlogreg.backends.arrays import Vector
from jaxlogreg.backends.threads import host_compute_context
from jaxlogreg.inputs.clustering import RowLabels, get_weighted_mask
from jaxlogreg.inputs.columns import Level, format_level
from jaxlogreg.models.families.binomial import compute_sigmoid
from jaxlogreg.plot.sampled_averages import approximate_probabilities
from jaxlogreg.plot.style import (
    COLOURS,
    DASHES,
    MARKERS,
    Axes,
    add_outside_legend,
    escape_text,
    get_axes,
    wrap_label,
)
from jaxlogreg.stats.averages import Averager, Averages
from jaxlogreg.stats.covariance import ErrorOptions, FittedData, build_covariance
from jaxlogreg.stats.distributions import compute_critical_value
from jaxlogreg.stats.effects import estimate_averages
from jaxlogreg.stats.estimability import Estimability
from jaxlogreg.stats.information import Covariance
from jaxlogreg.stats.likelihood import Likelihood, rebuild_likelihood
from jaxlogreg.stats.parameters import get_class_shape, to_parameter_gradients
from jaxlogreg.stats.subgroups import read_subgroups
from jaxlogreg.stats.variables import Variables, require_variables

# Each point takes a pass over the rows, unless the variables interact with no other.
_POINT_COUNT, _INTERACTING_POINT_COUNT = 100, 40
# The relative error of interpolation along a curve, which is far below a pixel.
_TOLERANCE = 1e-6
_MAX_GROUPS, _MAX_LEVELS = 12, 100


class AdjustedCurves(NamedTuple):
    """`probabilities` is (classes, groups, points). `limits` has (lower, upper) for each."""

    points: list[Level]
    is_discrete: bool
    group_labels: list[str]
    probabilities: Vector
    limits: Vector | None


def draw_adjusted_curves(
    fit: Fit,
    curves: AdjustedCurves,
    along: str,
    by: RowLabels | None,
    level: float,
    ax: "Axes | None",
) -> Axes:
    class_labels = [f"y = {label}" for label in fit.classes] if get_class_shape(fit) else [""]
    x = np.arange(len(curves.points)) if curves.is_discrete else np.array(curves.points)
    series = list(itertools.product(enumerate(class_labels), enumerate(curves.group_labels)))
    ax = get_axes(ax, figsize=(8 if len(series) > 1 else 6.4, 4.8))
    for index, ((class_index, class_label), (group, group_label)) in enumerate(series):
        colour = COLOURS[(class_index if len(class_labels) > 1 else group) % len(COLOURS)]
        label = wrap_label(", ".join(filter(None, [class_label, group_label])), 24)
        values = curves.probabilities[class_index, group]
        limits = None if curves.limits is None else curves.limits[class_index, group].T
        if curves.is_discrete:
            positions = x + 0.5 * ((index + 0.5) / len(series) - 0.5)
            ax.plot(positions, values, MARKERS[group % len(MARKERS)], color=colour, label=label)
            if limits is not None:
                ax.vlines(positions, *limits, color=colour)
        else:
            ax.plot(x, values, color=colour, linestyle=DASHES[group % len(DASHES)], label=label)
            if limits is not None:
                ax.fill_between(x, *limits, color=colour, alpha=0.18, linewidth=0)
    if curves.is_discrete:
        tick_labels = [wrap_label(format_level(point), 16) for point in curves.points]
        ax.set_xticks(x, tick_labels, rotation=90 * (len(x) > 6))
    outcome = "" if get_class_shape(fit) else f" that y = {fit.positive}"
    interval = "" if curves.limits is None else f"\nwith its {100 * level:g}% confidence interval"
    note = "\nGaps are not estimable" * bool(np.isnan(curves.probabilities).any())
    ax.set_xlabel(wrap_label(along, 60) + note)
    ax.set_ylabel(wrap_label(f"Adjusted probability{outcome}", 50) + interval)
    ax.set_ylim(0, min(ax.get_ylim()[1], 1))
    if len(series) > 1:
        add_outside_legend(ax, escape_text(by) if isinstance(by, str) else None)
    return ax


def _prepare_inference(
    fit: Fit, data: FittedData, options: ErrorOptions, band: bool | None
) -> tuple[Likelihood, Covariance | None]:
    fit.require_probabilities("probability_curve")
    if band is not False:
        try:
            covariance = build_covariance(fit, "probability_curve's band", data, options)
            return covariance.likelihood, covariance
        except ValueError:
            if band or not options.is_default:
                raise
    return rebuild_likelihood(fit, *data, needs_hessian=False), None


@host_compute_context()
def compute_adjusted_curves(
    fit: Fit,
    data: FittedData,
    along: str,
    by: RowLabels | None,
    options: ErrorOptions,
    band: bool | None,
    level: float,
) -> AdjustedCurves:
    likelihood, covariance = _prepare_inference(fit, data, options, band)
    variables = Variables(likelihood)
    require_variables([along], variables.names, "along=")
    assigned: list[dict[str, Level]] = [{}]
    if is_variable := isinstance(by, str) and by in variables.names:
        if by == along:
            raise ValueError(f"along and by are both {along!r}; pass two variables")
        values = _list_values(variables, str(by), _MAX_GROUPS // 2)
        if values is None:
            quartiles = np.quantile(_read_weighted(variables, str(by)), [0.25, 0.5, 0.75])
            values = list(dict.fromkeys(quartiles.tolist()))
        assigned = [{str(by): value} for value in values]
    subgroups = read_subgroups(None if is_variable else by, variables, data)
    groups = [tuple(each.values()) for each in assigned]
    if subgroups.labels:
        groups = list(zip(*subgroups.labels.values(), strict=True))
    points = levels = _list_values(variables, along, 2)
    if points is None:
        observed = _read_weighted(variables, along)
        is_additive = variables.are_additive([along, *assigned[0]])
        count = _POINT_COUNT if is_additive else _INTERACTING_POINT_COUNT
        points = np.linspace(observed.min(), observed.max(), count).tolist()
    if len(groups) > _MAX_GROUPS or len(points) > _MAX_LEVELS:
        raise ValueError(
            f"probability_curve draws up to {_MAX_GROUPS} groups of by= and {_MAX_LEVELS} levels "
            f"of along=, not {len(groups):,} and {len(points):,}. stats.margins has no such limit."
        )
    scenarios = [{**group, along: point} for point in points for group in assigned]
    averages = approximate_probabilities(Averager(variables, subgroups, _TOLERANCE), scenarios)
    probabilities, limits = _compute_limits(likelihood, covariance, averages, level)
    shape = -1, len(points), len(groups)
    return AdjustedCurves(
        points,
        levels is not None,
        [", ".join(map(_format_value, group)) for group in groups],
        probabilities.reshape(shape).swapaxes(1, 2),
        None if limits is None else limits.reshape(*shape, 2).swapaxes(1, 2),
    )


def _compute_limits(
    likelihood: Likelihood, covariance: Covariance | None, averages: Averages, level: float
) -> tuple[Vector, Vector | None]:
    """Return the estimable probabilities, classes first, and limits from the logit scale."""
    if covariance is None:
        gradients = to_parameter_gradients(likelihood.fit, averages.jacobian)
        is_estimable = Estimability(likelihood).check_gradients(gradients)
        return np.moveaxis(np.where(is_estimable, averages.values, np.nan), 2, 0), None
    values, errors, _ = estimate_averages(covariance, averages)
    log_odds = np.log(values / (1 - values))
    half_widths = (
        compute_critical_value(level, errors.df) * errors.std_errors / (values * (1 - values))
    )
    return values, compute_sigmoid(np.stack([log_odds - half_widths, log_odds + half_widths], -1))


def _read_weighted(variables: Variables, name: str) -> Vector:
    return variables.read_numbers(name)[get_weighted_mask(variables.likelihood.source)]


def _list_values(variables: Variables, name: str, max_count: int) -> list[Level] | None:
    """Return a factor's levels, or a numeric variable's values if it has up to `max_count`."""
    if (levels := variables.get_levels(name)) is not None:
        return list(levels.values())
    values = _read_weighted(variables, name)
    is_discrete = all(len(np.unique(part)) <= max_count for part in (values[:1000], values))
    return np.unique(values).tolist() if is_discrete else None


def _format_value(value: Level) -> str:
    return format_level(float(f"{value:.4g}") if isinstance(value, float) and value % 1 else value)
