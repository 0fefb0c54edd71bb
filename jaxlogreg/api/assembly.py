"""Building a `Fit` from a solver's result, and warning about its defects."""

__lazy_modules__ = ["jaxlogreg.diagnosis.estimability"]

from dataclasses import replace

import numpy as np

from jaxlogreg.api.multilabel import MultilabelFit
from jaxlogreg.api.record import LabelResult
from jaxlogreg.api.result import Fit, Training
from jaxlogreg.data.base import Source
from jaxlogreg.data.fingerprint import Fingerprint, compute_fingerprint
from jaxlogreg.diagnosis.collinearity import find_constant_columns
from jaxlogreg.diagnosis.estimability import find_inestimable_indices
from jaxlogreg.errors import (
    CollinearityWarning,
    ConvergenceWarning,
    format_column_list,
    format_names,
    warn,
)
from jaxlogreg.inputs.reading import Data
from jaxlogreg.inputs.schema import Schema
from jaxlogreg.optimization.options import Model
from jaxlogreg.optimization.problem import Problem
from jaxlogreg.optimization.status import Status
from jaxlogreg.solvers.runner import Outcome


def as_fit(outcome: Outcome, problem: Problem, schema: Schema, data: Data | None = None) -> Fit:
    source, model, options, params = problem.source, problem.model, problem.options, outcome.params
    if outcome.status is Status.CONVERGED or not model.l1:
        params = problem.identify(params, schema.labels.baseline_index)
    if (trace := outcome.trace) is not None:
        trace = replace(trace, params=model.family.to_public(trace.params))
    weights, offset = (None, None) if data is None else (data.weights, data.offset)
    return (MultilabelFit if outcome.labels else Fit)(
        params=np.asarray(model.family.to_public(params)),
        cost=outcome.cost,
        status=outcome.status,
        gap=outcome.gap,
        n_iter=outcome.n_iter,
        n_passes=outcome.run_stats.passes + outcome.run_stats.check_passes,
        plan=problem.plan,
        model=model,
        schema=schema,
        training=Training(
            source.row_stats,
            options.tol,
            outcome.least_cost,
            weights,
            offset,
            None if outcome.labels else _make_fingerprint(source, model, outcome.status),
            None if data is None else data.groups,
            options.devices,
        ),
        trace=trace,
        label_results=_make_label_results(outcome, source) if outcome.labels else (),
    )


def _make_label_results(outcome: Outcome, source: Source) -> tuple[LabelResult, ...]:
    return tuple(
        LabelResult(each.status, each.cost, each.gap, each.n_iter, int(y.sum()))
        for each, y in zip(outcome.labels, source.get_all_rows().y, strict=True)
    )


def _make_fingerprint(source: Source, model: Model, status: Status) -> Fingerprint | None:
    """Return None for a fit that `lr_test` refuses, so that a path of penalties computes none."""
    if (
        model.is_regularized
        or model.firth
        or not model.family.is_logistic
        or status is not Status.CONVERGED
    ):
        return None
    fields = source.all_gather(lambda: list(compute_fingerprint(source.get_fingerprint_rows())))
    return Fingerprint._make(fields[0])


def warn_of_faults(result: Fit, source: Source) -> None:
    if result.model.aliased:
        constants = "a constant in each group" if result.family.has_groups else "the intercept"
        message = (
            f"Dropped {format_column_list(result.aliased)}: a linear combination of {constants} "
            "and earlier columns. A dropped column has coefficient 0, and is listed in fit.aliased."
        )
        if not result.label_results and len(
            indices := find_inestimable_indices(source, result.model)
        ):
            names = format_names([result.column_names[index] for index in indices], 12)
            message += f" These coefficients depend on that choice, so are not estimable: {names}."
        warn(message, CollinearityWarning)
    constant = find_constant_columns(source) if result.is_penalised and result.has_intercept else []
    constant = [index for index in constant if index not in result.model.aliased]
    if constant_names := [result.column_names[1 + index] for index in constant]:
        warn(
            f"X is constant in {format_column_list(constant_names)}. The model has an intercept "
            "already, so the penalty sends that coefficient to 0.",
            CollinearityWarning,
        )
    if result.label_results:
        _warn_of_labels(result)
    elif not result.converged:
        warn(f"The fit did not converge. {result.status.message}", ConvergenceWarning)


def _warn_of_labels(result: Fit) -> None:
    names_by_cause: dict[str, list[str]] = {}
    for label, each in zip(result.classes.tolist(), result.label_results, strict=True):
        cause = each.status.message
        if each.status is Status.SEPARATED and each.cost == 0:
            cause = "Such a label never occurs or always does, so its probability is 0 or 1."
        if each.status is not Status.CONVERGED:
            names_by_cause.setdefault(cause, []).append(repr(label))
    for cause, names in names_by_cause.items():
        warn(
            f"{len(names)} of {len(result.classes)} labels did not converge: "
            f"{format_names(names, 12)}. {cause} fit.statuses has each label's status.",
            ConvergenceWarning,
        )
