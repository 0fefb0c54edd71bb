"""Checks of the options that solvers have in common."""

from jaxlogreg.backends.arrays import is_traced
from jaxlogreg.inputs.validation import as_count, as_number


def check_step_size(step_size: object) -> None:
    """A sweep passes a tracer, so that all its values share one compilation."""
    if step_size is not None and not is_traced(step_size):
        as_number("step_size", step_size, positive=True)


def check_seed(seed: object) -> None:
    if not is_traced(seed):
        as_count("seed", seed, least=0)
