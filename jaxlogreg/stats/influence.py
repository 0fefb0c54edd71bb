"""Each row's influence on a fit, and each term's variance inflation."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from jaxlogreg.api.result import Fit
from jaxlogreg.backends.arrays import Indices, Vector
from jaxlogreg.backends.threads import host_compute_context
from jaxlogreg.data.base import Block
from jaxlogreg.formatting import Grid, Report, as_frame, format_number
from jaxlogreg.inputs.containers import Container, get_row_index
from jaxlogreg.inputs.weights import compute_effective_weight
from jaxlogreg.matrices.base import Arrowhead
from jaxlogreg.models import cost
from jaxlogreg.solvers.constrained_newton import whiten
from jaxlogreg.stats.coefficients import get_encoding
from jaxlogreg.stats.covariance import get_weight_type
from jaxlogreg.stats.estimability import Estimability
from jaxlogreg.stats.estimates import format_numbers
from jaxlogreg.stats.information import iter_chunks
from jaxlogreg.stats.likelihood import (
    Likelihood,
    make_unit_rows,
    rebuild_likelihood,
    require_inference,
)

if TYPE_CHECKING:
    import pandas

_FIELDS = "leverage", "cooks_distance", "deviance_residual", "pearson_residual"
_MAX_PRINTED_ROWS = 10


@dataclass(frozen=True, eq=False, repr=False)
class Diagnostics(Report):
    """A value for each row that was fitted, whose indices in X are `rows`; and `vif` by term."""

    rows: Indices
    leverage: Vector
    cooks_distance: Vector
    deviance_residual: Vector
    pearson_residual: Vector
    vif: dict[str, float]
    # A pandas table's labels for those rows, or else `rows`.
    _index: "pandas.Index | Indices"

    def to_columns(self) -> dict[str, Vector]:
        return {name: getattr(self, name) for name in _FIELDS}

    def to_frame(self) -> "pandas.DataFrame":
        """Return a frame with the table's index, so that the two can be joined."""
        return as_frame(self.to_columns(), self._index)

    def _sections(self) -> list[str | Grid]:
        top = np.argsort(-self.cooks_distance)[:_MAX_PRINTED_ROWS]
        columns = (
            [name, *format_numbers(values[top], ".4g")]
            for name, values in self.to_columns().items()
        )
        inflation = ([name, format_number(value, ".4g")] for name, value in self.vif.items())
        return [
            f"The {len(top)} of {len(self.rows):,} rows with the largest Cook's distance",
            Grid(list(zip(["row", *map(str, self._index[top])], *columns, strict=True))),
            Grid([["term", "variance inflation"], *inflation]),
        ]


@host_compute_context()
def diagnostics(
    fit: Fit,
    X: Container,
    y: ArrayLike | None = None,
    *,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
) -> Diagnostics:
    """Leverages, Cook's distances and residuals as R's glm gives them, on the data that was fitted.

    A weighted row counts as one unit. `vif` is Fox and Monette's generalised variance inflation,
    which for a term of one column is the ordinary one.
    """
    require_inference(fit, "diagnostics")
    fit.require_binary("diagnostics")
    weight_type = get_weight_type(fit, "diagnostics")
    total_weight = compute_effective_weight(fit.training.row_stats, weight_type)
    likelihood = rebuild_likelihood(fit, X, y, weights, offset)
    family, information = likelihood.objective.family, likelihood.information

    def diagnose_chunk(block: Block) -> Vector:
        logits = cost.compute_logits(block, family, likelihood.mle_point.params)
        losses, gradients, curvatures = family.compute_derivatives(logits, block)
        leverage = (
            curvatures * information.compute_variances(block.X, information.inverse_cholesky)[0, 0]
        )
        pearson = np.where(gradients == 0, 0, -gradients * np.sqrt(total_weight / curvatures))
        excess_losses = (losses - compute_saturated_losses(block)).clip(0)
        deviance = -np.sign(gradients) * np.sqrt(2 * total_weight * excess_losses)
        cooks = (pearson / (1 - leverage)) ** 2 * leverage / information.free_mask.sum()
        # There is no fit without a row that alone determines a coefficient.
        cooks[leverage > 1 - 1e-9] = np.nan
        return np.stack([leverage, cooks, deviance, pearson])

    def diagnose_block(block: Block) -> list[Vector]:
        return list(map(diagnose_chunk, iter_chunks(block, len(information.inverse_cholesky))))

    values = np.concatenate(likelihood.host_rows.reduce(diagnose_block), 1)
    rows, index = likelihood.input_indices, get_row_index(X)
    return Diagnostics(
        rows,
        **dict(zip(_FIELDS, values, strict=True)),
        vif=_compute_variance_inflation(likelihood),
        _index=rows if index is None else index[rows],
    )


def compute_saturated_losses(block: Block) -> Vector:
    """Return each row's weighted loss at a probability equal to y: 0 unless y is a proportion."""
    proportions = np.array([block.y, 1 - block.y * 1.0], np.float64)
    entropies = -(proportions * np.log(proportions + (proportions == 0))).sum(0)
    return np.asarray(block.weights * entropies)


def _compute_variance_inflation(likelihood: Likelihood) -> dict[str, float]:
    """Return det(a term's covariance) / det(its covariance with only the intercept beside it).

    The complement of a term has the same ratio, so a large factor needs no matrix of its size.
    A term with no estimated coefficient, or one that is not estimable, gets NaN.
    """
    information, encoding = likelihood.information, get_encoding(likelihood.fit)
    gram = likelihood.uncorrected_objective.hessian(likelihood.mle_point.params)[1]
    is_in_corner = np.ones(len(information.free_mask), bool)
    is_estimable = Estimability(likelihood).parameter_mask
    if isinstance(gram, Arrowhead):
        is_in_corner[gram.diagonal_start : gram.diagonal_start + len(gram.diagonal)] = False
        gram = gram.corner
    if likelihood.fit.has_intercept:
        gram = gram - np.outer(gram[0], gram[0]) / gram[0, 0]
    slopes = 1 + np.flatnonzero(information.free_mask[1:])
    gram_indices = np.cumsum(is_in_corner) - 1

    def compute_for_term(columns: Indices) -> float:
        indices = np.intersect1d(1 + columns, slopes)
        if not (len(indices) and is_estimable[indices].all()):
            return np.nan
        indices = indices if is_in_corner[indices].all() else np.setdiff1d(slopes, indices)
        rows = whiten(information, make_unit_rows(indices, len(is_in_corner)))
        submatrix = gram[np.ix_(gram_indices[indices], gram_indices[indices])]
        return float(np.exp(np.linalg.slogdet(rows @ rows.T)[1] + np.linalg.slogdet(submatrix)[1]))

    return dict(
        zip(encoding.term_names, map(compute_for_term, encoding.term_column_indices), strict=True)
    )
