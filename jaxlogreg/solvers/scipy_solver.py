"""Any gradient-based method of `scipy.optimize.minimize` as a solver."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar

import numpy as np

from jaxlogreg.backends.arrays import Array, Vector
from jaxlogreg.imports import import_module
from jaxlogreg.optimization.objective import Objective
from jaxlogreg.optimization.point import Point
from jaxlogreg.optimization.solver import Traits
from jaxlogreg.solvers.coroutine import run_as_coroutine

# For each method, the argument of `minimize` that takes its second derivatives.
_HESSIAN_ARGUMENTS: dict[str, str | None] = {
    **dict.fromkeys(["bfgs", "l-bfgs-b", "cg", "tnc", "slsqp"]),
    **dict.fromkeys(["newton-cg", "trust-ncg", "trust-krylov", "trust-constr"], "hessp"),
    **dict.fromkeys(["trust-exact", "dogleg"], "hess"),
}

type _Iterates = Generator[Point, bool]


@dataclass(frozen=True)
class SciPy:
    """`method` is SciPy's name, such as "L-BFGS-B". The certificate stops it, not its own `tol`."""

    method: str = "L-BFGS-B"
    options: dict[str, object] = field(default_factory=dict)
    traits: ClassVar = Traits(
        20_000, max_stalled_iterations=30, runs_on_host=True, is_traceable=False
    )

    def __post_init__(self) -> None:
        if str(self.method).lower() not in _HESSIAN_ARGUMENTS:
            methods = ", ".join(_HESSIAN_ARGUMENTS)
            raise ValueError(f"method must be one of {methods}, not {self.method!r}")
        # Importing here keeps the import out of every run's time.
        import_module("scipy.optimize")

    def init(self, objective: Objective, params: Array) -> tuple[Point, _Iterates]:
        if objective.plan.properties.is_traced:
            raise TypeError("SciPy's methods cannot be traced, so solve cannot use them; fit can")
        return Point(params), run_as_coroutine(partial(self._run_minimize, objective, params))

    def step(self, objective: Objective, point: Point, state: _Iterates) -> tuple[Point, _Iterates]:
        try:
            return (state.send(True) if state.gi_suspended else next(state)), state  # type: ignore[attr-defined]
        except StopIteration:
            return point, state

    def _run_minimize(
        self, objective: Objective, start: Array, report: Callable[[Point], bool | None]
    ) -> None:
        from scipy.optimize import minimize

        latest, hessian_cache = Point(start), dict[bytes, Callable[[Array], Array]]()

        def evaluate_cost(params: Vector) -> tuple[Array, Array]:
            nonlocal latest
            latest = objective.evaluate(params.copy())
            return latest.cost, latest.grad.copy()

        def multiply_hessian(params: Vector, vector: Vector) -> Array:
            if params.tobytes() not in hessian_cache:
                hessian_cache.clear()
                hessian_cache[params.tobytes()] = objective.hessian_at(params.copy())
            return hessian_cache[params.tobytes()](vector.astype(float))

        def report_iterate(params: Vector, *_: object) -> None:
            if not report(
                latest if np.array_equal(params, latest.params) else Point(params.copy())
            ):
                raise GeneratorExit

        method = self.method.lower()
        hessians = {"hessp": multiply_hessian, "hess": objective.square_hessian}
        minimize(
            evaluate_cost,
            start,
            method=self.method,
            jac=True,
            tol=1e-300,
            callback=report_iterate,
            options={"maxfun" if method == "tnc" else "maxiter": 2**30} | self.options,
            **{name: hessians[name] for name in hessians if name == _HESSIAN_ARGUMENTS[method]},
        )  # type: ignore[call-overload]
