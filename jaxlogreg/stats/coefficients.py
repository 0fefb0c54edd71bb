"""Looking up coefficients by name, index, term or class."""

from collections.abc import Hashable, Iterable
from typing import TypeGuard

import numpy as np

from jaxlogreg.api.result import Fit
from jaxlogreg.backends.arrays import Indices
from jaxlogreg.errors import format_names
from jaxlogreg.inputs.encoding import Encoding, make_plain_encoding
from jaxlogreg.inputs.levels import Variable
from jaxlogreg.stats.parameters import (
    get_column_mask,
    get_free_mask,
    get_parameter_classes,
)

# A name in `fit.names`, an index there, or a term's name; or a pair of a class and one of those.
type CoefficientKey = str | int | tuple[Hashable, str | int]
type CoefficientKeys = CoefficientKey | Iterable[CoefficientKey]


def get_encoding(fit: Fit) -> Encoding:
    """Return the fit's encoding. Each column of an array is a variable and a term of its own."""
    return fit.schema.encoding or make_plain_encoding(
        [Variable(name) for name in fit.column_names[1:]]
    )


def get_term_columns(fit: Fit) -> dict[str, Indices]:
    """Return each term's indices in [1, X], by its name."""
    if (encoding := fit.schema.encoding) is None:
        names = fit.column_names
        return dict(zip(names[1:], np.arange(1, len(names))[:, None], strict=True))
    pairs = zip(encoding.term_names, encoding.term_column_indices, strict=True)
    return {name: 1 + columns for name, columns in pairs}


def get_column_parameters(fit: Fit, columns: Indices) -> Indices:
    """Return the flat indices of the estimated parameters of these columns of [1, X]."""
    return np.flatnonzero(get_column_mask(fit, columns) & get_free_mask(fit))


def find_column(fit: Fit, key: object) -> int:
    """Return the index in `fit.names` of a name or an index."""
    if isinstance(key, int | np.integer) and 0 <= key < len(fit.names):
        return int(key)
    if isinstance(key, str) and key in fit.names:
        return fit.names.index(key)
    raise ValueError(
        f"{key!r} is neither in fit.names ({format_names(fit.names)}) nor an index in fit.params "
        f"(from 0 to {len(fit.names) - 1})"
    )


def is_class_pair(key: object, fit: Fit) -> TypeGuard[tuple[Hashable, str | int]]:
    if not isinstance(key, tuple) or get_parameter_classes(fit) is None:
        return False
    if len(key) != 2 or key[0] not in fit.classes.tolist():
        raise ValueError(
            f"{key!r} must be a class and a name, and the classes are {fit.classes.tolist()}. "
            "Pass several names as a list."
        )
    return True


def is_term_key(fit: Fit, key: CoefficientKey) -> bool:
    """Return whether `key` names a term rather than one coefficient."""
    name = key[1] if is_class_pair(key, fit) else key
    return isinstance(name, str) and name not in fit.names and fit.schema.encoding is not None


def find_parameters(fit: Fit, key: CoefficientKey) -> Indices:
    """Return the flat indices in `params` that `key` names, including those fixed at 0."""
    name = key[1] if is_class_pair(key, fit) else key
    if is_term_key(fit, key):
        if name not in (terms := get_term_columns(fit)):
            raise ValueError(
                f"{name!r} is neither in fit.names ({format_names(fit.names)}) nor among the terms "
                f"({format_names(list(terms))})"
            )
        is_named = get_column_mask(fit, terms[str(name)])
    else:
        is_named = np.zeros(fit.params.shape, bool)
        is_named[..., find_column(fit, name)] = True
    if is_class_pair(key, fit):
        is_named &= get_parameter_classes(fit) == fit.classes.tolist().index(key[0])
    return np.flatnonzero(is_named)


def list_keys(fit: Fit, which: CoefficientKeys) -> list[CoefficientKey]:
    return [which] if np.isscalar(which) or is_class_pair(which, fit) else list(which)  # type: ignore[arg-type,list-item]


def format_key(fit: Fit, key: CoefficientKey) -> str:
    return str(key) if isinstance(key, str | tuple) else fit.names[key]


def find_estimated_parameters(fit: Fit, which: CoefficientKeys) -> Indices:
    """Return the flat indices of the estimated parameters that `which` names, in its order."""
    is_free, indices = get_free_mask(fit).ravel(), list[int]()
    for key in list_keys(fit, which):
        named = find_parameters(fit, key)
        if not is_free[named].any():
            raise ValueError(f"{format_key(fit, key)} was not estimated: it is held at 0")
        indices += named[is_free[named]].tolist()
    if not indices or len(set(indices)) < len(indices):
        raise ValueError(f"which must name at least one coefficient and none twice, not {which!r}")
    return np.array(indices)
