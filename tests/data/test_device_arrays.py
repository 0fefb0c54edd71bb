"""Arrays on an accelerator stay there: in fits, statistics and predictions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlogreg as jlr
from bench.device_counts import count_device_work
from jaxlogreg.backends import dlpack
from jaxlogreg.backends.compilation import run_compiled, to_host
from jaxlogreg.data import device
from jaxlogreg.data.resident import ResidentTable
from jaxlogreg.inputs.reading import Data, read_known, read_table
from jaxlogreg.sklearn import LogisticRegression

pytestmark = pytest.mark.usefixtures("as_accelerator")


class Tensor:
    """An array of another library, which NumPy and JAX can read only through DLPack."""

    def __init__(self, array, requires_grad=False):
        self.array, self.requires_grad = array, requires_grad
        self.shape, self.dtype = array.shape, array.dtype

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __array__(self, *args, **options):
        raise TypeError("a tensor on a GPU cannot be converted to NumPy")


def make_data(n_classes=2, row_count=300):
    X, y = jlr.datasets.correlated(row_count, 4, n_classes=n_classes)
    return X.astype(np.float32), y.astype(np.int32)


def assert_same_table(actual, expected):
    assert isinstance(actual, ResidentTable)
    np.testing.assert_allclose(actual.row_stats, expected.row_stats, rtol=1e-13)
    np.testing.assert_allclose(actual.class_weights, expected.class_weights, rtol=1e-13)
    assert actual.weighted_offset_sum == pytest.approx(expected.weighted_offset_sum, rel=1e-12)
    np.testing.assert_array_equal(actual.block.y, expected.block.y, strict=True)
    for size in (31, 100):
        np.testing.assert_array_equal(*(t.sample_design(size).values for t in (actual, expected)))


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        ([False, True], {}),
        (np.float32([-1, 1]), {"positive": -1, "offset": np.sin(np.arange(300))}),
        (np.int32([3, 10, 7]), {"weights": np.arange(300) % 4 / 2, "baseline": 7}),
    ],
)
def test_labels_are_read_on_the_device_as_on_the_host(labels, options):
    X, y = make_data(len(labels))
    y = np.take(labels, y)
    table, schema = read_table(Data(jnp.asarray(X), jnp.asarray(y), **options))
    expected_table, expected_schema = read_table(Data(X, y, **options))
    assert_same_table(table, expected_table)
    np.testing.assert_array_equal(
        schema.labels.classes, expected_schema.labels.classes, strict=True
    )
    assert schema.labels[1:] == expected_schema.labels[1:]
    assert schema[1:] == expected_schema[1:]
    if "offset" not in options:
        y = np.where(y == labels[0], labels[1], y)
        expected = read_known(schema, X, y, None, None)
        assert_same_table(read_known(schema, jnp.asarray(X), jnp.asarray(y), None, None), expected)


def make_soft_labels(n_classes, sharpness):
    """Return rows that are one-hot at a `sharpness` of 1."""
    return np.float32(
        sharpness * np.eye(n_classes)[make_data(n_classes)[1]] + (1 - sharpness) / n_classes
    )


PROPORTIONS, TRIALS = np.float32(np.arange(300) % 5 / 4), 4.0 + np.arange(300) % 3


@pytest.mark.parametrize(
    ("y", "options"),
    [
        (make_data(2)[1], {"class_weight": {0: 3}, "positive": 0}),
        (make_data(3)[1], {"class_weight": "balanced", "weights": TRIALS}),
        (make_data(2)[1], {"family": "ordinal"}),
        (make_data(3)[1], {"missing": "drop"}),
        (PROPORTIONS, {"weights": TRIALS, "positive": 0, "offset": TRIALS}),
        (PROPORTIONS, {"class_weight": {1: 2}}),
        (make_soft_labels(2, 0.5), {"family": "multinomial"}),
        (make_soft_labels(4, 0.5), {"family": "multinomial", "class_weight": {1: 2}}),
        (make_soft_labels(2, 1), {"family": "multinomial", "positive": 0}),
    ],
)
def test_options_that_change_the_target_or_the_weights_apply_on_the_device(y, options):
    X = make_data()[0]
    table, schema = read_table(Data(jnp.asarray(X), jnp.asarray(y), **options))
    assert "block" not in vars(table)
    expected_table, expected_schema = read_table(Data(X, y, **options))
    assert_same_table(table, expected_table)
    np.testing.assert_array_equal(table.block.weights, expected_table.block.weights)
    np.testing.assert_equal(schema, expected_schema)
    vectors = options.get("weights"), options.get("offset")
    assert_same_table(
        read_known(schema, jnp.asarray(X), jnp.asarray(y), *vectors),
        read_known(schema, X, y, *vectors),
    )


def test_rows_with_missing_values_on_the_device_are_dropped():
    X, y = make_data()
    fit = jlr.fit(jnp.asarray(X).at[0, 1].set(np.nan), jnp.asarray(y), missing="drop")
    np.testing.assert_allclose(fit.params, jlr.fit(X[1:], y[1:]).params, rtol=1e-3)


def test_invalid_values_on_the_device_are_located():
    X, y = map(jnp.asarray, make_data())
    with pytest.raises(ValueError, match="row 5"):
        jlr.fit(X, y.astype(np.float32).at[5].set(np.nan))
    with pytest.raises(ValueError, match="row 9 has -1"):
        jlr.fit(X, y, weights=jnp.ones(300).at[9].set(-1))
    with pytest.raises(ValueError, match=r"row 2 sums to 1\.5"):
        jlr.fit(X, jnp.full((300, 2), 0.5).at[2, 0].set(1), family="multinomial")
    with pytest.raises(ValueError, match=r"row 2 sums to 0\.5"):
        jlr.fit(X, jnp.eye(2)[y].at[2].multiply(0.5), family="multinomial")
    with pytest.raises(ValueError, match=r"fractions such as 0\.25"):
        jlr.fit(X, jnp.asarray(PROPORTIONS), family="ordinal")
    with pytest.raises(ValueError, match="one class only"):
        jlr.fit(X, 0 * y)
    with pytest.raises(ValueError, match="2 at row 4, which is not one of the model's classes"):
        jlr.evaluate(jlr.fit(*make_data()), X, y.at[4].set(2))


@pytest.mark.parametrize("n_classes", [2, 3])
def test_predictions_for_a_device_array_stay_on_the_device(n_classes, monkeypatch):
    monkeypatch.setattr(device, "_ACCELERATOR_BLOCK_ENTRIES", 500)
    X, y = make_data(n_classes)
    fit, on_device = jlr.fit(X, 10 * y, positive=0 if n_classes == 2 else None), jnp.asarray(X)
    for predict in (fit.decision_function, fit.predict_proba, fit.predict):
        with count_device_work() as counts:
            actual = predict(on_device)
        assert isinstance(actual, jax.Array)
        assert counts.host_bytes == 1
        np.testing.assert_allclose(actual, predict(X), rtol=1e-7)
    text_fit = jlr.fit(X, np.take(["a", "b", "c"], y))
    np.testing.assert_array_equal(text_fit.predict(on_device), text_fit.predict(X), strict=True)
    with pytest.raises(ValueError, match="NaN at row 299, column 2"):
        fit.predict_proba(on_device.at[299, 2].set(np.nan))
    with pytest.raises(ValueError, match="X has 3 columns"):
        fit.predict_proba(on_device[:, :3])


@pytest.mark.parametrize("n_classes", [2, 3])
def test_predictions_work_under_jit_vmap_and_grad(n_classes):
    X, y = make_data(n_classes)
    fit = jlr.fit(X, y)
    expected = fit.predict_proba(X)
    np.testing.assert_allclose(jax.jit(fit.predict_proba)(X), expected, rtol=1e-5)
    batched = jax.vmap(fit.predict_proba)(X.reshape(3, 100, 4))
    np.testing.assert_allclose(batched.reshape(expected.shape), expected, rtol=1e-5)
    gradient = jax.grad(lambda X: fit.decision_function(X).sum())(X[:1])
    np.testing.assert_allclose(gradient[0], np.atleast_2d(fit.coef).sum(0), rtol=1e-5)


def test_a_traced_offset_is_added():
    X, y = make_data()
    fit, offset = jlr.fit(X, y, offset=np.zeros(300)), np.linspace(-1, 1, 300, dtype=np.float32)
    actual = jax.jit(lambda offset: fit.decision_function(X, offset=offset))(offset)
    np.testing.assert_allclose(actual, fit.decision_function(X, offset=offset), atol=1e-5)
    with pytest.raises(ValueError, match="fitted with an offset"):
        jax.jit(fit.predict_proba)(X)


def test_a_tensor_on_the_host_is_not_copied():
    X, y = make_data()
    assert np.shares_memory(read_table(Data(Tensor(X), Tensor(y)))[0].X.values, X)
    weights = np.arange(300) % 3 / 2
    fit = jlr.fit(Tensor(X), Tensor(y), weights=Tensor(weights))
    np.testing.assert_array_equal(fit.params, jlr.fit(X, y, weights=weights).params)
    np.testing.assert_array_equal(fit.predict_proba(Tensor(X)), fit.predict_proba(X))
    with pytest.raises(TypeError, match=r"X requires grad.*X\.detach\(\)"):
        jlr.fit(Tensor(X, requires_grad=True), y)


def test_a_tensor_on_a_device_is_not_copied(monkeypatch):
    monkeypatch.setattr(dlpack, "_HOST_DEVICE_TYPES", ())
    X, y = map(jnp.asarray, make_data())
    table = read_table(Data(Tensor(X), Tensor(y)))[0]
    assert isinstance(table, ResidentTable)
    assert table.X.values.unsafe_buffer_pointer() == X.unsafe_buffer_pointer()
    fit = jlr.fit(Tensor(X), Tensor(y), l2=0.1)
    assert fit.plan.placement == "device"
    np.testing.assert_allclose(fit.params, jlr.fit(*make_data(), l2=0.1).params, atol=1e-6)
    np.testing.assert_array_equal(fit.predict_proba(Tensor(X)), fit.predict_proba(X))


@pytest.mark.parametrize(("n_classes", "is_weighted"), [(2, False), (2, True), (4, True)])
def test_evaluate_on_the_device_matches_the_host(n_classes, is_weighted, monkeypatch):
    monkeypatch.setattr(device, "_ACCELERATOR_BLOCK_ENTRIES", 20_000)
    X, y = make_data(n_classes, 5000)
    # Repeated rows tie.
    X, options = np.round(2 * X / X.std(0)), {"top_k": 2} if n_classes > 2 else {"cutoff": 0.3}
    weights = np.arange(5000) % 4 / 2 if is_weighted else None
    fit, on_device = jlr.fit(X[:200], y[:200], l2=0.01), (jnp.asarray(X), jnp.asarray(y))
    with count_device_work() as counts:
        actual = jlr.evaluate(fit, *on_device, weights=weights, **options)
    # Two summaries of the labels, whose histograms have a fixed size, and the metrics.
    assert counts.host_bytes < 2 * (1 + is_weighted) * 2**18 + 4000
    for name, expected in vars(jlr.evaluate(fit, X, y, weights=weights, **options)).items():
        np.testing.assert_allclose(getattr(actual, name), expected, rtol=1e-7, err_msg=name)
    with pytest.raises(ValueError, match="NaN at row 9, column 2"):
        jlr.evaluate(fit, on_device[0].at[9, 2].set(np.nan), y, weights=weights, **options)


def test_running_out_of_device_memory_is_a_clear_error():
    with pytest.raises(MemoryError, match='device="cpu"'):
        to_host(run_compiled(lambda value: jnp.full(2**46, value), 1.0))


@pytest.mark.parametrize("is_on_device", [False, True])
def test_the_estimator_takes_tensors(is_on_device, monkeypatch):
    X, y = make_data()
    expected = LogisticRegression().fit(X, y)
    tensors = Tensor(X), Tensor(y)
    if is_on_device:
        monkeypatch.setattr(dlpack, "_HOST_DEVICE_TYPES", ())
        tensors = Tensor(jnp.asarray(X)), Tensor(jnp.asarray(y))
    model = LogisticRegression().fit(*tensors)
    assert model.n_features_in_ == 4
    np.testing.assert_allclose(model.coef_, expected.coef_, rtol=1e-5)
    for method in ("predict", "predict_proba", "predict_log_proba", "decision_function"):
        actual = getattr(model, method)(tensors[0])
        assert isinstance(actual, jax.Array) == is_on_device
        np.testing.assert_allclose(actual, getattr(model, method)(X), rtol=1e-6)
    assert model.score(*tensors) == expected.score(X, y)
