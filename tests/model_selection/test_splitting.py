import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxlogreg as jlr


@given(st.integers(20, 500), st.floats(0.02, 0.5), st.integers(0, 100))
def test_parts_are_disjoint_complete_and_stratified(row_count, rate, seed):
    X, y = (
        np.arange(row_count)[:, None],
        np.where(np.arange(row_count) < rate * row_count, "yes", "no"),
    )
    parts = jlr.split(X, y, validation=0.1, test=0.3, seed=seed)
    assert sorted(np.concatenate([part.indices for part in parts])) == list(range(row_count))
    assert len(parts.test.indices) == round(0.3 * row_count)
    for part in parts:
        X_part, y_part = part
        np.testing.assert_array_equal(X_part[:, 0], part.indices)
        np.testing.assert_array_equal(y_part, y[part.indices])
        assert abs(np.sum(y_part == "yes") - np.mean(y == "yes") * len(y_part)) <= 1
    assert "yes" in parts.train.y


def test_it_is_seeded():
    X, y, _ = jlr.datasets.two_bands(100)
    first, repeated, other = (
        jlr.split(X, y, seed=seed).test.indices.tolist() for seed in (1, 1, 2)
    )
    assert first == repeated != other


def test_frames_stay_frames():
    X, y, _ = jlr.datasets.two_bands(100)
    index = np.arange(100)[::-1]
    for frame, labels in [
        (pd.DataFrame(X, index), pd.Series(y, index)),
        (pl.DataFrame(X), pl.Series(y)),
    ]:
        test = jlr.split(frame, labels, validation=0).test
        assert type(test.X) is type(frame)
        np.testing.assert_array_equal(test.X, X[test.indices])
        np.testing.assert_array_equal(test.y, y[test.indices])


def test_a_name_stands_for_y():
    X, y, _ = jlr.datasets.two_bands(100)
    train = jlr.split(pl.DataFrame(X).with_columns(y=y), "y").train
    np.testing.assert_allclose(jlr.fit(*train).params, jlr.fit(*jlr.split(X, y).train).params)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"test": 20}, "test must be at most 1"),
        ({"test": 0.8}, "no rows for training"),
        ({"test": 0.001}, "is no rows"),
    ],
)
def test_bad_fractions(options, message):
    with pytest.raises(ValueError, match=message):
        jlr.split(*jlr.datasets.independent(100, 2), **options)


@given(st.integers(3, 60), st.integers(0, 100), st.sampled_from([0, 0.2]))
def test_a_group_stays_in_one_part(group_count, seed, validation):
    rng = np.random.default_rng(seed)
    groups = rng.permutation(np.repeat(np.arange(group_count), rng.integers(2, 9, group_count)))
    y = rng.integers(0, 2, len(groups))
    parts = jlr.split(groups[:, None], y, validation, 0.3, seed, groups=groups)
    assert sorted(np.concatenate([part.indices for part in parts])) == list(range(len(y)))
    assert sum(len(set(groups[part.indices])) for part in parts) == group_count
    assert [len(part.indices) > 0 for part in parts] == [True, validation > 0, True]
    assert abs(len(parts.test.indices) - 0.3 * len(y)) <= 8


def test_groups_with_a_rare_class_are_spread_over_the_parts():
    patients = np.repeat(np.arange(100), 4)
    table = {"patient": patients.astype(str), "y": (patients < 10) & (np.arange(400) % 4 == 0)}
    for library in (pd.DataFrame, pl.DataFrame):
        parts = jlr.split(library(table), "y", groups="patient")
        assert [part.X["y"].sum() for part in parts] == [6, 2, 2]


def test_bad_groups():
    X, y = jlr.datasets.independent(100, 2)
    with pytest.raises(ValueError, match="groups has 2 distinct values, too few for 3 parts"):
        jlr.split(X, y, groups=y)
    with pytest.raises(ValueError, match="groups has a missing value at row 99"):
        jlr.split(X, y, groups=["a"] * 99 + [None])


def test_every_container_of_y_gives_the_same_parts():
    X, y = np.empty((90, 0)), np.array(["c", "a", "b"] * 30)
    forms = y, list(y), pd.Series(y), pl.Series(y), pl.Series(y, dtype=pl.Categorical)
    assert len({tuple(jlr.split(X, form, test=0.21).test.indices) for form in forms}) == 1


@pytest.mark.parametrize("convert", [np.asarray, np.ndarray.tolist, pd.DataFrame, pl.DataFrame])
def test_a_matrix_y_is_stratified_by_its_largest_entries(convert):
    X, labels = np.arange(60.0)[:, None], np.arange(60) % 3
    soft_labels = 0.7 * np.eye(3)[labels] + 0.1
    parts = jlr.split(X, convert(soft_labels))
    for part, expected in zip(parts, jlr.split(X, labels), strict=True):
        np.testing.assert_array_equal(np.asarray(part.y), soft_labels[expected.indices])


def test_a_list_of_label_columns_is_kept_in_each_part():
    table = pd.DataFrame({"x": np.arange(20.0), "a": [0, 1] * 10, "b": [1, 1, 0, 0] * 5})
    train = jlr.split(table, ["a", "b"]).train
    assert train.y == ["a", "b"]
    assert train.X.shape == (12, 3)
