"""The Hessian of a sum of norms."""

from typing import NamedTuple

from jaxlogreg.backends.arrays import Array, xp
from jaxlogreg.backends.segments import sum_within_groups


class BlockCurvature(NamedTuple):
    """A block-diagonal matrix. Each group's block is diag(`diagonal`) − `radial`·`radial`ᵀ."""

    diagonal: Array
    radial: Array
    groups: Array

    def compute_radial_components(self, vector: Array) -> Array:
        """Return the inner product of `radial` and `vector` in each parameter's group."""
        return sum_within_groups(self.radial * vector, self.groups)

    def to_matrix(self) -> Array:
        products = self.radial[..., None] * self.radial[..., None, :]
        indices = xp.cumsum(xp.ones_like(self.groups))
        diagonal = xp.where(indices[:, None] == indices, self.diagonal[..., None], 0)
        return diagonal - xp.where(self.groups[:, None] == self.groups, products, 0)
