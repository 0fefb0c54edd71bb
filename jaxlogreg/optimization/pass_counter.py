"""Counting passes over the data, on the host and inside a compiled program."""

import time
from collections.abc import Callable
from typing import Protocol

import jax
import jax.numpy as jnp

from jaxlogreg.backends.arrays import Array, Scalar
from jaxlogreg.backends.compilation import compile_clock


def read_solver_clock() -> float:
    """Return a time in seconds that stands still during compilation."""
    return time.perf_counter() - compile_clock.seconds


class Counter(Protocol):
    def add(self, passes: Scalar, hessians: int = 0, is_low_precision: bool = False) -> None:
        """A part of the data counts as its fraction."""

    def charge_solver[T](self, call: Callable[[], T]) -> T:
        """Attribute the work of `call` to the solver, and not to the convergence checks."""


class PassCounter:
    def __init__(self) -> None:
        self.passes = self.hessians = self.low_precision_passes = self.solver_passes = 0.0
        self.solver_seconds = 0.0
        # A correction for time that belongs to another iteration than the one that spent it.
        self.seconds = 0.0

    def add(self, passes: Scalar, hessians: int = 0, is_low_precision: bool = False) -> None:
        self.passes += passes  # type: ignore[assignment]
        self.hessians += hessians
        if is_low_precision:
            self.low_precision_passes += passes  # type: ignore[assignment]

    def charge_solver[T](self, call: Callable[[], T]) -> T:
        passes, start = self.passes, read_solver_clock() + self.seconds
        result = call()
        self.solver_seconds += read_solver_clock() + self.seconds - start
        # The fractions of an epoch must add up to exactly 1.
        self.solver_passes = round(float(self.solver_passes + self.passes - passes), 9)
        return result

    def add_totals(self, totals: Array) -> None:
        """Add what a `RefPassCounter` counted."""
        passes, hessians, low_precision_passes, solver_passes = totals.tolist()
        self.passes += passes
        self.hessians += hessians
        self.low_precision_passes += low_precision_passes
        self.solver_passes = round(self.solver_passes + solver_passes, 9)


class RefPassCounter:
    """It counts inside loops and branches too."""

    def __init__(self) -> None:
        self._totals, self._is_solver = jax.new_ref(jnp.zeros(4)), False

    def add(self, passes: Scalar, hessians: int = 0, is_low_precision: bool = False) -> None:
        terms = passes, hessians, passes * is_low_precision, passes * self._is_solver
        self._totals[...] += jnp.array(terms, self._totals.dtype)

    def charge_solver[T](self, call: Callable[[], T]) -> T:
        self._is_solver = True
        try:
            return call()
        finally:
            self._is_solver = False

    @property
    def totals(self) -> Array:
        return self._totals[...]

    @property
    def passes(self) -> Array:
        return self.totals[0]


class NullCounter:
    """For work that nobody counts, such as `solve`'s."""

    def add(self, passes: Scalar, hessians: int = 0, is_low_precision: bool = False) -> None:
        pass

    def charge_solver[T](self, call: Callable[[], T]) -> T:
        return call()
