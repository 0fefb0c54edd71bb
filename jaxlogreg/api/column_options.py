"""Reading the options that have a value for each column: penalty factors, bounds and groups."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxlogreg.backends.arrays import Indices, Vector
from jaxlogreg.inputs import validation
from jaxlogreg.inputs.containers import Container
from jaxlogreg.inputs.schema import Schema

type ColumnValues = ArrayLike | Mapping[str, float]
type GroupLabels = str | Iterable[Hashable] | Mapping[str, Hashable]


def _get_term_names(schema: Schema) -> Sequence[str]:
    return schema.names[1:] if schema.encoding is None else schema.encoding.term_names


def _get_column_terms(schema: Schema) -> Indices:
    """Return, for each column of the design, the index of its term or of its column in a table."""
    if (encoding := schema.encoding) is None:
        return np.arange(schema.n_columns)
    return np.repeat(
        np.arange(len(encoding.term_column_indices)), list(map(len, encoding.term_column_indices))
    )


def _get_mapping(given: Container) -> Mapping[str, Any] | None:
    """Return `given` if it has its values by name, as a dict or a labelled pandas Series does."""
    if hasattr(given, "iloc") and given.index.dtype.kind not in "iu":
        return dict(given.items())
    return given if isinstance(given, Mapping) else None


def _require_known(option: str, given: Iterable[str], names: Sequence[str]) -> None:
    known = set(names)
    if unknown := [name for name in given if name not in known]:
        raise ValueError(f"{option} names {unknown[0]!r}, which is not among {names[:30]}")


def _require_term_shape(option: str, shape: tuple[int, ...], schema: Schema) -> None:
    if shape != (count := len(_get_term_names(schema)),):
        each = "term of the formula" if schema.encoding and schema.encoding.formula else None
        raise ValueError(
            f"{option} must have {count} values, one for each {each or 'column of X'}, "
            f"but has shape {shape}"
        )


def _read_numbers(option: str, given: ColumnValues, schema: Schema, default: float) -> Vector:
    """Read a number for each column or term, or some by name. Return one for each design column."""
    if (by_name := _get_mapping(given)) is not None:
        _require_known(option, by_name, names := _get_term_names(schema))
        given = [by_name.get(name, default) for name in names]
    values = validation.as_numbers(option, given).astype(float)
    _require_term_shape(option, values.shape, schema)
    return values[_get_column_terms(schema)]


def read_penalty_factors(given: ColumnValues | None, schema: Schema) -> Vector | None:
    if given is None:
        return None
    factors = _read_numbers("penalty_factors", given, schema, 1)
    if not (np.isfinite(factors) & (factors >= 0)).all():
        raise ValueError("penalty_factors must be finite and not negative")
    return factors


def _read_bound(option: str, given: ColumnValues | None, schema: Schema, default: float) -> Vector:
    """A name may also be one coefficient's, such as a level's, which overrides its term's."""
    if (by_name := _get_mapping(given)) is None:
        values = validation.as_numbers(option, default if given is None else given).astype(float)
        if values.ndim == 0:
            return np.full(schema.n_columns, values)
        return _read_numbers(option, values, schema, default)
    terms, columns = dict.fromkeys(_get_term_names(schema)), schema.names[1:]
    if schema.names[0] in by_name and schema.names[0] not in columns:
        raise ValueError(f"{option} names {schema.names[0]!r}, but the intercept takes no bound")
    _require_known(option, by_name, list(terms | dict.fromkeys(columns)))
    by_term = {name: value for name, value in by_name.items() if name in terms}
    pairs = zip(columns, _read_numbers(option, by_term, schema, default), strict=True)
    return validation.as_numbers(option, [by_name.get(*pair) for pair in pairs]).astype(float)


def read_bounds(
    lower_bounds: ColumnValues | None, upper_bounds: ColumnValues | None, schema: Schema
) -> tuple[Vector, Vector] | tuple[None, None]:
    """Return both for each column of the design; or neither, if no bound is finite."""
    if lower_bounds is None and upper_bounds is None:
        return None, None
    lower = _read_bound("lower_bounds", lower_bounds, schema, -np.inf)
    upper = _read_bound("upper_bounds", upper_bounds, schema, np.inf)
    for index in np.flatnonzero(~((lower <= upper) & (lower < np.inf) & (upper > -np.inf))):
        raise ValueError(
            f"no coefficient of {schema.names[1 + index]!r} satisfies lower_bounds = "
            f"{lower[index]:g} and upper_bounds = {upper[index]:g}. For no bound, use -inf or inf."
        )
    return (lower, upper) if np.isfinite([lower, upper]).any() else (None, None)


def number_labels(labels: Iterable[Hashable]) -> Indices:
    """Return an integer from 0 for each distinct label of `l1_groups`."""
    numbers: dict[Hashable, int] = {}
    labels = labels.tolist() if hasattr(labels, "tolist") else labels
    try:
        indices = [numbers.setdefault(label, len(numbers)) for label in labels]
        has_missing = any(label is None or label != label for label in numbers)
    except TypeError:
        raise TypeError("l1_groups must hold one number or string for each column") from None
    if has_missing:
        raise ValueError("l1_groups has a missing label. Give each column a label.")
    return np.array(indices, np.intp)


def read_groups(given: GroupLabels | None, schema: Schema) -> Indices | None:
    """Return the group of each column of the design. A term that a dict omits is its own group."""
    if given is None:
        return None
    if isinstance(given, str):
        if given not in ("terms", "classes"):
            raise ValueError(
                f'l1_groups must be "terms", "classes" or a label for each column, not {given!r}'
            )
        if given == "classes" and schema.is_multilabel:
            raise ValueError(
                'family="multilabel" fits each label on its own, so l1_groups="classes" cannot '
                "tie them. Groups of columns apply within each label."
            )
        return _get_column_terms(schema) if given == "terms" else np.arange(schema.n_columns)
    if (by_name := _get_mapping(given)) is not None:
        _require_known("l1_groups", by_name, names := _get_term_names(schema))
        given = [by_name.get(name, object()) for name in names]
    groups = number_labels(given)
    _require_term_shape("l1_groups", groups.shape, schema)
    return groups[_get_column_terms(schema)]
