"""The tuned path, on data tall enough for the proof to use a sample."""

import numpy as np
import pytest

import jaxlogreg as jlr
from tests.support import assert_proved

M, N = 425_000, 20


@pytest.fixture(scope="module")
def tall():
    return jlr.datasets.correlated(M, N)


def test_tall_data_takes_few_passes(tall):
    fit = jlr.fit(*tall)
    assert_proved(fit, *tall)
    assert fit.n_passes < 6


def test_a_good_start_is_kept(tall):
    assert jlr.fit(*tall, init=jlr.fit(*tall, tol=1e-12).params).n_iter == 0


def test_rare_events_and_rare_columns():
    X, y = jlr.datasets.rare_events(M, N, rarest=5e-4)
    fit = jlr.fit(X, y)
    assert_proved(fit, X, y)
    assert fit.n_passes < 9


def sorted_by_label(X, y, rng):
    order = np.argsort(y, kind="stable")
    return X[order], y[order], None


def drifting_with_time(X, y, rng):
    X[:, 0] = 1.7e9 + 60 * np.arange(M)
    return X, np.where(rng.random(M) < np.linspace(0, 0.5, M), 1, y), None


def a_few_huge_outliers(X, y, rng):
    X[[5, 100_003, 300_007], [0, 1, 2]] = [1e8, -1e9, 1e7]
    return X, y, None


def an_outlying_row(X, y, rng):
    X[100_003] *= 1e9
    return X, y, None


def a_column_with_ten_rows(X, y, rng):
    X[:, 3] = 0
    X[np.append(np.flatnonzero(y)[1000:1007], np.flatnonzero(y == 0)[-3:]), 3] = 1
    return X, y, None


def heavy_tails(X, y, rng):
    X = rng.standard_cauchy((M, N))
    return X, X[:, :5].sum(axis=1) / 5 + rng.logistic(size=M) > 0, None


def nearly_collinear(X, y, rng):
    X[:, 5] = X[:, 4] + 1e-6 * X[:, 4].std() * rng.normal(size=M)
    return X, y, None


def one_enormous_weight(X, y, rng):
    return X, y, np.where(np.arange(M) == 123_457, 1e10, 1.0)


@pytest.mark.parametrize("solver", ["auto", "newton"])
@pytest.mark.parametrize(
    "corrupt",
    [
        sorted_by_label,
        drifting_with_time,
        a_few_huge_outliers,
        an_outlying_row,
        a_column_with_ten_rows,
        heavy_tails,
        nearly_collinear,
        one_enormous_weight,
    ],
)
def test_data_that_a_sample_misrepresents(tall, corrupt, solver):
    X, y, weights = corrupt(tall.X.copy(), tall.y, np.random.default_rng(1))
    assert_proved(jlr.fit(X, y, weights=weights, solver=solver), X, y, weights=weights)
