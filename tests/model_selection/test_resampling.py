import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array

import jaxlogreg as jlr
from bench.referee import GeneralReferee, Referee
from jaxlogreg.data.base import Block
from jaxlogreg.data.memory import Table
from jaxlogreg.model_selection import resampling
from tests.support import table_t

X, Y = jlr.datasets.correlated(400, 3)


def draw_weights(X, y, count, seed=0, weights=1.0, weight_type="rows", clusters=None):
    resampler = resampling.Resampler(Table(Block(X, y == 1, weights)), weight_type, clusters)
    return np.concatenate(list(resampler.draw_weights(seed, range(count))))


@pytest.fixture
def ordinary_fits(monkeypatch):
    """A list that grows by one for each fit that is not part of a batch."""
    calls, fit_and_diagnose = [], resampling.fit_and_diagnose
    monkeypatch.setattr(
        resampling, "fit_and_diagnose", lambda *args: calls.append(1) or fit_and_diagnose(*args)
    )
    return calls


@pytest.mark.parametrize("n_rows", [400, 50_001, 270_001])
@pytest.mark.parametrize("weights_are", [None, "counts", "sampling"])
def test_each_row_is_the_fit_to_its_resample(weights_are, n_rows, ordinary_fits):
    X, y = jlr.datasets.correlated(n_rows, 3)
    weights = np.arange(n_rows) % 3.0 if weights_are else None
    options = {"l2": 1e-3, "offset": np.sin(np.arange(n_rows))}
    actual = jlr.bootstrap(X, y, 3, seed=7, weights=weights, weights_are=weights_are, **options)
    assert len(ordinary_fits) == (4 if n_rows > 2**18 else 1)
    np.testing.assert_array_equal(actual.estimate, jlr.fit(X, y, weights=weights, **options).params)
    each = draw_weights(X, y, 3, 7, weights if weights_are else 1.0, weights_are or "rows")
    expected = [jlr.fit(X, y, weights=weights, tol=1e-12, **options).params for weights in each]
    np.testing.assert_allclose(actual.params, expected, rtol=1e-5)


@pytest.mark.parametrize("tol", [1e-3, 1e-8, 1e-12])
def test_batches_meet_the_tolerance_on_small_and_lopsided_data(tol, ordinary_fits):
    X, y = jlr.datasets.rare_events(150, 4, rate=0.2, rarest=0.2)
    actual = jlr.bootstrap(X, y, 40, l2=1e-3, tol=tol)
    assert len(ordinary_fits) < 10
    for weights, params in zip(draw_weights(X, y, 40), actual.params, strict=True):
        assert Referee(X, y, 1e-3, weights).gap(params) <= tol


def test_batches_find_each_resamples_own_zeros(ordinary_fits):
    X, y = jlr.datasets.correlated(200, 12)
    actual = jlr.bootstrap(X, y, 12, l1=0.03)
    assert len(ordinary_fits) == 1
    assert len(np.unique(actual.params == 0, axis=0)) > 6
    for weights, params in zip(draw_weights(X, y, 12), actual.params, strict=True):
        referee = GeneralReferee(X, y, l1=0.03, weights=weights)
        assert referee.gap(params) <= 1e-8
        np.testing.assert_array_equal(params == 0, referee.optimum[0] == 0)


@pytest.mark.parametrize(
    "options",
    [
        {"l2": 0.1, "penalty_factors": [0, 1, 5]},
        {"intercept": False, "positive": 0},
        {"l2": 0.1, "standardize": True},
        {"l1": 0.02, "standardize": True},
        {"l1": 0.01, "l2": 0.01, "penalty_factors": [1, 0, 1]},
        {"firth": True},
        {"loss": lambda logit, y: jnp.exp((1 - 2 * y) * logit)},
    ],
)
def test_it_takes_the_options_of_fit(options, ordinary_fits):
    actual = jlr.bootstrap(X, Y, 3, **options)
    assert len(ordinary_fits) == 1
    for weights, params in zip(draw_weights(X, Y, 3), actual.params, strict=True):
        rows = np.repeat(np.arange(len(Y)), weights.astype(int))
        np.testing.assert_allclose(params, jlr.fit(X[rows], Y[rows], **options).params, rtol=1e-5)


def test_more_classes_keep_their_baseline():
    X, y = jlr.datasets.correlated(300, 2, n_classes=3)
    actual = jlr.bootstrap(X, y, 3, baseline=2)
    expected = [jlr.fit(X, y, weights=each, baseline=2).params for each in draw_weights(X, y, 3)]
    np.testing.assert_allclose(actual.params, expected, rtol=1e-5)
    assert not actual.params[:, 2].any()
    assert actual.to_frame()["class"].tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    assert "1: x0" in str(actual)


def test_it_agrees_with_the_models_errors_and_is_seeded(compilations):
    jlr.fit(X, Y)
    compilations.clear()
    actual = jlr.bootstrap(X, Y)
    assert not compilations
    summary = jlr.summary(jlr.fit(X, Y), X, Y)
    assert len(np.unique(actual.params[:, 0])) == 1000
    np.testing.assert_allclose(actual.std_errors, summary.std_errors, rtol=0.15)
    assert (0.4 * summary.std_errors > abs(actual.interval(0.9) - summary.conf_int(0.9)).T).all()
    np.testing.assert_array_equal(jlr.bootstrap(X, Y).params, actual.params)
    np.testing.assert_allclose(jlr.bootstrap(X, Y, 70).params, actual.params[:70], rtol=1e-6)
    assert (jlr.bootstrap(X, Y, 64, seed=1).params != actual.params[:64]).all()
    assert "x2" in str(actual)


def test_counts_resample_observations_not_rows():
    counts = {"weights": [100, 300, 300, 100], "weights_are": "counts"}
    actual = jlr.bootstrap([[0], [0], [1], [1]], [1, 0, 1, 0], **counts)
    np.testing.assert_allclose(actual.std_errors, np.sqrt([2 / 150, 4 / 150]), rtol=0.1)


def test_sampling_weights_resample_rows_whatever_their_scale():
    weights = 1000.0 * (1 + np.arange(len(Y)) % 5)
    actual = jlr.bootstrap(X, Y, weights=weights, weights_are="sampling")
    summary = jlr.summary(jlr.fit(X, Y, weights=weights, weights_are="sampling"), X, Y)
    np.testing.assert_allclose(actual.std_errors, summary.std_errors, rtol=0.15)
    fractional = jlr.bootstrap(X, Y, weights=weights / 7e5)
    np.testing.assert_allclose(fractional.params, actual.params, rtol=1e-6)
    with pytest.raises(ValueError, match=r'weights_are="counts".*weights_are="sampling"'):
        jlr.bootstrap(X, Y, weights=weights)


def test_firth_counts_each_draw_of_a_sampled_row():
    actual = jlr.bootstrap(X[:40], Y[:40], 3, firth=True, weights=np.full(40, 0.3))
    expected = jlr.bootstrap(X[:40], Y[:40], 3, firth=True)
    np.testing.assert_allclose(actual.params, expected.params, rtol=1e-5)


def test_rows_and_clusters_of_no_weight_are_not_drawn():
    weights, clusters = 1.0 * (np.arange(400) >= 100), np.arange(400) // 4
    for whole, part in ((None, None), (clusters, clusters[100:])):
        actual = jlr.bootstrap(X, Y, 5, weights=weights, clusters=whole)
        expected = jlr.bootstrap(X[100:], Y[100:], 5, clusters=part)
        np.testing.assert_allclose(actual.params, expected.params, rtol=1e-6)


def test_clusters_are_drawn_whole():
    rows = np.tile(np.arange(400), 4)
    actual = jlr.bootstrap(X[rows], Y[rows], 50, clusters=rows)
    np.testing.assert_allclose(actual.params, jlr.bootstrap(X, Y, 50).params, rtol=1e-6)
    assert "400 clusters" in str(actual)
    counts = {"weights": np.full(400, 4), "weights_are": "counts"}
    counted = jlr.bootstrap(X, Y, 50, clusters=np.arange(400), **counts)
    np.testing.assert_allclose(counted.params, actual.params, rtol=1e-6)


@pytest.mark.parametrize(
    ("clusters", "message"),
    [
        (np.zeros(400), "at least two"),
        (np.arange(399), "399"),
        (["a", "b"] * 199 + ["a", np.nan], "row 399"),
    ],
)
def test_bad_clusters_are_refused(clusters, message):
    with pytest.raises(ValueError, match=message):
        jlr.bootstrap(X, Y, clusters=clusters)


def test_a_table_names_its_columns_and_drops_its_holes():
    rows = np.arange(400)
    table = pd.DataFrame({"<a>": X[:, 0], "g": np.array(list("pqr"))[rows % 3], "y": Y})
    table = table.assign(w=0.5 + rows % 2, school=rows // 5)
    table.loc[7, "<a>"], kept = np.nan, rows != 7
    dummies = np.column_stack([X[:, 0], rows % 3 == 1, rows % 3 == 2])[kept]
    vectors = {"weights": table.w.to_numpy()[kept], "clusters": rows[kept] // 5}
    expected = jlr.bootstrap(dummies, Y[kept], 20, **vectors)
    for given in ((table, "y"), ("y ~ `<a>` + g", table), ("y ~ .", table)):
        actual = jlr.bootstrap(*given, 20, weights="w", clusters="school", missing="drop")
        np.testing.assert_allclose(actual.params, expected.params, rtol=1e-6)
    assert "missing values: 1" in str(actual)
    assert "&lt;a&gt;" in actual._repr_html_()
    frame = actual.to_frame()
    assert list(frame) == ["term", "estimate", "std_error", "conf_low", "conf_high"]
    np.testing.assert_array_equal(frame[["conf_low", "conf_high"]], actual.interval())
    with pytest.raises(ValueError, match='missing="drop"'):
        jlr.bootstrap(table, "y", 20)


def test_categories_and_sparse_columns_are_never_filled_in():
    rng = np.random.default_rng(0)
    codes, y = rng.permutation(3000) % 300, rng.integers(2, size=3000)
    dummies = csr_array((np.ones(3000), (np.arange(3000), codes)))[:, 1:]
    expected = [jlr.fit(dummies, y, l2=1e-3, weights=w).params for w in draw_weights(dummies, y, 2)]
    for given in (pd.DataFrame({"g": pd.Categorical(codes)}), dummies):
        actual = jlr.bootstrap(given, y, 2, l2=1e-3)
        np.testing.assert_allclose(actual.params, expected, atol=1e-5)


def test_x_goes_to_a_device_once(as_accelerator, monkeypatch):
    X, y = jlr.datasets.correlated(400, 7)
    expected, uploads, device_put = jlr.bootstrap(X, y, 4).params, [], jax.device_put

    def counting(tree, *args, **options):
        leaves = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, np.ndarray))
        uploads.extend(leaf for leaf in leaves if leaf.shape[:1] == X.shape[:1] and leaf.ndim == 2)
        return device_put(tree, *args, **options)

    monkeypatch.setattr(jax, "device_put", counting)
    np.testing.assert_allclose(jlr.bootstrap(X, y, 4, device="cpu").params, expected, rtol=1e-5)
    assert len(uploads) == 1


def test_resamples_with_no_answer_are_counted_and_left_out():
    X, y = (np.concatenate([values[:42], values[-1:]]) for values in table_t())
    with pytest.warns(jlr.ResamplingWarning, match=r"\d+ separated"):
        actual = jlr.bootstrap(X, y, 32)
    weights = draw_weights(X, y, 32)
    has_ones, has_zero = weights[:, 40:42].any(axis=1), weights[:, 42] > 0
    assert actual.n_separated == np.sum(has_ones != has_zero) > 0
    np.testing.assert_array_equal(actual.outcomes == "collinear", ~has_ones & ~has_zero)
    np.testing.assert_array_equal(np.isnan(actual.params[:, 1]), ~(has_ones & has_zero))
    assert abs(actual.interval()).max() < 5
    assert "separated" in str(actual)


def test_a_resample_that_misses_a_class_has_no_answer_even_with_a_penalty():
    y = np.arange(30) == 0
    with pytest.warns(jlr.ResamplingWarning):
        actual = jlr.bootstrap(X[:30], y, 32, l2=1)
    np.testing.assert_array_equal(
        actual.outcomes == "separated", draw_weights(X[:30], y, 32)[:, 0] == 0
    )
    np.testing.assert_array_equal(actual.converged, actual.outcomes != "separated")


def test_a_column_that_is_dropped_from_the_whole_stays_at_zero():
    with pytest.warns(jlr.CollinearityWarning):
        actual = jlr.bootstrap(np.column_stack([X, X[:, 0] + X[:, 1]]), Y, 5)
    np.testing.assert_allclose(actual.params[:, :4], jlr.bootstrap(X, Y, 5).params, rtol=1e-6)
    assert not actual.params[:, 4].any()


def test_separated_data_needs_a_way_on():
    X, y = (values[:45] for values in table_t())
    with pytest.raises(jlr.SeparationError):
        jlr.bootstrap(X, y, 10)
    assert jlr.bootstrap(X, y, 10, l2=0.01).converged.all()
    actual = jlr.bootstrap(X, y, 10, firth=True)
    np.testing.assert_allclose(actual.estimate, [-1.066351, 3.464247], atol=1e-5)
