"""Predicted probabilities, with confidence intervals."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from jaxlogreg.api.prediction import compute_linear_predictor
from jaxlogreg.api.result import Fit
from jaxlogreg.backends.arrays import Vector
from jaxlogreg.backends.threads import host_compute_context
from jaxlogreg.data.base import Block, Source
from jaxlogreg.formatting import Grid
from jaxlogreg.inputs.clustering import RowLabels
from jaxlogreg.inputs.columns import decode_column
from jaxlogreg.inputs.containers import Container
from jaxlogreg.inputs.frames import Columns, as_columns, is_frame
from jaxlogreg.models.families.binomial import compute_sigmoid
from jaxlogreg.optimization.scaling import standardize_block
from jaxlogreg.stats.covariance import CovarianceKind, ErrorOptions, FittedData, build_covariance
from jaxlogreg.stats.delta import compute_log_odds
from jaxlogreg.stats.distributions import compute_critical_value
from jaxlogreg.stats.estimates import Column, Errors, Estimates, Layout
from jaxlogreg.stats.information import iter_chunks
from jaxlogreg.stats.parameters import describe_probability, get_class_shape, get_coefficient_matrix
from jaxlogreg.stats.variables import require_variables

_MAX_PRINTED_ROWS = 60


@dataclass(frozen=True, eq=False, repr=False)
class Predictions(Estimates):
    """Intervals are computed on the logit scale, so they stay between 0 and 1."""

    _log_odds: Vector
    _log_odds_errors: Vector

    _estimate_heading: ClassVar = "probability"

    def conf_int(self, level: float = 0.95) -> Vector:
        half_widths = compute_critical_value(level, self.df) * self._log_odds_errors
        limits = [self._log_odds - half_widths, self._log_odds + half_widths]
        return compute_sigmoid(np.stack(limits, axis=-1))

    def _sections(self) -> list[str | Grid]:
        columns, notes = self.to_columns(), self.notes
        if (omitted_count := len(columns["estimate"]) - _MAX_PRINTED_ROWS) > 0:
            notes.insert(0, f"to_frame() has {omitted_count:,} more.")
        grid = self._build_grid({name: rows[:_MAX_PRINTED_ROWS] for name, rows in columns.items()})
        return [self._layout.heading, grid, "\n".join(notes)]


@host_compute_context()
def predictions(
    fit: Fit,
    X: Container,
    y: ArrayLike | None = None,
    *,
    at: Container | None = None,
    at_offset: ArrayLike | None = None,
    cov: CovarianceKind | None = None,
    clusters: RowLabels | None = None,
    strata: RowLabels | None = None,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
) -> Predictions:
    """The probability for each row of `at`, or by default for each row that was fitted.

    `at` is what `predict` takes, or a dict of columns in which a scalar applies to every row.
    `at_offset` is those rows' offset. The other arguments are those of `summary`.
    """
    fit.require_probabilities("predictions")
    if at is None and at_offset is not None:
        raise TypeError("at_offset= is for the rows of at=; the fitted rows take offset=")
    data, options = FittedData(X, y, weights, offset), ErrorOptions(cov, clusters, strata)
    covariance = build_covariance(fit, "predictions", data, options)
    likelihood, fit = covariance.likelihood, covariance.likelihood.fit
    source, labels = likelihood.source, {"row": likelihood.input_indices}
    if at is not None:
        source, labels = _read_new_rows(fit, at, at_offset)
    compute_logit_covariance = covariance.make_logit_covariance()
    estimability = covariance.estimability

    def predict_chunk(block: Block) -> Vector:
        logits = compute_linear_predictor(block, get_coefficient_matrix(fit))
        values, gradients = compute_log_odds(fit, logits)
        X = standardize_block(block, likelihood.problem.scaling, np.float64(1)).X
        variances = np.einsum("car,abr,cbr->cr", gradients, compute_logit_covariance(X), gradients)
        return np.where(estimability.check_rows(block.X), [values, np.sqrt(variances)], np.nan)

    def predict_block(block: Block) -> list[Vector]:
        values_per_row = len(likelihood.information.inverse_cholesky) * len(fit.classes)
        return list(map(predict_chunk, iter_chunks(block, values_per_row)))

    results = np.concatenate(source.reduce(predict_block), -1)
    notes = estimability.describe_inestimable(~np.isnan(results[0, 0])) if fit.aliased else []
    if at is not None and (dropped := source.dropped) is not None:
        results = np.insert(results, dropped - np.arange(len(dropped)), np.nan, axis=-1)
    log_odds, errors = results.reshape(2, *get_class_shape(fit), -1)
    estimates = compute_sigmoid(log_odds)
    heading = f"Predictions of {describe_probability(fit)}; errors {covariance.description}"
    return Predictions(
        estimates,
        Errors(errors * estimates * compute_sigmoid(-log_odds), None, covariance.df),
        Layout(heading, labels, fit.classes, notes),
        log_odds,
        errors,
    )


def _read_new_rows(
    fit: Fit, at: Container, offset: ArrayLike | None
) -> tuple[Source, dict[str, Column]]:
    """Return the rows of `at`, and the columns that identify them."""
    schema, offset_name = fit.schema, dict(fit.schema.named).get("offset")
    if isinstance(at, Mapping):
        at = Columns(at)
        known = fit.column_names[1:] if schema.encoding is None else schema.encoding.columns
        require_variables([name for name in at.names if name != offset_name], known, "at=")
        at.require(known)
        if schema.encoding is None:
            at = Columns({name: at[name] for name in known})
    has_offset_column = is_frame(at) and offset_name is not None and offset_name in as_columns(at)
    if schema.needs_offset and offset is None and not has_offset_column:
        raise ValueError(
            "This model was fitted with an offset, so it needs one for the rows of at= too. "
            "Pass at_offset=, or at_offset=0 for none."
        )
    inputs = schema.gather_rows(at, None, None, offset)
    table = schema.build_table(inputs)
    table.require_finite()
    if schema.encoding is None or not is_frame(at):
        return table, {"row": np.arange(inputs.n_rows + table.row_stats.n_dropped)}
    columns = as_columns(at)
    return table, {name: decode_column(columns[name], None) for name in schema.encoding.columns}
