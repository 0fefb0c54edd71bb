"""Every private JAX name that the package uses, each where no public name serves.

Each is imported when it is called, so that a JAX release that removes one breaks only its caller.
tests/test_jax_private.py fails when one stops working.
"""

import contextlib
import warnings
from typing import Any, cast

import jax


def create_synchronous_cpu_device() -> jax.Device:
    """Return a CPU device that executes a program in the calling thread.

    JAX's CPU devices dispatch each call to another thread, unless a process-wide flag is set.
    """
    try:
        from jaxlib.xla_client import make_cpu_client

        client: Any = make_cpu_client(asynchronous=False)
        return client.local_devices()[0]
    except (ImportError, TypeError) as error:
        warnings.warn(
            f"JAX {jax.__version__} cannot create a synchronous CPU client ({error}), so "
            "jaxlogreg uses the default CPU device. Results are the same, but fits are slower.",
            RuntimeWarning,
            stacklevel=1,
        )
        return jax.local_devices(backend="cpu")[0]


def outside_trace() -> contextlib.AbstractContextManager[None]:
    """Suspend any enclosing transformation.

    `jax.ensure_compile_time_eval` also folds constants in new traces, compiling each operation.
    """
    return cast(contextlib.AbstractContextManager[None], jax.core.eval_context())


def is_backend_initialized() -> bool:
    """Return whether JAX has started a backend. The public queries start one."""
    from jax._src.xla_bridge import backends_are_initialized

    return backends_are_initialized()


def wait_at_barrier(name: str, timeout_seconds: int) -> None:
    """Wait for all processes of `jax.distributed`.

    The public barrier is a collective, which has the collective library's timeout.
    """
    from jax._src.distributed import global_state

    if global_state.client is not None:
        global_state.client.wait_at_barrier(name, 1000 * timeout_seconds)
