"""The Python syntax of a formula's expression: its names, its safety, and its compiled form."""

import ast
import functools
import itertools
import re
from collections.abc import Collection, Iterator
from types import CodeType
from typing import Literal, NamedTuple

import numpy as np

from jaxlogreg.inputs.transforms import STATE_LEARNERS

STRING_PATTERN = r""""[^"]*"|'[^']*'"""
BARE_NUMPY_FUNCTIONS = ("abs", "exp", "log", "log10", "log2", "sqrt")
_CONTRASTS = ("Treatment", "contr.treatment")
# NumPy would compute these in float16 for a boolean argument.
_REAL_FUNCTIONS = {
    *BARE_NUMPY_FUNCTIONS,
    *(f"np.{name}" for name in (*BARE_NUMPY_FUNCTIONS, "cos", "expm1", "log1p", "sin", "tanh")),
}
_STEP_FUNCTIONS = {"C", "np.ceil", "np.floor", "np.isin", "np.round", "np.sign"}
# All that a saved formula may call, and all else that it may name besides its columns.
_SAFE_CALLS = {
    *(*STATE_LEARNERS, *_CONTRASTS, *_REAL_FUNCTIONS, *_STEP_FUNCTIONS, "I"),
    *("np.clip", "np.maximum", "np.minimum", "np.power", "np.square", "np.where"),
}
_SAFE_VALUES = ("np.pi", "np.e", *_CONTRASTS)
_SAFE_NODES = (
    *(ast.Expression, ast.Name, ast.Load, ast.Constant, ast.List, ast.Tuple, ast.keyword),
    *(ast.BinOp, ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.Pow),
    *(ast.BitAnd, ast.BitOr, ast.UnaryOp, ast.unaryop, ast.Compare, ast.cmpop),
)

# How a column is passed to the code. "typed": as it is, to `C`. "exact": as an array of its own
# dtype, to a comparison. "logical": as booleans if it has them. "own_precision": in its own float
# dtype, since a step function must see a float32 0.3 as 0.3. Other numbers are passed as float64,
# in which a power does not overflow.
type OperandMode = Literal["typed", "exact", "logical", "own_precision", "float64"]


class Program(NamedTuple):
    """An expression's code, in which placeholder names stand for columns and stateful calls."""

    code: CodeType
    operands: dict[str, tuple[str, OperandMode]]
    # The transform of each stateful call, from left to right.
    calls: dict[str, str]
    # The columns that are an operand of <, <=, > or >=.
    ordered_columns: list[str]
    # Each pair of a column and a literal that are compared.
    compared_literals: list[tuple[str, object]]


def parse_source(source: str) -> tuple[ast.Expression, dict[str, str]]:
    """Return the syntax tree, and the name in backticks that each placeholder in it stands for."""
    quoted_names: dict[str, str] = {}

    def substitute(match: re.Match[str]) -> str:
        if match[1] is None:
            return match[0]
        quoted_names[placeholder := f"_quoted_{len(quoted_names)}"] = match[1]
        return placeholder

    python_source = re.sub(f"{STRING_PATTERN}|`([^`]*)`", substitute, source)
    return ast.parse(python_source.strip(), mode="eval"), quoted_names


def find_callees(tree: ast.AST) -> set[ast.AST]:
    """Return the nodes that name a function, or the module that holds one."""
    callees: set[ast.AST] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Call):
            callees.add(node.func)
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", "") in ("np", "contr"):
            callees.add(node.value)
    return callees


def _get_callee_name(node: ast.AST) -> str | None:
    return ast.unparse(node.func) if isinstance(node, ast.Call) else None


def format_variable_name(source: str) -> str:
    """Return the name of an expression's variable: `C(x)` is named x, and backticks are removed."""
    tree, quoted_names = parse_source(source)
    node = tree.body
    if isinstance(node, ast.Call) and _get_callee_name(node) == "C" and node.args:
        node = node.args[0]
    text = ast.unparse(node).replace(" ** ", "**")
    return re.sub(r"\w+", lambda word: quoted_names.get(word[0], word[0]), text)


def find_unsafe_code(
    source: str, columns: Collection[str], safe_calls: Collection[str] = _SAFE_CALLS
) -> str | None:
    """Return a part of `source` that is not a column, arithmetic or in `safe_calls`, if any."""
    tree, quoted_names = parse_source(source)
    pending: list[ast.AST] = [tree]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Call) and _get_callee_name(node) in safe_calls:
            if any(not keyword.arg or keyword.arg.startswith("_") for keyword in node.keywords):
                return ast.unparse(node)
            pending += [*node.args, *node.keywords]
        elif isinstance(node, ast.Name | ast.Attribute):
            text = ast.unparse(node)
            is_column = isinstance(node, ast.Name) and quoted_names.get(text, text) in columns
            if not is_column and text not in _SAFE_VALUES:
                return quoted_names.get(text, text)
        elif isinstance(node, _SAFE_NODES) and isinstance(getattr(node, "op", node), _SAFE_NODES):
            pending += ast.iter_child_nodes(node)
        else:
            return ast.unparse(getattr(node, "func", node))
    return None


@functools.lru_cache(256)
def is_elementwise(source: str, columns: tuple[str, ...]) -> bool:
    """Return whether the syntax alone shows that a row's value depends on no other row."""
    for node in ast.walk(parse_source(source)[0]):
        # A membership test reads all rows of a column on its right.
        if isinstance(node, ast.In | ast.NotIn):
            return False
        if isinstance(node, ast.Call) and _get_callee_name(node) == "np.isin":
            arguments = (*node.args[1:], *node.keywords)
            if any(isinstance(each, ast.Name) for part in arguments for each in ast.walk(part)):
                return False
    ufuncs = {
        f"np.{name}"
        for name, value in vars(np).items()
        if isinstance(value, np.ufunc) and value.signature is None
    }
    return find_unsafe_code(source, columns, _SAFE_CALLS | ufuncs) is None


def _choose_operand_modes(tree: ast.AST) -> dict[ast.AST, OperandMode]:
    modes: dict[ast.AST, OperandMode] = {}
    # Parents come before their children, so the innermost context decides.
    for node in ast.walk(tree):
        callee, operator = _get_callee_name(node), getattr(node, "op", None)
        if isinstance(node, ast.Compare) or callee in _STEP_FUNCTIONS:
            modes |= dict.fromkeys(ast.walk(node), "own_precision")
        if isinstance(node, ast.Compare):
            modes |= dict.fromkeys([node.left, *node.comparators], "exact")
        elif isinstance(node, ast.Call) and callee in ("C", "np.isin"):
            modes |= dict.fromkeys(node.args[:1], "typed" if callee == "C" else "exact")
        elif callee == "I" or isinstance(operator, ast.BitAnd | ast.BitOr | ast.Invert):
            modes |= dict.fromkeys(ast.iter_child_nodes(node), "logical")
    return modes


def _find_compared_literals(
    nodes: list[ast.AST], operands: dict[str, tuple[str, OperandMode]]
) -> Iterator[tuple[str, object]]:
    for node in nodes:
        if isinstance(node, ast.Compare):
            sides = [node.left, *node.comparators]
        elif isinstance(node, ast.Call) and _get_callee_name(node) == "np.isin":
            sides = node.args[:2]
        else:
            continue
        for side, other in itertools.permutations(sides, 2):
            if isinstance(side, ast.Name) and side.id in operands:
                items = other.elts if isinstance(other, ast.List | ast.Tuple) else [other]
                name = operands[side.id][0]
                yield from ((name, item.value) for item in items if isinstance(item, ast.Constant))


def _convert_booleans(node: ast.expr) -> ast.expr:
    return ast.Call(ast.Name("_convert_booleans", ast.Load()), [node], [])


@functools.lru_cache(256)
def compile_expression(source: str, columns: tuple[str, ...]) -> Program:
    tree, quoted_names = parse_source(source)
    nodes, callees, modes = list(ast.walk(tree)), find_callees(tree), _choose_operand_modes(tree)
    operands: dict[str, tuple[str, OperandMode]] = {}
    calls: dict[str, str] = {}
    names = (node for node in nodes if isinstance(node, ast.Name))
    for name_node in sorted(names, key=lambda node: (node.lineno, node.col_offset)):
        name = quoted_names.get(name_node.id, name_node.id)
        if name_node in callees and name_node.id in STATE_LEARNERS:
            name_node.id = f"_call_{len(calls)}"
            calls[name_node.id] = name
        elif name_node not in callees and name in columns:
            mode = modes.get(name_node, "float64")
            name_node.id = f"_{mode}_{columns.index(name)}"
            operands[name_node.id] = name, mode
    ordered_columns, compared_literals = [], list(_find_compared_literals(nodes, operands))
    for node in nodes:
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub):
            # NumPy's sum of two boolean arrays is their logical or.
            node.left = _convert_booleans(node.left)
        elif isinstance(node, ast.Call) and _get_callee_name(node) in _REAL_FUNCTIONS:
            node.args[:1] = map(_convert_booleans, node.args[:1])
        elif isinstance(node, ast.Call) and _get_callee_name(node) == "np.isin":
            node.func = ast.Name("_isin", ast.Load())
        elif isinstance(node, ast.Compare) and not isinstance(node.ops[0], ast.Eq | ast.NotEq):
            sides = (getattr(side, "id", "") for side in (node.left, *node.comparators))
            ordered_columns += [operands[side][0] for side in sides if side in operands]
    code = compile(ast.fix_missing_locations(tree), "<formula>", "eval")
    return Program(code, operands, calls, ordered_columns, compared_literals)
