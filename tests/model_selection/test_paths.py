"""Paths: their grids, and the routes that solve them."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import jaxlogreg as jlr
from bench.referee import GeneralReferee, Referee
from jaxlogreg.optimization.plan import thresholds
from tests.support import assert_optimal, assert_proved, in_batches, reference

X, Y = jlr.datasets.independent(150, 12)


def get_batch_mask(path):
    return np.array([fit.plan.is_batch for fit in path.fits])


def assert_matches_single_fits(path, X, y, step=1, **options):
    """Each certified gap holds against a fit with a far smaller tol, which has the same zeros."""
    assert path.converged.all()
    for fit in path.fits[::-step]:
        single_fit = jlr.fit(X, y, l1=fit.l1, l2=fit.l2, tol=1e-12, **options)
        assert -2e-12 <= fit.cost / single_fit.cost - 1 <= fit.gap + 1e-14
        assert fit.gap <= 1e-8
        assert np.count_nonzero((fit.coef == 0) != (single_fit.coef == 0)) <= 1
        np.testing.assert_allclose(
            fit.params, single_fit.params, atol=2e-3 * abs(single_fit.params).max()
        )


@pytest.mark.parametrize("shape", [(400, 4), (90_001, 6)])
def test_a_path_is_a_fit_at_each_penalty(shape):
    X, y = jlr.datasets.correlated(*shape)
    penalties = [0.01, 0.0, 10.0, 1e-4, 0.01, 1.0]
    path = jlr.path(X, y, l2=penalties)
    assert path.params.shape == (6, shape[1] + 1)
    assert get_batch_mask(path).tolist() == [l2 > 0 for l2 in penalties]
    for l2, fit in zip(penalties, path.fits, strict=True):
        assert_proved(fit, X, y, l2=l2)


@pytest.mark.parametrize("penalty", ["l1", "l2"])
def test_small_paths_have_polished_coefficients(penalty):
    for fit in jlr.path(X, Y, **{penalty: "auto"}).fits[::4]:
        single_fit = jlr.fit(X, Y, l1=fit.l1, l2=fit.l2, tol=1e-13)
        np.testing.assert_allclose(fit.params, single_fit.params, atol=1e-6)


def test_the_default_l2_grid_spans_full_to_negligible_shrinkage():
    X, y = jlr.datasets.correlated(400, 4)
    path, free = jlr.path(X, y), jlr.fit(X, y)
    assert len(path.penalties) == 30
    assert path.fits[0].decision_function(X).std() < 0.05 * free.decision_function(X).std()
    np.testing.assert_allclose(path.params[-1], free.params, rtol=0.01)
    np.testing.assert_allclose(jlr.path(1e3 * X, y).penalties, 1e6 * path.penalties)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"intercept": False},
        {"offset": np.sin(np.arange(150))},
        {"weights": np.arange(150) % 3, "standardize": True},
        {"penalty_factors": [0, 3, *[1] * 10]},
    ],
)
def test_the_default_l1_grid_starts_where_the_first_column_enters(options):
    path = jlr.path(X, Y, l1="auto", n_penalties=12, **options)
    free = np.count_nonzero(np.equal(options.get("penalty_factors", 1), 0))
    assert len(path.penalties) == 12
    assert np.count_nonzero(path.fits[0].coef) == free
    assert np.count_nonzero(jlr.fit(X, Y, l1=0.999 * path.penalties[0], **options).coef) == free + 1
    assert get_batch_mask(path)[free:].all()
    assert_matches_single_fits(path, X, Y, 3, **options)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array, pd.DataFrame])
def test_the_default_l1_grid_extends_until_every_coefficient_is_nonzero(container):
    scaled = X * np.where(np.arange(12) == 10, 1e5, 1)
    path = jlr.path(container(scaled), Y, l1="auto", n_penalties=10)
    np.testing.assert_allclose(path.penalties[1:] / path.penalties[:-1], 1e-4 ** (1 / 9))
    assert np.count_nonzero(path.fits[9].coef) == 1
    assert np.count_nonzero(path.fits[-1].coef) >= 10
    standard = jlr.path(container(scaled), Y, l1="auto", n_penalties=10, standardize=True)
    assert len(standard.penalties) == 10


def test_the_default_l2_grid_extends_for_a_near_duplicate_but_not_a_duplicate():
    near = np.column_stack([X[:, 0], X[:, 0] + 1e-4 * X[:, 10]])
    np.testing.assert_allclose(jlr.path(near, Y).params[-1], jlr.fit(near, Y).params, rtol=0.02)
    assert len(jlr.path(np.column_stack([X, X[:, 0] - X[:, 1]]), Y).penalties) == 30


def test_pairs_of_penalties():
    net = jlr.path(X, Y, l1=[0.01, 0.1, 0.05], l2=0.5)
    assert [(fit.l1, fit.l2) for fit in net.fits] == [(0.01, 0.5), (0.1, 0.5), (0.05, 0.5)]
    pairs = jlr.path(X, Y, l1=[0.01, 0, 0.05], l2=[0.1, 0.2, 0])
    ridges = jlr.path(X, Y, l1=0.02, l2=[1, 0.1, 0.01])
    assert (pairs.penalty, ridges.penalty) == ("l1", "l2")
    for fit in (*net.fits, *pairs.fits, *ridges.fits):
        assert_optimal(fit, X, Y, l1=fit.l1, l2=fit.l2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"l1": [1, 2], "l2": [1, 2, 3]}, "l1 has 2 values and l2 has 3"),
        ({"l1": "all"}, 'l1 must be numbers or "auto"'),
        ({"l1": "auto", "solver": "lbfgs"}, "cannot take l1"),
        ({"n_penalties": 0}, "n_penalties must be at least 1"),
        ({"penalty_factors": np.zeros(12)}, "penalty_factors are all 0"),
        ({"X": np.where(X > 3, np.nan, X)}, "X has NaN at row"),
        ({"X": np.where(X > 3, np.nan, X), "l1": [1, 0.1, 0.01]}, "X has NaN at row"),
        ({"X": np.where(X > 3, np.inf, X), "l2": [1, 0.1, 0.01]}, "X has infinity at row"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        jlr.path(**{"X": X, "y": Y} | options)


@pytest.mark.parametrize("penalty", ["l1", "l2"])
def test_a_path_on_separable_data(penalty):
    _, X, y, _ = reference("breast_cancer")
    path = jlr.path(X, y, **{penalty: "auto"})
    assert_matches_single_fits(path, X, y, 7)


@pytest.mark.parametrize("penalty", ["l1", "l2"])
def test_free_columns_are_diagnosed(penalty):
    options = {penalty: [1, 0.1, 0.01, 1e-3], "penalty_factors": [0, 0, *[1] * 11]}
    with pytest.raises(jlr.SeparationError, match="x0"):
        jlr.path(np.column_stack([Y * (X[:, 0] > 1), X]), Y, **options)
    with pytest.warns(jlr.CollinearityWarning, match="x1"):
        path = jlr.path(np.column_stack([2 * X[:, 0], X]), Y, **options)
    without = jlr.path(X, Y, **options | {"penalty_factors": [0, *[1] * 11]})
    np.testing.assert_allclose(path.params[:, 3:], without.params[:, 2:], atol=1e-6)


def test_failures_give_a_warning():
    with pytest.warns(jlr.ConvergenceWarning, match="3 of 3 fits"):
        jlr.path(X, Y, l2=[1e-3, 1, 0.03], max_iter=0)


@pytest.mark.parametrize("kind", ["plain", "imbalanced", "outlier", "rare column"])
def test_ridges_on_tall_data(kind):
    X, y = jlr.datasets.correlated(45_001, 12)
    if kind == "imbalanced":
        y = y * (np.arange(len(y)) % 20 == 0)
    if kind == "outlier":
        X[77, 2] = 1e9
    if kind == "rare column":
        X[:, 1] = np.arange(len(y)) % 4500 == 0
    penalties = np.geomspace(1e-6, 10, 11)
    path = jlr.path(X, y, l2=penalties)
    assert kind == "outlier" or get_batch_mask(path).all()
    for fit in path.fits[::5]:
        assert fit.converged
        assert Referee(X, y, fit.l2, start=fit.params).gap(fit.params) <= 1e-8


@pytest.mark.parametrize("tol", [1e-2, 1e-5, 1e-8])
def test_a_batch_certificate_bounds_the_true_gap(tol):
    X, y = jlr.datasets.correlated(45_000, 12, seed=3)
    ridges = jlr.path(X, y, n_penalties=8, tol=tol)
    lassos = jlr.path(X, y, l1=np.geomspace(1, 1e-4, 8), tol=tol)
    assert get_batch_mask(ridges).all()
    assert get_batch_mask(lassos).all()
    for fit in ridges.fits[1::2]:
        assert Referee(X, y, fit.l2, start=fit.params).gap(fit.params) - 1e-14 <= fit.gap <= tol
    for fit in lassos.fits[1::3]:
        referee = GeneralReferee(X, y, l1=fit.l1, start=fit.params)
        assert referee.gap(fit.params) - 1e-14 <= fit.gap <= tol


@pytest.mark.parametrize(
    ("container", "options"),
    [
        (np.asarray, {}),
        (np.float32, {"l2": 0.01}),
        (sparse.csr_array, {"standardize": True}),
        (np.asfortranarray, {"weights": np.arange(120) % 3, "offset": np.cos(np.arange(120))}),
        (np.asarray, {"penalty_factors": np.arange(1500) % 700, "intercept": False}),
    ],
)
def test_wide_lassos(container, options):
    X, y = jlr.datasets.independent(120, 1500)
    X = container(X * (abs(X) > 1))
    top = jlr.path(X, y, l1="auto", n_penalties=1, **options).penalties[0]
    path = jlr.path(X, y, l1=np.geomspace(top, top / 50, 25), **options)
    assert path.fits[-1].plan.working_set
    assert get_batch_mask(path)[1:].all()
    assert_matches_single_fits(path, X, y, 8, **{k: v for k, v in options.items() if k != "l2"})


def test_a_column_that_screening_excludes_is_still_found(monkeypatch):
    monkeypatch.setattr(thresholds, "MIN_CANDIDATES", 3)
    X, y = jlr.datasets.independent(120, 1500)
    path = jlr.path(X, y, l1=np.geomspace(0.2, 0.02, 12))
    assert get_batch_mask(path).any()
    assert_matches_single_fits(path, X, y)


def test_lassos_on_highly_correlated_columns():
    X, y = jlr.datasets.correlated(200, 40, correlation=0.99)
    X /= X.std(0)
    path = jlr.path(X, y, l1="auto", n_penalties=10)
    assert get_batch_mask(path).mean() > 0.7
    assert_matches_single_fits(path, X, y, 3)


@pytest.mark.parametrize("seed", range(4))
def test_a_coarse_grid_converges_on_heavy_tails(seed):
    rng = np.random.default_rng(seed)
    X = (rng.normal(size=(34, 14)) + 5 * rng.normal(size=(34, 1))) ** 3
    y = X[:, :5].sum(1) / X.std() + rng.logistic(size=34) > 0
    path = jlr.path(X, y, l1="auto", n_penalties=6)
    assert_matches_single_fits(path, X, y)
    assert max(fit.n_iter for fit in path.fits) < 40


def test_lassos_on_duplicate_columns():
    repeated = np.column_stack([X, X[:, 10:]])
    path, plain = (jlr.path(each, Y, l1=np.geomspace(0.2, 1e-3, 10)) for each in (repeated, X))
    assert get_batch_mask(path).all()
    np.testing.assert_allclose([f.cost for f in path.fits], [f.cost for f in plain.fits], rtol=1e-8)


def test_lassos_on_a_column_for_every_level():
    rng = np.random.default_rng(0)
    X = np.hstack([np.eye(size)[rng.integers(size, size=20_000)] for size in (2, 2, 4, 6, 20)])
    y = X @ rng.normal(size=34) + rng.logistic(size=20_000) > 0
    path = jlr.path(X, y, l1="auto", n_penalties=12)
    assert path.fits[0].plan.float32_hessians
    assert get_batch_mask(path).all()
    # The coefficients are not unique.
    for fit in path.fits[::-4]:
        assert -2e-12 <= fit.cost / jlr.fit(X, y, l1=fit.l1, tol=1e-12).cost - 1 <= fit.gap + 1e-14


@pytest.mark.parametrize("penalty", ["l1", "l2"])
@pytest.mark.parametrize("n_levels", [100, 900])
def test_categories_stay_codes(n_levels, penalty, monkeypatch):
    rng = np.random.default_rng(0)
    codes, x = rng.permutation(4000) % n_levels, rng.normal(size=4000)
    y = x + rng.normal(size=n_levels)[codes] + rng.logistic(size=4000) > 0
    table = pd.DataFrame({"x": x, "c": pd.Categorical(codes)})
    path = jlr.path(table, y, **{penalty: "auto"}, n_penalties=8)
    assert not path.fits[0].plan.properties.is_dense
    assert_matches_single_fits(path, table, y, 4)


@pytest.mark.parametrize("penalty", ["l1", "l2"])
def test_paths_of_classes_and_of_streams(penalty):
    X, y = jlr.datasets.correlated(300, 4, n_classes=3)
    options = {penalty: "auto", "n_penalties": 8}
    classes, streamed = jlr.path(X, y, **options), jlr.path(in_batches(X, y == 1), **options)
    assert get_batch_mask(classes).all()
    assert streamed.fits[0].plan.placement == "stream"
    assert_matches_single_fits(classes, X, y, 3)
    assert_matches_single_fits(streamed, X, y == 1, 3)


def test_a_formula_with_missing_values_and_its_table():
    table = pd.DataFrame({"y": Y, "a": X[:, 2], "b": X[:, 10], "w": 1.5 + Y})
    table.loc[3, "a"] = np.nan
    options = {"weights": "w", "missing": "drop"}
    path = jlr.path("y ~ a * b", table, l2=[1, 0.1, 0.01], **options)
    assert_matches_single_fits(path, "y ~ a * b", table, **options)
    frame = path.to_frame()
    assert list(frame) == ["l2", "term", "estimate"]
    assert frame.set_index(["l2", "term"]).estimate[0.1, "a:b"] == path.fits[1].params[3]
    assert "<table" in path._repr_html_()


def test_the_table_of_more_classes():
    path = jlr.path(X[:, :2], np.array(["a", "b", "c"])[np.arange(150) % 3], l2=[1, 0.1])
    estimates = path.to_frame().set_index(["l2", "class", "term"]).estimate
    assert estimates[0.1, "c", "x0"] == path.params[1, 2, 1]


def test_a_new_shape_compiles_nothing(compilations):
    jlr.path(X, Y)
    compilations.clear()
    for seed, shape in enumerate([(501, 3), (1200, 30), (60, 250)]):
        data = jlr.datasets.independent(*shape, seed)
        jlr.path(*data, l1="auto", n_penalties=8)
        jlr.tune(*data, n_penalties=6, folds=2)
    assert not compilations


def test_a_lasso_of_classes_with_more_columns_than_rows_goes_one_fit_at_a_time():
    X, y = jlr.datasets.correlated(60, 210, n_classes=4)
    path = jlr.path(X, y, l1=[0.3, 0.1, 0.03])
    assert path.converged.all()
    assert not any(fit.plan.is_batch for fit in path.fits)
