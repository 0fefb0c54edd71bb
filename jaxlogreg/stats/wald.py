"""Wald tests and contrasts of coefficients."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from jaxlogreg.api.result import Fit
from jaxlogreg.backends.arrays import Indices, Vector
from jaxlogreg.backends.threads import host_compute_context
from jaxlogreg.inputs.clustering import RowLabels
from jaxlogreg.inputs.containers import Container
from jaxlogreg.inputs.validation import as_numbers
from jaxlogreg.optimization.plan.thresholds import MAX_HESSIAN_DIMENSION
from jaxlogreg.stats.coefficients import (
    CoefficientKey,
    CoefficientKeys,
    find_column,
    find_estimated_parameters,
    find_parameters,
    format_key,
    is_class_pair,
    is_term_key,
    list_keys,
)
from jaxlogreg.stats.covariance import CovarianceKind, ErrorOptions, FittedData, build_covariance
from jaxlogreg.stats.delta import apply_delta_method
from jaxlogreg.stats.estimates import Layout, LogOdds
from jaxlogreg.stats.hypotheses import HypothesisTest
from jaxlogreg.stats.information import Covariance
from jaxlogreg.stats.likelihood import make_unit_rows, require_inference
from jaxlogreg.stats.parameters import get_free_mask, get_parameter_classes, get_reference_mask

# A robust covariance matrix with a smaller ratio of eigenvalues, after whitening, is singular.
_MIN_EIGENVALUE_RATIO = 1e-12


def is_testable_size(fit: Fit, count: int) -> bool:
    """Return whether the matrices for a Wald test of `count` coefficients are within the limit."""
    return (
        count <= MAX_HESSIAN_DIMENSION and count * fit.params.size <= 4 * MAX_HESSIAN_DIMENSION**2
    )


def compute_wald_statistics(
    covariance: Covariance, hypotheses: Sequence[tuple[Vector, Vector | float]]
) -> list[float]:
    """Return the chi-squared statistic of each hypothesis L·params = values, given as (L, values).

    It is NaN if the covariance of L·params is singular. All share one pass over the rows.
    """
    # Each is restated in combinations that are uncorrelated under the model, to keep its digits.
    factors = [np.linalg.qr(covariance.whiten(gradients).T) for gradients, _ in hypotheses]
    matrix = covariance.compute_matrix(np.concatenate([basis.T for basis, _ in factors]))
    params, statistics, start = covariance.likelihood.fit.params.ravel(), [], 0
    for (gradients, values), (_, triangle) in zip(hypotheses, factors, strict=True):
        rows = slice(start, start := start + len(gradients))
        deviations = np.linalg.solve(triangle.T, gradients @ params - values)
        variances, axes = np.linalg.eigh(matrix[rows, rows])
        is_singular = variances[0] <= _MIN_EIGENVALUE_RATIO * variances[-1]
        statistic = float(np.sum((deviations @ axes) ** 2 / variances))
        statistics.append(math.nan if is_singular or len(gradients) > covariance.df else statistic)
    return statistics


@host_compute_context()
def wald_test(
    fit: Fit,
    X: Container,
    y: ArrayLike | CoefficientKeys | None = None,
    which: CoefficientKeys | None = None,
    values: ArrayLike = 0.0,
    *,
    cov: CovarianceKind | None = None,
    clusters: RowLabels | None = None,
    strata: RowLabels | None = None,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
) -> HypothesisTest:
    """Test that the coefficients `which` equal `values`. After a table alone, `which` comes next.

    `which` has names, indices in `fit.names`, or terms such as a factor. With more than two
    classes each stands for every class's coefficient, and a pair (class, name) for one.
    """
    require_inference(fit, "wald_test")
    y, which = _shift_arguments(fit, y, which, "which, the coefficients to test")
    keys = list_keys(fit, which)
    indices = find_estimated_parameters(fit, keys)
    if hasattr(values, "iloc"):
        raise ValueError(
            "values has labels, and could be matched by those or by position. Pass "
            "values[which].to_numpy(), or values.to_numpy()."
        )
    values = as_numbers("values", values)
    if values.shape not in ((), (len(indices),)) or not np.isfinite(values).all():
        raise ValueError(f"values must be one finite number, or {len(indices)} of them")
    if not is_testable_size(fit, len(indices)):
        raise ValueError(
            f"{len(indices):,} coefficients are too many for wald_test; use term_tests"
        )
    data, options = FittedData(X, y, weights, offset), ErrorOptions(cov, clusters, strata)
    covariance = build_covariance(fit, "wald_test", data, options)
    gradients, values = _state_hypothesis(covariance, keys, indices, values)
    [statistic] = compute_wald_statistics(covariance, [(gradients, values)])
    df, has_clusters = len(gradients), covariance.df < math.inf
    if math.isnan(statistic):
        units = "clusters" if has_clusters else "rows"
        raise ValueError(f"there are too few {units} to test {df} coefficients at once")
    return HypothesisTest("Wald test", statistic / (df if has_clusters else 1), df, covariance.df)


def _state_hypothesis(
    covariance: Covariance, keys: list[CoefficientKey], indices: Indices, values: Vector
) -> tuple[Vector, Vector | float]:
    """A term whose coefficients are not all estimable is tested by its estimable combinations."""
    fit, estimability = covariance.likelihood.fit, covariance.estimability
    is_determined = (estimability.parameter_mask | ~get_free_mask(fit)).ravel()
    if not (inestimable := [k for k in keys if not is_determined[find_parameters(fit, k)].all()]):
        return make_unit_rows(indices, fit.params.size), values
    refused = [key for key in inestimable if values.any() or not is_term_key(fit, key)]
    if not refused:
        named = np.concatenate([find_parameters(fit, key) for key in keys])
        if len(gradients := estimability.find_testable_gradients(named)):
            return gradients, 0.0
    raise ValueError(
        f"{format_key(fit, (refused or inestimable)[0])} is not estimable: its value depends on "
        "which collinear columns were dropped, so it cannot be tested. Test a whole term against "
        "0, or remove the collinear terms."
    )


def _shift_arguments[T](
    fit: Fit, y: ArrayLike | T | None, following: T | None, description: str
) -> tuple[ArrayLike | None, T]:
    """Return y and the next argument, which is passed in y's position after a table alone."""
    if following is not None:
        return y, following  # type: ignore[return-value]
    is_labels = fit.schema.response is None and np.size(y) == fit.training.row_stats.n_rows  # type: ignore[arg-type]
    if y is None or is_labels:
        raise TypeError(f"pass {description}")
    return None, y  # type: ignore[return-value]


@host_compute_context()
def contrast(
    fit: Fit,
    X: Container,
    y: ArrayLike | Mapping[CoefficientKey, float] | None = None,
    combination: Mapping[CoefficientKey, float] | None = None,
    *,
    cov: CovarianceKind | None = None,
    clusters: RowLabels | None = None,
    strata: RowLabels | None = None,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
) -> LogOdds:
    """A linear combination of coefficients, given as {name: multiplier}, and its odds ratio.

    After a table alone, `combination` comes next. With more than two classes there is one for
    each class; or a single one, if the keys are pairs (class, name). It is NaN if not estimable.
    """
    require_inference(fit, "contrast")
    y, combination = _shift_arguments(fit, y, combination, "a combination, as {name: number}")
    if not isinstance(combination, Mapping):
        raise TypeError(f"combination must be a dict of {{name: number}}, not {combination!r}")
    multipliers = as_numbers("combination", list(combination.values()))
    if multipliers.ndim != 1 or not (multipliers.any() and np.isfinite(multipliers).all()):
        raise ValueError("combination must give each name one finite number, and not all 0")
    if len(key_kinds := {is_class_pair(key, fit) for key in combination}) > 1:
        raise ValueError("the keys of combination must all be names, or all pairs (class, name)")
    gradient, parts = np.zeros(fit.params.size), []
    is_reference = get_reference_mask(fit).ravel()
    for key, multiplier in zip(combination, multipliers.tolist(), strict=True):
        *label, name = key if is_class_pair(key, fit) else [key]
        name = ": ".join([*map(str, label), fit.names[find_column(fit, name)]])
        indices = find_parameters(fit, key)
        if is_reference[indices].all():
            raise ValueError(f"{format_key(fit, key)} was not estimated: it is held at 0")
        gradient[indices[~is_reference[indices]]] += multiplier
        factor = "" if abs(multiplier) == 1 else f"{abs(multiplier):g} * "
        parts.append(f"{'-' if multiplier < 0 else '+'} {factor}{name}")
    jacobian = gradient[None]
    if (classes := get_parameter_classes(fit)) is not None and not key_kinds.pop():
        jacobian = (np.equal.outer(range(len(fit.classes)), classes.ravel()) * gradient)[:, None]
    data, options = FittedData(X, y, weights, offset), ErrorOptions(cov, clusters, strata)
    covariance = build_covariance(fit, "contrast", data, options)
    values = jacobian @ covariance.likelihood.fit.params.ravel()
    estimates, errors, notes = apply_delta_method(covariance, values, jacobian)
    layout = Layout(
        f"A contrast of the coefficients; errors {covariance.description}",
        {"contrast": [" ".join(parts).removeprefix("+ ")]},
        fit.classes,
        notes,
        np.asarray(jacobian.any(axis=-1)),
    )
    return LogOdds(estimates, errors, layout)
