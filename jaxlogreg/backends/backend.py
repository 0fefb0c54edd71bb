"""The two ways to execute the engine's pure functions, and to read their results."""

__lazy_modules__ = ["concurrent.futures"]

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.backends.compilation import (
    Static,
    compile_clock,
    is_compiled,
    precompile,
    run_compiled,
    to_host,
    tracing_context,
    translate_memory_errors,
)

# The arguments of `Backend.execute`.
type Call = tuple[Any, ...]


class Backend(Protocol):
    def execute[T](self, function: Callable[..., T], constant: Any, *args: Any) -> T:
        """Return `function(constant, *args)`. `constant` is hashable, and `args` are pytrees."""

    def fetch[T](self, tree: T) -> T:
        """Return it as NumPy values. This waits for the device."""

    def upload[T](self, tree: T) -> T:
        """Return it where `execute` reads it without another transfer."""


class NumPyBackend:
    """Python's control flow on NumPy arrays. Nothing is compiled for the shape of X."""

    def execute[T](self, function: Callable[..., T], constant: Any, *args: Any) -> T:
        return function(constant, *args)

    def fetch[T](self, tree: T) -> T:
        return tree

    def upload[T](self, tree: T) -> T:
        return tree


class JaxBackend:
    """One compiled program for each function and shape. Its results stay on the device."""

    def execute[T](self, function: Callable[..., T], constant: Any, *args: Any) -> T:
        return run_compiled(_call_traced, Static((function, constant)), *args)  # type: ignore[no-any-return]

    def fetch[T](self, tree: T) -> T:
        return to_host(tree)

    def upload[T](self, tree: T) -> T:
        with jax.enable_x64(True), translate_memory_errors():
            return jax.device_put(tree)  # type: ignore[no-any-return]


def compile_together(first: Call, make_second: Callable[[Any], Call]) -> None:
    """Compile two calls for one device concurrently. The second depends on the first's result."""

    def get_arguments(call: Call) -> tuple[Any, ...]:
        return _call_traced, Static(call[:2]), *call[2:]

    def compile_second() -> None:
        leaves = [leaf for leaf in jax.tree.leaves(first[2:]) if isinstance(leaf, jax.Array)]
        device = next((leaf.sharding for leaf in leaves if leaf.committed), None)
        with jax.enable_x64(True):
            with tracing_context():
                shapes = jax.eval_shape(*arguments)
            zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
            result = jax.device_put(zeros, device)
        precompile(*get_arguments(make_second(result)))

    if not is_compiled(*(arguments := get_arguments(first))):
        # An error in the second recurs when it is executed.
        with compile_clock, ThreadPoolExecutor(1) as executor:
            executor.submit(compile_second)
            precompile(*arguments)


def _call_traced(static: Static, *args: Any) -> Any:
    function, constant = static.value
    # A weak type in a result would compile the next call again.
    return jax.tree.map(
        lambda leaf: jnp.asarray(leaf, jnp.asarray(leaf).dtype), function(constant, *args)
    )


BACKENDS: dict[str, Backend] = {"numpy": NumPyBackend(), "jax": JaxBackend()}
