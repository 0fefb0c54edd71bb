"""Tuning: its folds, its losses and its choice."""

import numpy as np
import pandas as pd
import pytest

import jaxlogreg as jlr
from bench.device_counts import count_device_work
from jaxlogreg.inputs.reading import Data, read_table
from jaxlogreg.model_selection.folds import make_folds
from jaxlogreg.model_selection.splitting import make_stratified_order
from jaxlogreg.optimization.plan import thresholds
from tests.support import assert_proved

X, Y = jlr.datasets.independent(150, 12)
ROWS = np.arange(150)
PENALTIES = [1e-3, 1.0, 0.03]


def row_losses(fit, X, y, offset=None):
    return -np.log(fit.predict_proba(X, offset=offset)[np.arange(len(y)), y])


def pairs_of(folds):
    return [(np.setdiff1d(np.concatenate(folds), fold), fold) for fold in folds]


def by_refits(X, y, pairs, penalties, weights=None, offset=None, penalty="l2", **options):
    """Each fold's mean loss at each penalty, and the folds' weights."""
    weights = np.ones(len(y)) if weights is None else weights
    offsets = [[None if offset is None else offset[rows] for rows in pair] for pair in pairs]

    def loss(train, test, offsets, value):
        given = options | {penalty: value, "weights": weights[train], "offset": offsets[0]}
        fit = jlr.fit(X[train], y[train], **given)
        return np.average(row_losses(fit, X[test], y[test], offsets[1]), weights=weights[test])

    losses = [[loss(*p, o, v) for v in penalties] for p, o in zip(pairs, offsets, strict=True)]
    return np.array(losses), [weights[test].sum() for _, test in pairs]


def test_kfold_is_stratified_refits():
    given = {"weights": 1 + ROWS % 3, "offset": np.sin(ROWS)}
    actual = jlr.tune(X, Y, penalties=PENALTIES, folds=3, weights_are="sampling", **given)
    folds = np.array_split(make_stratified_order(Y == 1, 0), 3)
    assert all(abs(Y[fold].sum() - Y.sum() / 3) <= 1 for fold in folds)
    each, shares = by_refits(X, Y, pairs_of(folds), PENALTIES, **given)
    np.testing.assert_allclose(actual.losses, np.average(each, 0, shares), rtol=1e-6)
    assert actual.best.l2 == PENALTIES[actual.losses.argmin()]
    assert_proved(actual.best, X, Y, l2=actual.best.l2, **given)


@pytest.mark.filterwarnings("ignore::jaxlogreg.TuningWarning")
@pytest.mark.parametrize(
    ("shape", "n_classes", "options"),
    [
        ((90_000, 8), 2, {}),
        ((3000, 8), 2, {"penalty": "l1", "l2": 0.01}),
        ((200, 5), 2, {"standardize": True, "penalty_factors": [0, 1, 2, 1, 1]}),
        ((200, 5), 3, {"penalty": "l1"}),
    ],
)
def test_folds_of_ones_own(shape, n_classes, options):
    X, y = jlr.datasets.correlated(*shape, n_classes=n_classes)
    pairs, penalties = pairs_of(np.array_split(np.arange(len(y)), 3)), [1, 0.1, 0.01, 1e-3]
    actual = jlr.tune(X, y, penalties=penalties, folds=iter(pairs), **options)
    each, shares = by_refits(X, y, pairs, penalties, **options)
    np.testing.assert_allclose(actual.losses, np.average(each, 0, shares), rtol=1e-5)


def test_the_one_standard_error_rule():
    pairs, penalties = pairs_of(np.array_split(ROWS, 5)), np.geomspace(1e-3, 10, 13)
    actual = jlr.tune(X, Y, penalties=penalties, folds=pairs, rule="1se")
    each = by_refits(X, Y, pairs, penalties)[0]
    losses, errors = each.mean(0), each.std(0, ddof=1) / np.sqrt(5)
    np.testing.assert_allclose(actual.std_errors, errors, rtol=1e-5)
    least = losses.argmin()
    assert actual.best.l2 == penalties[losses <= losses[least] + errors[least]].max()
    assert penalties[least] < actual.best.l2 < 10


def test_a_validation_set():
    train, validation, _ = jlr.split(X, Y, 0.4, 0)
    actual = jlr.tune(*train, validation=validation, penalties=PENALTIES)
    each = np.array([row_losses(jlr.fit(*train, l2=l2), *validation) for l2 in PENALTIES])
    np.testing.assert_allclose(actual.losses, each.mean(1), rtol=1e-6)
    np.testing.assert_allclose(actual.std_errors, each.std(1, ddof=1) / np.sqrt(60), rtol=1e-6)
    assert str(actual).splitlines()[3].split()[:2] == ["best", "0.03"]
    assert actual.to_frame().best.tolist() == [False, False, True]
    assert "<table" in actual._repr_html_()


def test_a_formula_and_names_for_everything():
    table = pd.DataFrame(X).add_prefix("x").assign(y=Y, w=1.5 + ROWS % 2, o=X[:, 0], id=ROWS // 3)
    table.loc[7, "x2"] = np.nan
    formula, kept = "y ~ " + " + ".join(table.columns[:12]), ROWS != 7
    named = {"weights": "w", "offset": "o", "missing": "drop", "penalties": PENALTIES}
    plain = {"weights": table.w.to_numpy()[kept], "offset": X[kept, 0], "penalties": PENALTIES}
    expected = jlr.tune(X[kept], Y[kept], groups=ROWS[kept] // 3, **plain)
    for data in ((formula, table), (table, "y")):
        actual = jlr.tune(*data, groups="id", **named)
        np.testing.assert_allclose(actual.losses, expected.losses)
        assert len(actual.best.names) == 13

    # Positions are those in the table, though a row is dropped.
    actual = jlr.tune(formula, table, folds=[(ROWS < 90, ROWS >= 90)], **named)
    apart = jlr.tune(formula, table[:90], validation=table[90:], **named)
    np.testing.assert_allclose(actual.losses, apart.losses, rtol=1e-6)


def test_groups_stay_whole():
    groups = np.random.default_rng(0).integers(0, 23, 150)
    table = read_table(Data(groups[:, None], Y))[0]
    tests = []
    for fold in make_folds(table, 4, groups, False, 0):
        train, test = (set(part.block.X.values.ravel()) for part in fold.split())
        assert not train & test
        assert len(train | test) == 23
        tests += test
    assert sorted(tests) == list(range(23))


def test_groups_keep_repeated_rows_from_judging_themselves():
    X, y = jlr.datasets.independent(60, 30)
    rows = np.repeat(np.arange(60), 8)
    leaked, grouped = (jlr.tune(X[rows], y[rows], groups=groups) for groups in (None, rows))
    assert leaked.losses.min() < 0.1 < 0.5 < grouped.losses.min()


@pytest.mark.parametrize("scale", [1, 10**9])
def test_counts_are_split_across_folds(scale):
    counts, y = scale * np.array([10.0, 30, 31, 12, 0]), np.array([1, 0, 1, 0, 1])
    table = read_table(Data(np.arange(5)[:, None], y, counts))[0]
    parts = np.array(
        [[p.block.weights for p in fold.split()] for fold in make_folds(table, 5, None, True, 0)]
    )
    np.testing.assert_array_equal(parts.sum(1), np.tile(counts, (5, 1)))
    np.testing.assert_array_equal(parts[:, 1].sum(0), counts)
    assert np.ptp(parts[:, 1].sum(1)) <= max(1, scale / 100)
    assert np.ptp(parts[:, 1, 0]) > 1


def test_counts_tune_as_the_rows_that_they_stand_for():
    """Held out whole, each of these four rows is contradicted by the other three."""
    X, y, counts = [[0], [0], [1], [1]], [1, 0, 1, 0], [100, 300, 300, 100]
    actual = jlr.tune(X, y, weights=counts, weights_are="counts")
    assert actual.losses.min() == pytest.approx(0.5623, abs=0.005)
    assert actual.best.coef[0] == pytest.approx(np.log(9), rel=0.05)
    assert actual.best.weights_are == "counts"


@pytest.mark.parametrize(
    ("n_classes", "penalty", "weights"),
    [(2, "l2", None), (2, "l1", None), (3, "l2", None), (2, "l2", 0.5 + ROWS[:100] % 2)],
)
@pytest.mark.filterwarnings("ignore::jaxlogreg.TuningWarning")
def test_approximate_leave_one_out_is_near_the_exact(n_classes, penalty, weights):
    data = X[:100, 8:], np.where(ROWS % 4, Y, n_classes - 1)[:100]
    given, weights, penalties = weights, np.ones(100) if weights is None else weights, [1e-3, 0.01]

    def left_out(row, value):
        # The same penalty on the summed loss, which has one row fewer.
        rest = weights * (ROWS[:100] != row)
        fit = jlr.fit(*data, weights=rest, **{penalty: value * weights.sum() / rest.sum()})
        return row_losses(fit, *data)[row]

    exact = [[left_out(row, value) for row in range(100)] for value in penalties]
    fitted = [row_losses(jlr.fit(*data, weights=given, **{penalty: v}), *data) for v in penalties]
    exact, fitted = (np.average(losses, 1, weights) for losses in (exact, fitted))
    actual = jlr.tune(*data, penalty, "loo", penalties=penalties, weights=given)
    np.testing.assert_allclose(
        actual.losses - fitted, exact - fitted, rtol=0.08 if penalty == "l1" else 0.03
    )


def test_leave_one_out_needs_to_know_what_weights_are():
    weights, options = ROWS % 3, {"method": "loo", "n_penalties": 6}
    with pytest.raises(ValueError, match=r'Leave-one-out.*"counts".*"sampling"'):
        jlr.tune(X, Y, weights=weights, **options)
    rows = np.repeat(ROWS, weights)
    counted = jlr.tune(X, Y, weights=weights, weights_are="counts", **options)
    repeated = jlr.tune(X[rows], Y[rows], **options)
    np.testing.assert_allclose(counted.losses, repeated.losses, rtol=1e-6)
    np.testing.assert_allclose(counted.std_errors, repeated.std_errors, rtol=1e-6)
    sampled = jlr.tune(X, Y, weights=weights, weights_are="sampling", **options)
    np.testing.assert_allclose(
        sampled.losses, jlr.tune(X, Y, weights=weights / 7, **options).losses
    )
    assert sampled.losses[-1] > counted.losses[-1] + 0.03


def test_leave_one_out_on_codes_is_that_on_dummies():
    rng = np.random.default_rng(0)
    codes, x = rng.permutation(1500) % 300, rng.normal(size=1500)
    y = x + rng.normal(size=300)[codes] + rng.logistic(size=1500) > 0
    table = pd.DataFrame({"x": x, "c": pd.Categorical(codes)})
    for penalty, penalties in {"l2": [0.1, 1e-3, 1e-5], "l1": [0.1, 1e-3, 1e-4]}.items():
        coded, dummies = (
            jlr.tune(each, y, penalty, "loo", penalties=penalties)
            for each in (table, pd.get_dummies(table, drop_first=True).to_numpy(float))
        )
        assert coded.best.plan.properties.row_cost.n_diagonal
        np.testing.assert_allclose(coded.losses, dummies.losses, rtol=1e-4)


@pytest.mark.parametrize("method", ["kfold", "loo"])
def test_a_column_in_large_units_hides_no_other(method):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 3))
    y = X @ [1, 1, -1] + rng.logistic(size=2000) > 0
    actual = jlr.tune(X * [1e5, 1, 1], y, "l1", method)
    np.testing.assert_allclose(actual.best.coef * [1e5, 1, 1], [1, 1, -1], atol=0.15)
    assert actual.losses.min() == pytest.approx(jlr.tune(X, y, "l1", method).losses.min(), abs=1e-3)


@pytest.mark.parametrize("penalty", ["l1", "l2"])
def test_an_effect_in_the_difference_of_two_near_copies(penalty):
    rng = np.random.default_rng(0)
    u, v = rng.normal(size=(2, 2000))
    y = 2 * v + rng.logistic(size=2000) > 0
    actual = jlr.tune(np.column_stack([u, u + 0.0003 * v]), y, penalty)
    assert actual.losses.min() == pytest.approx(0.46, abs=0.02)


def test_the_default_grid_runs_on_while_the_loss_falls():
    separable = X[:, :2] + 0.2 * np.sign(X[:, :1]), X[:, 0] > 0
    actual, first = jlr.tune(*separable, "l1"), jlr.path(*separable, l1="auto", n_penalties=20)
    assert len(actual.penalties) > len(first.penalties) == 20
    np.testing.assert_allclose(np.diff(np.log(actual.penalties)), np.log(1e-4) / 19)
    assert actual.losses[-2] - actual.losses[-1] < 2e-5 < actual.losses[18] - actual.losses[19]
    assert len(jlr.tune(X, Y, n_penalties=7).penalties) == 7


def test_a_best_value_at_the_edge_is_warned_of():
    with pytest.warns(jlr.TuningWarning, match="l2 = 1, the smallest"):
        jlr.tune(X, Y, penalties=[10, 1, 100])
    with pytest.warns(jlr.TuningWarning, match="l1 = 0.001, the largest"):
        jlr.tune(X, Y, "l1", penalties=[1e-5, 1e-3, 1e-4])
    assert jlr.tune(X, Y, penalties=[10, 0]).best.l2 == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "gcv"}, "method must be"),
        ({"penalty": "l3"}, "penalty must be"),
        ({"rule": "best"}, "rule must be"),
        ({"l2": [1, 2]}, "pass its values as penalties="),
        ({"penalties": [1, -1]}, "penalties must be finite and not negative"),
        ({"folds": 1}, "folds must be at least 2"),
        ({"folds": 151}, "more than the 150 rows"),
        ({"folds": ROWS % 5}, "pairs of"),
        ({"folds": [(ROWS[:100], ROWS[99:])]}, "row 99 in both"),
        ({"folds": [(ROWS[:100], ROWS[100:] + 1)]}, "position 150, but X has 150 rows"),
        ({"folds": [(ROWS, [])]}, "fold 0 has no rows"),
        ({"folds": [(ROWS[:9], ROWS[9:])], "groups": ROWS}, "not both"),
        ({"groups": ROWS % 3}, "more than the 3 groups"),
        ({"groups": ROWS[1:]}, "groups"),
        ({"groups": ROWS, "method": "loo"}, "for K-fold"),
        ({"validation": (X[:, :2], Y)}, "In validation: X has 2 columns"),
        ({"validation": (X, Y), "offset": ROWS}, "validation must have an offset"),
        ({"validation": (X, Y), "method": "loo"}, "not both"),
        ({"y": ROWS == 0}, "class True has too few rows for K-fold"),
        ({"X": np.where(ROWS[:, None] == 140, np.nan, X)}, "NaN at row 140"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jlr.tune(**{"X": X, "y": Y} | options)


@pytest.mark.filterwarnings("ignore::jaxlogreg.TuningWarning")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"standardize": True},
        {"weights": np.arange(240) % 3, "weights_are": "counts"},
        {"weights": np.linspace(0, 2, 240), "offset": np.linspace(-1, 1, 240)},
        {"folds": [(np.arange(100), np.arange(100, 150)), (np.arange(150), np.arange(150, 240))]},
        {"penalty_factors": [0, 1, 2, 1]},
    ],
)
def test_a_batch_of_all_folds_matches_a_path_on_each(options, monkeypatch):
    X, y = jlr.datasets.correlated(240, 4)
    options = {"penalties": [1, 1e-2, 1e-4], **options}
    with count_device_work() as counts:
        batched = jlr.tune(X, y, **options)
    assert len(counts.runs) == 2
    monkeypatch.setattr(thresholds, "MAX_FOLD_BATCH_ROWS", 0)
    np.testing.assert_allclose(batched.losses, jlr.tune(X, y, **options).losses, rtol=1e-5)
