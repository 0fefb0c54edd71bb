"""The map from a table's typed columns to a design, in which categories stay codes."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxlogreg.backends.arrays import Indices, Mask, Vector
from jaxlogreg.backends.threads import map_in_threads
from jaxlogreg.inputs.columns import (
    ColumnType,
    Factor,
    Values,
    convert_to_factor,
    format_level,
    get_column_type,
    get_row_array,
)
from jaxlogreg.inputs.formulas import Formula
from jaxlogreg.inputs.frames import Columns
from jaxlogreg.inputs.levels import MAX_LEVELS, UNUSED_CODE, LevelCoder, Variable
from jaxlogreg.matrices.base import HostDesign
from jaxlogreg.matrices.categorical import CategoricalDesign
from jaxlogreg.matrices.dense import Dense
from jaxlogreg.matrices.hstack import hstack_designs

# The rows that a thread copies at a time: from strided columns, and from others.
_STRIDED_TILE_ROWS, _CHUNK_ROWS = 2**12, 2**17
_TYPE_DESCRIPTIONS = {"numeric": "numbers", "boolean": "booleans", "text": "text"}


class Term(NamedTuple):
    """A product of variables, by index."""

    variables: tuple[int, ...]
    # The categorical or boolean variables that have a column for every level, the first included.
    full_rank_variables: tuple[int, ...] = ()


class UnseenRule(NamedTuple):
    """Which levels without training rows have coefficient 0. Any other is an error."""

    allows_all: bool = False
    # The variables for which this holds of the levels that their dtype declared.
    penalised_variables: Collection[int] = ()


_REFUSE_UNSEEN = UnseenRule()


@dataclass(frozen=True)
class Encoding:
    """Without a formula, each variable is a column of the table and a term of its own."""

    variables: tuple[Variable, ...]
    terms: tuple[Term, ...]
    formula: Formula | None = None
    # The type of each input column in the training rows. Formats 1 and 2 do not record it.
    column_types: Mapping[str, ColumnType] = field(default_factory=dict)

    @cached_property
    def columns(self) -> list[str]:
        """The names of the input columns."""
        return (
            [each.name for each in self.variables] if self.formula is None else self.formula.columns
        )

    def get_input_columns(self, variable_index: int) -> Sequence[str]:
        """Return the names of the columns from which a variable is computed."""
        if self.formula is None:
            return [self.variables[variable_index].name]
        return self.formula.expressions[variable_index].columns

    def _is_categorical(self, variable_index: int) -> bool:
        return self.variables[variable_index].levels is not None

    def _is_category_column(self, variable_index: int) -> bool:
        """Return whether a variable is a column that is matched to levels as text."""
        variable = self.variables[variable_index]
        is_column = [*self.get_input_columns(variable_index)] == [variable.name]
        return is_column and variable.levels is not None

    def _get_suffixes(self, term: Term, variable_index: int) -> Sequence[str]:
        """Return what follows a variable's name in each of its columns in `term`."""
        variable = self.variables[variable_index]
        is_full = variable_index in term.full_rank_variables
        if variable.levels is None:
            return ("False", "True") if is_full else variable.suffixes
        # A single level makes a constant column, of which a fit warns.
        return variable.levels if is_full else variable.levels[1:] or variable.levels

    def _order_slowest_first(self, term: Term) -> list[int]:
        """Levels vary fastest, so that each product with numbers is one range of columns."""
        last_first = term.variables[::-1]
        return sorted(last_first, key=self._is_categorical)

    @cached_property
    def _term_widths(self) -> list[int]:
        widths = [
            math.prod(len(self._get_suffixes(term, index)) for index in term.variables)
            for term in self.terms
        ]
        if max(widths, default=0) > MAX_LEVELS:
            name = self.term_names[np.argmax(widths)]
            raise ValueError(f"{name} has more than {MAX_LEVELS:,} columns, which is the limit")
        return widths

    @property
    def n_columns(self) -> int:
        return sum(self._term_widths)

    @cached_property
    def term_column_indices(self) -> list[Indices]:
        """The indices of each term's columns in the design."""
        edges = itertools.accumulate(self._term_widths, initial=0)
        return list(itertools.starmap(np.arange, itertools.pairwise(edges)))

    @property
    def term_names(self) -> list[str]:
        return [
            ":".join(self.variables[index].name for index in term.variables) for term in self.terms
        ]

    @cached_property
    def names(self) -> list[str]:
        """The design's column names, as in R; with levels in brackets if two would be equal."""
        names = list(self._generate_names("{}{}"))
        return names if len(set(names)) == len(names) else list(self._generate_names("{}[{}]"))

    def _generate_names(self, level_format: str) -> Iterator[str]:
        for term in self.terms:
            order, name_parts = self._order_slowest_first(term), []
            for index in order:
                template = level_format if self._is_categorical(index) else "{}{}"
                name, suffixes = self.variables[index].name, self._get_suffixes(term, index)
                name_parts.append([template.format(name, suffix) for suffix in suffixes])
            if len(name_parts) == 1:
                yield from name_parts[0]
                continue
            positions = [order.index(index) for index in term.variables]
            for parts in itertools.product(*name_parts):
                yield ":".join(parts[position] for position in positions)

    def get_baseline_name(self, column_index: int) -> str:
        """Return a name for the rows that have no entry in the term that holds a design column."""
        term_index = np.searchsorted(np.cumsum(self._term_widths), column_index, "right")
        variables = (self.variables[index] for index in self.terms[term_index].variables)
        return " or ".join(f"{each.name}{each.levels[0]}" for each in variables if each.levels)

    def find_penalised_variables(self, penalty_factors: Vector | None) -> frozenset[int]:
        """Return the variables that have unused levels and are in no unpenalised term."""
        indices = {index for index, each in enumerate(self.variables) if each.unused_levels}
        if indices and penalty_factors is not None:
            for term, column_indices in zip(self.terms, self.term_column_indices, strict=True):
                if not penalty_factors[column_indices].all():
                    indices -= set(term.variables)
        return frozenset(indices)

    def require_array_input(self) -> None:
        """Refuse an array X if it could hold either the input columns or the design's columns."""
        for index, variable in enumerate(self.variables):
            is_transformed = [*self.get_input_columns(index)] != [variable.name]
            has_numeric_levels = (
                variable.levels is not None and self.column_types.get(variable.name) != "text"
            )
            if is_transformed or (
                has_numeric_levels and self.column_types and self.n_columns == len(self.columns)
            ):
                raise self._make_array_error(variable.name)
        for term, name in zip(self.terms, self.term_names, strict=True):
            if len(term.variables) > 1:
                raise self._make_array_error(name)

    def _make_array_error(self, name: str) -> TypeError:
        return TypeError(
            f"X is an array, but the model encodes {name} from a table's columns. Pass a table, or "
            f"a dict, with {', '.join(self.columns[:30])}."
        )

    def _require_type(self, name: str, column: Values) -> ColumnType:
        """Return a column's type. It must be text if and only if it was in the training rows."""
        actual = get_column_type(name, column)
        expected = self.column_types.get(name, actual)
        if (actual == "text") != (expected == "text"):
            raise _make_type_error(name, expected, actual)
        return actual

    def evaluate_variable(self, columns: Columns, variable_index: int) -> Values:
        """Return a variable's values on complete rows, after checking its input columns' types."""
        names = (
            ()
            if self._is_category_column(variable_index)
            else self.get_input_columns(variable_index)
        )
        types = {name: self._require_type(name, columns[name]) for name in names}
        if self.formula is None:
            return columns[self.variables[variable_index].name]
        if not self.column_types:
            # The models of formats 1 and 2 were fitted with every float column as float64.
            columns = _widen_floats(columns, self.get_input_columns(variable_index))
        for name in (name for name in names if types[name] == "numeric"):
            if self.column_types.get(name) == "boolean":
                numbers = _to_numbers(columns[name])
                if ((numbers == 0) | (numbers == 1)).all():
                    columns = columns.replace_columns({name: numbers == 1})
        return self.formula.expressions[variable_index].evaluate(columns)

    @cached_property
    def _coders(self) -> dict[int, LevelCoder]:
        return {
            index: LevelCoder(variable.levels, variable.unused_levels)
            for index, variable in enumerate(self.variables)
            if variable.levels is not None
        }

    def _encode_levels(
        self, columns: Columns, variable_index: int, rule: UnseenRule
    ) -> tuple[Indices, Mask | None]:
        """Return each row's code, and which rows have a level that `rule` gives no coefficient."""
        values = self.evaluate_variable(columns, variable_index)
        codes = self._coders[variable_index].encode(values)
        if codes.min(initial=0) >= 0:
            return codes, None
        if self._is_category_column(variable_index):
            # The level may differ from a known one only in type, as 7 does from "007".
            self._require_type(self.variables[variable_index].name, values)
        is_unseen = (codes < 0) & (not rule.allows_all)
        if variable_index in rule.penalised_variables:
            is_unseen &= codes != UNUSED_CODE
        return codes, is_unseen if is_unseen.any() else None

    def find_unseen_rows(self, columns: Columns, rule: UnseenRule) -> Mask:
        is_unseen = np.zeros(len(columns), bool)
        for index in self._coders if len(columns) else ():
            if (mask := self._encode_levels(columns, index, rule)[1]) is not None:
                is_unseen |= mask
        return is_unseen

    def _read_variable(
        self, columns: Columns, variable_index: int, rule: UnseenRule
    ) -> NDArray[Any]:
        """Return codes, which are negative for coefficient 0, or a (rows, width) matrix."""
        variable = self.variables[variable_index]
        width = len(variable.suffixes)
        if not len(columns):
            return np.empty((0, width)) if variable.levels is None else np.empty(0, np.intp)
        if variable.levels is not None:
            codes, is_unseen = self._encode_levels(columns, variable_index, rule)
            if is_unseen is None:
                return codes
            factor = convert_to_factor(self.evaluate_variable(columns, variable_index))
            level = format_level(factor.levels[factor.codes[is_unseen.argmax()]])
            raise ValueError(
                f"column {variable.name} has the level {level!r}, which the model has not seen. "
                'To give such a level coefficient 0, fit with unseen="baseline".'
            )
        values = self.evaluate_variable(columns, variable_index)
        if get_column_type(variable.name, values) == "text":
            raise _make_type_error(variable.name, "numeric", "text")
        matrix = _to_numbers(values).reshape(len(columns), -1)
        if matrix.shape[1] != width:
            raise ValueError(
                f"column {variable.name} has {matrix.shape[1]} values a row, but had {width} in "
                "the training rows"
            )
        return matrix

    def build_design(self, columns: Columns, rule: UnseenRule = _REFUSE_UNSEEN) -> HostDesign:
        """Return the design. Columns of one float dtype are neither copied nor searched for NaN."""
        columns.require(names := self.columns)
        is_numeric = self.formula is None and not self._coders and self.n_columns == len(names)
        if is_numeric and columns.is_float_matrix(names):
            return Dense(columns.read_matrix(names))
        columns.require_complete(names)
        return self.build_term_design(columns, range(len(self.terms)), rule)

    def build_term_design(
        self, columns: Columns, term_indices: Sequence[int], rule: UnseenRule = _REFUSE_UNSEEN
    ) -> HostDesign:
        """Return the design of some terms, on rows that have no nulls."""
        terms = [self.terms[index] for index in term_indices]
        used_indices = sorted({index for term in terms for index in term.variables})
        arrays = {index: self._read_variable(columns, index, rule) for index in used_indices}
        dense_blocks, dense_indices, parts, part_indices, start = [], list[int](), [], [], 0
        for term in terms:
            products = self._multiply_numbers(term, arrays)
            codes, width = self._combine_codes(term, arrays)
            if codes is None and products is not None:
                dense_blocks.append(products)
                dense_indices += range(start, start := start + products.shape[1])
            elif codes is not None:
                for values in [None] if products is None else products.T.astype(np.float64, "C"):
                    parts.append(CategoricalDesign(codes, np.ones(width), values, width))
                    part_indices.append(np.arange(start, start := start + width))
        dense = Dense(_stack_blocks(dense_blocks, len(columns)))
        if not parts:
            return dense
        return hstack_designs([dense, *parts], [np.array(dense_indices), *part_indices])

    def _multiply_numbers(
        self, term: Term, arrays: Mapping[int, NDArray[Any]]
    ) -> NDArray[Any] | None:
        """Return the row-wise Kronecker product of a term's numeric variables, if it has any."""
        products = None
        for index in self._order_slowest_first(term):
            if self._is_categorical(index):
                break
            matrix = arrays[index]
            if index in term.full_rank_variables:
                matrix = np.hstack([1.0 - matrix, matrix])
            if products is not None:
                outer = np.multiply(products.T[:, None], matrix.T, dtype=np.float64, order="C")
                matrix = outer.reshape(products.shape[1] * matrix.shape[1], len(matrix)).T
            products = matrix
        return products

    def _combine_codes(
        self, term: Term, arrays: Mapping[int, NDArray[Any]]
    ) -> tuple[Indices | None, int]:
        """Return the `CategoricalDesign` codes of a term's categories, and its column count."""
        combined, width = None, 1
        for index in filter(self._is_categorical, term.variables):
            size, codes = len(self._get_suffixes(term, index)), arrays[index]
            if size == len(self.variables[index].levels or ()):
                codes = codes + 1
            if codes.min(initial=0) < 0:
                codes = np.maximum(codes, 0)
            if combined is not None:
                codes = np.where((combined > 0) & (codes > 0), combined + width * (codes - 1), 0)
            combined, width = codes, width * size
        return combined, width


def _make_type_error(name: str, expected: ColumnType, actual: ColumnType) -> TypeError:
    return TypeError(
        f"column {name} must hold {_TYPE_DESCRIPTIONS[expected]}, as in the training rows, but "
        f"holds {_TYPE_DESCRIPTIONS[actual]}"
    )


def _widen_floats(columns: Columns, names: Sequence[str]) -> Columns:
    arrays = {name: get_row_array(columns[name]) for name in names}
    narrow = [name for name, array in arrays.items() if array.dtype in (np.float16, np.float32)]
    return columns.replace_columns({name: arrays[name].astype(np.float64) for name in narrow})


def _to_numbers(column: Values) -> NDArray[Any]:
    array = column.to_array() if isinstance(column, Factor) else get_row_array(column)
    return array.astype(np.float64) if array.dtype.kind == "O" else array


def _stack_blocks(blocks: Sequence[NDArray[Any]], row_count: int) -> NDArray[np.floating]:
    """Join matrices side by side. A list column keeps its dtype and layout where that is exact."""
    widest = max(blocks, key=lambda block: block.shape[1], default=np.empty((row_count, 0)))
    has_list = widest.shape[1] > 1 and widest.dtype.kind == "f"
    if has_list and len(blocks) == 1:
        return widest
    dtype = np.result_type(*{block.dtype for block in blocks}) if has_list else np.float64
    column_count = sum(block.shape[1] for block in blocks)
    is_row_major = has_list and widest.flags.c_contiguous
    matrix = np.empty((row_count, column_count), dtype, "C" if is_row_major else "F")
    # The columns of a row-major frame share cache lines, so they are copied a tile at a time.
    is_strided = not all(block.flags.forc for block in blocks)
    tile_size = _STRIDED_TILE_ROWS if is_strided else _CHUNK_ROWS

    def copy_chunk(first_row: int) -> None:
        for first in range(first_row, min(first_row + _CHUNK_ROWS, row_count), tile_size):
            rows, start = slice(first, first + tile_size), 0
            for block in blocks:
                matrix[rows, start : (start := start + block.shape[1])] = block[rows]

    map_in_threads(copy_chunk, range(0, row_count, _CHUNK_ROWS))
    return matrix


def make_plain_encoding(
    variables: Sequence[Variable], column_types: Mapping[str, ColumnType] | None = None
) -> Encoding:
    """Return the encoding in which each variable is a term, with treatment coding."""
    terms = tuple(Term((index,)) for index in range(len(variables)))
    return Encoding(tuple(variables), terms, None, column_types or {})
