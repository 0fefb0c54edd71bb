import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import jaxlogreg as jlr
from tests.stats.answers import load_analysis

NUMBERS = ["estimate", "std_error", "statistic", "p_value", "conf_low", "conf_high"]


def build_reports(n_rows, n_columns, n_classes=2, name="a"):
    X, _ = jlr.datasets.independent(n_rows, n_columns)
    table = pd.DataFrame(X).rename(columns={0: name})
    y = np.array([f"{name}{label}" for label in np.arange(n_rows) % n_classes])
    data, stats = (jlr.fit(table, y), table, y), jlr.stats
    return [
        jlr.summary(*data, cov="HC3"),
        stats.marginal_effects(*data),
        stats.margins(*data, at={name: [0, 1]}),
        stats.predictions(*data, at=table[:3]),
        stats.contrast(*data, {name: 2}),
        stats.term_tests(*data),
        jlr.evaluate(*data),
        *([stats.diagnostics(*data)] if n_classes == 2 else []),
    ]


@pytest.mark.parametrize("n_classes", [2, 3])
def test_every_report_is_a_frame_and_an_escaped_table(n_classes):
    reports = build_reports(90, 2, n_classes, name="<b>&")
    for report in reports:
        page = report._repr_html_()
        assert "<table>" in page
        assert "&lt;b&gt;&amp;" in page
        assert "<b>" not in page
        assert "<b>&" in repr(report)
        assert repr(report).isascii()
        pd.testing.assert_frame_equal(
            pickle.loads(pickle.dumps(report)).to_frame(), report.to_frame()
        )
    for report in reports[:5]:
        frame = report.to_frame(0.9)
        is_listed = np.isfinite(report.std_errors)
        expected = report.estimates, report.std_errors, report.z, report.p_values
        expected += tuple(np.moveaxis(report.conf_int(0.9), -1, 0))
        assert_allclose(frame[NUMBERS].T, [values[is_listed] for values in expected])


def test_a_variable_may_share_a_name_with_a_column_of_the_frame():
    frame = build_reports(90, 2, name="estimate")[2].to_frame()
    assert frame["estimate_"].tolist() == [0, 1]
    assert frame["estimate"].between(0.3, 0.7).all()


@pytest.mark.parametrize("n_classes", [2, 5])
def test_nothing_compiles_but_the_fits_own_kernel(n_classes, compilations):
    jlr.fit(np.arange(70)[:, None], np.arange(70) % n_classes)
    compilations.clear()
    build_reports(5000, 7, n_classes)
    assert not compilations


def test_an_analysis_of_arrays_loads_neither_scipy_nor_pandas():
    script = """
import sys, jaxlogreg as jlr
X, y = jlr.datasets.correlated(200, 3)
data = jlr.fit(X, y), X, y
print(jlr.summary(*data), jlr.evaluate(*data), jlr.stats.marginal_effects(*data))
print([name for name in ("scipy.stats", "scipy.special", "pandas") if name in sys.modules])
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    assert output.endswith("[]\n")


def test_diagnostics_match_r():
    case, table = load_analysis("titanic")
    table.index += 1000
    actual = jlr.stats.diagnostics(jlr.fit(case["formula"], table, missing="drop"), table)
    expected = pd.DataFrame(case["first_rows"], table.dropna(subset="Age").index[:8])
    pd.testing.assert_frame_equal(actual.to_frame()[:8], expected, rtol=1e-6, atol=0)
    assert actual.leverage.sum() == pytest.approx(9)
    assert actual.deviance_residual @ actual.deviance_residual == pytest.approx(case["deviance"])


def test_diagnostics_of_grouped_data():
    rng = np.random.default_rng(0)
    X, trials = rng.normal(size=(40, 2)), rng.integers(2, 20, 40)
    successes = rng.binomial(trials, 0.4)
    model = sm.GLM(np.c_[successes, trials - successes], sm.add_constant(X), sm.families.Binomial())
    reference_result, y = model.fit(tol=1e-13), successes / trials
    actual = jlr.stats.diagnostics(jlr.fit(X, y, weights=trials), X, y)
    assert_allclose(actual.leverage, reference_result.get_influence().hat_matrix_diag, rtol=1e-6)
    assert_allclose(
        actual.cooks_distance, reference_result.get_influence().cooks_distance[0], rtol=1e-6
    )
    assert_allclose(actual.deviance_residual, reference_result.resid_deviance, rtol=1e-6)
    assert_allclose(actual.pearson_residual, reference_result.resid_pearson, rtol=1e-6)


def test_variance_inflation_is_fox_and_monettes():
    _, table = load_analysis("titanic")
    fit = jlr.fit("Survived ~ Sex + C(Pclass) + Fare", table)
    cov = jlr.summary(fit, table).cov[1:, 1:]

    def det(indices):
        return np.linalg.det(cov[np.ix_(indices, indices)])

    expected = {
        name: det(indices) * det(np.setdiff1d(range(4), indices)) / det(range(4))
        for name, indices in {"Sex": [0], "Pclass": [1, 2], "Fare": [3]}.items()
    }
    assert jlr.stats.diagnostics(fit, table).vif == pytest.approx(expected)
