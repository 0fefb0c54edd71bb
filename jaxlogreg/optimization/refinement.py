"""Forming an ill-conditioned Hessian again on whitened columns, in which no digits cancel."""

from typing import TYPE_CHECKING

import numpy as np

from jaxlogreg.backends.arrays import Array, is_traced, xp
from jaxlogreg.backends.control_flow import select, while_loop
from jaxlogreg.backends.linalg import solve_linear
from jaxlogreg.data.base import Block
from jaxlogreg.matrices.dense import Dense
from jaxlogreg.matrices.device import DeviceDense
from jaxlogreg.models import cost
from jaxlogreg.models.families.base import Family
from jaxlogreg.optimization.factorization import factorize
from jaxlogreg.optimization.plan.thresholds import MAX_REFINEMENTS
from jaxlogreg.optimization.point import Point

if TYPE_CHECKING:
    from jaxlogreg.optimization.objective import Objective


def refine_newton_step(objective: "Objective", point: Point) -> Point:
    """Refine the factorization until its error is at most `objective.refine_above`."""
    assert point.factorization is not None
    if point.factorization.diagonal_inverse is not None:
        return point

    def refine(state: tuple[Point, int]) -> tuple[Point, int]:
        refined = _refine_once(objective, state[0])
        # Where all the curvature has underflowed, there is nothing to whiten.
        return select(xp.isfinite(refined.decrement), refined, state[0]), state[1] + 1

    def should_continue(state: tuple[Point, int]) -> Array:
        assert state[0].factorization is not None
        is_inexact = state[0].factorization.error > objective.refine_above
        return is_inexact & (state[1] < MAX_REFINEMENTS)

    return while_loop(should_continue, refine, (point, 0))[0]


def _refine_once(objective: "Objective", point: Point) -> Point:
    objective.counter.add(objective.pass_size)
    family, initial, width = objective.family, point.factorization, objective.width
    assert initial is not None
    own = family.get_column_params(width)
    whitening = initial.inverse_cholesky[own, own]
    # The first column stays the intercept's, or stays 0 if there is none.
    whitening = xp.concatenate([xp.sign(whitening[:1]), whitening[1:]])
    rows = objective.rows.map(_whiten_block, family, point.params, whitening)
    _, gradient, gram = rows.reduce(cost.compute_second_order, family, None)
    basis = family.from_coefficients(family.to_coefficients(np.eye(objective.n_params)) @ whitening)
    ridge = basis * objective.penalty.curvature
    gram = family.regularize_hessian(gram, objective.penalty) + ridge @ basis.T
    inner = factorize(gram, 0 * point.params, ~initial.free_mask, objective.rounding)
    gradient = gradient + ridge @ point.params
    factorization = inner._replace(
        inverse_cholesky=inner.inverse_cholesky @ basis,
        step_rounding_error=inner.step_rounding_error @ basis,
    )
    grad = solve_linear(basis + xp.diag(~initial.free_mask), gradient)
    step = -inner.solve(gradient) @ basis
    return point._replace(grad=grad, smooth=grad, factorization=factorization, step=step)


def _whiten_block(block: Block, family: Family, params: Array, whitening: Array) -> Block:
    values = block.X.matvec(whitening).T
    X = DeviceDense(values) if is_traced(values) else Dense(values)
    return block._replace(X=X, offset=cost.compute_logits(block, family, params))
