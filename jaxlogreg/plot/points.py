"""Figures of a model over its data.

With a table that holds y, as for a formula, y may be omitted. A model with an offset needs
`offset=`, and its lines are drawn at the mean offset.
"""

__lazy_modules__ = ["jaxlogreg.plot.adjusted_curves", "jaxlogreg.stats.prediction_intervals"]

from collections.abc import Callable
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from jaxlogreg.api.result import Fit
from jaxlogreg.backends.arrays import Vector
from jaxlogreg.datasets import Line
from jaxlogreg.inputs.clustering import RowLabels
from jaxlogreg.inputs.containers import Container
from jaxlogreg.inputs.validation import as_flag, as_level, as_number
from jaxlogreg.models.families.binomial import compute_sigmoid
from jaxlogreg.plot.adjusted_curves import compute_adjusted_curves, draw_adjusted_curves
from jaxlogreg.plot.plot_data import FeatureMap, PlotData
from jaxlogreg.plot.style import GREY, Axes, escape_text, get_axes
from jaxlogreg.stats.covariance import CovarianceKind, ErrorOptions, FittedData
from jaxlogreg.stats.prediction_intervals import predictions


def _get_logit_threshold(fit: Fit, cutoff: float) -> float:
    if not 0 < as_number("cutoff", cutoff) < 1:
        raise ValueError(f"cutoff must be between 0 and 1, but is {cutoff}")
    if cutoff != 0.5:
        fit.require_logistic("A cut-off")
        fit.require_binary("A cut-off")
    return float(np.log(cutoff / (1 - cutoff)))


def probability_curve(
    fit: Fit,
    X: Container,
    y: ArrayLike | None = None,
    cutoff: float = 0.5,
    *,
    along: str | None = None,
    by: RowLabels | None = None,
    feature_map: FeatureMap | None = None,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    band: bool | None = None,
    level: float = 0.95,
    cov: CovarianceKind | None = None,
    clusters: RowLabels | None = None,
    strata: RowLabels | None = None,
    ax: "Axes | None" = None,
) -> Axes:
    """The fitted probability against one variable, with a confidence band.

    Without `along`, the model has one feature, and the figure also shows the data and where the
    curve crosses `cutoff`.

    Args:
        along: a variable of any model. The curve is `stats.margins` at each of its values: the
            average probability when every fitted row is assigned that value.
        by: with `along`, draw a curve for each value of this. A variable of the model is assigned
            to every row too, at its levels or quartiles. Any other column divides the rows.
        band: by default it is drawn if there is one: for an unpenalised fit, on the rows that it
            was fitted to. True raises an error with the reason if there is none.
        level, cov, clusters, strata: of the band, as in `summary`.
    """
    as_level(level)
    band = None if band is None else as_flag("band", band)
    options = ErrorOptions(cov, clusters, strata)
    fit.require_logistic("probability_curve")
    if along is not None:
        if feature_map is not None or cutoff != 0.5:
            raise ValueError("feature_map and cutoff are for a curve without along=")
        data = FittedData(X, y, weights, offset)
        curves = compute_adjusted_curves(fit, data, along, by, options, band, level)
        return draw_adjusted_curves(fit, curves, along, by, level, ax)
    if by is not None:
        raise TypeError("by= needs along=, the variable on the horizontal axis")
    fit.require_binary("probability_curve without along=")
    plot_data = PlotData(fit, (X, fit.schema.resolve_y(X, y), offset), feature_map, (1,))
    threshold, x, limits = _get_logit_threshold(fit, cutoff), plot_data.make_grid(0), None
    if band is not False:
        try:
            limits = predictions(
                fit,
                feature_map(plot_data.X) if feature_map else X,
                y,
                at=plot_data.to_model_input(x[:, None]),
                at_offset=plot_data.mean_offset,
                weights=weights,
                offset=offset,
                **options._asdict(),
            ).conf_int(level)
        except ValueError:
            if band or not options.is_default:
                raise
    ax = get_axes(ax)
    plot_data.draw_classes(ax)
    curve = compute_sigmoid(plot_data.compute_logits(x[:, None]))
    ax.plot(x, curve, color="black", label=f"Fitted probability{plot_data.offset_label}")
    if limits is not None:
        label = f"{100 * level:g}% confidence band"
        ax.fill_between(x, *limits.T, color=GREY, alpha=0.25, linewidth=0, label=label)
    plot_data.draw_crossings(ax, threshold, cutoff, f"{cutoff:g}")
    ax.set_ylabel(plot_data.probability_label)
    corner: Literal["upper left", "upper right"]
    corner = "upper left" if curve[-1] > curve[0] else "upper right"
    plot_data.add_legend(ax, corner).set_bbox_to_anchor((0, 0, 1, 0.92))
    return ax


def decision_boundary(
    fit: Fit,
    X: Container,
    y: ArrayLike | None = None,
    cutoff: float = 0.5,
    *,
    true_boundary: Callable[[Vector], Vector] | tuple[float, float] | None = None,
    feature_map: FeatureMap | None = None,
    offset: ArrayLike | None = None,
    ax: "Axes | None" = None,
) -> Axes:
    """The points by true class and the fitted boundary; with one feature, the logit line.

    Args:
        true_boundary: the second feature as a function of the first, or (intercept, slope).
        feature_map: turns an array like X into the columns that the model was fitted on.
    """
    if fit.schema.is_multilabel:
        fit.require_binary("decision_boundary")
    feature_counts = (1, 2) if true_boundary is None else (2,)
    plot_data = PlotData(fit, (X, fit.schema.resolve_y(X, y), offset), feature_map, feature_counts)
    threshold, ax, x = _get_logit_threshold(fit, cutoff), get_axes(ax), plot_data.make_grid(0)
    if plot_data.feature_count == 1:
        plot_data.draw_classes(ax)
        logits = plot_data.compute_logits(x[:, None])
        if fit.is_binary:
            ax.plot(x, logits, color="black", label=f"Fitted logit{plot_data.offset_label}")
            plot_data.draw_crossings(ax, threshold, threshold, "Boundary")
            ax.set_ylabel("Logit; points at their class, 0 or 1")
        else:
            ax.step(x, logits.argmax(axis=1), color="black", label="Likeliest class")
            ax.set_yticks(range(len(fit.classes)), [escape_text(label) for label in fit.classes])
    else:
        plot_data.draw_classes(ax, plot_data.X[plot_data.drawn_rows, 1])
        plot_data.draw_boundary(ax, threshold)
    if true_boundary is not None:
        line = true_boundary if callable(true_boundary) else Line(*true_boundary)
        ax.plot(x, line(x), color="#009E73", linestyle="--", linewidth=2, label="True boundary")
    plot_data.add_legend(ax)
    return ax


def probabilities(
    fit: Fit,
    X: Container,
    cutoff: float = 0.5,
    *,
    feature_map: FeatureMap | None = None,
    offset: ArrayLike | None = None,
    ax: "Axes | None" = None,
) -> Axes:
    """The points coloured by predicted probability, with the boundary. For one or two features."""
    fit.require_logistic("probabilities")
    fit.require_binary("probabilities")
    plot_data = PlotData(fit, (X, None, offset), feature_map, (1, 2))
    threshold, rows = _get_logit_threshold(fit, cutoff), plot_data.drawn_rows
    ax, points = get_axes(ax), plot_data.X[rows]
    offsets = None if plot_data.offsets is None else plot_data.offsets[rows]
    predicted = compute_sigmoid(plot_data.compute_logits(points, offsets))
    heights = predicted if plot_data.feature_count == 1 else points[:, 1]
    style = plot_data.scatter_style | {"alpha": 1}
    scatter = ax.scatter(
        points[:, 0], heights, c=predicted, cmap="cividis", vmin=0, vmax=1, **style
    )
    ax.figure.colorbar(scatter, ax=ax, label=plot_data.probability_label)
    if plot_data.feature_count == 1:
        plot_data.draw_crossings(ax, threshold, cutoff, "Boundary")
        ax.plot([], [], color=GREY, linestyle=":", label=f"Cut-off {cutoff:g}")
        ax.set_ylabel(plot_data.probability_label)
    else:
        plot_data.draw_boundary(ax, threshold)
    plot_data.add_legend(ax)
    return ax
