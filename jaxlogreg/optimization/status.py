"""How a fit ended."""

from enum import IntEnum


class Status(IntEnum):
    """Only `CONVERGED` means that the cost is within `tol` of its minimum."""

    CONVERGED = 0
    MAX_ITER = 1
    STALLED = 2
    TOL_UNREACHABLE = 3
    DIVERGED = 4
    INVALID_INPUT = 5
    OUT_OF_BUDGET = 6
    RUNNING = 7
    SEPARATED = 8

    def __str__(self) -> str:
        return self.name.lower()

    @property
    def message(self) -> str:
        """The event, its likely cause, and what to change."""
        return _MESSAGES[self]


_MESSAGES = {
    Status.CONVERGED: "The cost is within tol of its minimum.",
    Status.MAX_ITER: (
        "It ran out of iterations before the cost was proved within tol of its minimum. "
        'Raise max_iter, or use solver="auto".'
    ),
    Status.STALLED: (
        "It stopped making progress before the cost was proved within tol of its minimum. "
        'The columns may be badly conditioned: use solver="auto" with precondition=True, or set l2.'
    ),
    Status.TOL_UNREACHABLE: (
        "The cost is as near its minimum as the arithmetic can show, but tol asks for more. "
        "Raise tol, or centre any column that lies very far from zero."
    ),
    Status.DIVERGED: (
        "The cost stopped being finite, so the last finite point was kept. "
        "The step size is probably too large."
    ),
    Status.INVALID_INPUT: "The cost or its gradient is not finite at the starting point.",
    Status.OUT_OF_BUDGET: "It used up max_passes or max_seconds.",
    Status.SEPARATED: "The classes are separated, so the best coefficients are infinite.",
    Status.RUNNING: "It has not finished.",
}
