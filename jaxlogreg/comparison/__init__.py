"""Comparing solvers from one start on one objective."""

from jaxlogreg.comparison.benchmark import compare
from jaxlogreg.comparison.results import Comparison

__all__ = ["Comparison", "compare"]
