"""Tests, intervals, predictions and effects for a fitted model."""

__lazy_modules__ = [
    f"jaxlogreg.stats.{name}"
    for name in (
        "effects",
        "hypotheses",
        "influence",
        "model_tables",
        "parallel_slopes",
        "prediction_intervals",
        "profiles",
        "terms",
        "wald",
    )
]

from jaxlogreg.stats.effects import marginal_effects, margins
from jaxlogreg.stats.hypotheses import hosmer_lemeshow, lr_test
from jaxlogreg.stats.influence import diagnostics
from jaxlogreg.stats.model_tables import tabulate_models
from jaxlogreg.stats.parallel_slopes import proportional_odds_test
from jaxlogreg.stats.prediction_intervals import predictions
from jaxlogreg.stats.profiles import profile_interval
from jaxlogreg.stats.terms import term_tests
from jaxlogreg.stats.wald import contrast, wald_test

__all__ = [
    "contrast",
    "diagnostics",
    "hosmer_lemeshow",
    "lr_test",
    "marginal_effects",
    "margins",
    "predictions",
    "profile_interval",
    "proportional_odds_test",
    "tabulate_models",
    "term_tests",
    "wald_test",
]
