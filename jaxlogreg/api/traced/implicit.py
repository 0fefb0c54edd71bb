"""Derivatives of an optimum, by the implicit function theorem."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp

from jaxlogreg.backends.arrays import Array, get_epsilon
from jaxlogreg.optimization.objective import Objective

type LinearMap = Callable[[Array], Array]


class Inverse(Protocol):
    """The inverse of the Hessian at an optimum."""

    def solve(self, multiply: LinearMap, vector: Array) -> Array:
        """Return H⁻¹·vector. `multiply` is the product with H."""


class HessianInverse(NamedTuple):
    """Solves by factorization if the plan forms a Hessian, and otherwise by conjugate gradients."""

    objective: Objective
    params: Array

    def solve(self, multiply: LinearMap, vector: Array) -> Array:
        from jax.scipy.sparse.linalg import cg

        objective, solve_factorized = self.objective, None
        if objective.plan.has_hessian:
            factorization = objective.evaluate_with_hessian(
                self.params, _get_fixed_mask(*self)
            ).factorization
            assert factorization is not None
            solve_factorized = factorization.solve
            # Firth's Hessian is an approximation, so it is only a preconditioner.
            if objective.is_sum_over_rows:
                return solve_factorized(vector)
        return cg(multiply, vector, tol=get_epsilon(vector) ** 0.75, M=solve_factorized)[0]


def _get_fixed_mask(objective: Objective, params: Array) -> jax.Array:
    """Return the parameters that stay at a kink under a small perturbation of the inputs."""
    fixed_mask = objective.penalty.get_fixed_mask(params, 0 * params) | jnp.zeros(len(params), bool)
    return jnp.asarray(
        fixed_mask if objective.absent_mask is None else fixed_mask | objective.absent_mask
    )


def attach_implicit_derivatives(objective: Objective, optimum: Array, inverse: Inverse) -> Array:
    """Return `optimum`, with the derivatives that keep the gradient of `objective` at zero."""
    fixed_mask = _get_fixed_mask(objective, optimum)
    kink_values = objective.penalty.get_kink_values(optimum)

    def restore_fixed(params: Array) -> Array:
        return jnp.where(fixed_mask, kink_values, params)

    def compute_gradient(params: Array) -> Array:
        return jnp.where(fixed_mask, 0, objective.evaluate(restore_fixed(params)).grad)

    def solve_tangent(multiply: LinearMap, vector: Array) -> Array:
        return jax.lax.custom_linear_solve(multiply, vector, inverse.solve, symmetric=True)

    root = jax.lax.custom_root(
        compute_gradient, optimum, lambda _, solution: solution, solve_tangent
    )
    return attach_derivatives(root, restore_fixed(root))


@jax.custom_jvp
def attach_derivatives(value: Array, formula: Array) -> Array:
    """Return `value`, with the derivatives of `formula`, which is computed only for those."""
    return value


attach_derivatives.defjvp(lambda primals, tangents: (attach_derivatives(*primals), tangents[1]))
