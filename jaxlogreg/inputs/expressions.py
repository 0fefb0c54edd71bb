"""One variable of a formula, which is a column or a Python expression on columns."""

import ast
import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jaxlogreg.backends.arrays import Array, Indices, Mask, Vector
from jaxlogreg.errors import make_nonfinite_error
from jaxlogreg.inputs import expression_syntax as syntax
from jaxlogreg.inputs.accumulators import Accumulator, MultiPass
from jaxlogreg.inputs.columns import (
    Factor,
    Level,
    Values,
    convert_to_factor,
    count_rows,
    decode_column,
    format_level,
    format_levels,
    get_column_type,
    get_missing_mask,
    get_row_array,
    take_rows,
)
from jaxlogreg.inputs.containers import Container, read_column
from jaxlogreg.inputs.frames import Columns
from jaxlogreg.inputs.levels import LevelCoder, sort_levels
from jaxlogreg.inputs.transforms import (
    STATE_LEARNERS,
    State,
    apply_transform,
    get_formulaic_transforms,
)

# What to write in place of functions of R and patsy.
_ALTERNATIVES = {
    "offset": "pass it as offset=",
    "Q": "put the name in backticks",
    "factor": "write C(x)",
    "relevel": 'write C(x, Treatment("level"))',
    "cbind": 'write "I(successes / trials) ~ ..." and pass weights="trials"',
}
# To test that no row depends on another, a sample of rows is evaluated again in groups, by rank.
_INDEPENDENCE_SAMPLE_SIZE, _INDEPENDENCE_GROUP_COUNT = 4096, 5


def _make_categorical(
    values: Container, contrasts: object = None, levels: Sequence[Level] | None = None
) -> Factor:
    """Implement `C`. A level that `contrasts` names as the baseline comes first."""
    factor = convert_to_factor(read_column("C()", values))
    contrast_name = getattr(contrasts, "__name__", type(contrasts).__name__)
    if contrasts is not None and "Treatment" not in contrast_name:
        raise ValueError("only treatment contrasts are supported; jlr.stats.contrast gives others")
    base = getattr(contrasts, "base", None)
    baselines = [base] if isinstance(base, str | int | float) else []
    if levels is None and not baselines:
        return factor._replace(is_declared=True)
    if levels is None:
        levels = factor.levels if factor.is_ordered else sort_levels(factor.get_used_levels())
    order = [*baselines, *levels]
    level_of_text = dict(zip(format_levels(order), order, strict=True))
    codes = LevelCoder(list(level_of_text)).encode(factor)
    if codes.min(initial=0) < -1:
        level = format_level(factor.levels[factor.codes[codes.argmin()]])
        raise ValueError(f"it has the level {level!r}, which is not among its levels")
    return Factor(codes, list(level_of_text.values()), is_declared=True, is_ordered=True)


def _convert_booleans(value: Array) -> Array:
    return value.astype(np.float64) if getattr(value, "dtype", None) == np.bool_ else value


def _isin(element: NDArray[Any], test_elements: ArrayLike, **options: Any) -> Mask:
    """Implement `np.isin`, comparing floats in the precision of `element`, as `==` does."""
    candidates = np.asarray(test_elements)
    if np.asarray(element).dtype.kind == candidates.dtype.kind == "f":
        candidates = candidates.astype(np.asarray(element).dtype)
    return np.isin(element, candidates, **options)


@functools.cache
def _get_namespace() -> dict[str, object]:
    # Contrasts other than Treatment are defined only so that `C` can say why it refuses them.
    formulaic_names = ("I", "contr", "Treatment", "Sum", "Helmert", "Diff", "Poly")
    return {
        **{name: get_formulaic_transforms()[name] for name in formulaic_names},
        **{name: getattr(np, name) for name in syntax.BARE_NUMPY_FUNCTIONS},
        "np": np,
        "C": _make_categorical,
        "_convert_booleans": _convert_booleans,
        "_isin": _isin,
    }


def _make_operand(name: str, column: Values, mode: syntax.OperandMode) -> Values:
    if mode == "typed":
        return column
    array = column.to_array() if isinstance(column, Factor) else get_row_array(column)
    kept_kinds = {"exact": "biufO", "logical": "b", "own_precision": "f", "float64": ""}[mode]
    if array.dtype.kind in kept_kinds or get_column_type(name, column) == "text":
        return array
    return array.astype(np.float64)


@dataclass(eq=False)
class Expression:
    source: str
    columns: tuple[str, ...]
    # The state of each stateful transform in it, from left to right. None until it is learned.
    states: list[State] | None = None
    # The user's own functions and constants.
    context: dict[str, object] = field(default_factory=dict)

    @property
    def is_column(self) -> bool:
        return self.columns == (self.source,)

    @functools.cached_property
    def name(self) -> str:
        return self.source if self.is_column else syntax.format_variable_name(self.source)

    @property
    def transform_names(self) -> list[str]:
        """The stateful transforms that it calls, from left to right."""
        if self.is_column:
            return []
        return list(syntax.compile_expression(self.source, self.columns).calls.values())

    def find_unsafe_code(self) -> str | None:
        return None if self.is_column else syntax.find_unsafe_code(self.source, self.columns)

    @contextlib.contextmanager
    def report_errors(self) -> Iterator[None]:
        """Raise any error of the user's code as a ValueError that names this expression."""
        try:
            with np.errstate(all="ignore"):
                yield
        except Exception as error:
            raise ValueError(f"{self.source} cannot be evaluated: {error}") from error

    def run(self, columns: Columns, transforms: Sequence[Callable[..., Vector]]) -> Container:
        """Execute the code on complete rows, with a function for each stateful call."""
        program = syntax.compile_expression(self.source, self.columns)
        for name in program.ordered_columns:
            if isinstance(column := columns[name], Factor) and column.is_ordered and column.is_text:
                raise ValueError(
                    f"{self.source} could compare by the alphabet or by the order of {name}'s "
                    f"categories. List the levels, as in np.isin({name}, [...])."
                )
        namespace = self.context | _get_namespace()
        for placeholder, (name, mode) in program.operands.items():
            namespace[placeholder] = _make_operand(name, columns[name], mode)
        with self.report_errors():
            namespace.update(zip(program.calls, transforms, strict=True))
            return eval(program.code, namespace)

    def evaluate_unchecked(self, columns: Columns) -> Values:
        """Return a level, a number or a row of numbers for each row. Some may not be finite."""
        if self.is_column:
            return columns[self.source]
        if self.states is None:
            learn_states([self], lambda update: update(columns, None))
        calls = zip(self.transform_names, self.states or (), strict=False)
        result = self.run(columns, [functools.partial(apply_transform, *call) for call in calls])
        with self.report_errors():
            is_matrix = getattr(result, "ndim", 1) == 2
            values = np.asarray(result) if is_matrix else read_column(self.source, result)
        array = get_row_array(values)
        is_scalar = np.isscalar(result) or getattr(result, "ndim", 1) == 0
        if (
            is_scalar
            or len(array) != len(columns)
            or array.ndim > 2
            or array.dtype.kind not in "biuf"
        ):
            raise ValueError(
                f"{self.source} must give a number or a level for each of the {len(columns):,} "
                f"rows, but gives {array.dtype} of shape {() if is_scalar else array.shape}"
            )
        return values

    def require_finite(self, values: Values, columns: Columns) -> None:
        """Refuse a null or infinite value of this expression on `columns`."""
        is_array = isinstance(values, np.ndarray)
        is_invalid = ~np.isfinite(get_row_array(values)) if is_array else get_missing_mask(values)
        if is_invalid.any():
            index = tuple(np.argwhere(is_invalid)[0].tolist())
            value = get_row_array(values)[index] if is_array else np.nan
            raise make_nonfinite_error(self.source, value, columns.get_original_row(index[0]))

    def evaluate(self, columns: Columns) -> Values:
        """Return the checked values, which are cached in `columns`."""
        if self.is_column:
            return columns[self.source]
        if self not in columns.derived:
            self.require_finite(values := self.evaluate_unchecked(columns), columns)
            columns.derived[self] = values
        return columns.derived[self]

    def require_meaningful(self, columns: Columns, values: Values) -> None:
        """Refuse an expression on training rows whose `values` would mislead without an error."""
        if self.is_column:
            return
        for name, literal in syntax.compile_expression(self.source, self.columns).compared_literals:
            if (is_text := get_column_type(name, columns[name]) == "text") != isinstance(
                literal, str
            ):
                raise TypeError(
                    f"{self.source} compares column {name}, which {'is' if is_text else 'is not'} "
                    f"text, with {literal!r}. {'Put it in' if is_text else 'Remove the'} quotes."
                )
        if not syntax.is_elementwise(self.source, self.columns):
            self._require_row_independence(columns, values)

    def _require_row_independence(self, columns: Columns, values: Values) -> None:
        """Refuse an expression whose `values` change when it is evaluated on subsets of rows."""
        error = ValueError(
            f"{self.source} depends on more than a row's own values, so it would change at "
            "prediction. Use center(), scale(), poly(), ns() or bs(), which keep their state, or "
            "compute it as a column."
        )
        inputs = {name: columns[name] for name in self.columns}
        for rows in _generate_row_subsets(values, list(inputs.values())):
            subset = Columns({name: take_rows(column, rows) for name, column in inputs.items()})
            try:
                subset_values = self.evaluate_unchecked(subset)
            except ValueError as cause:
                raise error from cause
            if not _are_equal(subset_values, take_rows(values, rows), values):
                raise error


def _generate_row_subsets(output: Values, inputs: Sequence[Values]) -> Iterator[Indices]:
    """Yield sets of rows that differ in any mean, median, quantile or extreme of these columns.

    The two halves of each input cover all rows, so that one affected row is enough to show it.
    """
    sample = np.arange(0, count_rows(output), 1 + count_rows(output) // _INDEPENDENCE_SAMPLE_SIZE)
    for column in (output, *inputs):
        keys = get_row_array(column).reshape(count_rows(column), -1)[:, 0]
        yield from np.array([[keys.argmin()], [keys.argmax()]])
        order = sample[np.argsort(keys[sample])]
        yield from np.array_split(order, min(_INDEPENDENCE_GROUP_COUNT, len(order)))
        if column is not output and len(sample) < len(keys):
            median = keys[order[len(order) // 2]]
            is_low = keys < median if keys[order[0]] < median else keys <= median
            yield from (np.flatnonzero(half) for half in (is_low, ~is_low) if half.any())


def _are_equal(first: Values, second: Values, all_values: Values) -> bool:
    if not (isinstance(first, np.ndarray) and isinstance(second, np.ndarray)):
        return np.array_equal(decode_column(first, None), decode_column(second, None))
    if first.shape != second.shape or np.array_equal(first, second):
        return first.shape == second.shape
    tolerance = 1e-13 * np.abs(get_row_array(all_values), dtype=np.float64).mean()
    return np.allclose(first, second, 1e-9, tolerance)


class _StatePending(BaseException):
    """Ends an evaluation at a transform whose state is not learned. No user code may catch it."""


class _CallLearner:
    """Learns the state of one call of a stateful transform."""

    def __init__(self, transform_name: str) -> None:
        self._name = transform_name
        self._passes: MultiPass[State] | None = None
        self._accumulator: Accumulator | None = None
        self._has_values = False
        self.state: State | None = None

    def __call__(
        self, counts: Vector | None, values: ArrayLike, *args: Any, **kwargs: Any
    ) -> Vector:
        if self._passes is None:
            self._passes = STATE_LEARNERS[self._name](*args, **kwargs)
            self._start_pass(self._passes)
        if self.state is not None:
            return apply_transform(self._name, self.state, values, *args, **kwargs)
        array = np.asarray(values, np.float64)
        # A value that is not finite is reported with its row once the state is known.
        is_counted = np.isfinite(array) if array.ndim == 1 else np.isfinite(array).all(axis=1)
        if counts is not None:
            is_counted &= counts > 0
        if not is_counted.all():
            array, counts = array[is_counted], None if counts is None else counts[is_counted]
        if self._accumulator is not None and len(array):
            self._accumulator.update(array, counts)
            self._has_values = True
        raise _StatePending

    def _start_pass(self, passes: MultiPass[State]) -> None:
        try:
            self._accumulator, self._has_values = next(passes), False
        except StopIteration as stop:
            self.state = stop.value

    def finish_pass(self) -> bool:
        """Return whether this call took part in the pass."""
        if self._passes is None or self.state is not None:
            return False
        if not self._has_values:
            raise ValueError(f"{self._name}() has no finite value with a positive weight")
        self._start_pass(self._passes)
        return True


type BatchCallback = Callable[[Columns, Vector | None], None]


def learn_states(
    expressions: Iterable[Expression], run_pass: Callable[[BatchCallback], None]
) -> None:
    """Set the `states` of `expressions`, which share passes over the training rows.

    `run_pass(update)` must call `update(columns, counts)` for each batch of complete rows.
    """
    pending = {each: list(map(_CallLearner, each.transform_names)) for each in expressions}

    def update(columns: Columns, counts: Vector | None) -> None:
        for expression, learners in pending.items():
            with contextlib.suppress(_StatePending):
                expression.run(columns, [functools.partial(each, counts) for each in learners])

    while True:
        for expression, learners in list(pending.items()):
            states = [learner.state for learner in learners if learner.state is not None]
            if len(states) == len(learners):
                expression.states = states
                del pending[expression]
        if not pending:
            return
        run_pass(update)
        for expression, learners in pending.items():
            with expression.report_errors():
                advanced = [learner.finish_pass() for learner in learners]
                if not any(advanced) and any(learner.state is None for learner in learners):
                    raise ValueError("one of its transforms is never called")


def parse_expression(
    source: str, available: Columns, get_scope: Callable[[], Mapping[str, object]]
) -> Expression:
    """Resolve each name: as a column in `available`, else a transform, else one of the user's."""
    tree, quoted_names = syntax.parse_source(source)
    if any(isinstance(node, ast.BitXor) for node in ast.walk(tree)):
        raise ValueError(
            f"{source} has ^, which is a power in R and an exclusive or in Python. Write ** or !=."
        )
    callees, columns, context = syntax.find_callees(tree), [], {}
    for node in (node for node in ast.walk(tree) if isinstance(node, ast.Name)):
        name = quoted_names.get(node.id, node.id)
        if (name in available and node not in callees) or node.id in quoted_names:
            columns.append(name)
        elif name in _get_namespace() or (name in STATE_LEARNERS and node in callees):
            continue
        elif name in _ALTERNATIVES and node in callees and not callable(get_scope().get(name)):
            raise ValueError(f"the formula calls {name}, which is not known; {_ALTERNATIVES[name]}")
        elif name in get_scope():
            context[name] = get_scope()[name]
        elif node in callees:
            raise ValueError(f"the formula calls {name}, which is not known")
        else:
            columns.append(name)
    return Expression(source, tuple(dict.fromkeys(columns)), context=context)
