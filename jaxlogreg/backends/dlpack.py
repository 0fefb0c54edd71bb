"""Exchanging arrays with PyTorch, CuPy and any other library that has DLPack, with no copy."""

import sys
from typing import Any

import jax
import numpy as np

# DLPack's codes for ordinary and for pinned host memory.
_HOST_DEVICE_TYPES = (1, 3)


def _is_foreign(value: object) -> bool:
    # An Arrow column has DLPack too, but no shape, and it may have nulls.
    is_tensor = hasattr(type(value), "__dlpack__") and hasattr(value, "shape")
    return is_tensor and not isinstance(value, np.ndarray | jax.Array)


def import_array(name: str, value: Any) -> Any:
    """Return another library's array as NumPy's on the host, or as JAX's on a device.

    Any other value is returned as it is.
    """
    if value is None or type(value) is np.ndarray or not _is_foreign(value):
        return value
    if getattr(value, "requires_grad", False):
        raise TypeError(
            f"{name} requires grad, but PyTorch cannot differentiate through jaxlogreg. "
            f"Pass {name}.detach(), which makes no copy."
        )
    is_on_host = value.__dlpack_device__()[0] in _HOST_DEVICE_TYPES
    # NumPy imports no bfloat16.
    if is_on_host and "bfloat16" not in str(value.dtype):
        return np.from_dlpack(value)
    try:
        with jax.enable_x64(True):
            array = jax.dlpack.from_dlpack(value)
    except RuntimeError as error:
        raise TypeError(
            f"JAX cannot share the memory of {name}. It needs a contiguous array, and for a GPU "
            f'the "cuda" extra: {error}'
        ) from error
    return np.asarray(array) if is_on_host else array


def export_array(array: Any, like: object) -> Any:
    """Return `array` in the library of `like`, if that is another library's array."""
    if _is_foreign(like):
        for base in type(like).__mro__:
            library = sys.modules.get(base.__module__.partition(".")[0])
            if library is not None and hasattr(library, "from_dlpack"):
                return library.from_dlpack(array)
    return array
