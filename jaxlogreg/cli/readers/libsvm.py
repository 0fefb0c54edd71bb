"""LIBSVM files, in which a line is a label and then index:value for each value that is not zero.

scikit-learn's reader takes longer to import than this one takes to read 20 MB.
"""

import itertools
import re
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from jaxlogreg.cli.readers.base import open_file
from jaxlogreg.imports import import_module

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_NUMBER = r"[-+]?+(?:\d++\.?+\d*+|\.\d++)(?:[eE][-+]?+\d++)?+"
# The label, the query ID of a ranking problem, which is ignored, and the entries.
_LINE = re.compile(rf"({_NUMBER})(?:\s++qid:\d++)?+((?:\s++\d{{1,9}}+:{_NUMBER})*+)", re.ASCII)
_CHUNK_LINES = 2**12

type _Chunk = tuple[NDArray[np.float64], NDArray[np.intp], NDArray[np.int32], NDArray[np.float64]]


def _parse_lines(path: str, numbered_lines: tuple[tuple[int, str], ...]) -> _Chunk:
    """Return each row's label and entry count, and each entry's index and value."""
    labels, entries = list[str](), list[str]()
    for number, line in numbered_lines:
        if line := line.partition("#")[0].strip():
            if not (match := _LINE.fullmatch(line)):
                raise ValueError(
                    f"{path} is not in LIBSVM's format: line {number} is {line[:60]!r}, and must "
                    "be a number and then index:value pairs"
                )
            labels.append(match[1])
            entries.append(match[2])
    pairs = np.fromstring("".join(entries).replace(":", " "), sep=" ")
    counts = np.array([text.count(":") for text in entries], np.intp)
    return np.array(labels, float), counts, pairs[::2].astype(np.int32), pairs[1::2].copy()


def read_libsvm(path: str, zero_based: bool) -> tuple["csr_array", NDArray[np.number]]:
    """Return a sparse X and the labels."""
    with open_file(path, "utf-8-sig") as text:
        line_chunks = itertools.batched(enumerate(text, 1), _CHUNK_LINES, strict=False)
        chunks = [_parse_lines(path, lines) for lines in line_chunks]
    if not any(len(chunk[0]) for chunk in chunks):
        raise ValueError(f"{path} is empty")
    y, counts, indices, values = map(np.concatenate, zip(*chunks, strict=True))
    indices -= not zero_based
    if indices.min(initial=0) < 0:
        raise ValueError(
            f"{path} has the index 0, and LIBSVM's indices start at 1. If these start at "
            "0, pass --zero-based."
        )
    row_starts = np.append(0, counts.cumsum())
    row_starts = row_starts.astype(np.int32 if row_starts[-1] < 2**31 else np.int64)
    shape = len(y), indices.max(initial=-1) + 1
    X = import_module("scipy.sparse").csr_array((values, indices, row_starts), shape)
    X.sum_duplicates()
    if len(rows := np.flatnonzero(np.diff(X.indptr) < counts)):
        raise ValueError(f"row {rows[0] + 1} of {path} has two values for one index")
    is_integer = ((y == np.rint(y)) & (abs(y) < 1e18)).all()
    return X, y.astype(np.int64) if is_integer else y
