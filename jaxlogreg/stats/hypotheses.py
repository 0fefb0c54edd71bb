"""The result of a hypothesis test; the likelihood-ratio and Hosmer-Lemeshow tests."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from jaxlogreg.api.result import Fit
from jaxlogreg.data.base import RowStatistics
from jaxlogreg.data.fingerprint import find_unspanned_column
from jaxlogreg.formatting import Grid, Report, format_p_value
from jaxlogreg.inputs.containers import Container
from jaxlogreg.inputs.reading import read_known
from jaxlogreg.inputs.validation import as_count, as_flag
from jaxlogreg.inputs.weights import has_true_likelihood, require_weight_type
from jaxlogreg.stats.coefficients import get_encoding
from jaxlogreg.stats.covariance import require_true_likelihood
from jaxlogreg.stats.distributions import compute_upper_tail
from jaxlogreg.stats.likelihood import describe_mismatch, rebuild_likelihood
from jaxlogreg.stats.parameters import get_free_mask
from jaxlogreg.stats.scores import compute_scores, read_evaluation_rows

# Checksums of equal values agree to this relative error, even if one copy is in float32.
_CHECKSUM_TOLERANCE = 1e-7


@dataclass(frozen=True, repr=False)
class HypothesisTest(Report):
    """The statistic is chi-squared; or with clusters F, which has a finite `df_denominator`."""

    name: str
    statistic: float
    df: int
    df_denominator: float = math.inf

    @property
    def p_value(self) -> float:
        return compute_upper_tail(self.statistic, self.df, self.df_denominator)

    def to_columns(self) -> dict[str, list[str | float]]:
        fields = "statistic", "df", "df_denominator", "p_value"
        return {"test": [self.name], **{name: [getattr(self, name)] for name in fields}}

    def _sections(self) -> list[str | Grid]:
        result = f"chi-squared {self.statistic:.4f} on {self.df}"
        if self.df_denominator < math.inf:
            result = f"F {self.statistic:.4f} on {self.df} and {self.df_denominator:.0f}"
        return [f"{self.name}: {result} degrees of freedom, p-value {format_p_value(self.p_value)}"]


def lr_test(reduced: Fit, full: Fit) -> HypothesisTest:
    """The likelihood-ratio test of two nested fits to the same rows, given in either order."""
    for fit in (reduced, full):
        require_true_likelihood(fit, "lr_test")
        if fit.firth:
            raise ValueError(
                "lr_test cannot compare Firth fits, since each has its own penalty. "
                "Use term_tests or profile_interval on the larger fit."
            )
    if reduced.family != full.family and (reduced.family.name or full.family.name):
        raise ValueError("lr_test needs two fits of the same family, to the same classes")
    reduced, full = sorted([reduced, full], key=lambda fit: get_free_mask(fit).sum())
    _require_same_rows(reduced, full)
    df = int(get_free_mask(full).sum() - get_free_mask(reduced).sum())
    if df == 0:
        raise ValueError("lr_test needs nested fits, but they have the same number of parameters")
    _require_nested(reduced, full)
    cost_decrease = reduced.training.least_cost - full.training.least_cost
    if cost_decrease < -full.training.tol * full.cost:
        raise ValueError("lr_test needs nested fits, but the larger one fits worse")
    statistic = max(float(2 * full.training.row_stats.total_weight * cost_decrease), 0.0)
    return HypothesisTest("Likelihood-ratio test", statistic, df)


def _get_column_names(fit: Fit) -> tuple[str | None, ...]:
    """Return the names of the columns that y, the weights and the groups came from, if any."""
    named, formula = dict(fit.schema.named), get_encoding(fit).formula
    y_name = named.get("y") if formula is None else formula.response.source
    return y_name, named.get("weights"), named.get("groups")


def _require_same_rows(first: Fit, second: Fit) -> None:
    fits, statistics = (first, second), (first.training.row_stats, second.training.row_stats)
    dropped = {(row_stats.n_dropped, row_stats.dropped_checksum) for row_stats in statistics}
    weights = [np.ravel(fit.training.weights) for fit in fits if np.ndim(fit.training.weights)]
    name_pairs = zip(*map(_get_column_names, fits), strict=True)
    are_same = (
        describe_mismatch(*statistics) is None
        and (first.positive, len(first.classes)) == (second.positive, len(second.classes))
        and all(len({*names} - {None}) < 2 for names in name_pairs)
        # One fit's table may already have lacked the rows that the other dropped.
        and len(dropped - {(0, 0)}) <= 1
        and (len(weights) < 2 or len(dropped) > 1 or np.array_equal(weights[0], weights[1]))
    )
    if not are_same:
        counts = " and ".join(f"{row_stats.n_dropped:,}" for row_stats in statistics)
        advice = f": they dropped different rows for missing values ({counts}). Drop those first."
        raise ValueError(
            "lr_test needs two fits to the same rows, y and weights" + advice * (len(dropped) > 1)
        )


def _require_nested(reduced: Fit, full: Fit) -> None:
    inner, outer = reduced.training.fingerprint, full.training.fingerprint
    offset_error = ValueError("lr_test needs two fits with the same offset, but theirs differ")
    if inner is None or outer is None:
        # A file in format 1 or 2 has no fingerprint.
        if reduced.training.row_stats.n_offsets != full.training.row_stats.n_offsets:
            raise offset_error
        return
    if not math.isclose(inner.y_checksum, outer.y_checksum, rel_tol=_CHECKSUM_TOLERANCE):
        raise ValueError("lr_test needs two fits to the same rows in the same order, but y differs")
    if not math.isclose(inner.offset_checksum, outer.offset_checksum, rel_tol=_CHECKSUM_TOLERANCE):
        raise offset_error
    if unspanned := find_unspanned_column(
        inner, outer, (reduced.has_intercept, full.has_intercept)
    ):
        name = reduced.column_names[unspanned[0]]
        if unspanned[1] == "absent":
            raise ValueError(
                f"lr_test needs nested fits, but the smaller one's column {name} is no linear "
                "combination of the larger one's columns. Compare them by aic or bic."
            )
        raise ValueError(
            f"lr_test needs nested fits, but the smaller one's column {name} is not among the "
            "larger one's, which are too many to check for a linear combination. Add the smaller "
            "model's terms to the larger one, which changes nothing if they are nested."
        )


def hosmer_lemeshow(
    fit: Fit,
    X: Container,
    y: ArrayLike | None = None,
    groups: int = 10,
    *,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    held_out: bool | None = None,
) -> HypothesisTest:
    """Compare observed and expected events in `groups` bins of fitted probability.

    Bins end at quantiles and never split ties. The degrees of freedom are the bins minus two on the
    data that was fitted, and the bins on `held_out` rows, which may be those of any fit. By default
    the rows are held out if their number differs from the fit's.
    """
    fit.require_binary("hosmer_lemeshow")
    fit.require_logistic("hosmer_lemeshow")
    groups = as_count("groups", groups, least=3)
    if held_out is None:
        # The rows can be counted without the fit's offset.
        schema = fit.schema._replace(needs_offset=False)
        row_count = read_known(schema, X, y, weights, offset).row_stats.n_rows
        held_out = row_count != fit.training.row_stats.n_rows
    if as_flag("held_out", held_out):
        source = read_evaluation_rows(fit, X, y, weights, offset)
        _require_counts(fit, source.row_stats)
    else:
        require_true_likelihood(fit, "hosmer_lemeshow")
        source = rebuild_likelihood(fit, X, y, weights, offset, needs_hessian=False).source
    sizes, observed, expected = compute_scores(fit, source).compute_bins(groups)
    if len(sizes) < 3:
        raise ValueError(
            f"hosmer_lemeshow needs three bins, and the probabilities form {len(sizes)}"
        )
    variances = expected * (1 - expected / sizes)
    terms = np.zeros(len(sizes))
    np.divide((observed - expected) ** 2, variances, terms, where=variances > 0)
    return HypothesisTest(
        "Hosmer-Lemeshow test", float(terms.sum()), len(sizes) - 2 * (not held_out)
    )


def _require_counts(fit: Fit, row_stats: RowStatistics) -> None:
    weights_are = fit.weights_are if row_stats.n_weighted else None
    weight_type = require_weight_type(row_stats, weights_are, "hosmer_lemeshow")
    if not has_true_likelihood(row_stats, weight_type):
        raise ValueError(
            "hosmer_lemeshow needs held-out rows that are cases, or whose weights count cases"
        )
