"""The forest plot of odds ratios."""

import textwrap
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import NamedTuple

import numpy as np

from jaxlogreg.backends.arrays import Vector
from jaxlogreg.errors import format_names
from jaxlogreg.inputs.schema import INTERCEPT
from jaxlogreg.plot.style import (
    COLOURS,
    GREY,
    MARKERS,
    Axes,
    add_outside_legend,
    escape_text,
    get_axes,
    wrap_label,
)
from jaxlogreg.stats.summaries import Summary

_MAX_ROWS = 100
_INCHES_PER_LINE = 0.3
# An interval is cut off, with an arrow, where it passes the odds ratios' range by this factor.
_MAX_INTERVAL_FACTOR = 100


class _Series(NamedTuple):
    """One model's, or one class's, coefficients. `limits` is (names, 2), or None if penalised."""

    label: str
    names: list[str]
    odds_ratios: Vector
    limits: Vector | None


def forest(
    summary: Summary | Mapping[str, Summary],
    level: float = 0.95,
    *,
    terms: str | Sequence[str] | Mapping[str, str] | None = None,
    labels: Mapping[str, str] | None = None,
    ax: "Axes | None" = None,
) -> Axes:
    """Each coefficient's odds ratio and interval, on a logarithmic axis.

    Args:
        summary: what `summary` returns, or a dict of those by name, to overlay several models.
            Each model and each class has a colour. A penalised fit has no intervals.
        terms: the terms or coefficients to draw, in order; by default all but the intercept and
            fixed effects. A dict also gives their labels.
        labels: maps the names of terms or coefficients to the text to show.
    """
    summaries = dict(summary) if isinstance(summary, Mapping) else {"": summary}
    for value in summaries.values() or [summary]:
        if not isinstance(value, Summary):
            raise TypeError(f"forest draws what summary returns, not a {type(value).__name__}")
    labels = {**(terms if isinstance(terms, Mapping) else {}), **(labels or {})}
    series = [s for name, value in summaries.items() for s in _list_series(str(name), value, level)]
    term_names = _get_term_names(list(summaries.values()))
    names, notes = _select_rows(series, term_names, terms)
    tick_labels = [wrap_label(text) for text in _label_rows(names, term_names, labels)]
    if ax is None:
        lines_per_row = max(
            (1 + len(series)) / 2, *(0.6 * (1 + t.count("\n")) for t in tick_labels)
        )
        height = 1.5 + _INCHES_PER_LINE * len(names) * lines_per_row
        label_width = max(len(line) for label in tick_labels for line in label.splitlines() or [""])
        width = 5.4 + 0.075 * label_width + 1.4 * (len(series) > 1)
        ax = get_axes(None, figsize=(width, min(height, 40)))
    _draw_series(ax, series, names)
    ax.axvline(1, color=GREY, linestyle=":", linewidth=1)
    ax.set_yticks(range(len(names)), tick_labels)
    has_intervals = any(each.limits is not None for each in series)
    title = "Odds ratio" + f", with its {100 * level:g}% interval" * has_intervals
    ax.set(xlabel="\n".join([title, *notes]), ylim=(len(names) - 0.5, -0.5))
    _format_log_axis(ax)
    if any(each.label for each in series):
        add_outside_legend(ax, None if isinstance(summary, Mapping) else "Class")
    return ax


def _list_series(model_name: str, summary: Summary, level: float) -> list[_Series]:
    columns = summary.to_columns(level)
    classes = columns.get("class", np.full(len(columns["term"]), ""))
    series = []
    for label in dict.fromkeys(classes.tolist()):
        rows, limits = classes == label, None
        if "odds_ratio_low" in columns:
            limits = np.column_stack([columns["odds_ratio_low"], columns["odds_ratio_high"]])[rows]
        text = ": ".join(filter(None, [model_name, str(label)]))
        series.append(
            _Series(text, columns["term"][rows].tolist(), columns["odds_ratio"][rows], limits)
        )
    return series


def _get_term_names(summaries: list[Summary]) -> dict[str, str]:
    """Map each coefficient's name to its term's. Fixed effects are left out."""
    term_names = {INTERCEPT: INTERCEPT}
    for summary in summaries:
        names = summary.names
        for term, columns in summary.term_columns.items():
            if not summary.is_fixed_effect[..., columns].any():
                term_names |= {names[column]: term for column in columns}
    return term_names


def _select_rows(
    series: list[_Series],
    term_names: dict[str, str],
    terms: str | Sequence[str] | Mapping[str, str] | None,
) -> tuple[list[str], list[str]]:
    """Return the coefficients to draw, and a note on those that no model can estimate."""
    if terms is None:
        terms = [term for term in term_names.values() if term != INTERCEPT]
    by_key = {name: [name] for name in term_names}
    for name, term in term_names.items():
        if name != term:
            by_key.setdefault(term, []).append(name)
    keys = [terms] if isinstance(terms, str) else list(dict.fromkeys(terms))
    _require_known("terms", keys, term_names)
    selected = dict.fromkeys(name for key in keys for name in by_key[key])
    estimable = {
        name
        for each in series
        for name, odds_ratio in zip(each.names, each.odds_ratios, strict=True)
        if not np.isnan(odds_ratio)
    }
    names = [name for name in selected if name in estimable]
    omitted = format_names([name for name in selected if name not in estimable], 4)
    if not 0 < len(names) <= _MAX_ROWS:
        advice = f"Not estimable: {omitted}." if omitted and not names else "Select some by terms=."
        raise ValueError(
            f"forest draws from 1 to {_MAX_ROWS} coefficients, and there are {len(names):,} to "
            f"draw. {advice}"
        )
    return names, [escape_text(textwrap.fill(f"Not estimable: {omitted}", 50))] if omitted else []


def _require_known(argument: str, keys: Sequence[str], term_names: dict[str, str]) -> None:
    known = {*term_names, *term_names.values()}
    if unknown := [key for key in keys if key not in known]:
        terms = format_names(list(dict.fromkeys(term_names.values())))
        raise ValueError(
            f"{argument} names {unknown[0]!r}, which is neither a coefficient nor a term ({terms})"
        )


def _label_rows(names: list[str], term_names: dict[str, str], labels: dict[str, str]) -> list[str]:
    """A term's label replaces its name in those of its coefficients: "Class: 2" for Pclass2."""
    _require_known("labels", list(labels), term_names)

    def get_label(name: str) -> str:
        if name in labels or (term := term_names[name]) not in labels:
            return labels.get(name, name)
        return f"{labels[term]}: {name.removeprefix(term)}"

    return list(map(get_label, names))


def _draw_series(ax: Axes, series: list[_Series], names: list[str]) -> None:
    row_indices = {name: index for index, name in enumerate(names)}
    masks = [np.isin(each.names, names) & ~np.isnan(each.odds_ratios) for each in series]
    drawn = np.concatenate([[1], *(s.odds_ratios[m] for s, m in zip(series, masks, strict=True))])
    drawn = drawn.clip(1e-100, 1e100)
    bounds = drawn.min() / _MAX_INTERVAL_FACTOR, drawn.max() * _MAX_INTERVAL_FACTOR
    arrows = []
    styles = zip(series, masks, cycle(COLOURS), cycle(MARKERS), strict=False)
    for index, (each, mask, colour, marker) in enumerate(styles):
        rows = np.array([row_indices[each.names[i]] for i in np.flatnonzero(mask)], float)
        rows += 0.7 * ((index + 0.5) / len(series) - 0.5)
        odds_ratios = each.odds_ratios[mask].clip(*bounds)
        ax.plot(odds_ratios, rows, marker, color=colour, label=wrap_label(each.label, 20))
        if each.limits is not None:
            low, high = each.limits[mask].T
            ax.hlines(rows, low.clip(*bounds), high.clip(*bounds), color=colour)
            arrows += [(bounds[0], rows[low < bounds[0]], "<", colour)]
            arrows += [(bounds[1], rows[high > bounds[1]], ">", colour)]
    for bound, rows, marker, colour in arrows:
        if len(rows):
            ax.plot(np.full(len(rows), bound), rows, marker, color=colour, markersize=4)
    ax.set_xscale("log")


def _format_log_axis(ax: Axes) -> None:
    """Label the ticks as 0.5 and 2, which is how odds ratios are read, not as powers of ten."""
    from matplotlib import ticker

    decade_count = np.ptp(np.log10(ax.get_xlim()))
    if decade_count < 1:
        ax.xaxis.set_major_locator(ticker.MaxNLocator(6))
    elif decade_count < 2.7:
        ax.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    else:
        ax.xaxis.set_major_locator(ticker.LogLocator(numticks=7))
    ax.xaxis.set_major_formatter("{x:g}")
    ax.xaxis.set_minor_formatter(ticker.NullFormatter())
