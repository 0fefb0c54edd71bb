"""From a user's labels to the target of the loss: 0 or 1, a proportion, or a class index."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxlogreg.errors import COUNTS_ADVICE
from jaxlogreg.inputs.columns import Factor, Level, convert_to_factor, list_levels
from jaxlogreg.inputs.containers import Container
from jaxlogreg.inputs.levels import LevelSet, collect_levels, require_one_spelling
from jaxlogreg.inputs.validation import require_finite
from jaxlogreg.inputs.vectors import read_vector, require_no_nulls

MAX_CLASSES = 100_000
# With more classes than this, labels that look like IDs or measurements are refused.
_MAX_UNCHECKED_CLASSES = 1000
# The first rows, which usually show whether y has more than two values.
_HEAD_ROWS = 16

# Booleans for two classes, float64 proportions, or integer class indices.
type Target = NDArray[Any]
type _LabelColumn = NDArray[Any] | Factor


class Labels(NamedTuple):
    """The classes in order. With two, one is positive; with more, one is the baseline."""

    classes: NDArray[Any]
    positive_index: int | None
    baseline_index: int = 0

    @property
    def positive(self) -> Level:
        return None if self.positive_index is None else self.classes.tolist()[self.positive_index]

    def encode(self, y: Container, row_count: int) -> Target:
        """Return the target for rows of a known model, which may all be of one class."""
        column = read_finite_labels(y, row_count)
        if isinstance(column, Factor) or self.positive_index is None:
            target = _find_class_indices(convert_to_factor(column), self.classes)
            is_known = target >= 0
            if self.positive_index is not None:
                target = target == 1
        elif is_proportion(column) and self.classes.tolist() == [0, 1]:
            return self.orient(np.ascontiguousarray(column, np.float64))
        else:
            is_first, target = (column == label for label in list_levels(self.classes))
            is_known = is_first | target
        if not is_known.all():
            factor, row = convert_to_factor(column), int(is_known.argmin())
            raise ValueError(
                f"y has {factor.levels[factor.codes[row]]!r} at row {row}, which is not one of the "
                f"model's classes, {_format_classes(self.classes.tolist(), 30)}"
            )
        return self.orient(target)

    def orient(self, target: Target) -> Target:
        """Convert a target that is 1 for the second of two classes to be 1 for the positive."""
        if self.positive_index != 0:
            return target
        return ~target if target.dtype == np.bool_ else 1 - target

    def decode(self, target: Target) -> NDArray[Any]:
        if self.positive_index is not None:
            target = self.orient(target.astype(bool, copy=False)).astype(np.intp)
        return self.classes.take(target)


def make_labels(classes: NDArray[Any], positive: object, baseline: object) -> Labels:
    """Return the labels with this positive class or baseline; None is the default."""
    if positive is None and baseline is None:
        return Labels(classes, 1 if len(classes) == 2 else None)
    levels = classes.tolist()
    for name, label in (("positive", positive), ("baseline", baseline)):
        if label is not None and (np.ndim(label) != 0 or label not in levels):  # type: ignore[arg-type]
            raise ValueError(
                f"{name}={label!r} is not one of the classes of y, {_format_classes(levels)}"
            )
    if len(levels) > 2 and positive is not None:
        raise ValueError(
            f"positive= is for two classes, and y has {len(levels)}: {_format_classes(levels)}"
        )
    if len(levels) > 2:
        return Labels(classes, None, levels.index(baseline))
    if baseline == positive:
        raise ValueError(f"{baseline!r} cannot be both positive and the baseline")
    return Labels(classes, 0 if positive == levels[0] or baseline == levels[1] else 1)


def _read_label_column(y: Container, row_count: int) -> _LabelColumn:
    """Return y as numbers, booleans or codes. Floats may yet be NaN or infinite."""
    column = read_vector("y", y, row_count)
    if isinstance(column, tuple):
        return require_no_nulls("y", column)
    if column.dtype.kind in "mM":
        raise TypeError(f"y must hold numbers, booleans or text, not {column.dtype}")
    return column


def read_finite_labels(y: Container, row_count: int) -> _LabelColumn:
    _require_finite_labels(column := _read_label_column(y, row_count))
    return column


def _require_finite_labels(column: _LabelColumn) -> None:
    if isinstance(column, np.ndarray) and column.dtype.kind == "f":
        require_finite("y", column)


def require_ordered(y: Container, row_count: int) -> None:
    """Raise unless y is an ordered categorical, or whole numbers in their natural order."""
    column = read_finite_labels(y, row_count)
    if isinstance(column, Factor):
        if column.is_ordered and not column.is_nominal:
            return
        levels = collect_levels(column).get_ordered_levels()
        if not column.is_text and levels == sorted(levels):
            return
        found = f"{_format_classes(levels)}, which have no declared order"
    elif column.dtype.kind != "f" or not (is_fractional := column % 1 != 0).any():
        return
    else:
        found = f"fractions such as {column[is_fractional][0]:g}"
    raise ValueError(
        f'family="ordinal" needs whole numbers or an ordered categorical as y, and y has {found}. '
        "Give y an ordered dtype, or in a formula write C(y, levels=[lowest, ..., highest])."
    )


def is_proportion(values: NDArray[Any]) -> bool:
    """Return whether all values are in [0, 1], and some strictly inside."""
    if values.dtype.kind != "f" or not np.count_nonzero((values > 0) & (values < 1)):
        return False
    return bool(values.min() >= 0 and values.max() <= 1)


def _read_two_numbers(column: NDArray[Any]) -> tuple[Target, NDArray[Any]] | None:
    """Read booleans or two distinct numbers, by comparison and without sorting."""
    values = set(column[:_HEAD_ROWS].tolist())
    if len(values) == 1:
        values.add(column.item((column == column[0]).argmin()))
    if len(values) != 2:
        return None
    low, high = sorted(values)
    if not math.isfinite(high - low) or (low >= 0 and high <= 1 and (low > 0 or high < 1)):
        return None
    # Counting nonzero integers needs no comparison.
    is_not_low = column if low == 0 and isinstance(low, int) else column != low
    is_high = column == high
    if np.count_nonzero(is_high) != np.count_nonzero(is_not_low):
        return None
    return is_high, np.array((low, high), column.dtype)


def _read_classes(column: _LabelColumn, is_checked: bool) -> tuple[Target, NDArray[Any]]:
    """Return the target, in which the later of two classes is 1, and the classes."""
    if not isinstance(column, Factor):
        if (pair := _read_two_numbers(column)) is not None:
            return pair
        if is_proportion(column):
            return np.ascontiguousarray(column, np.float64), np.array([0, 1])
        _require_finite_labels(column)
    factor = convert_to_factor(column)
    dtype = factor.level_dtype if isinstance(column, Factor) else column.dtype
    classes = make_classes(collect_levels(factor), len(factor.codes), is_checked, dtype)
    if len(classes) == 2:
        return factor.codes == factor.levels.index(list_levels(classes)[1]), classes
    return _find_class_indices(factor, classes), classes


def read_labels(
    y: Container,
    row_count: int,
    positive: object = None,
    baseline: object = None,
    is_checked: bool = True,
) -> tuple[Target, Labels]:
    """Return the target of each row, and the labels that it encodes.

    If `is_checked`, labels that look like a mistake are refused, unless their dtype is categorical.
    """
    column = _read_label_column(y, row_count)
    if row_count == 0:
        raise ValueError("y is missing in every row")
    target, classes = _read_classes(column, is_checked)
    labels = make_labels(classes, positive, baseline)
    return labels.orient(target), labels


def make_classes(
    level_set: LevelSet, row_count: int, is_checked: bool = True, dtype: np.dtype[Any] | None = None
) -> NDArray[Any]:
    """Return the distinct labels of `row_count` rows in order, or refuse them as classes."""
    labels = level_set.get_ordered_levels()
    example_by_type = {type(label): label for label in labels}
    has_text = any(issubclass(label_type, str) for label_type in example_by_type)
    if has_text and len(example_by_type) > 1 and not level_set.declared_order:
        examples = " and ".join(sorted(map(repr, example_by_type.values())))
        raise TypeError(f"y mixes labels of different types: {examples}")
    classes = np.array(labels, object if dtype is None and has_text else dtype)
    class_count, kind = len(labels), classes.dtype.kind
    if class_count == 1:
        raise ValueError(f"y has one class only, {labels[0]!r}; a fit needs two")
    if class_count > 2 and kind == "f" and (classes % 1).any():
        raise ValueError(
            f"y looks like a continuous measurement, {_format_classes(labels)}. It must hold "
            "classes, or proportions between 0 and 1."
        )
    if class_count > MAX_CLASSES:
        raise ValueError(
            f"y has more than {MAX_CLASSES:,} classes, which is the limit: "
            f"{_format_classes(labels)}"
        )
    if not is_checked or level_set.is_declared:
        return classes
    if has_text:
        require_one_spelling("y", labels)
    is_mostly_unique = class_count > max(2, row_count / 2)
    span = labels[-1] - labels[0] if kind in "iuf" and labels[0] >= 0 else 0
    is_sparse = class_count > _MAX_UNCHECKED_CLASSES and span > 2 * class_count
    if is_sparse or (is_mostly_unique and span >= class_count):
        raise ValueError(
            f"y has {class_count:,} different numbers in {row_count:,} rows, "
            f"{_format_classes(labels)}. {COUNTS_ADVICE} If they are classes, give y a categorical "
            "dtype."
        )
    if is_mostly_unique and class_count > _MAX_UNCHECKED_CLASSES:
        raise ValueError(
            f"y has {class_count:,} different values in {row_count:,} rows, like an ID: "
            f"{_format_classes(labels)}. If they are classes, give y a categorical dtype."
        )
    return classes


def _find_class_indices(factor: Factor, classes: NDArray[Any]) -> NDArray[np.signedinteger]:
    """Return each row's index in `classes`, or -1."""
    dtype: type[np.signedinteger] = np.int16 if len(classes) < 2**15 else np.int32
    labels = list_levels(classes)
    if factor.levels == labels:
        return factor.codes.astype(dtype)
    index_of = {label: index for index, label in enumerate(labels)}
    return np.array([index_of.get(level, -1) for level in factor.levels], dtype).take(factor.codes)


def _format_classes(classes: list[Level], limit: int = 5) -> str:
    return f"[{', '.join(map(repr, classes[:limit]))}{', ...' if len(classes) > limit else ''}]"
