"""Weighted averages over the fitted rows of probabilities and their derivatives, with Jacobians."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxlogreg.api.prediction import compute_linear_predictor
from jaxlogreg.api.result import Fit
from jaxlogreg.backends.arrays import Indices, Vector
from jaxlogreg.data.base import Block, Source
from jaxlogreg.data.memory import Table
from jaxlogreg.matrices.base import HostDesign
from jaxlogreg.stats.delta import (
    backpropagate_logits,
    compute_probabilities,
    compute_probability_derivatives,
)
from jaxlogreg.stats.parameters import get_coefficient_matrix
from jaxlogreg.stats.subgroups import Subgroups
from jaxlogreg.stats.variables import RowIndices, Scenario, Secant, Variables

# The logistic function is analytic for |Im z| < π, and moderate for |Im z| up to this.
_ANALYTIC_HALF_WIDTH = 3.0
# Several scenarios are evaluated together while they have no more logits than this.
_BATCH_LOGITS = 2**16


class Averages(NamedTuple):
    """`values` is (quantities, subgroups, classes). `jacobian` adds (logits, columns + 1)."""

    values: Vector
    jacobian: Vector

    def combine(self, weights: Vector) -> "Averages":
        """Return a linear combination of the quantities for each row of `weights`."""
        return Averages(*(np.tensordot(weights, part, 1) for part in self))

    def subtract_first(self) -> "Averages":
        return Averages(*(part[1:] - part[:1] for part in self))


# One quantity's sums over some rows: a value and a coefficient matrix for each class.
type _Sums = tuple[Vector, Vector]


@dataclass(frozen=True, eq=False)
class Averager:
    variables: Variables
    subgroups: Subgroups
    # The relative error of an average that is interpolated between scenarios.
    tolerance: float = 1e-11
    # Rows of a table, in the order of their subgroups, that replace all the rows and their weights.
    sample: Indices | None = None

    @property
    def _fit(self) -> Fit:
        return self.variables.likelihood.fit

    @cached_property
    def _coefficients(self) -> Vector:
        return get_coefficient_matrix(self._fit)

    @cached_property
    def _sorted_rows(self) -> tuple[Source, Indices | None]:
        """The rows, and their indices if they were sampled, or sorted by subgroup."""
        source, codes = self.variables.likelihood.source, self.subgroups.codes
        if self.sample is not None and isinstance(source, Table):
            return source.take(self.sample).with_weights(1.0), self.sample
        if codes is None or not isinstance(source, Table):
            return source, None
        order = np.argsort(codes, kind="stable")
        return source.take(order), order

    def _iter_subsets(self, block: Block) -> Iterator[tuple[int, Block, RowIndices]]:
        """Yield each subgroup in a block, its rows, and their indices among the fitted rows."""
        codes, order = self.subgroups.codes, self._sorted_rows[1]
        if codes is None:
            yield 0, block, block.row_slice if order is None else order[block.row_slice]
            return
        indices = (
            block.first_row + np.arange(block.n_rows) if order is None else order[block.row_slice]
        )
        block_codes = codes[indices]
        if block_codes.min() == block_codes.max():
            yield int(block_codes[0]), block, indices
            return
        ends = np.cumsum(np.bincount(block_codes))[:-1]
        for group, rows in enumerate(np.split(np.argsort(block_codes, kind="stable"), ends)):
            if len(rows):
                yield group, block.take(rows), indices[rows]

    def _average(self, function: Callable[[Block, RowIndices], list[_Sums]]) -> Averages:
        """`function` takes rows of one subgroup, and their indices among the fitted rows."""
        group_count = self.subgroups.size

        def sum_block(block: Block) -> tuple[Vector, ...]:
            totals, weights = list[Vector](), np.zeros(group_count)
            for group, subset, rows in self._iter_subsets(block):
                parts = [np.array(part) for part in zip(*function(subset, rows), strict=True)]
                totals = totals or [np.zeros((len(p), group_count, *p.shape[1:])) for p in parts]
                for total, part in zip(totals, parts, strict=True):
                    total[:, group] = part
                weights[group] = subset.weight_vector.sum()
            return *totals, weights

        values, jacobian, weights = self._sorted_rows[0].reduce(sum_block)
        return Averages(values / weights[:, None], jacobian / weights[:, None, None, None])

    def _compute_other_logits(self, block: Block, names: Sequence[str], columns: Indices) -> Vector:
        """Return the logits without the `columns`, and without the offset if it is in `names`."""
        coefficients = self._coefficients.copy()
        coefficients[:, columns] = 0
        if self.variables.offset_name in names:
            block = block._replace(offset=None)
        return compute_linear_predictor(block, coefficients)

    def _get_assigned_offsets(self, scenarios: Sequence[Scenario]) -> Vector:
        """Return a column that has each scenario's offset, or 0 if it assigns none."""
        name = self.variables.offset_name or ""
        return np.array([[scenario.get(name, 0.0)] for scenario in scenarios], float)

    def _assign_scenarios(
        self, scenarios: Sequence[Scenario], rows: RowIndices, other_logits: Vector
    ) -> tuple[HostDesign, Vector]:
        """Return the design of `encode_scenarios`, and logits as (logits, scenarios, rows)."""
        design = self.variables.encode_scenarios(scenarios, rows, other_logits.shape[-1])
        coefficients = self._coefficients[:, self.variables.get_columns(scenarios[0])]
        logits = design.matvec(coefficients).reshape(len(coefficients), len(scenarios), -1)
        logits += other_logits[:, None]
        logits += self._get_assigned_offsets(scenarios)
        return design, logits

    def _sum_probabilities(self, block: Block, logits: Vector) -> tuple[Vector, Vector, Vector]:
        """Return the sums over rows, their Jacobians, and each row's gradient in its logits.

        `logits` is (logits, quantities, rows). The results have the quantities first.
        """
        values, gradients = compute_probabilities(self._fit, logits, block.weights)
        jacobians = backpropagate_logits(block.X, gradients)
        return values.sum(-1).T, np.moveaxis(jacobians, 2, 0), np.moveaxis(gradients, 2, 0)

    def _iter_batches(self, count: int, block: Block) -> Iterator[slice]:
        """Yield ranges of `count` quantities, each of which shares its calls on a small block."""
        size = max(_BATCH_LOGITS // (block.n_rows * len(self._coefficients)), 1)
        return (slice(start, start + size) for start in range(0, count, size))

    def compute_row_logits(self, scenarios: Sequence[Scenario]) -> Vector:
        """Return each row's logit as (scenarios, rows); of several, the steepest one."""
        names, index = list(scenarios[0]), abs(self._coefficients[:, 1:]).sum(1).argmax()
        columns = self.variables.get_columns(names)

        def compute_block(block: Block) -> list[Vector]:
            other_logits = self._compute_other_logits(block, names, columns)
            return [
                self._assign_scenarios(scenarios, block.row_slice, other_logits)[1][index].copy()
            ]

        return np.concatenate(self.variables.likelihood.source.reduce(compute_block), 1)

    def average_probabilities(self, scenarios: Sequence[Scenario]) -> Averages:
        """Assign each scenario's values to every row. All assign the same variables."""
        names = list(scenarios[0])
        columns = self.variables.get_columns(names)
        if self.variables.are_additive(names):
            return self._average_additive(scenarios, names, columns)

        def sum_rows(block: Block, rows: RowIndices) -> list[_Sums]:
            other_logits, sums = self._compute_other_logits(block, names, columns), list[_Sums]()
            for batch in self._iter_batches(len(scenarios), block):
                design, logits = self._assign_scenarios(scenarios[batch], rows, other_logits)
                values, jacobians, gradients = self._sum_probabilities(block, logits)
                for index, jacobian in enumerate(jacobians):
                    own_rows = slice(index * block.n_rows, (index + 1) * block.n_rows)
                    jacobian[..., columns] = design.take(own_rows).rmatvec(gradients[index])
                sums += zip(values, jacobians, strict=True)
            return sums

        return self._average(sum_rows)

    def _average_additive(
        self, scenarios: Sequence[Scenario], names: list[str], columns: Indices
    ) -> Averages:
        """Each scenario shifts all rows' logits equally, so the average is a smooth function of
        the shift. A few dozen evaluations then serve any number of scenarios.
        """
        design = np.zeros((len(scenarios), 0))
        if names:
            design = np.asarray(
                self.variables.encode_scenarios(scenarios, slice(0, 1), 1).to_dense()
            )
        shifts = design @ self._coefficients[:, columns].T + self._get_assigned_offsets(scenarios)
        nodes, interpolation = _plan_interpolation(shifts, self.tolerance)

        def sum_rows(block: Block, _: RowIndices) -> list[_Sums]:
            other_logits, sums = self._compute_other_logits(block, names, columns), list[_Sums]()
            for batch in self._iter_batches(len(nodes), block):
                logits = other_logits[:, None] + nodes[batch].T[..., None]
                sums += zip(*self._sum_probabilities(block, logits)[:2], strict=True)
            return sums

        averages = self._average(sum_rows)
        averages = averages if interpolation is None else averages.combine(interpolation)
        averages.jacobian[..., columns] = averages.jacobian[..., :1] * design[:, None, None, None]
        return averages

    def average_derivative(
        self, name: str, secant: Callable[[RowIndices, int], Secant]
    ) -> Averages:
        """Return the average derivative of the probabilities in a numeric variable."""
        columns = self.variables.get_columns([name])
        coefficients = self._coefficients[:, columns]

        def sum_rows(block: Block, rows: RowIndices) -> list[_Sums]:
            low, high, width = secant(rows, block.n_rows)
            tangents = (high.matvec(coefficients) - low.matvec(coefficients)) / width
            tangents += name == self.variables.offset_name
            gradients, products = compute_probability_derivatives(
                self._fit,
                compute_linear_predictor(block, self._coefficients),
                block.weights,
                tangents,
            )
            jacobian, quotients = backpropagate_logits(block.X, products), gradients / width
            jacobian[..., columns] += high.rmatvec(quotients) - low.rmatvec(quotients)
            return [(np.tensordot(gradients, tangents), jacobian)]

        return self._average(sum_rows)

    @cached_property
    def _logit_derivatives(self) -> Averages:
        """The average derivative of the probabilities in each logit."""

        def sum_rows(block: Block, _: RowIndices) -> list[_Sums]:
            logits, sums = compute_linear_predictor(block, self._coefficients), []
            for index, tangent in enumerate(np.eye(len(logits))[..., None]):
                gradients, products = compute_probability_derivatives(
                    self._fit, logits, block.weights, tangent
                )
                sums.append((gradients[:, index].sum(-1), backpropagate_logits(block.X, products)))
            return sums

        return self._average(sum_rows)

    def average_column_derivative(self, name: str) -> Averages:
        """As `average_derivative`, for a variable that `is_one_column`. All those share a pass."""
        [column] = self.variables.get_columns([name])
        tangent = self._coefficients[:, column] + (name == self.variables.offset_name)
        averages = self._logit_derivatives.combine(tangent[None])
        averages.jacobian[0, ..., column] += np.moveaxis(self._logit_derivatives.values, 0, -1)
        return averages


def _plan_interpolation(shifts: Vector, tolerance: float) -> tuple[Vector, Vector | None]:
    """Return the shifts to evaluate, and the matrix that interpolates `shifts` from them, if any.

    Shifts that are equal across a row's logits are a scalar, and take Chebyshev nodes.
    """
    centre, half_range = (shifts.max() + shifts.min()) / 2, max(np.ptp(shifts) / 2, 1e-3)
    # The error falls geometrically at this rate, from a size of up to exp(range) times the value.
    rate = math.asinh(_ANALYTIC_HALF_WIDTH / half_range)
    node_count = math.ceil((2 * half_range - math.log(tolerance)) / rate) + 1
    if node_count >= len(shifts) or (shifts != shifts[:, :1]).any():
        return shifts, None
    degrees = np.arange(node_count)
    node_angles = np.pi * (degrees + 0.5) / node_count
    angles = np.arccos(((shifts[:, 0] - centre) / half_range).clip(-1, 1))
    to_series = np.cos(np.outer(degrees, node_angles)) * (2 - (degrees == 0))[:, None] / node_count
    nodes = np.tile(centre + half_range * np.cos(node_angles)[:, None], shifts.shape[1])
    return nodes, np.cos(np.outer(angles, degrees)) @ to_series
