"""Figures of a race."""

import numbers
from collections.abc import Iterator, Sequence
from itertools import cycle
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxlogreg.backends.arrays import Vector
from jaxlogreg.comparison.record import SolverResult, Trial
from jaxlogreg.comparison.results import Comparison, format_value
from jaxlogreg.inputs.validation import as_choice
from jaxlogreg.optimization.status import Status
from jaxlogreg.plot.style import COLOURS, DASHES, MARKERS, Axes, escape_text, get_axes
from jaxlogreg.solvers.sweep import SweepValue

_X_COLUMNS = {"time": "seconds", "passes": "passes", "iterations": "iteration", "value": "value"}
_AXIS_LABELS = {
    "value": "Step size, or other swept value",
    "gap": "Relative gap, (J − J*) / J*",
    "cost": "Cost",
    "grad_norm": "Gradient norm",
    "validation_loss": "Validation loss",
    "validation_accuracy": "Validation accuracy",
    "seconds": "Seconds",
    "passes": "Passes over the data",
    "iteration": "Iterations",
}
# The columns that grow without bound when a solver diverges. They get a logarithmic axis.
_UNBOUNDED_COLUMNS = "gap", "cost", "grad_norm", "validation_loss"
# A gap or gradient norm below the first is rounding error, and a logarithmic axis has no zero.
# A value above the second would overflow the axis.
_MIN_VALUE, _MAX_VALUE = 1e-16, 1e30
# The end of a curve already shows these.
_UNLABELLED_STATUSES = "converged", str(Status.OUT_OF_BUDGET), str(Status.MAX_ITER)


class _Line(NamedTuple):
    label: str
    # Numbers; or text, for a sweep whose values are not numbers.
    x_values: NDArray[SweepValue]
    # A row for each seed.
    y_values: Vector


def convergence(
    comparison: Comparison, x: str = "time", y: str = "gap", *, ax: "Axes | None" = None
) -> Axes:
    """Plot a column of `curves()`, by default the gap, against "time", "passes" or "iterations".

    Without an optimum, the cost replaces the gap. The x axis is logarithmic if the solvers differ
    widely. Over several seeds, the line is the median and the band spans them all. A sweep is drawn
    at its best value; `x="value"` shows each value's last point, for a grid along its first option.
    """
    if not isinstance(comparison, Comparison):
        raise TypeError("convergence draws what compare returns; it may have a single solver")
    x_column = _X_COLUMNS[as_choice("x", x, tuple(_X_COLUMNS))]
    first_trial = next(iter(comparison.solver_results.values())).best
    as_choice("y", y, tuple(_AXIS_LABELS)[1:])
    if y not in comparison.get_curves(first_trial):
        raise ValueError(f"y={y!r} needs a race that was run with validation=")
    if x == "value" and not comparison.best_values:
        raise ValueError('x="value" needs a race with a Sweep among its solvers')
    y_label = _AXIS_LABELS[y]
    if y == "gap" and not comparison.has_optimum:
        y, y_label = "cost", "Cost (no minimum exists)"
    if not (lines := list(_make_lines(comparison, x_column, y))):
        raise ValueError(f'no solver of this race counts its passes; use x="time", not x={x!r}')
    ax = get_axes(ax)
    for line, color, dashes, marker in zip(lines, cycle(COLOURS), cycle(DASHES), cycle(MARKERS)):
        medians, marked = np.median(line.y_values, axis=0), None if x == "value" else [-1]
        ax.plot(
            line.x_values, medians, dashes + marker, color=color, label=line.label, markevery=marked
        )
        if len(line.y_values) > 1:
            band = line.y_values.min(axis=0), line.y_values.max(axis=0)
            ax.fill_between(line.x_values, *band, color=color, alpha=0.2, linewidth=0)
    _set_x_scale(ax, [line.x_values for line in lines], x)
    if y in _UNBOUNDED_COLUMNS:
        start_value = _get_y_values(comparison, first_trial, y)[0]
        _set_y_scale(ax, [line.y_values for line in lines], start_value)
    ax.set(xlabel=_AXIS_LABELS[x_column], ylabel=y_label, title=comparison.heading)
    ax.grid(alpha=0.25)
    ax.legend(loc="best", fontsize="small")
    return ax


def _make_lines(comparison: Comparison, x_column: str, y: str) -> Iterator[_Line]:
    for label, result in comparison.solver_results.items():
        if x_column == "value":
            yield from _make_sweep_lines(comparison, label, result, y) if result.is_sweep else ()
        elif not np.isnan(result.best.curves[x_column]).any():
            curves = _align_seeds(comparison, result.best_value_trials, x_column, y)
            yield _Line(_make_legend_label(label, result), *curves)


def _make_legend_label(label: str, result: SolverResult) -> str:
    value = f", {format_value(result.best.value)}" if result.is_sweep else ""
    status = result.best.status_name
    suffix = "" if status in _UNLABELLED_STATUSES else f" ({status.replace('_', ' ')})"
    return escape_text(label + value) + suffix


def _get_y_values(comparison: Comparison, trial: Trial, y: str) -> Vector:
    values = comparison.get_curves(trial)[y]
    if y not in _UNBOUNDED_COLUMNS:
        return values
    values = np.clip(values, _MIN_VALUE if y in ("gap", "grad_norm") else -np.inf, _MAX_VALUE)
    if trial.status is Status.DIVERGED:
        values[-1] = _MAX_VALUE
    return values


def _align_seeds(
    comparison: Comparison, trials: Sequence[Trial], x_column: str, y: str
) -> tuple[Vector, Vector]:
    """Return a common grid, and each seed's latest value at each point of it."""
    curves = [(trial.curves[x_column], _get_y_values(comparison, trial, y)) for trial in trials]
    if len(trials) == 1:
        return curves[0][0], curves[0][1][None]
    grid = np.unique(np.concatenate([x_values for x_values, _ in curves]))
    return grid, np.array([ys[np.searchsorted(xs, grid, "right") - 1] for xs, ys in curves])


def _make_sweep_lines(
    comparison: Comparison, label: str, result: SolverResult, y: str
) -> Iterator[_Line]:
    """Yield a line along the first option for each combination of the others."""
    n_seeds = max(map(len, result.trials_by_value))
    points_by_label: dict[str, list[tuple[SweepValue, Vector]]] = {}
    for trials in result.trials_by_value:
        (_, x_value), *others = result.get_options(trials[0]).items()
        last_values = [_get_y_values(comparison, trial, y)[-1] for trial in trials]
        line_label = f"{label}, {format_value(dict(others))}" if others else label
        points_by_label.setdefault(line_label, []).append(
            (x_value, np.resize(last_values, n_seeds))
        )
    for line_label, points in points_by_label.items():
        if is_numeric := all(isinstance(x_value, numbers.Real) for x_value, _ in points):
            points.sort(key=lambda point: point[0])
        x_values = np.array(
            [x_value if is_numeric else escape_text(x_value) for x_value, _ in points]
        )
        yield _Line(escape_text(line_label), x_values, np.array([values for _, values in points]).T)


def _set_x_scale(ax: Axes, lines: list[NDArray[SweepValue]], x: str) -> None:
    if x == "value":
        if all(values.dtype.kind != "U" and values.min() > 0 for values in lines):
            ax.set_xscale("log")
        return
    positive = [values[values > 0] for values in lines if values[-1] > 0]
    if positive and max(v[-1] for v in positive) > 20 * min(v[-1] for v in positive):
        # Linear up to the first step, so that the common start at 0 is visible.
        threshold = 10 ** np.floor(np.log10(min(values[0] for values in positive)))
        ax.set_xscale("symlog", linthresh=threshold, linscale=0.3)
    ax.set_xlim(left=0)


def _set_y_scale(ax: Axes, lines: list[Vector], start_value: float) -> None:
    minimum = min(values.min() for values in lines)
    if minimum < 0:
        return
    ax.set_yscale("log")
    if max(values.max() for values in lines) > (limit := 1e3 * max(start_value, 1)):
        # A solver that diverges must not compress the other curves.
        ax.set_ylim(max(min(minimum, limit), 1e-300) / 10, limit)
