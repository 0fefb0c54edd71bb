"""Estimators with scikit-learn's interface."""

from typing import TYPE_CHECKING

from jaxlogreg.imports import import_module

# This first import pauses the garbage collector while JAX and scikit-learn load.
if TYPE_CHECKING or import_module("jaxlogreg.sklearn.cross_validated"):
    from jaxlogreg.sklearn.cross_validated import LogisticRegressionCV
    from jaxlogreg.sklearn.estimator import LogisticRegression

__all__ = ["LogisticRegression", "LogisticRegressionCV"]
