"""The record of a fit's iterations."""

import tempfile
from dataclasses import dataclass

import numpy as np

from jaxlogreg.backends.arrays import Vector

# Past this many bytes, the iterates go to a temporary file.
_MAX_BYTES_IN_MEMORY = 2**25


@dataclass(frozen=True, eq=False)
class Trace:
    """One entry for each iteration, taken after it, in the units of the columns as given.

    `passes` and `seconds` are the solver's own so far, without compilation or convergence checks.
    """

    cost: Vector
    grad_norm: Vector
    passes: Vector
    seconds: Vector
    params: Vector

    def __len__(self) -> int:
        return len(self.cost)


class Recorder:
    def __init__(self, params_shape: tuple[int, ...]) -> None:
        self._shape, self._scalars = params_shape, list[tuple[float, ...]]()
        self._file = tempfile.SpooledTemporaryFile(_MAX_BYTES_IN_MEMORY)  # noqa: SIM115

    @property
    def n_entries(self) -> int:
        return len(self._scalars)

    def add(self, params: Vector, *scalars: float) -> None:
        self._scalars.append(scalars)
        self._file.write(params.tobytes())

    def drop_last(self) -> None:
        self._scalars.pop()
        self._file.seek(-8 * int(np.prod(self._shape)), 1)

    def finish(self) -> Trace:
        shape = len(self._scalars), *self._shape
        with self._file as file:
            if file.tell() > _MAX_BYTES_IN_MEMORY:
                file.flush()
                params: Vector = np.memmap(file, np.float64, "c", shape=shape)
            else:
                file.seek(0)
                params = np.frombuffer(bytearray(file.read())).reshape(shape)
        cost, grad_norm, passes, seconds = np.array(self._scalars, float).reshape(-1, 4).T.copy()
        return Trace(cost, grad_norm, passes, seconds, params)
