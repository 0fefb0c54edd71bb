"""Several models side by side, as a paper's table of odds ratios."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxlogreg.api.result import Fit
from jaxlogreg.backends.arrays import Vector
from jaxlogreg.backends.threads import host_compute_context
from jaxlogreg.data.base import Block
from jaxlogreg.formatting import format_count, format_number
from jaxlogreg.inputs.clustering import RowLabels
from jaxlogreg.inputs.containers import Container
from jaxlogreg.inputs.validation import as_count, as_level
from jaxlogreg.inputs.weights import infer_weight_type
from jaxlogreg.stats.coefficients import get_encoding, get_term_columns
from jaxlogreg.stats.covariance import CovarianceKind, ErrorOptions, FittedData
from jaxlogreg.stats.likelihood import Likelihood
from jaxlogreg.stats.parameters import (
    describe_model,
    get_parameter_classes,
    get_parameter_columns,
    get_reference_mask,
    get_reported_classes,
)
from jaxlogreg.stats.summaries import Summary, summarize_fit
from jaxlogreg.stats.table_export import ModelTable, TableRow


class _RowKey(NamedTuple):
    """`level` is empty for a term that has one coefficient."""

    outcome: str
    term: str
    level: str


class _Entry(NamedTuple):
    """One model's odds ratio in a row; and for a factor's level, its observations and events."""

    odds_ratio: str
    counts: tuple[str, ...] = ()


class _ModelColumn(NamedTuple):
    entries: dict[_RowKey, _Entry]
    statistics: dict[str, str]


def tabulate_models(
    models: Mapping[str, Fit | Sequence[Fit]],
    X: Container,
    y: ArrayLike | None = None,
    *,
    level: float = 0.95,
    digits: int = 2,
    labels: Mapping[str, str] | None = None,
    cov: CovarianceKind | None = None,
    clusters: RowLabels | None = None,
    strata: RowLabels | None = None,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
) -> ModelTable:
    """Odds ratios with intervals, reference levels, counts and fit statistics, a column a model.

    Args:
        models: maps each column's heading to a fit; or to a list of fits with different terms,
            such as a crude model for each variable.
        X, y: the data that they were fitted to. After formulas, pass only the table.
        level: of the intervals.
        digits: the decimal places of odds ratios.
        labels: maps the names of terms or coefficients to the text to show.

    The other arguments are those of `summary`.
    """
    if not isinstance(models, Mapping) or not models:
        raise TypeError(f"models must be a dict of {{heading: fit}}, not {models!r}")
    level, digits = as_level(level), as_count("digits", digits, least=0)
    data, options = FittedData(X, y, weights, offset), ErrorOptions(cov, clusters, strata)
    columns, summaries, notes = dict[str, _ModelColumn](), {}, dict[str, list[str]]()
    unused_labels = dict(labels or {})
    has_intervals = False
    for key, value in models.items():
        heading, fits = str(key), list(value) if isinstance(value, Sequence) else [value]
        if not (fits and all(isinstance(fit, Fit) for fit in fits)):
            raise TypeError(f"models[{key!r}] must be a fit or a list of fits, not {value!r}")
        parts, results = [], []
        for fit in fits:
            summary, likelihood = summarize_fit(fit, "tabulate_models", data, options)
            parts.append(_build_column(summary, likelihood, level, digits, labels or {}))
            results.append(summary)
            has_intervals |= not fit.is_regularized
            for note in (f"{describe_model(fit)}.", *summary.notes):
                notes.setdefault(note, []).append(heading)
            for name in (*summary.term_columns, *summary.names) if unused_labels else ():
                unused_labels.pop(name, None)
        columns[heading] = _merge_columns(heading, parts)
        summaries[key] = results if isinstance(value, Sequence) else results[0]
    if unused_labels:
        raise ValueError(f"labels names {next(iter(unused_labels))!r}, which no model has")
    intervals = f" with {100 * level:g}% confidence intervals" if has_intervals else ""
    lines = [f"Odds ratios{intervals}."]
    for note, headings in notes.items():
        is_common = len(set(headings)) == len(columns)
        lines.append(note if is_common else f"{', '.join(dict.fromkeys(headings))}: {note}")
    return ModelTable(*_arrange_columns(columns), lines, summaries)


@host_compute_context()
def _count_outcomes(likelihood: Likelihood) -> Vector:
    """Return, as (1 + reported classes, 1 + columns), the sums of [1, X] over all observations and
    over each class. A sampled row counts once, whatever its weight.
    """
    fit = likelihood.fit
    weight_type = infer_weight_type(fit.training.row_stats, fit.weights_are)
    classes = np.array(get_reported_classes(fit))[:, None]

    def sum_block(block: Block) -> Vector:
        counts = block.weight_vector
        if weight_type not in ("counts", "trials"):
            counts = block.has_positive_weight.astype(np.float64)
        events = np.atleast_2d(block.y) if block.y.dtype.kind == "f" else block.y == classes
        by_row = np.vstack([counts, events * counts])
        X = getattr(likelihood.source, "uncentred", None) or block.X
        return np.column_stack([by_row.sum(axis=1), X.rmatvec(by_row)])

    return likelihood.source.reduce(sum_block)


def _format_odds_ratios(summary: Summary, fit: Fit, level: float, digits: int) -> list[str]:
    """Return a cell for each flat parameter."""

    def format_ratio(value: float) -> str:
        is_plain = 0.5 * 10.0**-digits <= value < 1e6
        return f"{value:.{digits}f}" if is_plain else f"{value:.{max(digits, 1)}g}"

    cells = list(map(format_ratio, summary.odds_ratios.ravel().tolist()))
    if not fit.is_regularized:
        intervals = summary.odds_ratio_conf_int(level).reshape(-1, 2).tolist()
        cells = [
            f"{cell} ({format_ratio(low)}, {format_ratio(high)})" if not math.isnan(low) else cell
            for cell, (low, high) in zip(cells, intervals, strict=True)
        ]
    return list(np.where(summary.estimable.ravel(), cells, "not estimable").tolist())


def _iter_outcomes(fit: Fit) -> Iterator[tuple[str, int, dict[int, int]]]:
    """Yield a heading, an index among the reported classes, and each column's flat parameter."""
    classes, is_listed = get_parameter_classes(fit), ~get_reference_mask(fit)
    for index in [0] if classes is None else np.unique(classes[is_listed]).tolist():
        is_selected = is_listed if classes is None else is_listed & (classes == index)
        columns = get_parameter_columns(fit)[is_selected].tolist()
        heading = "" if classes is None else f"y = {fit.classes.tolist()[index]}"
        yield heading, index, dict(zip(columns, np.flatnonzero(is_selected).tolist(), strict=True))


def _build_column(
    summary: Summary, likelihood: Likelihood, level: float, digits: int, labels: Mapping[str, str]
) -> _ModelColumn:
    fit, encoding = likelihood.fit, get_encoding(likelihood.fit)
    cells, totals = _format_odds_ratios(summary, fit, level, digits), _count_outcomes(likelihood)
    entries, statistics = {}, {"Observations": format_count(round(totals[0, 0]))}
    for outcome, class_index, parameters in _iter_outcomes(fit):
        counts = totals[[0, 1 + class_index]]
        if fit.family.shares_slopes:
            # No one class of an ordinal y is the event.
            counts[1] = np.nan
        else:
            statistics[f"Events, {outcome}".rstrip(", ")] = _format_counts(counts[:, 0])[1]
        for term, (name, columns) in zip(
            encoding.terms, get_term_columns(fit).items(), strict=True
        ):
            if summary.is_fixed_effect.flat[[parameters[column] for column in columns]].any():
                continue
            title, names = labels.get(name, name), [fit.column_names[column] for column in columns]
            levels = encoding.variables[term.variables[0]].levels
            if levels is None or len(term.variables) > 1:
                for column, coefficient in zip(columns, names, strict=True):
                    text = "" if coefficient == name else labels.get(coefficient, coefficient)
                    entries[_RowKey(outcome, title, text)] = _Entry(cells[parameters[column]])
                continue
            if len(columns) < len(levels):
                reference = _format_counts(counts[:, 0] - counts[:, columns].sum(axis=1))
                text = labels.get(f"{name}{levels[0]}", levels[0])
                entries[_RowKey(outcome, title, text)] = _Entry("1 (reference)", reference)
            for column, coefficient, text in zip(
                columns, names, levels[-len(columns) :], strict=True
            ):
                entry = _Entry(cells[parameters[column]], _format_counts(counts[:, column]))
                entries[_RowKey(outcome, title, labels.get(coefficient, text))] = entry
    measures = {"Log-likelihood": summary.loglik, "AIC": summary.aic, "BIC": summary.bic}
    if not math.isnan(summary.aic):
        statistics |= {name: format_number(value, ",.1f") for name, value in measures.items()}
    statistics["Pseudo R2"] = f"{summary.pseudo_r2:.3f}"
    return _ModelColumn(entries, statistics)


def _format_counts(counts: Vector) -> tuple[str, ...]:
    return tuple("" if math.isnan(n) else format_count(round(n, 6)) for n in counts.tolist())


def _merge_columns(heading: str, parts: list[_ModelColumn]) -> _ModelColumn:
    """Several fits in one column keep the counts on which they agree, and no fit statistics."""
    if len(parts) == 1:
        return parts[0]
    entries: dict[_RowKey, _Entry] = {}
    for part in parts:
        if repeated := entries.keys() & part.entries.keys():
            raise ValueError(
                f"models[{heading!r}] has two fits with the term {min(repeated).term}; give each "
                "its own column"
            )
        entries |= part.entries
    statistics = {
        name: value
        for name, value in parts[0].statistics.items()
        if name.startswith(("Observations", "Events"))
        and all(part.statistics.get(name) == value for part in parts)
    }
    return _ModelColumn(entries, statistics)


def _arrange_columns(
    columns: dict[str, _ModelColumn],
) -> tuple[list[str], list[TableRow], list[TableRow]]:
    """Return the header, the rows of odds ratios, and the rows of fit statistics.

    The counts appear once if the models agree on them, and otherwise beside each model.
    """
    keys = list(dict.fromkeys(key for column in columns.values() for key in column.entries))
    outcomes = {name: index for index, name in enumerate(dict.fromkeys(k.outcome for k in keys))}
    terms = {name: index for index, name in enumerate(dict.fromkeys(k.term for k in keys))}
    keys.sort(key=lambda key: (outcomes[key.outcome], terms[key.term]))
    entries = [[column.entries.get(key, _Entry("")) for column in columns.values()] for key in keys]
    distinct_counts = [{entry.counts for entry in row} - {()} for row in entries]
    are_separate = any(len(counts) > 1 for counts in distinct_counts)
    shared_header = ["N", "Events"] if any(distinct_counts) and not are_separate else []
    if not any(events for counts in distinct_counts for _, events in counts):
        del shared_header[1:]

    def join_cells(counts: Sequence[str], by_model: Sequence[_Entry]) -> list[str]:
        cells = list(counts or [""] * len(shared_header))[: len(shared_header)]
        for entry in by_model:
            cells += [*(entry.counts or ("", "")) * are_separate, entry.odds_ratio]
        return cells

    header = join_cells(shared_header, [_Entry(h, (f"{h} N", f"{h} events")) for h in columns])
    body = [
        TableRow(tuple(filter(None, key)), join_cells(max(counts, default=()), row))
        for key, counts, row in zip(keys, distinct_counts, entries, strict=True)
    ]
    names = dict.fromkeys(name for column in columns.values() for name in column.statistics)
    footer = [
        TableRow(
            (name,), join_cells((), [_Entry(c.statistics.get(name, "")) for c in columns.values()])
        )
        for name in sorted(names, key=lambda name: (name != "Observations", name[:6] != "Events"))
    ]
    return header, body, footer
