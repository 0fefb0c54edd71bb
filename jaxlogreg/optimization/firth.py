"""Firth's correction: −log det(information) / 2m, added to the cost."""

from dataclasses import dataclass, fields

import jax

from jaxlogreg.backends.arrays import Array, PerMember, Scalar, xp
from jaxlogreg.backends.compilation import map_rows
from jaxlogreg.data.base import Block
from jaxlogreg.matrices.base import Gram, to_square
from jaxlogreg.models import cost
from jaxlogreg.models.families.base import Family, Loss, differentiate
from jaxlogreg.optimization.objective import Objective, register_objective
from jaxlogreg.optimization.point import Point


@register_objective
@dataclass(eq=False)
class FirthObjective(Objective):
    """It is not convex: see `solvers.multi_start`."""

    # Of the map from the solver's variables to the coefficients, which det(H) depends on.
    log_volume: Scalar = 0.0

    is_sum_over_rows = False

    @property
    def uncorrected(self) -> Objective:
        return Objective(**{field.name: getattr(self, field.name) for field in fields(Objective)})

    def compute_point(self, params: Array) -> Point:
        return self._correct(params)[0]

    def evaluate(self, params: Array) -> Point:
        self.counter.add(self.pass_size)
        return super().evaluate(params)

    def hessian(self, params: Array) -> tuple[Point, Gram]:
        self.counter.add(2 * self.pass_size, 1)
        return self._correct(params)

    def _correct(self, params: Array) -> tuple[Point, Gram]:
        rows, count = self.member_rows, xp.asarray(self.total_weight, params.dtype)
        mean_loss, gradient, gram = rows.reduce(cost.compute_second_order, self.family, params)
        gram = to_square(gram)
        information = self.factorize(gram)
        inverse = information.inverse_cholesky
        log_det_gradient, added = rows.reduce(_compute_correction, self.family, params, inverse)
        log_root = xp.log(inverse.diagonal(0, -2, -1) + ~information.free_mask).sum(-1)
        mean_loss, count = mean_loss + log_root / count, count[..., None]
        point = self.make_point(params, mean_loss, gradient - log_det_gradient / (2 * count))
        return point, gram + added / count[..., None]

    def to_original_units(self, value: PerMember) -> PerMember:
        n_params = self.n_params - (0 if self.absent_mask is None else self.absent_mask.sum())
        log_size = self.log_volume - n_params / 2 * xp.log(self.total_weight)
        return value + (log_size / self.total_weight).astype(value.dtype)


def _differentiate_curvature(loss: Loss, logit: Array, y: Array) -> tuple[Array, Array]:
    """Return a row's curvature for each unit of weight, and its derivative."""
    one = jax.numpy.ones_like(logit)
    return jax.jvp(lambda logit: differentiate(loss, logit, y, one).second, (logit,), (one,))


def compute_logit_variances(block: Block, inverse_cholesky: Array) -> Array:
    """Return xᵢ'H⁻¹xᵢ for each row that has weight, and 0 for the others."""
    whitened = block.X.matvec(inverse_cholesky)
    return xp.where(block.weights > 0, xp.einsum("...kr,...kr->...r", whitened, whitened), 0)


def _compute_correction(
    block: Block, family: Family, params: Array, inverse_cholesky: Array
) -> tuple[Array, Array]:
    """Return the gradient of log det H, and about what the correction adds to the Hessian.

    d log det H = Σ dDᵢ · xᵢ'H⁻¹xᵢ. The Hessian's term is that of adding each row's leverage to its
    weight.
    """
    weighted = compute_logit_variances(block, inverse_cholesky) * block.weights
    logits = cost.compute_logits(block, family, params)
    curvatures, changes = map_rows(
        _differentiate_curvature, family.loss, logits, block.y, class_ndims=(0, 0)
    )
    gradient = cost.backpropagate_logits(block, family, weighted * changes)
    return gradient, to_square(block.X.gram(weighted * curvatures**2))
