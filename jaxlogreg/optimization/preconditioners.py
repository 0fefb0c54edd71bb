"""Approximations to a Hessian that costs too much. All classes and all members share one."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Protocol

import jax
import numpy as np

from jaxlogreg.backends.arrays import Array, dot, make_range, xp
from jaxlogreg.backends.linalg import compute_eigenpairs
from jaxlogreg.data.base import Block, Rows
from jaxlogreg.matrices.base import to_square
from jaxlogreg.models import cost
from jaxlogreg.models.families.base import Family
from jaxlogreg.models.penalties.elastic_net import ElasticNet
from jaxlogreg.optimization.factorization import HessianFactorization, factorize, split_ridges
from jaxlogreg.optimization.objective import Objective
from jaxlogreg.optimization.plan.thresholds import MEAN_CURVATURE_ROWS, SKETCH_RANK

# A prime, so that the pattern of random signs does not align with a period in the rows.
_SIGN_PERIOD = 251


class Preconditioner(Protocol):
    def solve(self, vector: Array) -> Array: ...


def _split_outputs(vector: Array, width: int) -> Array:
    return vector.reshape(*vector.shape[:-1], -1, width)


class _Diagonal(NamedTuple):
    """For columns about their `means`. Sparse ones are not centred, so they share a direction."""

    means: Array
    diagonal: Array

    def solve(self, vector: Array) -> Array:
        outputs = _split_outputs(vector, len(self.means))
        solved = (outputs - outputs[..., :1] * self.means) / self.diagonal[..., None, :]
        intercepts = solved[..., 0] - dot(solved, self.means)
        return xp.concatenate([intercepts[..., None], solved[..., 1:]], -1).reshape(vector.shape)


class _SharedGram(NamedTuple):
    factorization: HessianFactorization

    def solve(self, vector: Array) -> Array:
        factorization = self.factorization
        if factorization.shrinkage is not None:
            factorization = factorization._replace(shrinkage=factorization.shrinkage[:, None])
        inverse = factorization.inverse_cholesky
        outputs = _split_outputs(vector, len(inverse)).astype(inverse.dtype)
        return factorization.solve(outputs).reshape(vector.shape).astype(vector.dtype)


class _Sketch(NamedTuple):
    """H⁻¹ ≈ S·(I − V·shrinkage·V')·S / floor for each output, where S is diag(`scale`)."""

    scale: Array
    vectors: Array
    shrinkage: Array
    floor: Array

    def solve(self, vector: Array) -> Array:
        outputs = _split_outputs(vector, len(self.scale)) * self.scale
        flat = outputs.reshape(-1, len(self.scale))
        components = (flat @ self.vectors).reshape(*outputs.shape[:-1], -1) * self.shrinkage
        flat = flat - components.reshape(len(flat), -1) @ self.vectors.T
        return (flat.reshape(outputs.shape) * (self.scale / self.floor)).reshape(vector.shape)


class _Rescaled(NamedTuple):
    """For members or classes whose curvatures are `factors` times that which `shared` is for."""

    shared: Preconditioner
    factors: Array

    def solve(self, vector: Array) -> Array:
        parts = vector.reshape(*self.factors.shape[:-1], -1)
        return (self.shared.solve(parts) / self.factors).reshape(vector.shape)


class _WithThresholds(NamedTuple):
    """For logits that share their slopes: `shared` serves those and a shift of all the thresholds,
    and the thresholds' own Hessian serves their differences.
    """

    shared: Preconditioner
    factorization: HessianFactorization

    def solve(self, vector: Array) -> Array:
        count = len(self.factorization.inverse_cholesky)
        own, slopes = vector[..., :count], vector[..., count:]
        solved = self.shared.solve(xp.concatenate([-own.sum(-1, keepdims=True), slopes], -1))
        thresholds = self.factorization.solve(own) - solved[..., :1]
        return xp.concatenate([thresholds, solved[..., 1:]], -1)


def _compute_threshold_hessian(block: Block, family: Family, params: Array) -> Array:
    hessians = family.compute_row_hessians(cost.compute_logits(block, family, params), block).second
    return to_square(family.compute_gram(block.X.columns(np.zeros(1, np.intp)), hessians))


def _sum_curvatures(block: Block, family: Family, params: Array) -> Array:
    logits = cost.compute_logits(block, family, params)
    return family.compute_derivatives(logits, block).second.sum(-1)


def _weight_by_curvature(block: Block, family: Family, params: Array) -> Block:
    """Weight each row by its mean curvature, which v'Dv is on average, for random signs v."""
    logits = cost.compute_logits(block, family, params)
    if family.shares_slopes:
        by_logit = family.compute_derivatives(logits, block).second
        return block._replace(weights=xp.maximum(by_logit.sum(0), 0))
    period = min(_SIGN_PERIOD, block.n_rows)
    pattern = np.random.default_rng(0).choice([-1, 1], (*family.logits_shape, period))
    signs = xp.take(
        pattern.astype(logits.dtype), (1 + make_range(logits, block.n_rows)) % period, -1
    )
    by_logit = family.compute_derivatives(logits, block, signs).second * signs
    return block._replace(weights=xp.maximum(by_logit.reshape(-1, block.n_rows).mean(0), 0))


def _compute_moments(block: Block) -> tuple[Array, Array]:
    return block.X.rmatvec(block.weights), block.X.apply(xp.square).rmatvec(block.weights)


def _multiply_by_gram(block: Block, vectors: Array) -> Array:
    weights = xp.asarray(block.weights)
    return block.X.rmatvec(block.X.matvec(vectors.astype(weights.dtype)) * weights)


def _get_column_ridges(objective: Objective) -> Array:
    ridges, width = objective.penalty.curvature, objective.width
    return (
        ridges
        if ridges.shape[-1] == width
        else ridges[..., objective.family.get_column_params(width)]
    )


def _get_ridge(objective: Objective, diagonal: Array) -> Array:
    """Return one output's, with a little for the parameters that have none."""
    ridge = _get_column_ridges(objective)
    return xp.where(ridge > 0, ridge, 1e-6 * xp.where(diagonal > 0, diagonal, 1))


def _get_ridge_ratios(objective: Objective) -> Array:
    """Return each member's ridge as a multiple of the weakest, on the penalised columns."""
    ridges = _get_column_ridges(objective)
    return split_ridges(ridges)[1] if ridges.ndim == 2 else np.ones(())


def _make_diagonal(objective: Objective, rows: Rows) -> _Diagonal:
    sums, squares = rows.reduce(_compute_moments)
    # With no intercept its column is 0, and nothing is centred.
    means = sums / xp.where(squares[0] > 0, squares[0], np.inf) * (np.arange(len(sums)) > 0)
    # A constant column has no variance but its rounding error.
    variances = xp.maximum(squares - means * sums, 1e-6 * squares)
    return _Diagonal(means, _get_ridge(objective, variances) + variances)


def _make_shared_gram(objective: Objective, rows: Rows) -> _SharedGram:
    return _factorize_gram(objective, rows.reduce(cost.compute_weighted_gram))


def _sum_weights(block: Block) -> Array:
    return block.weight_vector.sum()


def _estimate_mean_curvatures(objective: Objective, params: Array) -> Array:
    """Return each member's from a sample of the rows, unless none of those has weight."""
    stride = objective.n_rows // MEAN_CURVATURE_ROWS
    sample = objective.thin(stride) if stride > 1 else objective
    if not (weight := sample.rows.reduce(_sum_weights)):
        sample, weight = objective, 1
    objective.counter.add(sample.pass_size / 2, 0, objective.has_float32_rows)
    curvatures = [
        sample.rows.map(_weight_by_curvature, objective.family, member).reduce(_sum_weights)
        for member in np.atleast_2d(params)
    ]
    return np.reshape(curvatures, params.shape[:-1]) / weight


def _rescale(
    make: Callable[[Objective], Preconditioner], objective: Objective, factors: Array
) -> _Rescaled:
    """`factors` has the axes of the batch, and then one for the classes or of length 1."""
    ridges = _get_column_ridges(objective)[..., None, :] / factors[..., None]
    factors = xp.broadcast_to(factors[..., None], (*ridges.shape[:-1], 1))
    shape = () if factors.size == 1 else (-1,)
    penalty = ElasticNet(ridges.reshape(*shape, objective.width))
    return _Rescaled(make(replace(objective, penalty=penalty)), factors.reshape(*shape, 1))


def _factorize_gram(objective: Objective, gram: Array) -> _SharedGram:
    gram = gram.astype(objective.sensitivity.dtype)
    # Without it, a Gram matrix's rounding error could make it indefinite.
    jitter = objective.rounding * gram.diagonal()
    gram = gram + xp.diag(10 * jitter)
    ridge = _get_column_ridges(objective)
    # In the ridge, the unpenalised columns' equal terms would hide the members' ratios.
    filled = _get_ridge(objective, gram.diagonal()) - ridge
    gram = gram + xp.diag(filled.reshape(-1, objective.width)[0])
    factorization = factorize(gram, ridge, None, objective.rounding)
    if objective.plan.search_precision == "float32" and objective.plan.has_fixed_gram:
        # Its products with every class then take as long as a pass over a few thousand rows.
        factorization = jax.tree.map(_to_float32, factorization)
    return _SharedGram(factorization)


def _to_float32(values: Array) -> Array:
    return values.astype(np.float32) if values.dtype.kind == "f" else values


def _make_sketch(objective: Objective, rows: Rows) -> _Sketch:
    """Nyström's approximation, from products with a few random vectors."""
    ridges = _get_ridge(objective, np.ones(()))
    ridge, ratios = ridges.reshape(-1, objective.width).min(0), _get_ridge_ratios(objective)
    scale = 1 / xp.sqrt(ridge)
    probes = np.random.default_rng(0).random((min(SKETCH_RANK, len(scale)), len(scale))) - 0.5
    products = rows.reduce(_multiply_by_gram, probes * scale) * scale
    values, vectors = compute_eigenpairs(products @ probes.T)
    is_kept = values > 1e-7 * values[-1]
    half = (vectors * is_kept / xp.sqrt(xp.where(is_kept, values, 1))).T @ products
    values, vectors = compute_eigenpairs(half @ half.T)
    is_kept = is_kept & (values > 0)
    vectors = half.T @ (vectors * is_kept / xp.sqrt(xp.where(is_kept, values, 1)))
    # What the sketch misses is about as large as the smallest eigenvalue that it finds.
    smallest, ratios = xp.where(is_kept, values, values[-1]).min(), ratios[..., None, None]
    floor = ratios + smallest
    return _Sketch(scale, vectors, 1 - floor / (ratios + xp.maximum(values, smallest)), floor)


_FACTORIES: dict[str, Callable[..., Preconditioner]] = {
    "diagonal": _make_diagonal,
    "shared Gram": _make_shared_gram,
    "sketch": _make_sketch,
}


def make_preconditioner(
    objective: Objective, params: Array, class_factors: Array | None = None
) -> Preconditioner:
    """Return the plan's kind, at `params` or the middle member's. Like a Hessian, it is a pass.

    `class_factors` gives each of the vectors that it will solve for its relative curvature.
    """
    get_gram, is_single = objective.get_gram, objective.member_targets is None
    if get_gram is not None and is_single and not objective.family.shares_slopes:
        curvatures = _estimate_mean_curvatures(objective.without_members(), params)
        factors = np.maximum(curvatures, 1e-12)[..., None]
        factors = factors if class_factors is None else factors * class_factors
        return _rescale(partial(_factorize_gram, gram=get_gram()), objective, factors)
    objective.counter.add(objective.pass_size, 0, objective.has_float32_rows)
    if objective.plan.search_precision == "tf32" and objective.has_float32_rows:
        params = params.astype(np.float32)
    centre, family = params if params.ndim == 1 else params[len(params) // 2], objective.family
    rows = objective.rows.map(_weight_by_curvature, family, centre if is_single else 0 * centre)
    make: Callable[[Objective], Preconditioner]
    make = partial(_FACTORIES[objective.plan.preconditioner], rows=rows)
    if not is_single:
        # Labels have only X in common. Each one's Hessian is about its mean curvature times X'X.
        curvatures = objective.member_rows.reduce(_sum_curvatures, family, params)
        factors = 4 * xp.maximum(curvatures, 1e-12)[:, None].astype(objective.sensitivity.dtype)
        make = make if get_gram is None else partial(_factorize_gram, gram=get_gram() / 4)
        return _rescale(make, objective, factors)
    if not family.shares_slopes:
        return (
            make(objective) if class_factors is None else _rescale(make, objective, class_factors)
        )
    hessian = objective.rows.reduce(_compute_threshold_hessian, family, centre)
    hessian = hessian.astype(objective.sensitivity.dtype)
    factorization = factorize(hessian, 0 * hessian[0], None, objective.rounding)
    return _WithThresholds(make(objective), factorization)
