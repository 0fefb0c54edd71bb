"""Figures, by matplotlib. Each function takes `ax=` and returns the axes; none calls `show`."""

__lazy_modules__ = [
    f"jaxlogreg.plot.{name}" for name in ("convergence_curves", "curves", "forest_plot", "points")
]

from jaxlogreg.plot.convergence_curves import convergence
from jaxlogreg.plot.curves import calibration, confusion, path, roc
from jaxlogreg.plot.forest_plot import forest
from jaxlogreg.plot.points import decision_boundary, probabilities, probability_curve

__all__ = [
    "calibration",
    "confusion",
    "convergence",
    "decision_boundary",
    "forest",
    "path",
    "probabilities",
    "probability_curve",
    "roc",
]
