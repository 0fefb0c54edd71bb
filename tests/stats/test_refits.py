"""Weights, survey designs and estimability in `tune`, `bootstrap` and `profile_interval`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxlogreg as jlr
from jaxlogreg.errors import UndeclaredWeightsError
from tests.stats.answers import load_analysis
from tests.support import table_t


def test_tune_asks_for_the_type_of_integer_weights():
    X = np.unpackbits(np.arange(16, dtype=np.uint8)[:, None], axis=1)[:, 4:]
    X, y, counts = X[:, :3], X[:, 3], 500 + 1000 * (X[:, 0] == X[:, 3])
    with pytest.raises(UndeclaredWeightsError, match=r"K-fold.*weights_are"):
        jlr.tune(X, y, weights=counts)
    best = jlr.tune(X, y, weights=counts, weights_are="counts").best
    assert best.coef[0] == pytest.approx(np.log(9), rel=0.02)


def test_a_supplied_fold_that_lacks_a_class_is_named():
    X, y = table_t()
    folds = [(np.arange(40), np.arange(40, 80)), (np.arange(10), np.arange(10, 80))]
    with pytest.raises(ValueError, match="fold 1 has no training row of class 0"):
        jlr.tune(X, y, folds=folds)


def test_a_stratified_bootstrap_estimates_the_survey_errors():
    case, table = load_analysis("survey", "models.json")
    options = {"weights": "WTMEC2YR", "missing": "drop", "clusters": "SDMVPSU"}
    result = jlr.bootstrap(case["formula"], table, 300, strata="SDMVSTRA", **options)
    assert result.n_clusters == 31
    assert_allclose(result.std_errors, case["std_errors"], rtol=0.25)
    with pytest.raises(ValueError, match=r"2 degrees of freedom for 8 coefficients.*strata="):
        jlr.bootstrap(case["formula"], table, 300, **options)


@pytest.mark.filterwarnings("ignore::jaxlogreg.CollinearityWarning")
def test_inestimable_coefficients_have_no_bootstrap_interval():
    X, y = table_t()
    result = jlr.bootstrap(np.hstack([X, X]), y, 20)
    assert np.isnan(result.std_errors[:2]).tolist() == [False, True]
    assert np.isnan(result.interval()[:2, 0]).tolist() == [False, True]


@pytest.mark.filterwarnings("ignore::jaxlogreg.CollinearityWarning")
def test_inestimable_coefficients_have_no_profile_interval():
    X, y = table_t()
    data = jlr.fit(np.hstack([X, X]), y), np.hstack([X, X]), y
    assert np.isnan(jlr.stats.profile_interval(*data)[:, 0]).tolist() == [False, True, True]
    assert np.isnan(jlr.stats.profile_interval(*data, which="x0")).all()
