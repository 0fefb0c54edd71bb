"""Calling a compiled row kernel on NumPy arrays of any length, through reusable buffers."""

import ctypes
import itertools
import math
from collections.abc import Sequence
from types import EllipsisType
from typing import NamedTuple

import jax
import numpy as np
from jax import device_put
from numpy.typing import DTypeLike

from jaxlogreg.backends.arrays import Scalar, Vector

type Shape = tuple[int, ...]
type Index = tuple[int | slice | EllipsisType, ...]

_MAX_CACHED_VIEWS = 64


class Kernel(NamedTuple):
    """A loop over tiles of at most `capacity` rows, which takes an input and an output buffer.

    The arrays are stacked in these buffers, since each argument costs 3 µs. The trip count is the
    last entry of the input buffer's first row. The output buffer is donated and returned.
    """

    executable: jax.stages.Compiled
    # The class shape of each array.
    input_shapes: tuple[Shape, ...]
    output_shapes: tuple[Shape, ...]
    tile_size: int
    capacity: int
    dtype: DTypeLike


def make_aligned_zeros(*shape: int, dtype: DTypeLike = float) -> Vector:
    """Return zeros that start on a 64-byte boundary, which XLA reads without a copy."""
    raw = np.zeros(np.dtype(dtype).itemsize * math.prod(shape) + 64, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % 64)


def get_buffer_slices(shapes: Sequence[Shape]) -> list[slice]:
    """Return where arrays with these class shapes are along the first axis of a buffer."""
    edges = itertools.accumulate(map(math.prod, shapes), initial=0)
    return list(itertools.starmap(slice, itertools.pairwise(edges)))


def make_buffer(class_shapes: Sequence[Shape], capacity: int, dtype: DTypeLike) -> Vector:
    """Return a buffer whose extra columns hold the trip count and prevent cache aliasing."""
    return make_aligned_zeros(sum(map(math.prod, class_shapes)), capacity + 16, dtype=dtype)


def _make_views(buffer: Vector, class_shapes: Sequence[Shape], shape: Shape) -> list[Vector]:
    """Return a view of shape (*batch, *classes, rows) for each array in `buffer`."""
    views = []
    for rows, classes in zip(get_buffer_slices(class_shapes), class_shapes, strict=True):
        view = buffer[rows, : math.prod(shape)].reshape(*classes, *shape)
        views.append(view.transpose(*range(len(classes), view.ndim - 1), *range(len(classes)), -1))
    return views


class Workspace:
    """One thread's buffers for a kernel, which NumPy and XLA both access in place."""

    def __init__(self, kernel: Kernel, device: jax.Device) -> None:
        self._kernel = kernel
        self._inputs = make_buffer(kernel.input_shapes, kernel.capacity, kernel.dtype)
        self._device_inputs = device_put(self._inputs, device, may_alias=True)
        if self._device_inputs.unsafe_buffer_pointer() != self._inputs.ctypes.data:
            raise RuntimeError(f"JAX {jax.__version__} copies aligned arrays to its CPU device")
        outputs = make_buffer(kernel.output_shapes, kernel.capacity, kernel.dtype)
        self._device_outputs = device_put(outputs, device)
        self._output_address = 0
        self._input_views: dict[Shape, list[Vector]] = {}
        self._output_views: dict[Shape, list[Vector]] = {}

    def run(self, arrays: Sequence[Scalar], shape: Shape) -> tuple[Vector, ...]:
        """Return the results for `arrays`, whose broadcast (*batch, rows) is `shape`."""
        kernel = self._kernel
        if math.prod(shape) <= kernel.capacity:
            return tuple(map(np.ndarray.copy, self._call(arrays, shape)))
        *batch_shape, row_count = shape
        results = [
            np.empty((*batch_shape, *classes, row_count), kernel.dtype)
            for classes in kernel.output_shapes
        ]
        inputs = [
            np.broadcast_to(array, (*batch_shape, *classes, row_count))
            for array, classes in zip(arrays, kernel.input_shapes, strict=True)
        ]
        # The chunks divide the first axis whose trailing axes fit in one call.
        axis = next(i for i in range(len(shape)) if math.prod(shape[i + 1 :]) <= kernel.capacity)
        n_chunks = -(-shape[axis] // (kernel.capacity // math.prod(shape[axis + 1 :])))
        edges = [shape[axis] * chunk // n_chunks for chunk in range(n_chunks + 1)]
        class_axes = (...,) * (axis == len(batch_shape))
        for member in itertools.product(*map(range, shape[:axis])):
            for start, stop in itertools.pairwise(edges):
                index: Index = *member, *class_axes, slice(start, stop)
                chunk_shape = stop - start, *shape[axis + 1 :]
                views = self._call([array[index] for array in inputs], chunk_shape)
                for result, view in zip(results, views, strict=True):
                    result[index] = view
        return tuple(results)

    def _call(self, arrays: Sequence[Scalar], shape: Shape) -> list[Vector]:
        """Return views of the results, which the next call overwrites."""
        views = self._input_views.get(shape) or self._make_input_views(shape)
        for view, array in zip(views, arrays, strict=True):
            view[...] = array
        self._inputs[0, -1] = -(-math.prod(shape) // self._kernel.tile_size)
        # XLA writes into the donated buffer. It would initialise all of a new one.
        self._device_outputs = self._kernel.executable(self._device_inputs, self._device_outputs)
        address = self._device_outputs.block_until_ready().unsafe_buffer_pointer()
        if address != self._output_address:
            self._output_address, self._output_views = address, {}
        return self._output_views.get(shape) or self._make_output_views(shape)

    def _make_input_views(self, shape: Shape) -> list[Vector]:
        if len(self._input_views) >= _MAX_CACHED_VIEWS:
            self._input_views, self._output_views = {}, {}
        views = _make_views(self._inputs, self._kernel.input_shapes, shape)
        return self._input_views.setdefault(shape, views)

    def _make_output_views(self, shape: Shape) -> list[Vector]:
        # A view through the buffer protocol would prevent the next donation.
        memory = (ctypes.c_char * self._device_outputs.nbytes).from_address(self._output_address)
        outputs = np.frombuffer(memory, self._kernel.dtype).reshape(self._device_outputs.shape)
        views = _make_views(outputs, self._kernel.output_shapes, shape)
        return self._output_views.setdefault(shape, views)
