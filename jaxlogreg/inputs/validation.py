"""Validating arrays and scalar options, with errors that name the argument and the entry."""

import math
import numbers
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from jax.core import Tracer
from numpy.typing import NDArray

from jaxlogreg.backends.arrays import Vector
from jaxlogreg.backends.dlpack import import_array
from jaxlogreg.data.placement import is_device_resident
from jaxlogreg.errors import make_nonfinite_error
from jaxlogreg.inputs.containers import (
    Container,
    get_row_index,
    is_bfloat16_dtype,
    is_positional_match,
    is_series,
)
from jaxlogreg.matrices.base import HostDesign, is_sparse
from jaxlogreg.matrices.dense import Dense
from jaxlogreg.matrices.device_resident import DeviceResidentDense
from jaxlogreg.matrices.sparse import Sparse

_FLOAT64 = np.dtype(np.float64)


def require_dense(name: str, values: object) -> None:
    if values is None:
        raise TypeError(f"{name} must be an array, not None")
    if is_sparse(values):
        raise TypeError(f"{name} is a sparse matrix; pass a dense array, such as {name}.toarray()")


def as_array(name: str, values: object) -> NDArray[Any]:
    """Return `np.asarray(values)`, but refuse what that would misread."""
    if type(values) is np.ndarray:
        return values
    require_dense(name, values)
    if isinstance(values, np.ma.MaskedArray) and values.mask.any():
        raise ValueError(
            f"{name} has a masked value at {_format_index(np.argwhere(values.mask)[0])}"
        )
    try:
        return np.asarray(import_array(name, values))
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from None


def as_numbers(name: str, values: object) -> NDArray[Any]:
    array = as_array(name, values)
    kind = array.dtype.kind
    if kind in "biuf" and array.dtype.isnative and array.itemsize <= 8:
        return array
    if kind == "O" and array.ndim == 0:
        raise TypeError(f"{name} must be an array here, not {type(values).__name__}")
    if kind in "cmM":
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}")
    try:
        return array.astype(np.float64)
    except (TypeError, ValueError):
        for index, value in np.ndenumerate(array):
            try:
                float(value)
            except (TypeError, ValueError):
                entry = value.item() if isinstance(value, np.generic) else value
                raise TypeError(
                    f"{name} must hold numbers, but has {entry!r} at {_format_index(index)}"
                ) from None
        raise


def as_design(X: Container) -> HostDesign:
    """Wrap a matrix without copying it. A fit's first pass checks it for NaN."""
    if type(X) is np.ndarray and X.ndim == 2 and X.dtype is _FLOAT64:
        return Dense(X)
    if isinstance(X, Dense):
        return X
    if is_series(X):
        raise ValueError("X is a series; pass a frame, as table[[column]] or table.iloc[[row]] is")
    is_on_device = is_device_resident(X := import_array("X", X))
    # Like float16, bfloat16 is converted to float64 a block at a time, in each pass.
    is_bfloat16 = is_bfloat16_dtype(getattr(X, "dtype", None))
    matrix: Container = X
    if not (is_on_device or is_sparse(X)):
        matrix = as_array("X", X) if is_bfloat16 else as_numbers("X", X)
    if matrix.dtype.kind == "c":
        raise TypeError(f"X must hold real numbers, not {matrix.dtype}")
    if matrix.ndim != 2:
        hint = "; for one feature pass X.reshape(-1, 1), and for one row X.reshape(1, -1)"
        hint = hint if matrix.ndim == 1 else ""
        raise ValueError(f"X must have shape (rows, columns), not {matrix.shape}{hint}")
    if is_on_device:
        return DeviceResidentDense(matrix)
    return Sparse(_as_csr(matrix)) if is_sparse(matrix) else Dense(matrix)


def _as_csr(X: Container) -> Container:
    from scipy.sparse import csr_array

    matrix = csr_array(X, dtype=np.float64)
    if not (X if X.format == "csr" else matrix).has_canonical_format:
        # sum_duplicates works in place, and the arrays may still be the caller's.
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return matrix


def require_untraced(caller: str, *values: object) -> None:
    for value in values:
        if value is not None and type(value) is not np.ndarray and isinstance(value, Tracer):
            raise TypeError(
                f"{caller} reads its data on the host, so it cannot run under jit, vmap or grad. "
                "jlr.solve can."
            )


def require_aligned(**arguments: Container) -> None:
    """Rows are matched by position, so refuse pandas indexes that match them otherwise."""
    indexes: dict[str, Container] = {}
    for name, argument in arguments.items():
        if argument is None or type(argument) is np.ndarray:
            continue
        if (index := get_row_index(argument)) is None:
            continue
        for other, other_index in indexes.items():
            if not is_positional_match(other_index, index):
                raise ValueError(
                    f"{other} and {name} have different indexes, so their rows could be matched by "
                    f"label or by position. For the first pass {name}.loc[{other}.index], and for "
                    f"the second {name}.to_numpy()."
                )
        indexes[name] = index


def make_row_count_error(name: str, shape: tuple[int, ...], row_count: int) -> ValueError:
    return ValueError(
        f"{name} must have one value for each of the {row_count} rows of X, but has shape {shape}"
    )


def as_vector(name: str, values: object, row_count: int) -> Vector | None:
    if values is None:
        return None
    vector = as_numbers(name, values)
    if vector.shape not in ((row_count,), (row_count, 1)):
        raise make_row_count_error(name, vector.shape, row_count)
    require_finite(name, vector := vector.reshape(row_count))
    return np.array(vector, np.float64, copy=None if vector.flags.aligned else True, order="C")


def as_weights(values: object, row_count: int) -> Vector | None:
    weights = as_vector("weights", values, row_count)
    if weights is None:
        return None
    if weights.min(initial=0) < 0:
        row = int(np.argmax(weights < 0))
        raise ValueError(f"weights must not be negative, but row {row} has {weights[row]}")
    return weights


def as_params(name: str, values: object, shape: tuple[int, ...]) -> Vector:
    params = as_numbers(name, values).astype(np.float64)
    if params.shape != shape:
        rows_text = f", in a row for each of {shape[0]} classes" if len(shape) == 2 else ""
        raise ValueError(
            f"{name} must have {shape[-1]} values, the intercept and then one for each column of "
            f"X{rows_text}, but has shape {params.shape}"
        )
    if not np.isfinite(params).all():
        raise ValueError(f"{name} has NaN or infinity at index {np.argmin(np.isfinite(params))}")
    return params


def require_finite(name: str, vector: NDArray[Any]) -> None:
    if not (is_finite := np.isfinite(vector)).all():
        row = int(is_finite.argmin())
        raise make_nonfinite_error(name, vector[row], row)


def _format_index(index: Iterable[int]) -> str:
    return ", ".join(map("{} {}".format, ("row", "column"), index))


def as_number(name: str, value: Any, *, positive: bool = False, at_most: float = math.inf) -> float:
    """Return a finite float that is not negative."""
    if type(value) is not float:
        if np.ndim(value) != 0 or np.asarray(value).dtype.kind not in "iuf":
            raise TypeError(f"{name} must be a number, not {value!r}")
        value = float(value)
    if not (math.isfinite(value) and (value > 0 if positive else value >= 0) and value <= at_most):
        lower = "positive" if positive else "not negative"
        upper = "finite" if at_most == math.inf else f"at most {at_most:g}"
        raise ValueError(f"{name} must be {upper} and {lower}, but is {value}")
    return float(value)


def as_count(name: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, but is {value}")
    return int(value)


def as_level(value: object) -> float:
    level = as_number("level", value)
    if not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, such as 0.95, but is {level}")
    return level


def as_penalties(name: str, values: object) -> Vector:
    penalties = np.atleast_1d(as_numbers(name, values)).astype(np.float64)
    if penalties.ndim != 1 or len(penalties) == 0:
        raise ValueError(f"{name} must be a sequence of penalties, but has shape {penalties.shape}")
    return np.array([as_number(name, penalty) for penalty in penalties])


def as_loss[F: Callable[..., object]](loss: F | None) -> F | None:
    if loss is not None and not callable(loss):
        raise TypeError(f"loss must be a function of (logit, y), not {loss!r}")
    return loss


def as_flag(name: str, value: object) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def as_choice[T: str | None](name: str, value: object, choices: tuple[T, ...]) -> T:
    if not (value is None or isinstance(value, str)) or value not in choices:
        *others, last = (f'"{choice}"' for choice in choices if choice is not None)
        raise ValueError(f"{name} must be {', '.join(others)} or {last}, not {value!r}")
    return value
