"""Type II tests of each term: likelihood-ratio tests, or Wald F tests under a robust covariance."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from jaxlogreg.api.result import Fit
from jaxlogreg.backends.arrays import Indices, Vector
from jaxlogreg.backends.threads import host_compute_context
from jaxlogreg.diagnosis.collinearity import find_aliased_columns
from jaxlogreg.formatting import Grid, Report, format_p_value
from jaxlogreg.inputs.clustering import RowLabels
from jaxlogreg.inputs.containers import Container
from jaxlogreg.optimization.problem import build_problem
from jaxlogreg.optimization.status import Status
from jaxlogreg.progress import Progress
from jaxlogreg.solvers import runner
from jaxlogreg.solvers.auto import DEFAULT_OPTIONS
from jaxlogreg.stats.coefficients import get_column_parameters, get_encoding
from jaxlogreg.stats.covariance import (
    CovarianceKind,
    ErrorOptions,
    FittedData,
    build_covariance,
    choose_covariance_kind,
)
from jaxlogreg.stats.distributions import compute_upper_tail
from jaxlogreg.stats.estimates import format_numbers
from jaxlogreg.stats.information import Covariance
from jaxlogreg.stats.likelihood import Likelihood, require_inference
from jaxlogreg.stats.parameters import get_column_mask, get_parameter_columns, get_reference_mask
from jaxlogreg.stats.wald import compute_wald_statistics, is_testable_size

# The error that a refit may leave in its deviance.
_DEVIANCE_TOLERANCE = 1e-5


@dataclass(frozen=True, eq=False, repr=False)
class TermTests(Report):
    """An entry for each term. `df_denominator` is None for chi-squared, and a number for F."""

    names: list[str]
    statistic: Vector
    df: Indices
    df_denominator: float | None = None
    _heading: str = "Likelihood-ratio tests of each term (type II)"

    @property
    def p_value(self) -> Vector:
        denominator = self.df_denominator or math.inf
        # With an infinite denominator, F times its degrees of freedom is chi-squared.
        statistics = self.statistic * (self.df if self.df_denominator == math.inf else 1)
        pairs = zip(statistics.tolist(), self.df.tolist(), strict=True)
        return np.array([compute_upper_tail(statistic, df, denominator) for statistic, df in pairs])

    def to_columns(self) -> dict[str, Collection[object]]:
        columns: dict[str, Collection[object]] = {"term": self.names, "statistic": self.statistic}
        columns["df"] = self.df
        if self.df_denominator is not None:
            columns["df_denominator"] = np.full(len(self.names), self.df_denominator)
        return columns | {"p_value": self.p_value}

    def _sections(self) -> list[str | Grid]:
        header = "", "chi-squared" if self.df_denominator is None else "F", "df", "p-value"
        cells = format_numbers(self.statistic, ".4f"), map(str, self.df)
        rows = zip(self.names, *cells, map(format_p_value, self.p_value), strict=True)
        notes = []
        if not self.df.all():
            notes.append("A term with 0 df is not estimable: the other terms span it.")
        if self.df_denominator is not None and np.isnan(self.statistic[self.df > 0]).any():
            notes.append("A term with no statistic has too many coefficients for this covariance.")
        return [self._heading, Grid([header, *rows]), "\n".join(notes)]


@host_compute_context()
def term_tests(
    fit: Fit,
    X: Container,
    y: ArrayLike | None = None,
    *,
    cov: CovarianceKind | None = None,
    clusters: RowLabels | None = None,
    strata: RowLabels | None = None,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
) -> TermTests:
    """Test each term, given the other terms but for the interactions that contain it.

    The tests are likelihood-ratio tests; for a Firth fit, under the full model's penalty. With a
    robust `cov`, `clusters`, `strata` or sampling weights they are Wald F tests.
    """
    require_inference(fit, "term_tests")
    options, encoding = ErrorOptions(cov, clusters, strata), get_encoding(fit)
    is_wald = choose_covariance_kind(fit, "term_tests", options) != "model"
    covariance = build_covariance(fit, "term_tests", FittedData(X, y, weights, offset), options)
    variables = [set(term.variables) for term in encoding.terms]
    # For each term, the interactions that contain it, and those with the term itself.
    containing = [
        frozenset(index for index, other in enumerate(variables) if term < other)
        for term in variables
    ]
    including = [terms | {index} for index, terms in enumerate(containing)]
    term_sets = [terms for terms in dict.fromkeys(including + containing) if terms]
    column_sets = [
        np.concatenate([encoding.term_column_indices[t] for t in sorted(s)]) for s in term_sets
    ]
    run_tests = _run_wald_tests if is_wald else _run_likelihood_ratio_tests
    results = dict(zip(term_sets, run_tests(covariance, column_sets), strict=True))
    differences = [
        np.subtract(results[outer], results.get(inner, (0.0, 0)))
        for outer, inner in zip(including, containing, strict=True)
    ]
    statistics, df = np.reshape(differences, (-1, 2)).T
    statistics, df = np.where(df > 0, statistics.clip(0), np.nan), df.astype(np.intp)
    if not is_wald:
        return TermTests(encoding.term_names, statistics, df)
    heading = f"Wald F tests of each term (type II); errors {covariance.description}"
    if covariance.df < math.inf:
        heading += f"; {covariance.df:,} denominator df"
    return TermTests(encoding.term_names, statistics / df, df, covariance.df, heading)


def _run_wald_tests(
    covariance: Covariance, column_sets: Sequence[Indices]
) -> list[tuple[float, int]]:
    """Return the chi-squared statistic and df for each set's coefficients all being 0."""
    fit, results, hypotheses = covariance.likelihood.fit, [], {}
    for index, columns in enumerate(column_sets):
        indices = np.flatnonzero(get_column_mask(fit, 1 + columns))
        df = len(get_column_parameters(fit, 1 + columns))
        if is_testable_size(fit, len(indices)):
            gradients = covariance.estimability.find_testable_gradients(indices)
            if 0 < (df := len(gradients)) <= covariance.df:
                hypotheses[index] = gradients, 0.0
        results.append((math.nan if df else 0.0, df))
    statistics = compute_wald_statistics(covariance, [*hypotheses.values()]) if hypotheses else []
    for index, statistic in zip(hypotheses, statistics, strict=True):
        results[index] = statistic, results[index][1]
    return results


def _run_likelihood_ratio_tests(
    covariance: Covariance, column_sets: Sequence[Indices]
) -> list[tuple[float, int]]:
    results = []
    with Progress(None, "test", " terms", len(column_sets)) as progress:
        for columns in column_sets:
            results.append(_refit_without(covariance.likelihood, columns))
            progress.update(len(results))
    return results


def _refit_without(likelihood: Likelihood, columns: Indices) -> tuple[float, int]:
    """Return the increase in deviance, and the decrease in rank, without these columns of X."""
    problem, fit = likelihood.problem, likelihood.fit
    excluded = columns.tolist()
    if fit.model.aliased:
        # An aliased column is restored if these columns were needed to span it.
        model = problem.model._replace(aliased=tuple(excluded))
        excluded += find_aliased_columns(problem.source, model, np.arange(problem.source.shape[1]))
    parameter_columns = get_parameter_columns(fit)[~get_reference_mask(fit)] - 1
    df = int(
        np.isin(parameter_columns, excluded).sum()
        - np.isin(parameter_columns, fit.model.aliased).sum()
    )
    if not df:
        return 0.0, 0
    if fit.firth:
        # The full model's penalty is defined on its own columns, so none can be restored.
        if not set(fit.model.aliased) <= set(excluded):
            return math.nan, df
        point = likelihood.minimize_without(get_column_parameters(fit, 1 + columns))
        return likelihood.compute_deviance_difference(point), df
    deviance_per_cost = 2 * float(problem.objective.total_weight)
    tol = np.clip(
        _DEVIANCE_TOLERANCE / (deviance_per_cost * likelihood.mle_point.cost), 1e-14, 1e-8
    )
    model = problem.model._replace(aliased=tuple(sorted(excluded)))
    options = DEFAULT_OPTIONS._replace(tol=float(tol), devices=problem.options.devices)
    refit = runner.solve_problem(build_problem(problem.source, model, options))
    if refit.status not in (Status.CONVERGED, Status.TOL_UNREACHABLE):
        raise RuntimeError(f"a fit without one of the terms failed. {refit.status.message}")
    return deviance_per_cost * float(refit.least_cost - likelihood.mle_point.cost), df
