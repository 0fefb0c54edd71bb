"""With fewer rows than columns, a ridge's optimum lies in the span of the rows.

The variables are scaled so that the ridge is the same in every direction. Any part of them that
is orthogonal to all the rows then moves no logit, and only adds to the penalty.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.api.traced.implicit import Inverse, LinearMap
from jaxlogreg.api.traced.inputs import Inputs
from jaxlogreg.api.traced.layout import StaticOptions, TracedLayout, estimate_medians
from jaxlogreg.backends.arrays import Array
from jaxlogreg.matrices.device import DeviceDense
from jaxlogreg.optimization.scaling import Scaling


def is_applicable(inputs: Inputs, static: StaticOptions) -> bool:
    """Return whether the row space holds the optimum, and has fewer dimensions."""
    if (
        static.free_columns is None
        or inputs.l1 is not None
        or inputs.lower_bounds is not None
        or static.firth
        or static.family.shares_slopes
        or not static.precondition
    ):
        return False
    return len(inputs.X) + len(static.free_columns) < inputs.X.shape[1]


class RowSpace(NamedTuple):
    # Orthonormal columns: the intercept, each free column, and a basis for the rest of the rows.
    basis: jax.Array
    l2: Array

    def embed(self, reduced: Array) -> Array:
        return reduced @ self.basis.T

    def project(self, full: Array) -> Array:
        return full @ self.basis

    def remove_projection(self, full: Array) -> Array:
        return full - self.embed(self.project(full))


def reduce_columns(inputs: Inputs, static: StaticOptions) -> tuple[Scaling, RowSpace, Inputs]:
    """Return the scaling, the row space, and the problem with a column for each basis vector."""
    assert static.free_columns is not None
    X, n_free = inputs.X, len(static.free_columns)
    free = np.array(static.free_columns, int)
    model = static.make_model(inputs._replace(l2=jnp.ones_like(inputs.l2)))
    column_stds = TracedLayout(inputs, static.on_accelerator).compute_column_stds(model)
    ridge = model.make_penalty(X.shape[1], column_stds).curvature[1:]
    factor = jax.lax.rsqrt(jnp.asarray(ridge).at[free].set(1))
    scaling = Scaling(estimate_medians(X) * static.intercept, jnp.append(static.intercept, factor))
    columns = ((X - scaling.centre) * factor).T
    # Householder's reflections keep the digits of small columns only if large ones come first.
    magnitudes = abs(columns).max(1).at[free].set(-1)
    order = jnp.argsort(-magnitudes)[: len(magnitudes) - n_free]
    orthonormal, coordinates = jnp.linalg.qr(columns[order])
    basis = jnp.zeros((1 + len(magnitudes), 1 + n_free + len(X)), X.dtype)
    basis = basis.at[np.append(0, 1 + free), np.arange(1 + n_free)].set(1)
    basis = basis.at[1 + order, 1 + n_free :].set(orthonormal, unique_indices=True)
    reduced = inputs._replace(
        block=inputs.block._replace(X=DeviceDense(jnp.vstack([columns[free], coordinates]).T)),
        factors=(jnp.arange(n_free + len(X)) >= n_free).astype(X.dtype),
    )
    return scaling, RowSpace(basis, inputs.l2), reduced


class RowSpaceInverse(NamedTuple):
    """H⁻¹ is the reduced problem's within the row space, and 1 / `l2` outside it."""

    space: RowSpace
    # The reduced problem's scaling, and its inverse in the scaled variables.
    scaling: Scaling
    inverse: Inverse

    def solve(self, multiply: LinearMap, vector: Array) -> Array:
        space, scaling = self.space, self.scaling
        full_width, reduced_width = len(space.basis), len(scaling.factor)

        def embed(scaled: Array) -> Array:
            return space.embed(scaling.to_original(scaled.reshape(-1, reduced_width))).ravel()

        def project(gradient: Array) -> Array:
            return scaling.grad_from_original(
                space.project(gradient.reshape(-1, full_width))
            ).ravel()

        row_component = self.inverse.solve(
            lambda scaled: project(multiply(embed(scaled))), project(vector)
        )
        # Twice, since a small `l2` magnifies what rounding leaves of the row-space component.
        null_component = space.remove_projection(
            space.remove_projection(vector.reshape(-1, full_width))
        )
        return embed(row_component) + null_component.ravel() / space.l2
