"""One entry of a race that stands for a solver at several values of its options."""

import itertools
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jaxlogreg.optimization.solver import Solver
from jaxlogreg.solvers.estimator import Estimator
from jaxlogreg.solvers.registry import resolve_solver
from jaxlogreg.solvers.spec import SolverSpec, get_seed, make_solver_spec

# One option's value, which may be anything that `make_solver` takes; or for a grid, a dict of them.
type SweepValue = Any


def resolve_entry(entry: object) -> Solver | Estimator:
    return entry if isinstance(entry, Estimator) else resolve_solver(entry)


class Sweep:
    """`compare` runs `make_solver(value)` for each of `values`, and reports the best.

    If `values` is a dict of lists, it runs `make_solver(**options)` for each combination.

    Floats, such as step sizes, share one compilation: `make_solver` is then also called with JAX
    tracers. If it or its solver cannot take them, each value is compiled separately.

    >>> import optax
    >>> adam = Sweep(optax.adam, {"learning_rate": [0.01, 0.1], "b1": [0.5, 0.9]})
    >>> adam.values[1]
    {'learning_rate': 0.01, 'b1': 0.9}
    """

    def __init__(
        self,
        make_solver: Callable[..., object],
        values: Iterable[SweepValue] | Mapping[str, Iterable[SweepValue]],
    ) -> None:
        if not callable(make_solver):
            raise TypeError(f"make_solver must be a function of one value, not {make_solver!r}")
        self.make_solver, self._is_grid = make_solver, isinstance(values, Mapping)
        if not isinstance(values, Mapping):
            self._axes = {"value": _read_values("values", values)}
            self.values = self._axes["value"]
            return
        if not values or not all(isinstance(name, str) for name in values):
            raise ValueError(f"values must map option names to lists, not {values!r}")
        self._axes = {name: _read_values(f"values[{name!r}]", values[name]) for name in values}
        combinations = itertools.product(*self._axes.values())
        self.values = [dict(zip(values, options, strict=True)) for options in combinations]

    @property
    def option_names(self) -> tuple[str, ...]:
        """The options of a grid. A sweep of one list has none."""
        return tuple(self._axes) if self._is_grid else ()

    def build_solver(self, value: SweepValue) -> Solver | Estimator:
        entry = self.make_solver(**value) if self._is_grid else self.make_solver(value)
        return resolve_entry(entry)

    def build_spec(
        self, value: SweepValue, solver: Solver, factories: dict[str, Callable[..., Solver]]
    ) -> SolverSpec:
        """Values that differ only in floats share a factory, which `factories` caches.

        Each race needs a new cache, since `make_solver` may read variables that have changed.
        """
        options = value if self._is_grid else {"value": value}
        traced = {name: float(options[name]) for name in options if _are_floats(self._axes[name])}
        if not traced:
            return make_solver_spec(solver)
        static = {name: option for name, option in options.items() if name not in traced}

        def make_solver(traced: dict[str, SweepValue]) -> Solver:
            return resolve_solver(
                self.build_solver(static | traced if self._is_grid else traced["value"])
            )

        return SolverSpec(factories.setdefault(repr(static), make_solver), traced, get_seed(solver))


def _read_values(name: str, values: Iterable[SweepValue]) -> list[SweepValue]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list or an array, not {values!r}")
    plain = [value.tolist() if hasattr(value, "tolist") else value for value in values]
    if not plain or len(set(map(repr, plain))) < len(plain):
        raise ValueError(f"{name} must be some distinct values, not {plain}")
    return plain


def _are_floats(values: list[SweepValue]) -> bool:
    are_numbers = all(isinstance(value, numbers.Real) for value in values)
    return are_numbers and any(isinstance(value, float) for value in values)
