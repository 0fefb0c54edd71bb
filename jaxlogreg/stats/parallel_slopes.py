"""The score test of the proportional-odds assumption."""

from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from jaxlogreg.api.result import Fit
from jaxlogreg.backends.arrays import Array, Indices, Vector
from jaxlogreg.backends.threads import host_compute_context
from jaxlogreg.data.base import Block
from jaxlogreg.inputs.containers import Container
from jaxlogreg.matrices.base import to_square
from jaxlogreg.models import cost
from jaxlogreg.models.families.ordinal import Ordinal
from jaxlogreg.optimization.plan.thresholds import MAX_HESSIAN_DIMENSION
from jaxlogreg.stats.coefficients import get_term_columns
from jaxlogreg.stats.covariance import require_true_likelihood
from jaxlogreg.stats.likelihood import Likelihood, rebuild_likelihood
from jaxlogreg.stats.terms import TermTests

# A combination of slopes with less than this fraction of its own information is not estimable.
_MIN_INFORMATION = 1e-9


@host_compute_context()
def proportional_odds_test(
    fit: Fit,
    X: Container,
    y: ArrayLike | None = None,
    *,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
) -> TermTests:
    """Test whether an ordinal fit's coefficients are the same at every threshold.

    These are score tests, so no other model is fitted. The first, "(All terms)", lets every
    coefficient differ between thresholds; each other one lets only that term's differ. A small
    p-value is evidence against proportional odds. The arguments are those of `summary`.
    """
    caller, family = "proportional_odds_test", fit.family
    if not isinstance(family, Ordinal) or family.n_classes < 3:
        raise ValueError(f'{caller} needs a fit with family="ordinal" and at least three classes')
    require_true_likelihood(fit, caller)
    width = len(fit.column_names)
    if family.n_thresholds * width > MAX_HESSIAN_DIMENSION:
        raise ValueError(
            f"{caller} takes at most {MAX_HESSIAN_DIMENSION:,} columns times thresholds, and this "
            f"fit has {family.n_thresholds * width:,}"
        )
    likelihood = rebuild_likelihood(fit, X, y, weights, offset)
    scores, information, scales = _compute_efficient_scores(likelihood, family)
    total_weight = likelihood.source.row_stats.total_weight

    def compute_test(columns: Indices) -> tuple[float, int]:
        # The first threshold keeps the shared slopes, and the others may deviate from them.
        indices = np.add.outer(width * np.arange(1, family.n_thresholds), columns).ravel()
        indices = indices[scales[indices] > 0]
        scale = 1 / scales[indices]
        values, axes = np.linalg.eigh(
            information[np.ix_(indices, indices)] * np.outer(scale, scale)
        )
        is_kept = values > _MIN_INFORMATION
        components = (scores[indices] * scale) @ axes[:, is_kept]
        statistic = total_weight * float(components**2 @ (1 / values[is_kept]))
        return statistic if is_kept.any() else np.nan, int(is_kept.sum())

    terms = {"(All terms)": np.arange(1, width)} | get_term_columns(fit)
    statistics, df = zip(*map(compute_test, terms.values()), strict=True)
    heading = "Score tests of proportional odds"
    return TermTests(list(terms), np.array(statistics), np.array(df), None, heading)


def _compute_efficient_scores(
    likelihood: Likelihood, family: Ordinal
) -> tuple[Vector, Vector, Vector]:
    """Return the gradient in each threshold's own coefficients; the information that remains in
    those once the fit's parameters are estimated; and the root of each one's information alone.
    """
    arguments = family, likelihood.mle_point.params
    gradient, diagonal, upper = likelihood.host_rows.reduce(_sum_derivatives, *arguments)
    count, width = gradient.shape
    blocks, indices = np.zeros((count, count, width, width)), np.arange(count)
    blocks[indices, indices] = diagonal
    blocks[indices[:-1], indices[1:]] = blocks[indices[1:], indices[:-1]] = upper
    hessian = blocks.swapaxes(1, 2).reshape(count * width, -1)
    basis = family.to_coefficients(likelihood.information.inverse_cholesky)
    explained = cast(Vector, basis).reshape(len(basis), -1) @ hessian
    return gradient.ravel(), hessian - explained.T @ explained, np.sqrt(hessian.diagonal().clip(0))


def _sum_derivatives(block: Block, family: Ordinal, params: Array) -> tuple[Array, ...]:
    _, slopes, hessians = family.compute_row_hessians(
        cost.compute_logits(block, family, params), block
    )
    grams = (to_square(block.X.gram(part.T)) for part in family.to_tridiagonal(hessians.T))
    return block.X.rmatvec(slopes), *grams
