"""The wire format between processes: a JSON document, followed by the bytes of its arrays.

Decoding runs no code that the message chooses. It builds only built-in containers, arrays, labels
and the records and enumerations that this package defines.
"""

import collections
import dataclasses
import datetime
import decimal
import enum
import json
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxlogreg.matrices.base import is_sparse

type Json = bool | int | float | str | list[Json] | dict[str, Json] | None

_PACKAGE = __name__.partition(".")[0]
# For each type, what converts a value to simpler ones, and what converts those back.
_CONVERTERS: dict[type, tuple[Callable[[Any], object], Callable[[Any], object]]] = {
    **{kind: (list, kind) for kind in (tuple, set, frozenset, bytes)},
    **{
        kind: (str, kind.fromisoformat)
        for kind in (datetime.date, datetime.time, datetime.datetime)
    },
    datetime.timedelta: (
        lambda value: [value.days, value.seconds, value.microseconds],
        lambda fields: datetime.timedelta(*fields),
    ),
    decimal.Decimal: (str, decimal.Decimal),
    dict: (lambda value: list(map(list, value.items())), dict),
    collections.Counter: (dict, collections.Counter),
}
_DECODERS = {kind.__name__: decode for kind, (_, decode) in _CONVERTERS.items()}


def encode_message(value: object) -> bytes:
    buffer = bytearray()
    document = json.dumps(_encode_value(value, buffer)).encode()
    return b"".join([document, b"\n", buffer])


def decode_message(message: bytes) -> Any:
    """Invert `encode_message`. Trailing padding is ignored."""
    document, _, buffer = message.partition(b"\n")
    return json.loads(document, object_hook=lambda node: _decode_node(node, buffer))


def _encode_value(value: Any, buffer: bytearray) -> Json:
    """Return JSON in which each object has a type tag, and append any arrays to `buffer`."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value  # type: ignore[no-any-return]
    if kind is list:
        return [_encode_value(element, buffer) for element in value]
    tag, content = _decompose(value, buffer)
    return {tag: _encode_value(content, buffer)}


def _decompose(value: Any, buffer: bytearray) -> tuple[str, object]:
    kind = type(value)
    if kind in _CONVERTERS:
        return kind.__name__, _CONVERTERS[kind][0](value)
    if isinstance(value, np.generic):
        return "scalar", np.asarray(value)
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "OT":
            return "objects", [value.shape, value.ravel().tolist()]
        start = len(buffer)
        buffer += value.tobytes()
        # The code of bfloat16 is that of any two bytes.
        dtype = value.dtype.name if value.dtype.kind == "V" else value.dtype.str
        return "array", [value.shape, dtype, start]
    if is_sparse(value):
        matrix = value.tocsr()
        return "csr", [(matrix.data, matrix.indices, matrix.indptr), matrix.shape]
    if _is_record(kind):
        if isinstance(value, enum.Enum):
            fields = [value.value]
        elif isinstance(value, tuple):
            fields = list(value)
        else:
            fields = [
                getattr(value, field.name) for field in dataclasses.fields(value) if field.init
            ]
        return f"{kind.__module__}:{kind.__name__}", fields
    raise TypeError(f"a value of type {kind.__name__} cannot be sent to another process")


def _is_record(kind: object) -> bool:
    if not isinstance(kind, type) or kind.__module__.partition(".")[0] != _PACKAGE:
        return False
    return issubclass(kind, enum.Enum | tuple) or dataclasses.is_dataclass(kind)


def _decode_node(node: dict[str, Any], buffer: bytes) -> object:
    [(tag, content)] = node.items()
    match tag:
        case _ if tag in _DECODERS:
            return _DECODERS[tag](content)
        case "scalar":
            return content[()]
        case "objects":
            return np.fromiter(content[1], object).reshape(content[0])
        case "array":
            shape, dtype, start = content
            return np.frombuffer(buffer, dtype, int(np.prod(shape)), start).reshape(shape).copy()
        case "csr":
            from scipy.sparse import csr_array

            return csr_array(*content)
    module, _, name = tag.partition(":")
    kind: Any = getattr(sys.modules.get(module), name, None)
    if not _is_record(kind):
        raise ValueError(
            f"a message has the unknown type {tag!r}; do all processes run one version?"
        )
    return kind(*content)
