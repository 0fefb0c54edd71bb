"""Choosing a covariance from `cov`, `clusters`, `strata` and the type of the weights."""

__lazy_modules__ = ["jaxlogreg.stats.sandwich"]

from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxlogreg.api.result import Fit
from jaxlogreg.inputs.clustering import RowLabels, read_clusterings, require_enough_clusters
from jaxlogreg.inputs.containers import Container
from jaxlogreg.inputs.validation import as_choice
from jaxlogreg.inputs.weights import (
    WeightType,
    compute_effective_weight,
    count_observations,
    has_true_likelihood,
    require_weight_type,
)
from jaxlogreg.stats.information import Covariance
from jaxlogreg.stats.likelihood import rebuild_likelihood, require_inference
from jaxlogreg.stats.parameters import get_free_mask, get_parameter_columns
from jaxlogreg.stats.sandwich import Sandwich

type CovarianceKind = Literal["model", "HC0", "HC1", "HC3", "sampling"]

_KINDS = ("model", "HC0", "HC1", "HC3", "sampling", None)
_WEIGHTS_DECLARED_BY_KIND: dict[str | None, str] = {"model": "counts", "sampling": "sampling"}


class FittedData(NamedTuple):
    """The arguments that identify the rows that were fitted."""

    X: Container
    y: ArrayLike | None = None
    weights: ArrayLike | None = None
    offset: ArrayLike | None = None
    distributed: bool = False


class ErrorOptions(NamedTuple):
    """The arguments that choose the covariance."""

    cov: CovarianceKind | None = None
    clusters: RowLabels | None = None
    strata: RowLabels | None = None

    @property
    def is_default(self) -> bool:
        return all(option is None for option in self)


def get_weight_type(fit: Fit, caller: str, cov: CovarianceKind | None = None) -> WeightType:
    """Return the type of the fit's weights, which `cov` may declare."""
    declared = _WEIGHTS_DECLARED_BY_KIND.get(as_choice("cov", cov, _KINDS))
    if declared and fit.weights_are not in (None, declared):
        raise ValueError(
            f'cov="{cov}" reads weights as {declared}, but the fit has '
            f'weights_are="{fit.weights_are}". Leave one out.'
        )
    return require_weight_type(fit.training.row_stats, declared or fit.weights_are, caller)


def require_true_likelihood(fit: Fit, caller: str) -> None:
    fit.require_likelihood(caller)
    require_inference(fit, caller)
    if (weight_type := get_weight_type(fit, caller)) == "sampling":
        raise ValueError(
            f"{caller} needs weights that are counts. Sampling weights give no true likelihood; "
            "use wald_test, term_tests or summary, whose errors allow for them."
        )
    if not has_true_likelihood(fit.training.row_stats, weight_type):
        raise _make_missing_trials_error(caller)


def _make_missing_trials_error(caller: str) -> ValueError:
    return ValueError(
        f"{caller} needs the number of trials behind each proportion in y. Fit with weights= set "
        'to those; or if y is a fraction without trials, use robust errors by cov="HC1".'
    )


def choose_covariance_kind(fit: Fit, caller: str, options: ErrorOptions) -> CovarianceKind:
    cov, clusters, strata = options
    weight_type = get_weight_type(fit, caller, cov)
    if cov == "HC3" and fit.family.has_groups:
        raise ValueError('cov="HC3" leaves out single rows, so for matched groups use "HC1"')
    if cov in ("model", "HC3") and not (clusters is None and strata is None):
        name = "clusters" if strata is None else "strata"
        raise ValueError(
            f'cov="{cov}" assumes independent rows; with {name} leave cov unset, or use "HC0"'
        )
    if cov is not None:
        return cov
    if weight_type == "sampling" or strata is not None:
        return "sampling"
    return "model" if clusters is None else "HC1"


def build_covariance(fit: Fit, caller: str, data: FittedData, options: ErrorOptions) -> Covariance:
    """`caller` is the name of the public function, for error messages."""
    require_inference(fit, caller)
    kind = choose_covariance_kind(fit, caller, options)
    weight_type = get_weight_type(fit, caller, options.cov)
    if kind == "model" and not has_true_likelihood(fit.training.row_stats, weight_type):
        raise _make_missing_trials_error(caller)
    likelihood = rebuild_likelihood(fit, *data)
    source, row_stats = likelihood.source, likelihood.source.row_stats
    # A file in format 1 or 2 does not record whether y times the weights is integer.
    require_weight_type(
        row_stats, _WEIGHTS_DECLARED_BY_KIND.get(options.cov) or fit.weights_are, caller
    )
    if kind == "model":
        return Covariance(likelihood, weight_type, row_stats.total_weight)
    free_columns = get_parameter_columns(fit)[get_free_mask(fit)]
    if (count := count_observations(row_stats, weight_type)) <= len(free_columns):
        raise ValueError(
            f"robust errors need more observations ({count:g}) than parameters "
            f"({len(free_columns)})"
        )
    clusterings = read_clusterings(*options[1:], data.X, data.y, source, weight_type)
    for clustering in clusterings[:2]:
        counts = np.bincount(free_columns, minlength=1 + source.shape[1])
        require_enough_clusters(clustering, source, counts)
    total_weight = compute_effective_weight(row_stats, weight_type)
    return Sandwich(likelihood, weight_type, total_weight, kind, clusterings)
