"""Evaluating a function of a batch, for the members that need it."""

from collections.abc import Callable

import numpy as np

from jaxlogreg.backends.arrays import Array, Indices, is_traced

type BatchResult = tuple[Array, ...]


class MemberCache:
    """The latest results for a batch. A member that has converged keeps its parameters.

    NumPy computes only the members whose parameters changed. A compiled program has fixed shapes,
    so JAX computes them all.
    """

    def __init__(self) -> None:
        self._params: Array | None = None
        self._results: BatchResult = ()

    def evaluate(
        self, compute: Callable[[Array, Indices | None], BatchResult], params: Array
    ) -> BatchResult:
        """`compute(params, members)` is for those `members` of the batch, or with None for all."""
        if is_traced(params) or params.ndim == 1:
            return compute(params, None)
        members = None if self._params is None else np.flatnonzero((params != self._params).any(1))
        if members is None or len(members) == len(params):
            self._results = compute(params, None)
        elif len(members):
            self._results = tuple(np.array(result) for result in self._results)
            for result, new in zip(self._results, compute(params[members], members), strict=True):
                result[members] = new
        self._params = params
        return self._results
