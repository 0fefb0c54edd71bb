"""A solver as a static factory and traced values, so that a new seed compiles nothing."""

import contextlib
import copy
import dataclasses
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax

from jaxlogreg.backends.arrays import STATIC, Array, Scalar
from jaxlogreg.optimization.solver import Solver


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SolverSpec:
    """`factory(value)` returns the solver, which then gets `seed`, unless that is None."""

    factory: Callable[[Any], Solver] = field(metadata=STATIC)
    value: Mapping[str, Scalar] | None = None
    seed: int | Array | None = None

    def build_solver(self) -> Solver:
        return _replace_seed(self.factory(self.value), self.seed)

    def with_seed(self, seed: int | None) -> "SolverSpec":
        return replace(self, seed=seed)

    def to_concrete(self) -> "SolverSpec":
        """Return it without traced values, for a solver that needs them as Python numbers."""
        return SolverSpec(_wrap_solver(self.build_solver()))


@dataclass(frozen=True)
class _ConstantFactory:
    solver: Solver

    def __call__(self, value: None) -> Solver:
        return self.solver


def _wrap_solver(solver: Solver) -> Callable[[None], Solver]:
    """Only an immutable solver shares a compilation with earlier fits."""
    if getattr(getattr(solver, "__dataclass_params__", None), "frozen", False):
        with contextlib.suppress(TypeError):
            hash(solver)
            return _ConstantFactory(solver)
    return lambda _: solver


def get_seed(solver: Solver) -> int | None:
    """Return the seed of `solver`, or None if it is deterministic."""
    seed = getattr(solver, "seed", None) if getattr(solver, "is_random", True) else None
    return int(seed) if isinstance(seed, numbers.Integral) else None


def _replace_seed(solver: Solver, seed: int | Array | None) -> Solver:
    if seed is None:
        return solver
    if dataclasses.is_dataclass(solver) and "seed" in solver.__dataclass_fields__:
        return replace(solver, seed=seed)
    if isinstance(solver, tuple):
        return solver._replace(seed=seed)  # type: ignore[attr-defined,no-any-return]
    solver = copy.copy(solver)
    object.__setattr__(solver, "seed", seed)
    return solver


def make_solver_spec(solver: Solver) -> SolverSpec:
    seed = get_seed(solver)
    return SolverSpec(_wrap_solver(solver if seed is None else _replace_seed(solver, 0)), seed=seed)
