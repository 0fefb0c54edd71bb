"""The table of coefficients and the fit statistics that a paper reports."""

__lazy_modules__ = [f"jaxlogreg.stats.{name}" for name in ("influence", "profiles", "sandwich")]

import math
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from jaxlogreg.api.result import Fit
from jaxlogreg.backends.arrays import Indices, Mask, Vector
from jaxlogreg.backends.threads import host_compute_context
from jaxlogreg.data.base import Block
from jaxlogreg.errors import format_names
from jaxlogreg.formatting import Grid, format_count, format_number, format_p_value
from jaxlogreg.inputs.clustering import RowLabels
from jaxlogreg.inputs.containers import Container
from jaxlogreg.inputs.weights import (
    WeightType,
    compute_effective_weight,
    count_observations,
    has_true_likelihood,
    infer_weight_type,
)
from jaxlogreg.stats.coefficients import get_column_parameters, get_term_columns
from jaxlogreg.stats.covariance import CovarianceKind, ErrorOptions, FittedData, build_covariance
from jaxlogreg.stats.delta import compute_errors
from jaxlogreg.stats.distributions import compute_upper_tail
from jaxlogreg.stats.estimability import Estimability
from jaxlogreg.stats.estimates import Errors, Layout, LogOdds
from jaxlogreg.stats.influence import compute_saturated_losses
from jaxlogreg.stats.information import Covariance
from jaxlogreg.stats.likelihood import (
    Likelihood,
    make_penalty_error,
    make_unit_rows,
    rebuild_likelihood,
    require_inference,
)
from jaxlogreg.stats.parameters import (
    describe_model,
    get_free_mask,
    get_parameter_columns,
    get_reference_mask,
)
from jaxlogreg.stats.profiles import Profiles
from jaxlogreg.stats.sandwich import Sandwich

# Fixed effects of at least this many levels, with fewer rows than this in each, cause a clear bias.
_MIN_STRATA, _MIN_ROWS_PER_LEVEL = 10, 10
_WEIGHT_NOTES = {
    "counts": "Weights are counts: a weight of 3 is three observations.",
    "trials": "y holds proportions, and weights are the trials in each group.",
    "sampling": "Weights are sampling weights: only their ratios matter.",
    None: "Weights were not declared, so deviances take them at face value.",
}


@dataclass(frozen=True, eq=False, repr=False)
class Summary(LogOdds):
    """Arrays have the shape of the fit's `params`. `cov` is of those flattened, less fixed effects.

    `aic`, `bic` and `lr_p_value` need a true, unpenalised likelihood: with sampling weights they
    are NaN, and so are the first two with a penalty, and the last with clusters. A coefficient
    that is not `estimable` keeps the value that predictions use, and has NaN for its odds ratio,
    error, test and interval.
    """

    n: float
    n_dropped: int
    loglik: float
    deviance: float
    null_deviance: float
    aic: float
    bic: float
    pseudo_r2: float
    _lr_p_value: float
    estimable: Mask
    # Each term's indices in `names`.
    term_columns: dict[str, Indices]
    is_fixed_effect: Mask
    # The source of tests and intervals, if that is not the standard errors.
    _profiles: "Profiles | None"
    # An ordinal model's thresholds have no odds ratios.
    _is_threshold: Mask

    _estimate_heading: ClassVar = "coef"

    @property
    def names(self) -> list[str]:
        return list(self._layout.labels["term"])

    @property
    def params(self) -> Vector:
        return self.estimates

    @property
    def odds_ratios(self) -> Vector:
        return np.where(self.estimable & ~self._is_threshold, super().odds_ratios, np.nan)

    def odds_ratio_conf_int(self, level: float = 0.95) -> Vector:
        return np.where(self._is_threshold[..., None], np.nan, super().odds_ratio_conf_int(level))

    def _get_numbers(self, level: float) -> dict[str, Vector]:
        return {
            name: np.where(self._is_threshold, np.nan, values) if "odds" in name else values
            for name, values in super()._get_numbers(level).items()
        }

    @property
    def lr_p_value(self) -> float:
        """Of the likelihood-ratio test against the model with no columns."""
        if self._errors is None:
            raise make_penalty_error("A p-value")
        return self._lr_p_value

    @cached_property
    def z(self) -> Vector:
        if self._profiles is None:
            return super().z
        return np.where(self.estimable, self._profiles.signed_roots, np.nan)

    def conf_int(self, level: float = 0.95) -> Vector:
        if self._profiles is None:
            return super().conf_int(level)
        return np.where(
            self.estimable[..., None], self._profiles.compute_all_intervals(level), np.nan
        )

    def _sections(self) -> list[str | Grid]:
        is_printed = ~self.is_fixed_effect[self._layout.is_listed]
        columns = {name: values[is_printed] for name, values in self.to_columns().items()}
        if "class" in columns:
            pairs = zip(columns.pop("class"), columns["term"], strict=True)
            columns["term"] = np.array([f"{label}: {name}" for label, name in pairs], object)
        statistics = [
            ["Log-likelihood", f"{self.loglik:.4f}", "  AIC", format_number(self.aic, ".4f")],
            ["Deviance", f"{self.deviance:.4f}", "  BIC", format_number(self.bic, ".4f")],
            ["Null deviance", f"{self.null_deviance:.4f}", "  Pseudo R2", f"{self.pseudo_r2:.4f}"],
            ["LR test p-value", format_p_value(self._lr_p_value), "", ""],
        ]
        return [
            self._layout.heading,
            self._build_grid({"": columns.pop("term"), **columns}),
            Grid(statistics, has_header=False),
            "\n".join(self.notes),
        ]


def summary(
    fit: Fit,
    X: Container,
    y: ArrayLike | None = None,
    *,
    cov: CovarianceKind | None = None,
    clusters: RowLabels | None = None,
    strata: RowLabels | None = None,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    distributed: bool = False,
) -> Summary:
    """Standard errors, tests and fit statistics, on the data that was fitted.

    Args:
        X, y: as they were fitted. After a formula, pass only the table.
        cov: "model", "HC0", "HC1", "HC3" or "sampling". By default "model"; or "sampling" with
            sampling weights or `strata`; or "HC1" with `clusters`.
        clusters: a label for each row, or a column's name, for errors that allow for correlation
            within each cluster; or a list of two such.
        strata: a label for each row, or a column's name, for a stratified survey. Clusters nest
            within strata, so their labels may repeat.
        weights, offset: the fit's own by default. Pass them if the rows are in another order, or
            if the model was loaded from a file.
        distributed: as in `fit`.

    >>> import jaxlogreg as jlr
    >>> X, y = [[0], [1]], [0.25, 0.75]
    >>> jlr.summary(jlr.fit(X, y, weights=[40, 40]), X, y).std_errors.round(4).tolist()
    [0.3651, 0.5164]
    """
    data = FittedData(X, y, weights, offset, distributed)
    return summarize_fit(fit, "summary", data, ErrorOptions(cov, clusters, strata))[0]


@host_compute_context()
def summarize_fit(
    fit: Fit, caller: str, data: FittedData, options: ErrorOptions
) -> tuple[Summary, Likelihood]:
    require_inference(fit, caller, allow_penalty=options.is_default)
    errors = profiles = None
    if fit.is_regularized:
        likelihood = rebuild_likelihood(fit, *data, needs_hessian=False)
        estimability = Estimability(likelihood)
        weight_type = infer_weight_type(fit.training.row_stats, fit.weights_are)
        penalties = {"l1": fit.l1, "l2": fit.l2}
        named = ", ".join(f"{name} = {value:g}" for name, value in penalties.items() if value)
        causes = [f"the penalty ({named})"] * fit.is_penalised
        causes += ["the bounds"] * fit.model.has_bounds
        notes = [f"No errors or p-values: {' and '.join(causes)} would make them mislead."]
    else:
        covariance = build_covariance(fit, caller, data, options)
        likelihood, estimability = covariance.likelihood, covariance.estimability
        weight_type, errors = covariance.weight_type, _compute_coefficient_errors(covariance)
        notes = [f"Standard errors: {covariance.description}."]
        if fit.firth and not isinstance(covariance, Sandwich):
            profiles = Profiles(likelihood)
            notes.append("z, p-values and intervals: from the penalised profile likelihood.")

    statistics = _compute_fit_statistics(likelihood, weight_type or "counts")
    if options.clusters is not None:
        # A likelihood-ratio test assumes independent rows.
        statistics["_lr_p_value"] = math.nan
    term_columns, shift = get_term_columns(fit), len(fit.names) - len(fit.column_names)
    layout = Layout(
        f"{describe_model(fit)}, on {format_count(statistics['n'])} observations",
        {"term": fit.names},
        fit.classes,
        _describe_data(likelihood, weight_type, estimability, term_columns) + notes,
        ~get_reference_mask(fit),
    )
    result = Summary(
        likelihood.fit.params,
        errors,
        layout,
        n_dropped=fit.training.row_stats.n_dropped,
        estimable=estimability.parameter_mask,
        term_columns={name: columns + shift for name, columns in term_columns.items()},
        is_fixed_effect=likelihood.is_fixed_effect.reshape(fit.params.shape),
        _profiles=profiles,
        _is_threshold=(get_parameter_columns(fit) == 0) & fit.family.shares_slopes,
        **statistics,
    )
    return result, likelihood


def _compute_coefficient_errors(covariance: Covariance) -> Errors:
    likelihood = covariance.likelihood
    indices, size = np.flatnonzero(~likelihood.is_fixed_effect), likelihood.fit.params.size
    is_estimable = covariance.estimability.parameter_mask.ravel()[indices]
    errors = compute_errors(covariance, make_unit_rows(indices, size), is_estimable)
    std_errors = np.full(size, np.nan)
    std_errors[indices] = errors.std_errors
    return errors._replace(std_errors=std_errors.reshape(likelihood.fit.params.shape))


def _describe_data(
    likelihood: Likelihood,
    weight_type: WeightType | None,
    estimability: Estimability,
    term_columns: dict[str, Indices],
) -> list[str]:
    fit, notes = likelihood.fit, []
    columns = get_parameter_columns(fit)
    if count := fit.training.row_stats.n_dropped:
        rows = "row was" if count == 1 else "rows were"
        notes.append(f"{count:,} {rows} dropped for missing values.")
    if weight_type != "rows":
        notes.append(_WEIGHT_NOTES[weight_type])
    notes += _describe_groups(likelihood) + estimability.describe_aliased()
    if fit.aliased and len(
        inestimable := columns[get_free_mask(fit) & ~estimability.parameter_mask]
    ):
        names = format_names([fit.column_names[column] for column in np.unique(inestimable)])
        notes.append(f"Not estimable, since they depend on which columns were dropped: {names}.")
    if len(levels := columns.ravel()[likelihood.is_fixed_effect]):
        term = next(name for name, indices in term_columns.items() if levels[0] in indices)
        notes.append(f"Not shown: {len(levels):,} fixed effects of {term}, which are in params.")
    return notes


def _describe_groups(likelihood: Likelihood) -> list[str]:
    """Count a conditional fit's groups, or point to that family for many small levels."""
    fit, source = likelihood.fit, likelihood.source
    if fit.family.has_groups and (groups := source.get_all_rows().groups) is not None:
        note = f"Groups: {groups.n_groups:,}"
        if groups.n_left_out:
            note += f", after leaving out {groups.n_left_out:,} whose rows are of one class"
        return [f"{note}."]
    if not fit.is_binary or fit.is_penalised or (encoding := fit.schema.encoding) is None:
        return []
    row_stats, notes = source.row_stats, []
    count = row_stats.n_positive_weight
    if infer_weight_type(row_stats, fit.weights_are) in ("counts", "trials"):
        count = round(row_stats.total_weight)
    for variable in encoding.variables:
        level_count = len(variable.levels or ())
        if level_count >= _MIN_STRATA and count < _MIN_ROWS_PER_LEVEL * level_count:
            notes.append(
                f"{variable.name} has {count / level_count:.1f} observations a level, so its "
                "fixed effects bias the other coefficients away from 0. Pass that column as "
                'groups= with family="conditional" instead.'
            )
    return notes


def _compute_fit_statistics(likelihood: Likelihood, weight_type: WeightType) -> dict[str, float]:
    fit, source, row_stats = likelihood.fit, likelihood.source, likelihood.source.row_stats
    count = count_observations(row_stats, weight_type)
    total_weight = compute_effective_weight(row_stats, weight_type)
    loss, null_loss, saturated_loss = likelihood.mean_loss, _compute_null_loss(likelihood), 0.0
    if row_stats.n_proportions:
        saturated_loss = source.reduce(lambda block: compute_saturated_losses(block).sum())
        saturated_loss /= row_stats.total_weight
    loglik = -total_weight * loss
    if weight_type == "trials":
        loglik += source.reduce(_sum_log_binomial_coefficients)
    parameter_count = lr_p_value = math.nan
    if has_true_likelihood(row_stats, weight_type) and not fit.is_regularized:
        parameter_count = int(get_free_mask(fit).sum())
        lr_p_value = _compute_lr_p_value(likelihood, null_loss - loss)
    return {
        "n": count,
        "loglik": loglik,
        "deviance": max(2 * total_weight * (loss - saturated_loss), 0.0),
        "null_deviance": max(2 * total_weight * (null_loss - saturated_loss), 0.0),
        "aic": -2 * loglik + 2 * parameter_count,
        "bic": -2 * loglik + math.log(count) * parameter_count,
        "pseudo_r2": max(1 - loss / null_loss, 0.0),
        "_lr_p_value": lr_p_value,
    }


def _compute_null_loss(likelihood: Likelihood) -> float:
    """Return the mean loss of the best model without columns. As in R, it keeps the offset."""
    source = likelihood.source
    if likelihood.fit.family.has_groups:
        return float(likelihood.objective.evaluate(0 * likelihood.mle_point.params).cost)
    if not source.row_stats.n_offsets:
        if not likelihood.fit.has_intercept:
            return math.log(source.n_classes)
        proportions = source.class_weights / source.row_stats.total_weight
        return float(-proportions @ np.log(proportions))
    return likelihood.compute_null_loss()


def _sum_log_binomial_coefficients(block: Block) -> float:
    from scipy.special import gammaln

    trials, successes = block.weight_vector, block.weight_vector * block.y
    return float(
        np.sum(gammaln(trials + 1) - gammaln(successes + 1) - gammaln(trials - successes + 1))
    )


def _compute_lr_p_value(likelihood: Likelihood, loss_decrease: float) -> float:
    fit = likelihood.fit
    slopes = get_column_parameters(fit, np.arange(1, 1 + likelihood.source.shape[1]))
    statistic = max(2 * likelihood.source.row_stats.total_weight * loss_decrease, 0)
    if fit.firth and len(slopes):
        statistic = likelihood.compute_deviance_difference(likelihood.minimize_without(slopes))
    return compute_upper_tail(statistic, len(slopes))
