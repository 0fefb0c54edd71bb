"""The two things that are compiled: a program for fixed shapes, and a function of one row."""

import contextlib
import functools
import threading
import time
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import DTypeLike

from jaxlogreg.backends import jax_private
from jaxlogreg.backends.arrays import Array, Scalar, Vector, is_traced
from jaxlogreg.backends.fork_safety import require_unforked_runtime
from jaxlogreg.backends.threads import N_THREADS
from jaxlogreg.backends.workspace import Kernel, Shape, Workspace, get_buffer_slices, make_buffer
from jaxlogreg.backends.workspace import make_aligned_zeros as make_aligned_zeros

type RowFunction = Callable[..., tuple[Array, ...]]
type CompilerOptions = dict[str, str | int]

OPTIONS: CompilerOptions = {
    "xla_cpu_prefer_vector_width": 512,
    # Dispatching half of a block to another thread takes longer than the block.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    # YNNPACK's reductions over a few classes are slow.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    # On a GPU, cuBLAS chooses each product's kernel. Otherwise XLA compiles and times dozens.
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_triton_gemm": False,
}
_KERNEL_OPTIONS: CompilerOptions = OPTIONS | {
    # A sum over classes takes twice as long as a tree reduction.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner,tree_reduction_rewriter",
    # Higher levels compile more slowly, and the kernel is no faster.
    "xla_backend_optimization_level": 1,
    "xla_cpu_parallel_codegen_split_count": 1,
}
# A program occupies up to 15 MB, so only the most recently used are cached.
_MAX_CACHED_PROGRAMS = 24
# The input values of one kernel call. With many threads a call must amortise a contended GIL.
_CALL_ENTRIES = 2**17 * min(max(N_THREADS // 4, 1), 4)
# The input values of one iteration of the kernel's loop, whose temporaries stay in the L1 cache.
_TILE_ENTRIES = 2**11

_kernel_compilation_lock = threading.RLock()


class _Stopwatch:
    """Accumulates the time during which any thread is inside the context."""

    def __init__(self) -> None:
        self.seconds, self._depth, self._start_time = 0.0, 0, 0.0

    def __enter__(self) -> None:
        self._depth += 1
        self._start_time = time.perf_counter() if self._depth == 1 else self._start_time

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        self.seconds += time.perf_counter() - self._start_time if self._depth == 0 else 0


compile_clock = _Stopwatch()


@jax.tree_util.register_static
class Static:
    """Passes a hashable value through jit as part of the cache key."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return hash(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and bool(self.value == other.value)


@contextlib.contextmanager
def tracing_context() -> Iterator[None]:
    """Apply the settings under which the library traces. "highest" disables TF32 on a GPU."""
    with (
        jax.default_matmul_precision("highest"),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield


@contextlib.contextmanager
def outside_mesh() -> Iterator[None]:
    """Suspend a user's `jax.set_mesh`, which would shard a program over all of its devices."""
    if jax.sharding.get_abstract_mesh().empty:
        yield
        return
    with jax_private.outside_trace(), jax.set_mesh(None):
        yield


@contextlib.contextmanager
def translate_memory_errors() -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise MemoryError(
            'The device ran out of memory. Pass X as a NumPy array with device="cpu", store X as '
            "float32 or bfloat16, or free other arrays: PyTorch holds its own until "
            f"torch.cuda.empty_cache(). XLA reports: {str(error).splitlines()[0]}"
        ) from error


class Program(NamedTuple):
    # It also accepts tracers, and arrays on other devices.
    jitted: Callable[..., Any]
    executable: jax.stages.Compiled


def compile_program(
    function: Callable[..., object],
    examples: Sequence[object],
    options: CompilerOptions = OPTIONS,
    donated: tuple[int, ...] = (),
) -> Program:
    """Compile `function` for arguments like `examples`, even under `jax.disable_jit`.

    An option that this version of XLA rejects is removed from `options`, with a warning.
    """

    @functools.wraps(function)
    def trace(*args: object) -> object:
        with tracing_context():
            return function(*args)

    while True:
        jitted = jax.jit(trace, donate_argnums=donated, compiler_options=dict(options))
        try:
            with compile_clock, jax.disable_jit(False):
                return Program(jitted, jitted.lower(*examples).compile())
        except jax.errors.JaxRuntimeError as error:
            if (rejected := next((name for name in options if name in str(error)), None)) is None:
                raise
            del options[rejected]
            warnings.warn(
                f"JAX {jax.__version__} rejects the compiler option {rejected}, so jaxlogreg "
                "compiles without it. Results are the same, but fits may be slower.",
                RuntimeWarning,
                stacklevel=1,
            )


def run_compiled[T](function: Callable[..., T], *args: object) -> T:
    """Return `function(*args)` under jit, with float64 enabled, compiled for these shapes."""
    with _program_context():
        program, leaves = _get_program(function, args)
        return cast(T, program.jitted(*leaves))


def is_compiled(function: Callable[..., object], *args: object) -> bool:
    return bool(_find_slot(function, args)[0])


def precompile(function: Callable[..., object], *args: object) -> None:
    """Compile the program that `run_compiled` would run."""
    with _program_context():
        _get_program(function, args)


@contextlib.contextmanager
def _program_context() -> Iterator[None]:
    require_unforked_runtime()
    with jax.enable_x64(True), jax.disable_jit(False), outside_mesh(), translate_memory_errors():
        yield


def _find_slot(
    function: Callable[..., object], args: object
) -> tuple[list[Program], list[Any], Any]:
    leaves, tree = jax.tree.flatten(args)
    shapes = tuple((getattr(leaf, "shape", ()), getattr(leaf, "dtype", None)) for leaf in leaves)
    return _get_program_slot(function, tree, shapes), leaves, tree


def _get_program(function: Callable[..., object], args: object) -> tuple[Program, list[Any]]:
    slot, leaves, tree = _find_slot(function, args)
    if not slot:
        slot.append(
            compile_program(lambda *flat: function(*jax.tree.unflatten(tree, flat)), leaves)
        )
    return slot[0], leaves


@functools.lru_cache(_MAX_CACHED_PROGRAMS)
def _get_program_slot(*cache_key: Hashable) -> list[Program]:
    return []


@functools.cache
def _get_host_device() -> jax.Device:
    """Return a device that computes in the calling thread, whose cache holds the block."""
    return jax_private.create_synchronous_cpu_device()


@contextlib.contextmanager
def _on_host_device() -> Iterator[None]:
    # Without the lock, two threads that make their first calls together create two clients.
    with _kernel_compilation_lock:
        device = _get_host_device()
    with (
        jax_private.outside_trace(),
        jax.enable_x64(True),
        jax.default_device(device),
        outside_mesh(),
    ):
        yield


def compile_for_host(
    function: Callable[..., jax.Array], *examples: Vector, options: CompilerOptions = OPTIONS
) -> Callable[..., jax.Array]:
    """Compile `function` for the CPU and for arrays like `examples`."""
    with _on_host_device():
        compiled = compile_program(function, examples, options).executable

    def call(*arrays: Array) -> jax.Array:
        with jax.enable_x64(True):
            return cast(jax.Array, compiled(*arrays))

    return call


def to_host[T](tree: T) -> T:
    """Return it as NumPy values. The transfers overlap, and a program's error surfaces here."""
    with translate_memory_errors():
        return cast(T, jax.tree.map(lambda leaf: np.asarray(leaf)[()], jax.device_get(tree)))


def map_rows(
    function: RowFunction,
    key: Hashable,
    *arrays: Scalar,
    class_ndims: Shape | None = None,
    dtype: DTypeLike = float,
) -> tuple[Array, ...]:
    """Return `function(key, *values)` for each row of each batch member.

    An array has the shape (*batch, *classes, rows), where `class_ndims` has the number of class
    axes of each array; by default there are no batch axes. The batch axes and the row axis
    broadcast, but the first array has all rows. Each result has the same layout.

    On the host this is one kernel in `dtype`, compiled once for any number of rows and members.
    """
    shapes = tuple([getattr(array, "shape", ())[:-1] for array in arrays])
    batch_shape, class_shapes = _split_shapes(shapes, class_ndims)
    shape = *batch_shape, arrays[0].shape[-1]  # type: ignore[union-attr]
    if is_traced(*arrays):
        return _map_traced_rows(functools.partial(function, key), arrays, class_shapes, shape)
    require_unforked_runtime()
    return _get_kernel_runner(function, key, class_shapes, np.dtype(dtype)).run(arrays, shape)


@functools.lru_cache(1024)
def _split_shapes(
    shapes: tuple[Shape, ...], class_ndims: Shape | None
) -> tuple[Shape, tuple[Shape, ...]]:
    """Return the broadcast batch shape, and the class shape of each array."""
    if class_ndims is None:
        return (), shapes
    splits = [(shape, max(len(shape) - n, 0)) for shape, n in zip(shapes, class_ndims, strict=True)]
    batch_shape = np.broadcast_shapes(*(shape[:split] for shape, split in splits))
    return batch_shape, tuple(shape[split:] for shape, split in splits)


def _map_traced_rows(
    function: RowFunction, arrays: Sequence[Scalar], class_shapes: Sequence[Shape], shape: Shape
) -> tuple[Array, ...]:
    """Nest a vmap for each axis of `shape`. An array is mapped only over the axes that it has."""
    in_axes: list[list[int | None]] = [[] for _ in shape]
    squeezed = []
    for array, class_shape in zip(arrays, class_shapes, strict=True):
        sizes = np.shape(array)
        n_batch_axes = max(len(sizes) - len(class_shape) - 1, 0)
        own_axes = [None] * (len(shape) - 1 - n_batch_axes) + list(range(n_batch_axes))
        broadcast_axes = []
        for level, axis in enumerate([*own_axes, len(sizes) - 1 if sizes else None]):
            is_mapped = axis is not None and sizes[axis] == shape[level]
            in_axes[level].append((0 if level < len(shape) - 1 else -1) if is_mapped else None)
            broadcast_axes += [] if is_mapped or axis is None else [axis]
        squeezed.append(jnp.squeeze(array, broadcast_axes) if broadcast_axes else array)
    function = jax.vmap(function, in_axes[-1], -1)
    for axes in reversed(in_axes[:-1]):
        function = jax.vmap(function, axes)
    return function(*squeezed)


def _compile_kernel(
    function: RowFunction, input_shapes: tuple[Shape, ...], dtype: DTypeLike
) -> Kernel:
    input_slices = get_buffer_slices(input_shapes)
    height = input_slices[-1].stop
    tile_size = min(max(1 << (_TILE_ENTRIES // height).bit_length() >> 1, 16), 128)
    capacity = (
        max(_CALL_ENTRIES * 8 // np.dtype(dtype).itemsize // height // tile_size, 1) * tile_size
    )

    @jax.jit  # so that `eval_shape` and the loop share one trace
    def compute_tile(tile: jax.Array) -> tuple[Array, ...]:
        # Inlining the jits inside jax.numpy halves the tracing time.
        with jax.disable_jit():
            # With the rows first, vmap inserts no further transposes.
            values = [
                jnp.moveaxis(tile[rows].reshape(*shape, -1), -1, 0)
                for rows, shape in zip(input_slices, input_shapes, strict=True)
            ]
            return tuple(jax.vmap(function, 0, -1)(*values))

    with compile_clock, tracing_context():
        results = compute_tile.eval_shape(np.empty((height, tile_size), dtype))
    output_shapes = tuple(result.shape[:-1] for result in results)
    output_slices = get_buffer_slices(output_shapes)

    def compute_tiles(inputs: jax.Array, outputs: jax.Array) -> jax.Array:
        def update_tile(index: jax.Array, outputs: jax.Array) -> jax.Array:
            start = index * tile_size
            tile = lax.dynamic_slice_in_dim(
                inputs, start, tile_size, 1, allow_negative_indices=False
            )
            # One update for each result, since XLA does not vectorise a fused concatenation.
            for rows, result in zip(output_slices, compute_tile(tile), strict=True):
                update = lax.convert_element_type(result.reshape(-1, tile_size), outputs.dtype)
                outputs = lax.dynamic_update_slice(
                    outputs, update, (rows.start, start), allow_negative_indices=False
                )
            return outputs

        return cast(jax.Array, lax.fori_loop(0, inputs[0, -1].astype(int), update_tile, outputs))

    buffers = [make_buffer(shapes, capacity, dtype) for shapes in (input_shapes, output_shapes)]
    program = compile_program(compute_tiles, buffers, _KERNEL_OPTIONS, donated=(1,))
    return Kernel(program.executable, input_shapes, output_shapes, tile_size, capacity, dtype)


class _KernelRunner:
    """Compiles a kernel on first use, and runs it in a workspace of the calling thread."""

    def __init__(
        self, function: RowFunction, key: Hashable, shapes: tuple[Shape, ...], dtype: DTypeLike
    ) -> None:
        self._function, self._shapes, self._dtype = functools.partial(function, key), shapes, dtype
        self._local = threading.local()

    @functools.cached_property
    def _kernel(self) -> Kernel:
        return _compile_kernel(self._function, self._shapes, self._dtype)

    def run(self, arrays: Sequence[Scalar], shape: Shape) -> tuple[Array, ...]:
        if jax.config.jax_disable_jit:
            with jax.disable_jit(False):
                return self.run(arrays, shape)
        # An interrupted call may have donated the output buffer, so its workspace is discarded.
        if (workspace := vars(self._local).pop("workspace", None)) is None:
            with _on_host_device(), _kernel_compilation_lock:
                workspace = Workspace(self._kernel, _get_host_device())
        results: tuple[Array, ...] = workspace.run(arrays, shape)
        self._local.workspace = workspace
        return results


_get_kernel_runner = functools.lru_cache(_MAX_CACHED_PROGRAMS)(_KernelRunner)
