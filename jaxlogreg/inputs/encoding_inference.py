"""Inferring an `Encoding` from the training rows, whether they come at once or in batches."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxlogreg.errors import format_column_list
from jaxlogreg.inputs.columns import (
    ColumnType,
    Factor,
    Values,
    format_level,
    get_column_type,
    get_row_array,
)
from jaxlogreg.inputs.encoding import Encoding, Term, make_plain_encoding
from jaxlogreg.inputs.formulas import Formula
from jaxlogreg.inputs.frames import Columns
from jaxlogreg.inputs.levels import LevelSet, Variable, collect_levels, require_categories


class PartialVariable(NamedTuple):
    """What some rows show of a variable."""

    name: str
    # None for numbers and booleans.
    level_set: LevelSet | None = None
    # The number of columns of a matrix, or None for a vector.
    width: int | None = None
    is_boolean: bool = False

    def merge(self, other: "PartialVariable") -> "PartialVariable":
        if self.level_set is not None and other.level_set is not None:
            return self._replace(level_set=self.level_set.merge(other.level_set, self.name))
        if self.level_set != other.level_set:
            raise ValueError(f"column {self.name} is categorical in some rows and not in others")
        if self.width != other.width:
            raise ValueError(
                f"column {self.name} has {other.width or 1} values a row here, and "
                f"{self.width or 1} in earlier rows"
            )
        return self._replace(is_boolean=self.is_boolean and other.is_boolean)

    def make_variable(self) -> Variable:
        if self.level_set is not None:
            return self.level_set.make_variable(self.name)
        if self.width is None:
            return Variable(self.name, is_boolean=self.is_boolean)
        return Variable(self.name, suffixes=tuple(f"[{n}]" for n in range(1, self.width + 1)))


def _describe_variable(name: str, values: Values) -> PartialVariable:
    if isinstance(values, Factor):
        return PartialVariable(name, collect_levels(values))
    array = get_row_array(values)
    if array.ndim == 2:
        return PartialVariable(name, width=array.shape[1])
    return PartialVariable(name, is_boolean=array.dtype == np.bool_)


class PartialEncoding(NamedTuple):
    """What some rows show of an encoding. Those of batches merge into that of all their rows."""

    column_types: dict[str, ColumnType]
    variables: list[PartialVariable]

    def merge(self, other: "PartialEncoding") -> "PartialEncoding":
        if differing := self.column_types.keys() ^ other.column_types.keys():
            columns = format_column_list(sorted(differing))
            raise ValueError(f"some rows have {columns}, and others do not")
        column_types = dict(self.column_types)
        for name, column_type in other.column_types.items():
            if column_type != column_types[name]:
                if "text" in (column_type, column_types[name]):
                    raise ValueError(f"column {name} holds numbers in some rows and text in others")
                column_types[name] = "numeric"
        others = other.variables
        if [each.name for each in others] != [each.name for each in self.variables]:
            variable_by_name = {each.name: each for each in others}
            others = [variable_by_name[each.name] for each in self.variables]
        return PartialEncoding(
            column_types, list(map(PartialVariable.merge, self.variables, others))
        )

    def make_encoding(self, formula: Formula | None = None, has_intercept: bool = True) -> Encoding:
        """Return the encoding. A formula decides for itself whether there is an intercept."""
        variables = [each.make_variable() for each in self.variables]
        if formula is not None:
            _require_baselines(formula, self.variables, variables)
            is_factor = [each.levels is not None or each.is_boolean for each in variables]
            terms = _choose_contrasts(formula.products, is_factor, formula.has_intercept)
            return Encoding(tuple(variables), terms, formula, self.column_types)
        encoding = make_plain_encoding(variables, self.column_types)
        if has_intercept:
            return encoding
        # Without a formula a boolean is a 0/1 column, since it may be one of a full set of dummies.
        is_factor = [each.levels is not None for each in variables]
        products = [term.variables for term in encoding.terms]
        return replace(encoding, terms=_choose_contrasts(products, is_factor, has_intercept))

    def require_categories(self, encoding: Encoding, row_count: int) -> None:
        """Refuse text that does not look like categories, unless its dtype declares them."""
        for partial, variable in zip(self.variables, encoding.variables, strict=True):
            if partial.level_set and variable.levels and not partial.level_set.is_declared:
                require_categories(variable.name, variable.levels, row_count)


def _choose_contrasts(
    products: Sequence[tuple[int, ...]], is_factor: Sequence[bool], has_intercept: bool
) -> tuple[Term, ...]:
    """As in R, a factor keeps every level unless earlier terms span the rest of its term."""
    earlier_terms, terms = [set[int]()] * has_intercept, []

    def is_spanned(rest: set[int]) -> bool:
        # The sum over the levels of a term's factors is the term without those factors.
        return any(
            rest <= term and all(is_factor[index] for index in term - rest)
            for term in earlier_terms
        )

    for product in products:
        factors = (index for index in product if is_factor[index])
        full = tuple(index for index in factors if not is_spanned(set(product) - {index}))
        terms.append(Term(product, full))
        earlier_terms.append(set(product))
    return tuple(terms)


def _require_baselines(
    formula: Formula, partials: Sequence[PartialVariable], variables: Sequence[Variable]
) -> None:
    for expression, partial, variable in zip(formula.expressions, partials, variables, strict=True):
        names_baseline = re.search(r"[Tt]reatment\([^)]", expression.source)
        level_set = partial.level_set
        if names_baseline and level_set and level_set.declared_order:
            baseline = format_level(level_set.declared_order[0])
            if baseline in variable.unused_levels:
                raise ValueError(
                    f"{expression.source} names the level {baseline!r}, which no row has"
                )


def infer_partial_encoding(
    columns: Columns, names: Sequence[str], formula: Formula | None = None
) -> PartialEncoding:
    """Describe the columns `names`, or with a formula its expressions, on complete rows."""
    if formula is None and columns.is_float_matrix(names):
        return PartialEncoding(dict.fromkeys(names, "numeric"), list(map(PartialVariable, names)))
    columns.require_complete(names)
    column_types = {name: get_column_type(name, columns[name]) for name in names}
    if formula is None:
        return PartialEncoding(column_types, [_describe_variable(n, columns[n]) for n in names])
    variables = []
    for expression in formula.expressions:
        values = expression.evaluate(columns)
        expression.require_meaningful(columns, values)
        variables.append(_describe_variable(expression.name, values))
    return PartialEncoding(column_types, variables)


def infer_encoding(columns: Columns, names: Sequence[str]) -> Encoding:
    """Return the encoding in which each of the columns `names` is a term."""
    return infer_partial_encoding(columns, names).make_encoding()
