"""Formulas, which formulaic parses into terms of expressions."""

import builtins
import functools
import keyword
import re
from collections import ChainMap
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple
from unicodedata import is_normalized

from jaxlogreg.errors import find_caller_frame
from jaxlogreg.imports import import_optional
from jaxlogreg.inputs.expression_syntax import STRING_PATTERN
from jaxlogreg.inputs.expressions import Expression, parse_expression
from jaxlogreg.inputs.frames import Columns


class _ParsedFactor(NamedTuple):
    source: str
    # formulaic's name for how it is evaluated: "literal", "lookup" or "python".
    method: str


type _ParsedTerms = list[list[_ParsedFactor]]


@dataclass(frozen=True)
class Formula:
    text: str
    response: Expression
    expressions: tuple[Expression, ...]
    # For each term, the indices of the expressions that it is the product of.
    products: tuple[tuple[int, ...], ...] = ()
    has_intercept: bool = True

    @property
    def columns(self) -> list[str]:
        """The columns that its right side reads."""
        return list(dict.fromkeys(name for each in self.expressions for name in each.columns))

    def find_unsafe_code(self) -> str | None:
        """Return the first part of it that a saved model may not hold, if there is one."""
        parts = (each.find_unsafe_code() for each in (self.response, *self.expressions))
        return next((part for part in parts if part is not None), None)


class _Placeholders:
    """Identifiers that replace other column names, which formulaic would confuse with each other.

    In the text, those are names in backticks, and columns with a dot, such as R's Sepal.Length.
    """

    def __init__(self, text: str, columns: Columns) -> None:
        self._placeholder_of: dict[str, str] = {}
        self._name_of: dict[str, str] = {}

        def substitute(match: re.Match[str]) -> str:
            is_name = match[1] or match[2] in columns
            return self.get_placeholder(match[1] or match[2]) if is_name else match[0]

        self.text = re.sub(rf"{STRING_PATTERN}|`([^`]+)`|([^\W\d]\w*\.[\w.]+)", substitute, text)

    def get_placeholder(self, name: str) -> str:
        if name.isidentifier() and is_normalized("NFKC", name) and not keyword.iskeyword(name):
            return name
        placeholder = self._placeholder_of.setdefault(name, f"_name_{len(self._placeholder_of)}_")
        self._name_of[placeholder] = name
        return placeholder

    def get_column_name(self, placeholder: str) -> str:
        return self._name_of.get(placeholder, placeholder)

    def restore_names(self, text: str) -> str:
        """Replace each placeholder in `text` by its name in backticks."""
        names = self._name_of
        return re.sub(r"\w+", lambda w: f"`{names[w[0]]}`" if w[0] in names else w[0], text)


def parse_formula(text: str, columns: Columns, reserved: Collection[str]) -> Formula:
    """Parse `text`, in which a dot stands for all columns but the response's and the `reserved`."""
    placeholders, caller = _Placeholders(text, columns), find_caller_frame()
    dot_columns = (name for name in columns.names if name not in reserved)
    try:
        left_terms, right_terms, bare_names = _parse_sides(
            placeholders.text, tuple(map(placeholders.get_placeholder, dot_columns))
        )
    except ValueError as error:
        raise ValueError(placeholders.restore_names(str(error))) from None

    def get_scope() -> Mapping[str, object]:
        return ChainMap(caller.f_locals, caller.f_globals, vars(builtins))

    def make_expression(factor: _ParsedFactor) -> Expression:
        if factor.method == "literal":
            raise ValueError(f"the formula has {factor.source} as a variable; put it inside I()")
        if factor.method == "lookup":
            return Expression(name := placeholders.get_column_name(factor.source), (name,))
        source = placeholders.restore_names(factor.source)
        return parse_expression(source, columns, get_scope)

    if len(left_terms) != 1 or len(left_terms[0]) != 1:
        raise ValueError(f"a formula has one response, unlike {text!r}")
    terms = [term for term in right_terms if [factor.source for factor in term] != ["1"]]
    factors = {factor.source: factor for term in terms for factor in term}
    index_of = {source: index for index, source in enumerate(factors)}
    formula = Formula(
        text,
        make_expression(left_terms[0][0]),
        tuple(map(make_expression, factors.values())),
        tuple(tuple(index_of[factor.source] for factor in term) for term in terms),
        has_intercept=len(terms) < len(right_terms),
    )
    # A name that is only subtracted is in no term, and a typo in it would keep the column.
    bare_columns = map(placeholders.get_column_name, bare_names)
    columns.require([*bare_columns, *formula.response.columns, *formula.columns], "the formula")
    return formula


@functools.lru_cache(64)
def _parse_sides(
    text: str, dot_names: tuple[str, ...]
) -> tuple[_ParsedTerms, _ParsedTerms, list[str]]:
    """Return the terms of each side, and the names that are outside any call.

    The result is cached, since parsing takes as long as a small fit.
    """
    formulaic = import_optional("formulaic", "tables", "A formula")
    try:
        context = {"__formulaic_variables_available__": list(dot_names)}
        parsed = formulaic.Formula.from_spec(text, context=context)
        tokens = list(formulaic.parser.DefaultFormulaParser().get_tokens(text))
    except (formulaic.errors.FormulaicError, SyntaxError) as error:
        reason = re.sub(r"\x1b\[[\d;]*m", "", str(error)).replace("⧛", "«").replace("⧚", "»")
        if isinstance(error, SyntaxError):
            reason = f"{error.msg} in {error.text}. Put a name that is not Python's in backticks."
        raise ValueError(f"The formula is ill-formed: {' '.join(reason.split())}") from None
    sides = [getattr(parsed, name, ()) for name in ("lhs", "rhs")]
    if not all(isinstance(side, formulaic.SimpleFormula) for side in sides):
        raise ValueError(f'a formula has the form "y ~ a + b", unlike {text!r}')
    left_terms, right_terms = (
        [
            [_ParsedFactor(each.expr, each.eval_method.value) for each in term.factors]
            for term in side
        ]
        for side in sides
    )
    return left_terms, right_terms, [token.token for token in tokens if token.kind.value == "name"]
