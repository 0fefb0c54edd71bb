"""The model-based covariance, which is the inverse of the information matrix.

A covariance is computed for the requested quantities, and never for all the coefficients first,
which a factor of 100,000 levels would not allow.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jaxlogreg.backends.arrays import Vector
from jaxlogreg.data.base import Block
from jaxlogreg.inputs.weights import WeightType
from jaxlogreg.matrices.base import Design
from jaxlogreg.solvers.constrained_newton import whiten
from jaxlogreg.stats.estimability import Estimability
from jaxlogreg.stats.likelihood import Likelihood

# An array with a value for each row and each quantity has at most about this many entries.
CHUNK_ENTRIES = 2**21

# From an X in the solver's variables to the covariance of its logits, as (logits, logits, rows).
type LogitCovariance = Callable[[Design], Vector]


def iter_chunks(block: Block, values_per_row: int) -> Iterator[Block]:
    if block.groups is not None:
        yield block
        return
    chunk_size = max(CHUNK_ENTRIES // values_per_row, 64)
    for start in range(0, block.n_rows, chunk_size):
        yield block.take(slice(start, start + chunk_size))


@dataclass(frozen=True, eq=False)
class Covariance:
    likelihood: Likelihood
    weight_type: WeightType
    total_weight: float

    @property
    def description(self) -> str:
        return "from the model"

    @property
    def df(self) -> float:
        """The degrees of freedom of the t distribution for intervals and p-values."""
        return math.inf

    @cached_property
    def estimability(self) -> Estimability:
        return Estimability(self.likelihood)

    def whiten(self, jacobian: Vector) -> Vector:
        """Express gradients in the flat parameters in a basis where the information is I."""
        return whiten(self.likelihood.information, self.likelihood.to_solver_gradients(jacobian))

    def compute_matrix(self, whitened_rows: Vector) -> Vector:
        """Return the covariance matrix of the quantities with these whitened gradients."""
        return whitened_rows @ whitened_rows.T / self.total_weight

    def make_logit_covariance(self) -> LogitCovariance:
        information = self.likelihood.information
        by_class = self.likelihood.objective.family.to_coefficients(information.inverse_cholesky)
        return lambda X: np.asarray(information.compute_variances(X, by_class) / self.total_weight)
