import pickle
from dataclasses import replace

import numpy as np
import pytest

import jaxlogreg as jlr
from tests.support import table_t


@pytest.fixture(scope="module")
def fit():
    return jlr.fit(*table_t())


def test_values_are_plain(fit):
    assert fit.params.dtype == np.float64
    assert [type(v) for v in (fit.intercept, fit.cost, fit.converged, fit.n_iter)] == [
        float,
        float,
        bool,
        int,
    ]
    assert fit.cost == pytest.approx(0.5623351446, abs=1e-10)
    assert fit.names == ["(Intercept)", "x0"]
    assert "positive=1" in repr(fit)


def test_predictions(fit):
    np.testing.assert_allclose(fit.predict_proba([[0], [1]]), [[0.75, 0.25], [0.25, 0.75]])
    np.testing.assert_allclose(fit.decision_function([[0]], offset=[np.log(3)]), [0], atol=1e-8)
    assert fit.predict([[0], [1]], cutoff=0.2).tolist() == [1, 1]
    assert fit.predict(np.empty((0, 1))).shape == (0,)


def test_a_probability_at_the_cutoff_is_positive(fit):
    assert replace(fit, params=np.zeros(2)).predict([[1]]).tolist() == [1]
    at = fit.predict_proba([[0.3]])[0, 1]
    assert fit.predict([[0.3]], cutoff=at).tolist() == [1]


def test_tiny_probabilities_keep_their_digits(fit):
    far = replace(fit, params=np.array([0.0, 1.0])).predict_proba([[100], [-1000]])
    np.testing.assert_allclose(far, [[np.exp(-100), 1], [1, 0]])


def test_bad_input_to_predict(fit):
    with pytest.raises(ValueError, match="X has 2 columns, but the model was fitted on 1"):
        fit.predict([[1, 2]])
    with pytest.raises(ValueError, match="X has NaN at row 1, column 0"):
        fit.predict_proba([[1], [np.nan]])
    with pytest.raises(ValueError, match="cutoff must be at most 1"):
        fit.predict([[1]], cutoff=50)


def test_a_model_with_an_offset_asks_for_one(tmp_path):
    X, y = table_t()
    fitted = jlr.fit(X, y, offset=3)
    fitted.save(tmp_path / "model.json")
    for fit in (fitted, jlr.load(tmp_path / "model.json"), pickle.loads(pickle.dumps(fitted))):
        for method in (fit.predict, fit.predict_proba, fit.decision_function):
            with pytest.raises(ValueError, match="Pass offset=, or offset=0 for none"):
                method(X)
        with pytest.raises(ValueError, match="Pass offset="):
            jlr.evaluate(fit, X, y)
        np.testing.assert_allclose(fit.predict_proba([[0]], offset=3), [[0.75, 0.25]])
        np.testing.assert_allclose(fit.decision_function([[0]], offset=0), [-np.log(3) - 3])


@pytest.mark.parametrize("count", [10, 100_000])
def test_the_first_of_the_likeliest_classes_is_predicted(count):
    fit = jlr.fit(np.eye(4), [0, 1, 2, 3], l2=1)
    fit = replace(fit, params=np.column_stack([np.zeros(4), np.eye(4)]))
    X = np.random.default_rng(0).integers(0, 3, (count, 4)).astype(float)
    np.testing.assert_array_equal(fit.predict(X), X.argmax(axis=1))
    X[-1, 2] = np.nan
    with pytest.raises(ValueError, match=f"X has NaN at row {count - 1}, column 2"):
        fit.predict(X)


def test_a_buffer_that_is_filled_again_is_read_again(fit):
    buffer = np.zeros((1, 1), np.float32)
    assert fit.predict(buffer).tolist() == [0]
    buffer[:] = 1
    assert fit.predict(buffer).tolist() == [1]


def test_it_pickles(fit):
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(fit)).params, fit.params)
