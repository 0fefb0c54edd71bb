import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxlogreg as jlr
from tests.support import SOLVERS, T_PARAMS, table_t

X, Y = table_t()


def replace_entry(values, index, value, dtype=float):
    values = np.array(values, dtype)
    values[index] = value
    return values


INVALID_ARGUMENTS = [
    ({"X": replace_entry(X, (7, 0), np.nan)}, "X has NaN at row 7, column 0"),
    ({"X": replace_entry(X, (79, 0), -np.inf)}, "X has infinity at row 79, column 0"),
    ({"X": replace_entry(X, (7, 0), np.nan), "weights": np.arange(80) != 7}, "X has NaN at row 7"),
    (
        {"X": replace_entry(X, (3, 0), "n/a", object)},
        "X must hold numbers.*'n/a' at row 3, column 0",
    ),
    ({"X": replace_entry(X, (3, 0), None, object)}, "X has NaN at row 3, column 0"),
    ({"X": np.ma.masked_equal(X, 1)}, "X has a masked value at row 40, column 0"),
    ({"X": X[:, 0]}, r"X must have shape \(rows, columns\).*reshape"),
    ({"X": X[:0], "y": Y[:0]}, "X has no rows"),
    ({"X": X.astype(complex)}, "X must hold real numbers"),
    ({"X": [[1, 2], [3]]}, "X is not a rectangular array"),
    ({"y": None}, "y must be an array"),
    ({"y": Y[1:]}, "y must have one value for each of the 80 rows"),
    ({"y": replace_entry(Y, 0, np.nan)}, "y has NaN at row 0"),
    ({"y": replace_entry(Y, 50, np.nan)}, "y has NaN at row 50"),
    ({"y": np.where(Y, np.inf, 0)}, "y has infinity at row 0"),
    ({"y": np.full(80, np.nan)}, "y has NaN at row 0"),
    ({"y": replace_entry(Y.astype(str), 4, None, object)}, "y has a missing value at row 4"),
    ({"y": ["a"] * 79 + [np.nan]}, "y has a missing value at row 79"),
    ({"y": pd.array([True] * 79 + [None])}, "y has a missing value at row 79"),
    ({"y": np.ones(80)}, "y has one class only"),
    ({"weights": Y}, "y has one class only among the rows whose weights"),
    ({"y": np.linspace(0, 5, 80)}, "y looks like a continuous measurement"),
    ({"positive": "yes"}, r"positive='yes' is not one of the classes of y, \[0, 1\]"),
    ({"weights": replace_entry(np.ones(80), 9, -1)}, "weights must not be negative, but row 9"),
    ({"weights": replace_entry(np.ones(80), 9, np.inf)}, "weights has infinity at row 9"),
    ({"weights": np.zeros(80)}, "weights must have a positive, finite sum"),
    ({"weights": np.ones(3)}, "weights must have one value for each"),
    ({"offset": replace_entry(np.ones(80), 2, np.nan)}, "offset has NaN at row 2"),
    ({"X": pd.Series(X[:, 0])}, "X is a series"),
    ({"y": [1, "a"] * 40}, "y mixes labels of different types"),
    ({"baseline": 2}, "baseline=2 is not one of the classes"),
    ({"y": np.arange(80) % 3, "offset": 1}, "offset is for two classes"),
    ({"l2": -1}, "l2 must be finite and not negative"),
    ({"l2": np.nan}, "l2 must be finite"),
    ({"l2": "1"}, "l2 must be a number"),
    ({"tol": 0}, "tol must be finite and positive"),
    ({"max_iter": -1}, "max_iter must be at least 0"),
    ({"max_iter": 2.5}, "max_iter must be a whole number"),
    ({"intercept": "no"}, "intercept must be True or False"),
    ({"init": [0.0]}, "init must have 2 values"),
    ({"init": [0.0, np.nan]}, "init has NaN"),
    ({"init": [1.0, 0.0], "intercept": False}, r"init\[0\] is the intercept"),
    ({"solver": "sage"}, "solver='sage' is unknown.*'newton-cg'"),
    ({"solver": jlr.solvers.Newton}, r"pass Newton\(\)"),
    ({"solver": 3}, "solver must be a name"),
    ({"device": "cuda:7"}, 'device must be "cpu", "gpu", a JAX device'),
]


@pytest.mark.parametrize(
    ("change", "message"), INVALID_ARGUMENTS, ids=[message for _, message in INVALID_ARGUMENTS]
)
def test_bad_input_is_named(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jlr.fit(**{"X": X, "y": Y} | change)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_nonfinite_entry_in_large_data(solver, value):
    X, y = jlr.datasets.correlated(140_001, 6)
    X[89_998, 4] = value
    with pytest.raises(ValueError, match=r"X has .* at row 89998, column 4"):
        jlr.fit(X, y, solver=solver)


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="there is a GPU")
def test_a_missing_device():
    with pytest.raises(ValueError, match="finds no GPU"):
        jlr.fit(X, Y, device="gpu")


@pytest.mark.parametrize("device", ["cpu", jax.devices()[0]], ids=["name", "object"])
def test_a_device_by_name_or_object(device):
    np.testing.assert_allclose(jlr.fit(X, Y, device=device).params, T_PARAMS)


@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        jnp.asarray,
        pd.DataFrame,
        lambda a: a.astype(bool),
        lambda a: a.astype(">f4"),
    ],
)
def test_any_array_like(convert):
    np.testing.assert_allclose(jlr.fit(convert(X), convert(Y)).params, T_PARAMS)


def test_no_columns():
    fit = jlr.fit(np.empty((40, 0)), Y[:40])
    np.testing.assert_allclose(fit.params, T_PARAMS[:1])


@pytest.mark.parametrize("labels", [(1, 2), (-1, 1), (False, True), ("no", "yes"), (0.0, 2.5)])
def test_labels_keep_their_values_and_dtype(labels):
    y = np.array(labels)[Y]
    fit = jlr.fit(X, y)
    np.testing.assert_allclose(fit.params, T_PARAMS)
    assert (fit.classes.tolist(), fit.positive) == (list(labels), labels[1])
    predicted = fit.predict([[0], [1]])
    assert (predicted.tolist(), predicted.dtype) == (list(labels), y.dtype)


def test_positive_flips_the_signs_but_not_the_predictions():
    y = np.array(["no", "yes"])[Y]
    fit = jlr.fit(X, y, positive="no")
    np.testing.assert_allclose(fit.params, -T_PARAMS)
    np.testing.assert_allclose(fit.predict_proba([[0]]), [[0.75, 0.25]])
    assert fit.predict([[0], [1]]).tolist() == ["no", "yes"]
