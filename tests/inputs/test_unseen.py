"""Levels that no training row has."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import jaxlogreg as jlr
from tests.support import table_t

X, Y = table_t()
TABLE = pd.DataFrame({"site": np.where(X[:, 0], "b", "a"), "z": np.cos(np.arange(80)), "y": Y})
DECLARED = TABLE.assign(site=pd.Categorical(TABLE.site, ["a", "b", "c"]))
NEW_ROWS = pd.DataFrame({"site": ["b", "c", "a"], "z": 1.0, "y": [1, 1, 0]})


@pytest.fixture(params=["fitted", "loaded"])
def fit_model(request, tmp_path):
    def fit(*data, **options):
        (model := jlr.fit(*data, **options)).save(tmp_path / "model.json")
        return model if request.param == "fitted" else jlr.load(tmp_path / "model.json")

    return fit


@pytest.mark.parametrize(("table", "l2"), [(TABLE, 0), (TABLE, 0.1), (DECLARED, 0)])
def test_the_default_is_an_error(fit_model, table, l2):
    with pytest.raises(ValueError, match=r"column site has the level 'c'.*unseen=\"baseline\""):
        fit_model(table, "y", l2=l2).predict(NEW_ROWS)


@pytest.mark.parametrize(
    "terms", ["site + z", "site * z", "C(site, Treatment('a')) / z", "0 + site + z"]
)
def test_baseline_gives_coefficient_zero(fit_model, terms):
    fit = fit_model(f"y ~ {terms}", TABLE, unseen="baseline")
    logits = fit.decision_function(NEW_ROWS)
    assert logits[1] == pytest.approx(
        fit.intercept + dict(zip(fit.names, fit.params, strict=True)).get("z", 0)
    )
    np.testing.assert_allclose(
        logits[::2], jlr.fit(f"y ~ {terms}", TABLE).decision_function(NEW_ROWS[::2])
    )
    assert jlr.evaluate(fit, NEW_ROWS).n == 3


def test_nan_keeps_each_row_in_its_position(fit_model):
    fit = fit_model("y ~ site", TABLE, unseen="nan")
    for rows in (NEW_ROWS, jlr.Stream(lambda: [NEW_ROWS[:1], NEW_ROWS[1:2], NEW_ROWS[2:]])):
        np.testing.assert_allclose(fit.predict_proba(rows)[:, 1], [0.75, np.nan, 0.25])
        assert fit.predict(rows).tolist() == [1, None, 0]
    estimates = jlr.stats.predictions(fit, TABLE, at=NEW_ROWS).to_frame()["estimate"]
    np.testing.assert_allclose(estimates, [0.75, np.nan, 0.25])
    with pytest.raises(ValueError, match="column site has the level 'c'"):
        jlr.evaluate(fit, NEW_ROWS)
    with pytest.raises(ValueError, match=r"missing values in column site \(1\)"):
        fit.predict({"site": ["a", None]})


def test_nan_beside_dropped_rows(fit_model):
    fit = fit_model("y ~ site", TABLE, unseen="nan", missing="drop")
    rows = {"site": [None, "b", "c", None, "a", "d"], "y": [1, 1, 1, 1, 0, 1]}
    np.testing.assert_allclose(
        fit.predict_proba(rows)[:, 1], [np.nan, 0.75, np.nan, np.nan, 0.25, np.nan]
    )
    assert jlr.evaluate(fit, rows).log_loss == pytest.approx(-np.log(0.75))


@pytest.mark.parametrize(
    "data",
    [
        (DECLARED, "y"),
        (pl.from_pandas(TABLE).cast({"site": pl.Enum(["c", "a", "b"])}), "y"),
        ("y ~ C(site, levels=['a', 'b', 'c']) + z", TABLE),
        (jlr.Stream(lambda: [DECLARED[:40], DECLARED[40:]]), "y"),
    ],
)
def test_a_declared_level_has_coefficient_zero_in_a_penalised_fit(fit_model, data):
    fit = fit_model(*data, l2=0.1)
    logits = fit.decision_function(NEW_ROWS)
    assert logits[1] == logits[2] != logits[0]
    with pytest.raises(ValueError, match="has the level 'd'"):
        fit.predict(NEW_ROWS.assign(site="d"))
    with pytest.raises(ValueError, match="has the level 'c'"):
        fit_model(*data, l2=0.1, penalty_factors={"site": 0}).predict(NEW_ROWS)


def test_an_unknown_policy():
    with pytest.raises(
        ValueError, match='unseen must be "error", "baseline" or "nan", not \'zero\''
    ):
        jlr.fit(TABLE, "y", unseen="zero")


@pytest.mark.filterwarnings("ignore::jaxlogreg.TuningWarning")
def test_a_level_that_only_the_validation_rows_have():
    tuned, expected = (
        jlr.tune(TABLE, "y", validation=rows, penalties=[1, 0.1, 0.01])
        for rows in (NEW_ROWS, NEW_ROWS.replace("c", "a"))
    )
    np.testing.assert_allclose(tuned.losses, expected.losses)
    with pytest.raises(ValueError, match="has the level 'c'"):
        tuned.best.predict(NEW_ROWS)


def test_an_unpenalised_comparison_refuses_such_a_level():
    with pytest.raises(ValueError, match="In validation: column site has the level 'c'"):
        jlr.compare(TABLE, "y", ["newton"], validation=NEW_ROWS)
