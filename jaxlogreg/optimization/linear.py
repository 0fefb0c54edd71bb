"""The objective as a linear model, for solvers that update one row or one coordinate at a time."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from jaxlogreg.backends.arrays import Array, dot, xp
from jaxlogreg.backends.control_flow import while_loop
from jaxlogreg.data.base import Block, maximum
from jaxlogreg.matrices.compressed import SplitDesign, split_design
from jaxlogreg.models import cost

if TYPE_CHECKING:
    from jaxlogreg.optimization.objective import Objective

_POWER_ITERATIONS = 30


@dataclass(frozen=True)
class LinearModel:
    """The smooth part's gradient is `pull_back(slopes(logits(params))) + ridge * params`.

    Arrays have the rows along their last axis, and with more than two classes an axis before it.
    """

    objective: "Objective"

    @property
    def _block(self) -> Block:
        return self.objective.rows.get_all_rows()

    @property
    def ridge(self) -> Array:
        return self.objective.penalty.curvature

    @property
    def logits_shape(self) -> tuple[int, ...]:
        """The shape of one row's logits."""
        return self.objective.family.logits_shape

    def logits(self, params: Array) -> Array:
        """Return the logits. With the `pull_back` that follows, this counts as one pass."""
        self.objective.counter.add(self.objective.pass_size)
        return cost.compute_logits(self._block, self.objective.family, params)

    def slopes(self, logits: Array) -> Array:
        """Return the gradient of the mean loss in the logits."""
        return self.objective.family.compute_derivatives(logits, self._block).slopes

    def pull_back(self, slopes: Array) -> Array:
        """Return the gradient in the parameters, given that in the logits."""
        return cost.backpropagate_logits(self._block, self.objective.family, slopes)

    def compute_coordinate_smoothness(self) -> Array:
        """Return each parameter's Lipschitz constant, for the smooth part's gradient in it."""
        family, mean_squares = self.objective.family, self.objective.rows.reduce(_sum_squares)
        return family.max_curvature * mean_squares[self.objective.param_columns] + self.ridge

    def split_design(self) -> SplitDesign:
        """Return X's dense and sparse blocks. On an accelerator, one vector operation on all the
        columns is faster than a loop over the entries, so there X is one dense block.
        """
        return split_design(self._block.X, not self.objective.plan.properties.on_accelerator)


def _sum_squares(block: Block) -> Array:
    weights = xp.broadcast_to(block.weights, block.n_rows)
    # A row of weight 0 may have an entry whose square overflows.
    squares = block.X.apply(lambda x: xp.minimum(x * x, np.finfo(x.dtype).max))
    return squares.rmatvec(weights)


def _compute_max_squared_norm(block: Block, ones: Array) -> Array:
    squares = xp.where(block.weights > 0, block.X.apply(xp.square).matvec(ones), 0)
    return xp.max(squares * block.weights)


def gram_matvec(block: Block, vector: Array) -> Array:
    return block.X.rmatvec(block.X.matvec(vector) * block.weights)


def _make_ones(objective: "Objective") -> Array:
    return xp.ones_like(objective.sensitivity[: objective.width])


def compute_row_smoothness(objective: "Objective") -> Array:
    largest = objective.n_rows * objective.rows.reduce(
        _compute_max_squared_norm, _make_ones(objective), combine=maximum
    )
    return objective.family.max_curvature * largest + objective.penalty.curvature.max()


def whole_smoothness(objective: "Objective") -> Array:
    def iterate(state: tuple[Array, Array]) -> tuple[Array, Array]:
        vector, count = state
        return objective.rows.reduce(gram_matvec, vector / xp.sqrt(dot(vector, vector))), count + 1

    ones = _make_ones(objective)
    start = ones * np.random.default_rng(0).normal(size=len(ones)).astype(ones.dtype), 0 * ones[0]
    vector = while_loop(lambda state: state[1] < _POWER_ITERATIONS, iterate, start)[0]
    # The power method converges from below.
    largest = 1.02 * xp.sqrt(dot(vector, vector))
    return objective.family.max_curvature * largest + objective.penalty.curvature.max()
