"""The counts that decide a GPU's speed, on small data that takes the route of large data."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxlogreg as jlr
from bench.device_counts import count_device_work, simulate_accelerator
from bench.gpu_workloads import WORKLOADS, generate_correlated, generate_embeddings
from tests.support import assert_optimal, assert_proved

TALL, WIDE, CLASSES = (WORKLOADS[name].shape for name in ("tall", "wide", "classes"))


def count_fit(full_shape, X, y, **options):
    X, y = jnp.asarray(X), jnp.asarray(y)
    with simulate_accelerator(full_shape), count_device_work() as counts:
        fit = jlr.fit(X, y, **options)
    assert fit.plan.backend == "jax"
    return fit, counts


def test_a_tall_fit_compiles_once_and_copies_nothing_that_grows():
    X, y = map(np.asarray, generate_correlated((48_024, 3, 2)))
    fit, counts = count_fit(TALL, X, y, l2=1e-4)
    assert fit.plan.sample_rows
    assert_proved(fit, X, y, l2=1e-4)
    assert counts.programs <= 4
    assert counts.synchronisations <= 4
    assert count_fit(TALL, X[::-1] + 1, 1 - y[::-1], l2=1e-3)[1].programs == 0
    assert count_fit(TALL, X[::2], y[::2], l2=1e-4)[1].host_bytes == counts.host_bytes


def test_an_unpenalised_weighted_fit_and_its_summary_copy_nothing_that_grows():
    X, y = map(np.asarray, generate_correlated((24_048, 3, 2)))
    host_bytes = []
    for stride in (1, 2):
        options = {"weights": 1.0 + np.arange(len(y))[::stride] % 3, "offset": X[::stride, 0] ** 2}
        on_device = {name: jnp.asarray(vector) for name, vector in options.items()}
        data = jnp.asarray(X[::stride]), jnp.asarray(y[::stride])
        fit, counts = count_fit(TALL, *data, weights_are="counts", **on_device)
        assert_proved(fit, X[::stride], y[::stride], **options)
        assert counts.programs <= 4
        assert counts.synchronisations <= 4
        with simulate_accelerator(), count_device_work() as summary_counts:
            assert np.isfinite(jlr.summary(fit, *data).std_errors).all()
        host_bytes.append((counts.host_bytes, summary_counts.host_bytes))
    assert host_bytes[0] == host_bytes[1]


def soften_labels(y, n_classes):
    return np.float32(0.6 * np.eye(n_classes)[y] + 0.4 / n_classes)


@pytest.mark.parametrize(
    ("n_classes", "make_y", "options"),
    [
        (2, np.asarray, {"class_weight": "balanced"}),
        (2, lambda y: soften_labels(y, 2)[:, 1], {}),
        (3, np.asarray, {"family": "ordinal"}),
        (3, lambda y: soften_labels(y, 3), {"family": "multinomial"}),
    ],
    ids=["class_weight", "proportions", "ordinal", "soft labels"],
)
def test_a_tall_fit_of_any_target_copies_nothing_that_grows(n_classes, make_y, options):
    X, y = jlr.datasets.correlated(12_000, 3, n_classes=n_classes)
    X, y = X.astype(np.float32), make_y(y.astype(np.int32))
    fit, counts = count_fit(TALL, X, y, l2=1e-4, **options)
    assert fit.converged
    assert fit.cost == pytest.approx(jlr.fit(X, y, l2=1e-4, **options).cost, rel=2e-8)
    assert counts.programs <= 4
    assert counts.synchronisations <= 4
    # The labels' histogram has 2**18 bytes, and any copy of y would add at least one a row.
    assert counts.host_bytes < 2**18 + len(y)


@pytest.mark.parametrize("options", [{}, {"class_weight": "balanced"}, {"l1": 0.02}])
def test_a_multilabel_fit_on_the_device_matches_the_host(options):
    X = jlr.datasets.independent(300, 4)[0].astype(np.float32)
    Y = X[:, :3] > np.random.default_rng(1).logistic(size=(300, 3))
    options = {"family": "multilabel", "l2": 1e-3, **options}
    fit, expected = count_fit(None, X, Y, **options)[0], jlr.fit(X, Y, **options)
    assert fit.converged
    assert fit.cost == pytest.approx(expected.cost, rel=2e-8)
    with simulate_accelerator():
        probabilities = fit.predict_proba(jnp.asarray(X))
        np.testing.assert_array_equal(fit.predict(jnp.asarray(X)), fit.predict(X))
    np.testing.assert_allclose(probabilities, expected.predict_proba(X), atol=1e-4)


def test_a_wide_fit_takes_few_passes():
    X, y = map(np.asarray, generate_correlated((10_000, 200, 2)))
    fit, counts = count_fit(WIDE, X, y, l2=1e-4)
    assert fit.plan.search_precision == "tf32"
    assert_proved(fit, X, y, l2=1e-4)
    assert counts.programs <= 4
    assert counts.passes <= 12


def make_ill_conditioned(name, X):
    X = X.astype(float)
    if name == "scales":
        X = X * np.geomspace(1e-4, 1e4, X.shape[1])
    elif name == "far from zero":
        X = X + 300
    elif name == "nearly collinear":
        X[:, 1] = X[:, 0] + 1e-4 * X[:, 1]
        X = 100 * X
    elif name == "outlier":
        X[7] *= 1e4
    return X.astype(np.float32)


@pytest.fixture(scope="module")
def embeddings():
    return tuple(map(np.asarray, generate_embeddings((8200, 12, 5))))


@pytest.mark.parametrize("options", [{}, {"weights": np.linspace(0, 2, 8200, dtype=np.float32)}])
def test_many_classes_take_few_float64_passes(embeddings, options):
    fit, counts = count_fit(CLASSES, *embeddings, l2=1e-4, **options)
    assert fit.plan.has_low_precision_passes
    assert_optimal(fit, *embeddings, l2=1e-4, **options)
    assert counts.programs <= 4
    assert counts.float64_passes <= 5


@pytest.mark.parametrize("name", ["imagenet", "sweep"])
def test_the_largest_probes_take_few_float64_passes(name):
    workload = WORKLOADS[name]
    X, y = workload.generate(workload.rehearsal_shape)
    with simulate_accelerator(workload.shape), count_device_work() as counts:
        assert np.all(workload.run(X, y).converged)
    assert counts.programs <= 4
    assert counts.float64_passes <= 5


@pytest.mark.parametrize("name", ["scales", "far from zero", "nearly collinear", "outlier"])
def test_tf32_products_reach_the_certified_gap_on_ill_conditioned_data(name, embeddings):
    X, y = make_ill_conditioned(name, embeddings[0]), embeddings[1]
    fit, counts = count_fit(CLASSES, X, y, l2=1e-4)
    assert counts.float64_passes < counts.passes
    assert_optimal(fit, X.astype(float), y, l2=1e-4)


@pytest.mark.parametrize("name", ["scales", "far from zero", "nearly collinear", "outlier"])
def test_a_tf32_preconditioner_reaches_the_certified_gap_on_ill_conditioned_data(name):
    X, y = map(np.asarray, generate_correlated((2000, 20, 2)))
    X = make_ill_conditioned(name, X)
    assert_proved(count_fit(WIDE, X, y, l2=1e-6)[0], X.astype(float), y, l2=1e-6)


@pytest.mark.filterwarnings("ignore::jaxlogreg.TuningWarning")
@pytest.mark.parametrize(("n_classes", "metric"), [(2, "log_loss"), (2, "auc"), (3, "accuracy")])
def test_folds_share_one_copy_of_x_and_one_program(n_classes, metric):
    X, y = jlr.datasets.correlated(601, 40 // n_classes**2, n_classes=n_classes)
    X, y = X.astype(np.float32), y.astype(np.int32)
    options = {"penalties": [10, 1e-2, 1e-4], "metric": metric}
    expected = jlr.tune(X, y, folds=3, **options)
    on_device = jnp.asarray(X), jnp.asarray(y)
    with simulate_accelerator():
        actual = jlr.tune(*on_device, folds=3, **options)
        with count_device_work() as counts:
            jlr.tune(*on_device, folds=3, seed=1, **options)
    np.testing.assert_allclose(actual.losses, expected.losses, rtol=1e-4)
    np.testing.assert_allclose(actual.scores, expected.scores, rtol=1e-4)
    # A rank metric fetches its validation rows, in a program for their padded count.
    assert counts.programs <= (metric == "auc")
    # One batch has every fold at every penalty, and then the best is fitted to all the rows.
    assert len(counts.runs) == 2


def test_a_wide_lasso_gathers_working_sets_of_one_shape():
    X, y = jlr.datasets.independent(200, 2100)
    on_device = jnp.asarray(X := X.astype(np.float32)), jnp.asarray(y.astype(np.int32))
    with simulate_accelerator():
        fit = jlr.fit(*on_device, l1=0.05)
        with count_device_work() as counts:
            other = jlr.fit(*on_device, l1=0.06)
        path = jlr.path(*on_device, l1=[0.07, 0.06, 0.05])
    assert "working set of columns; rows on one accelerator" in str(fit.plan)
    assert counts.programs == 0
    assert_optimal(fit, X.astype(float), y, l1=0.05)
    np.testing.assert_allclose(path.params[1:], [other.params, fit.params], atol=1e-5)
