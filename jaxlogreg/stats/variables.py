"""A model's input variables, and its design when some of them are assigned other values."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxlogreg.backends.arrays import Array, Indices, Mask, Vector
from jaxlogreg.data.base import Block
from jaxlogreg.errors import format_names
from jaxlogreg.inputs.clustering import get_weighted_mask
from jaxlogreg.inputs.columns import (
    Factor,
    Level,
    Values,
    convert_to_factor,
    format_level,
    take_rows,
)
from jaxlogreg.inputs.encoding import Encoding
from jaxlogreg.inputs.frames import Columns
from jaxlogreg.inputs.levels import infer_variable
from jaxlogreg.inputs.validation import as_numbers
from jaxlogreg.matrices.base import HostDesign
from jaxlogreg.stats.coefficients import get_encoding
from jaxlogreg.stats.likelihood import Likelihood

# Transforms are NumPy code, so their derivatives are central differences with this relative step.
_RELATIVE_STEP = 1e-5
# The relative amount by which those may change when the step is smaller.
_DERIVATIVE_TOLERANCE = 1e-4
# A discontinuity is searched for on a grid, which is refined to its steepest interval repeatedly.
_GRID_SIZE, _REFINEMENT_COUNT = 1025, 3

# Rows of the fitted data.
type RowIndices = slice | Indices
# A value for each of some variables.
type Scenario = Mapping[str, Level]


class Secant(NamedTuple):
    """The columns that depend on a variable, at two values of it that are `width` apart."""

    low: HostDesign
    high: HostDesign
    width: Vector | float


@dataclass(frozen=True, eq=False)
class Variables:
    """A variable is a column of the user's table, whatever terms and transforms use it."""

    likelihood: Likelihood

    @cached_property
    def _encoding(self) -> Encoding:
        return get_encoding(self.likelihood.fit)

    @cached_property
    def _expressions(self) -> dict[str, list[int]]:
        """For each variable, the indices in `Encoding.variables` that are computed from it."""
        expressions: dict[str, list[int]] = {}
        for index in range(len(self._encoding.variables)):
            for name in self._encoding.get_input_columns(index):
                expressions.setdefault(name, []).append(index)
        return expressions

    @cached_property
    def _term_inputs(self) -> list[set[str]]:
        inputs = self._encoding.get_input_columns
        return [
            {name for index in term.variables for name in inputs(index)}
            for term in self._encoding.terms
        ]

    @cached_property
    def _terms(self) -> dict[str, list[int]]:
        terms: dict[str, list[int]] = {name: [] for name in self._expressions}
        for index, names in enumerate(self._term_inputs):
            for name in names:
                terms[name].append(index)
        return terms

    @cached_property
    def _table(self) -> dict[str, Values]:
        """The values in the fitted rows. Only a formula's terms can use more than one variable."""
        likelihood = self.likelihood
        if self._encoding.formula is None:
            return {}
        if (columns := likelihood.columns) is None:
            raise TypeError("the effects in a formula need its table in memory, not a Stream")
        if likelihood.source.row_stats.n_dropped:
            columns = columns.take(likelihood.input_indices)
        return {name: columns[name] for name in self._expressions}

    @property
    def names(self) -> list[str]:
        return list(self._expressions)

    @property
    def offset_name(self) -> str | None:
        """The column that is the offset, which changes when that variable does."""
        return dict(self.likelihood.fit.schema.named).get("offset")

    def _get_terms(self, names: Iterable[str]) -> list[int]:
        return sorted({term for name in names for term in self._terms[name]})

    def get_columns(self, names: Iterable[str]) -> Indices:
        """Return the indices in [1, X] of the columns that depend on these variables."""
        by_term = [self._encoding.term_column_indices[term] for term in self._get_terms(names)]
        return 1 + np.concatenate([np.arange(0), *by_term])

    def are_additive(self, names: Iterable[str]) -> bool:
        """Return whether the terms that use these variables use no other variable."""
        names = set(names)
        return all(self._term_inputs[term] <= names for term in self._get_terms(names))

    def _is_untransformed(self, name: str) -> bool:
        formula = self._encoding.formula
        return formula is None or all(
            formula.expressions[index].is_column for index in self._expressions[name]
        )

    def is_one_column(self, name: str) -> bool:
        """Return whether the variable is a column of X, and is in no other column."""
        first, *others = self._terms[name]
        is_main_effect = not others and len(self._encoding.terms[first].variables) == 1
        return is_main_effect and self._is_untransformed(name)

    def is_list_column(self, name: str) -> bool:
        variables = (self._encoding.variables[index] for index in self._expressions[name])
        return any(variable.name == name and len(variable.suffixes) > 1 for variable in variables)

    def get_levels(self, name: str) -> dict[str, Level] | None:
        """Return a factor's levels that have weight, by their text; or None for a number."""
        if self.is_list_column(name):
            raise ValueError(
                f"column {name} has a list in each row, so it has no single value to vary. "
                "Fit its entries as separate columns."
            )
        candidates = (self._encoding.variables[index] for index in self._expressions[name])
        variable = next((each for each in candidates if each.name == name and each.levels), None)
        values = self._table.get(name)
        if variable is None and isinstance(values, Factor):
            variable = infer_variable(name, values)
        if variable is None or variable.levels is None:
            return None
        if values is None:
            has_weight = self._find_weighted_levels(name, len(variable.levels))
            return {level: level for level in itertools.compress(variable.levels, has_weight)}
        if not (is_weighted := get_weighted_mask(self.likelihood.source)).all():
            values = take_rows(values, is_weighted)
        by_text = {
            format_level(level): level for level in convert_to_factor(values).get_used_levels()
        }
        return {level: by_text[level] for level in variable.levels if level in by_text}

    def _find_weighted_levels(self, name: str, level_count: int) -> Mask:
        source, columns = self.likelihood.source, self.get_columns([name]) - 1
        if source.row_stats.n_positive_weight == source.row_stats.n_rows:
            return np.ones(level_count, bool)
        counts = source.reduce(lambda block: block.X.rmatvec(1.0 * block.has_positive_weight))
        reference_count = source.row_stats.n_positive_weight - counts[columns].sum()
        return np.append(reference_count, counts[columns])[-level_count:] > 0

    def read_values(self, name: str, argument: Level | Iterable[Level]) -> list[Level]:
        """Check the values that `at=` gives a variable, and return them as the table has them."""
        levels = self.get_levels(name)
        values = [argument] if np.isscalar(argument) else list(argument)
        if not values:
            raise ValueError(f"at= gives {name} no values")
        if levels is None:
            numbers = as_numbers(f"at[{name!r}]", values).astype(float)
            if numbers.ndim != 1 or not np.isfinite(numbers).all():
                raise ValueError(f"at[{name!r}] must be finite numbers, not {argument!r}")
            return list(numbers.tolist())
        if unknown := [value for value in values if format_level(value) not in levels]:
            raise ValueError(
                f"column {name} has no level {unknown[0]!r}; its levels are {list(levels)[:30]}"
            )
        return [levels[format_level(value)] for value in values]

    def read_numbers(self, name: str) -> Vector:
        """Return a numeric variable's value in each fitted row."""
        if name in self._table:
            return np.asarray(self._table[name], np.float64)
        column = self.get_columns([name]) - 1
        return np.concatenate(
            self.likelihood.source.reduce(
                lambda block: [block.X.columns(column).matvec(np.ones(1))]
            )
        )

    def are_indicators(self, names: Sequence[str]) -> Mask:
        """Return which of these numeric variables are 0 or 1 in every row that has weight."""
        source = self.likelihood.source
        if self._encoding.formula is not None:
            is_weighted = get_weighted_mask(source)
            is_other = (_is_not_indicator(np.asarray(self._table[name])) for name in names)
            return np.array([not (mask & is_weighted).any() for mask in is_other], bool)
        columns = np.array([self.get_columns([name])[0] - 1 for name in names], np.intp)
        # A sample rules out nearly all the columns that are not.
        sample = source.sample_design(256)
        other_counts = sample.apply(_is_not_indicator).rmatvec(np.ones(sample.shape[0]))
        if not len(candidates := np.intersect1d(np.flatnonzero(other_counts == 0), columns)):
            return np.zeros(len(names), bool)

        def sum_other_weights(block: Block) -> Array:
            is_other = block.X.columns(candidates).apply(_is_not_indicator)
            return is_other.rmatvec(block.weight_vector)

        return np.isin(columns, candidates[source.reduce(sum_other_weights) == 0])

    def _make_column(self, name: str, values: Sequence[Level]) -> Values:
        """Return `values` as a column of the type that the variable has in the table."""
        original = self._table.get(name)
        if isinstance(original, Factor):
            indices = {level: index for index, level in enumerate(original.levels)}
            return original._replace(codes=np.array([indices[value] for value in values]))
        if isinstance(values[0], str):
            return convert_to_factor(np.array(values, object))._replace(is_declared=True)
        is_boolean = isinstance(original, np.ndarray) and original.dtype == bool
        return np.array(values, bool if is_boolean and set(values) <= {0, 1} else None)

    def _assign_columns(self, rows: RowIndices, assigned: dict[str, Values]) -> Columns:
        """Return `assigned`, with the observed values of the variables that share their terms."""
        terms = self._get_terms(assigned)
        inputs = set().union(*(self._term_inputs[term] for term in terms)) - set(assigned)
        observed = {name: take_rows(self._table[name], rows) for name in inputs}
        return Columns(observed | assigned)

    def _encode(self, rows: RowIndices, assigned: dict[str, Values]) -> HostDesign:
        columns = self._assign_columns(rows, assigned)
        return self._encoding.build_term_design(columns, self._get_terms(assigned))

    def encode_scenarios(
        self, scenarios: Sequence[Scenario], rows: RowIndices, row_count: int
    ) -> HostDesign:
        """Return the columns that depend on the scenarios' variables: `rows` under each in turn."""
        values = {
            name: self._make_column(name, [scenario[name] for scenario in scenarios])
            for name in scenarios[0]
        }
        indices = np.repeat(np.arange(len(scenarios)), row_count)
        if len(scenarios) > 1:
            rows = np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows
            rows = np.tile(rows, len(scenarios))
        columns = self._assign_columns(rows, {n: take_rows(v, indices) for n, v in values.items()})
        # A transform of the assigned variables alone is evaluated once for each scenario.
        formula = self._encoding.formula
        for index, expression in enumerate(formula.expressions if formula else ()):
            if not expression.is_column and {*expression.columns} <= values.keys():
                by_scenario = self._encoding.evaluate_variable(Columns(values), index)
                columns.derived[expression] = take_rows(by_scenario, indices)
        return self._encoding.build_term_design(columns, self._get_terms(values))

    def make_secant(self, name: str) -> Callable[[RowIndices, int], Secant] | None:
        """Return a function of rows and their count that differentiates the design in a variable.

        Return None if a transform has a discontinuity or a vertical tangent.
        """
        if self._is_untransformed(name):
            return lambda rows, count: Secant(
                self.encode_scenarios([{name: 0.0}], rows, count),
                self.encode_scenarios([{name: 1.0}], rows, count),
                1.0,
            )
        values = self.read_numbers(name)
        std = float(values.std()) or 1.0
        bounds = (values.min(), values.max()) if np.ptp(values) else (-math.inf, math.inf)

        def get_endpoints(steps: Vector) -> tuple[Vector, Vector]:
            # A spline is undefined outside the range of the data.
            return np.maximum(values - steps, bounds[0]), np.minimum(values + steps, bounds[1])

        if any(self._has_discontinuity(index, name, values) for index in self._expressions[name]):
            return None
        # A logarithm needs a step relative to the value, but a shift rounds too small a step away.
        for floor in (_RELATIVE_STEP * std, np.where(values == 0, _RELATIVE_STEP * std, 0)):
            steps = _RELATIVE_STEP * abs(values).clip(floor, std)
            if self._is_differentiable(name, get_endpoints(steps), get_endpoints(steps / 16)):
                break
        else:
            return None
        low, high = get_endpoints(steps)
        return lambda rows, _: Secant(
            self._encode(rows, {name: low[rows]}),
            self._encode(rows, {name: high[rows]}),
            high[rows] - low[rows],
        )

    def _is_differentiable(self, name: str, *intervals: tuple[Vector, Vector]) -> bool:
        """Return whether the difference quotients over a wide and a narrow interval agree."""

        def compute_quotients(expression: int, low: Vector, high: Vector) -> Vector:
            below, above = (
                self._evaluate(expression, self._table | {name: values}) for values in (low, high)
            )
            return np.asarray((above - below).T / (high - low))

        for expression in self._expressions[name]:
            wide, narrow = (compute_quotients(expression, *interval) for interval in intervals)
            if abs(wide - narrow).sum() > _DERIVATIVE_TOLERANCE * abs(wide).sum():
                return False
        return True

    def _evaluate(self, expression: int, table: dict[str, Values]) -> NDArray[np.float64]:
        return self._encoding.evaluate_variable(Columns(table), expression)  # type: ignore[return-value]

    def _has_discontinuity(self, expression: int, name: str, values: Vector) -> bool:
        """Return whether, within the range of `values`, a jump keeps its size on a finer grid."""
        observed = self._encoding.evaluate_variable(Columns(self._table), expression)
        if not isinstance(observed, np.ndarray) or observed.dtype == bool:
            return True
        # The other variables are fixed at a row in which they do not multiply the jump by 0.
        rows = np.full(_GRID_SIZE, abs(observed.reshape(len(observed), -1)).max(1).argmax())
        table = {key: take_rows(column, rows) for key, column in self._table.items()}
        interval, jumps = (values.min(), values.max()), []
        for _ in range(_REFINEMENT_COUNT):
            grid = np.linspace(*interval, _GRID_SIZE)
            try:
                on_grid = self._evaluate(expression, table | {name: grid})
            except ValueError:
                # The transform is undefined somewhere between the rows, as a ratio is at 0.
                return False
            changes = abs(np.diff(on_grid.reshape(_GRID_SIZE, -1), axis=0)).max(1)
            interval = grid[changes.argmax()], grid[changes.argmax() + 1]
            jumps.append(changes.max())
        # At a pole the jump grows instead.
        return bool(0.9 * jumps[-2] < jumps[-1] < 1.001 * jumps[-2])


def require_variables(names: Iterable[str], known: list[str], argument: str) -> None:
    if unknown := [name for name in names if name not in known]:
        raise ValueError(
            f"{argument} names {unknown[0]!r}, which is not among the model's variables: "
            + format_names(known)
        )


def _is_not_indicator(values: Array) -> Array:
    return (values != 0) & (values != 1)
