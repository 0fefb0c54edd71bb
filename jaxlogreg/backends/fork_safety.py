"""Detecting a process that inherited JAX's runtime through a fork, where any call would hang."""

import contextlib
import functools
import os
import time
from pathlib import Path

from jaxlogreg.backends.jax_private import is_backend_initialized

# The flag in Linux's /proc/self/stat for a process that has forked but not called exec.
_PF_FORKNOEXEC = 0x40
# A new thread sets its name when it is first scheduled.
_THREAD_START_TIMEOUT_SECONDS = 1.0


def require_unforked_runtime() -> None:
    if _is_runtime_inherited():
        raise RuntimeError(
            "This process was forked from one that had used JAX, whose threads do not survive a "
            'fork. Start workers with multiprocessing.get_context("spawn").'
        )


@functools.cache
def _get_first_process_id() -> int:
    return os.getpid()


@functools.cache
def _is_runtime_inherited() -> bool:
    if _get_first_process_id() != os.getpid():
        return True
    # The parent may have used JAX without this package, as a fork server does when it imports a
    # main module that calls JAX.
    return _is_forked() and is_backend_initialized() and not _wait_for_xla_thread()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_is_runtime_inherited.cache_clear)


def _is_forked() -> bool:
    try:
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return False
    return bool(int(fields[6]) & _PF_FORKNOEXEC)


def _wait_for_xla_thread() -> bool:
    """Return whether this process has a thread of an XLA backend."""
    deadline = time.monotonic() + _THREAD_START_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        for path in Path("/proc/self/task").glob("*/comm"):
            # A thread may exit after it is listed.
            with contextlib.suppress(OSError):
                if path.read_bytes().startswith(b"tf_"):
                    return True
        time.sleep(0.01)
    return False
