"""Figures of shrinkage, and of how well a model ranks and calibrates."""

__lazy_modules__ = ["jaxlogreg.model_selection.paths", "jaxlogreg.stats.evaluation"]

from itertools import cycle

import numpy as np
from numpy.typing import ArrayLike

from jaxlogreg.api.result import Fit
from jaxlogreg.inputs.containers import Container
from jaxlogreg.inputs.validation import as_count
from jaxlogreg.model_selection.paths import Path
from jaxlogreg.models.ranking import compute_auc
from jaxlogreg.plot.style import BLUE, COLOURS, DASHES, GREY, Axes, escape_text, get_axes
from jaxlogreg.stats.evaluation import MAX_CONFUSION_CLASSES, compute_confusion
from jaxlogreg.stats.scores import compute_scores, read_evaluation_rows

_MAX_VERTICES = 2000
_MAX_LINES = 500


def path(result: Path, *, ax: "Axes | None" = None) -> Axes:
    """Each coefficient against the penalty. The largest few have colours and names."""
    if not isinstance(result, Path):
        raise TypeError(f"plot.path draws what path returns, not a {type(result).__name__}")
    order = np.argsort(result.penalties)
    order = order[result.penalties[order] > 0]
    penalties, coef = result.penalties[order], np.array([fit.coef for fit in result.fits])[order]
    names = result.fits[0].column_names[1:]
    if coef.ndim == 3:
        names = [f"{label}: {name}" for label in result.fits[0].classes for name in names]
        coef = coef.reshape(len(order), len(names))
    ranked = np.argsort(-abs(coef).max(axis=0, initial=0))
    named, others = np.split(ranked[:_MAX_LINES], [len(COLOURS)])
    ax = get_axes(ax)
    if len(others):
        ax.plot(penalties, coef[:, others], color=GREY, alpha=0.35, linewidth=0.8)
    for column, colour, dashes in zip(named, COLOURS, cycle(DASHES), strict=False):
        label = escape_text(names[column])
        ax.plot(penalties, coef[:, column], color=colour, linestyle=dashes, label=label)
    ax.set(xscale="log", xlabel=f"Penalty, {result.penalty}", ylabel="Coefficient")
    ax.grid(alpha=0.25)
    ax.legend(fontsize="small")
    return ax


def roc(
    fit: Fit,
    X: Container,
    y: ArrayLike | None = None,
    *,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    ax: "Axes | None" = None,
) -> Axes:
    """The true positive rate against the false positive rate, over all cut-offs."""
    fit.require_binary("A ROC curve")
    scores = compute_scores(fit, read_evaluation_rows(fit, X, y, weights, offset))
    false_positives, true_positives = scores.compute_roc()
    area = compute_auc(false_positives, true_positives)
    if np.isnan(area):
        raise ValueError("a ROC curve needs both classes in y")
    x_rates, y_rates = false_positives / false_positives[-1], true_positives / true_positives[-1]
    # Vertices closer than a pixel are omitted; those at both ends of a longer segment are kept.
    is_new_pixel = np.diff(np.floor((x_rates + y_rates) * _MAX_VERTICES / 2)) > 0
    is_drawn = np.append(True, is_new_pixel) | np.append(is_new_pixel, True)
    ax = get_axes(ax)
    ax.plot(x_rates[is_drawn], y_rates[is_drawn], color=BLUE, label=f"Model (AUC {area:.3f})")
    ax.plot([0, 1], [0, 1], color=GREY, linestyle=":", label="Chance")
    ax.set(
        xlabel="False positive rate",
        ylabel="True positive rate",
        title=f"ROC curve for y = {escape_text(fit.positive)}",
        aspect="equal",
    )
    ax.legend(loc="lower right")
    return ax


def confusion(
    fit: Fit,
    X: Container,
    y: ArrayLike | None = None,
    *,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    ax: "Axes | None" = None,
) -> Axes:
    """The proportion of each class that is predicted as each. For more than two classes."""
    if fit.is_binary:
        raise ValueError("confusion is for more than two classes; use roc, or print evaluate")
    fit.require_logistic("confusion")
    if len(fit.classes) > MAX_CONFUSION_CLASSES:
        raise ValueError(f"confusion cannot draw {len(fit.classes):,} classes; print evaluate")
    counts = compute_confusion(fit, read_evaluation_rows(fit, X, y, weights, offset))
    proportions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1e-300)
    ax, labels = get_axes(ax), [escape_text(label) for label in fit.classes]
    image = ax.imshow(proportions, cmap="cividis", vmin=0, vmax=1)
    ax.figure.colorbar(image, ax=ax, label="Proportion of the true class")
    if len(labels) <= 30:
        ax.set_xticks(range(len(labels)), labels, rotation=45, ha="right")
        ax.set_yticks(range(len(labels)), labels)
    ax.set(xlabel="Predicted class", ylabel="True class")
    return ax


def calibration(
    fit: Fit,
    X: Container,
    y: ArrayLike | None = None,
    bins: int = 10,
    *,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    ax: "Axes | None" = None,
) -> Axes:
    """The proportion of positives against the mean predicted probability, in bins of equal size.

    With more than two classes, it is the accuracy against the largest probability. A multilabel
    fit's labels are pooled.
    """
    fit.require_logistic("calibration")
    fit.require_probabilities("calibration")
    subject = "all labels" if fit.schema.is_multilabel else "the most probable class"
    subject = f"y = {escape_text(fit.positive)}" if fit.is_binary else subject
    scores = compute_scores(fit, read_evaluation_rows(fit, X, y, weights, offset))
    sizes, observed_events, expected_events = scores.compute_bins(as_count("bins", bins))
    predicted, observed = expected_events / sizes, observed_events / sizes
    limit = min(1.0, 1.1 * max(predicted.max(), observed.max()))
    ax = get_axes(ax)
    ax.plot(predicted, observed, color=BLUE, marker="o", label="Model")
    ax.plot([0, limit], [0, limit], color=GREY, linestyle=":", label="Perfect calibration")
    ax.set(
        xlabel="Mean predicted probability",
        ylabel="Observed proportion",
        title=f"Calibration for {subject}",
        aspect="equal",
    )
    ax.legend(loc="upper left")
    return ax
