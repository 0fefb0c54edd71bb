import sys
from dataclasses import replace

import matplotlib.pyplot as plt
import numpy as np
import optax
import pandas as pd
import pytest
from matplotlib.contour import ContourSet

import jaxlogreg as jlr
from jaxlogreg.cli import main
from tests.support import chdage, table_t

X, Y, LINE = jlr.datasets.two_bands(300)


@pytest.fixture(scope="module")
def fit():
    return jlr.fit(X, Y)


@pytest.fixture(autouse=True)
def figures_render_and_close(monkeypatch):
    monkeypatch.setattr(plt, "show", lambda: pytest.fail("a plot called show"))
    yield
    for number in plt.get_fignums():
        plt.figure(number).canvas.draw()
    plt.close("all")


def get_boundary(ax):
    [contour] = [item for item in ax.collections if isinstance(item, ContourSet)]
    return contour.get_paths()[0].vertices


def get_legend_texts(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_two_bands():
    X, y, line = jlr.datasets.two_bands(20_000, slope=-2, x_range=(3, 4))
    offsets = X[:, 1] - line(X[:, 0])
    assert y[:4].tolist() == [1, 0, 1, 0]
    np.testing.assert_allclose([X[:, 0].min(), X[:, 0].max()], [3, 4], atol=0.01)
    actual = [offsets[y == 1].mean(), offsets[y == 0].mean(), offsets[y == 1].std()]
    np.testing.assert_allclose(actual, [1, -1, 0.8], atol=0.03)


def test_probability_curve_marks_the_crossing():
    X, y = chdage()
    fit = jlr.fit(X, y)
    assert "0.5 at x0 = 47.87" in get_legend_texts(jlr.plot.probability_curve(fit, X, y))
    assert "Fitted logit" in get_legend_texts(jlr.plot.decision_boundary(fit, X, y))
    assert "Boundary at x0 = 47.87" in get_legend_texts(jlr.plot.probabilities(fit, X))


def test_the_boundary_is_where_the_probability_is_the_cutoff(fit):
    existing_axes = plt.subplots()[1]
    ax = jlr.plot.decision_boundary(fit, X, Y, 0.3, true_boundary=LINE, ax=existing_axes)
    assert ax is existing_axes
    np.testing.assert_allclose(fit.predict_proba(get_boundary(ax))[:, 1], 0.3)
    assert get_legend_texts(ax) == ["y = 0", "y = 1", "Fitted boundary", "True boundary"]
    np.testing.assert_allclose(fit.predict_proba(get_boundary(jlr.plot.probabilities(fit, X))), 0.5)


def test_vertical_and_curved_boundaries(fit):
    vertical = replace(fit, params=np.array([-5.0, 1.0, 0.0]))
    np.testing.assert_allclose(get_boundary(jlr.plot.decision_boundary(vertical, X, Y))[:, 0], 5)
    circle = replace(fit, params=np.array([-4.0, 1.0, 1.0]))
    ax = jlr.plot.decision_boundary(circle, X, Y, feature_map=lambda X: (X - 4) ** 2)
    np.testing.assert_allclose(np.linalg.norm(get_boundary(ax) - 4, axis=1), 2, rtol=1e-3)


def test_many_rows_are_sampled(fit):
    X, y, _ = jlr.datasets.two_bands(100_000)
    ax = jlr.plot.decision_boundary(fit, X, y)
    assert ax.get_legend().get_title().get_text() == "4,000 of 100,000 rows"
    false_rates, true_rates = jlr.plot.roc(fit, X, y).lines[0].get_data()
    assert len(false_rates) < 5000
    assert np.trapezoid(true_rates, false_rates) == pytest.approx(
        jlr.evaluate(fit, X, y).auc, abs=1e-4
    )
    predicted, observed = jlr.plot.calibration(jlr.fit(X, y), X, y).lines[0].get_data()
    np.testing.assert_allclose(observed, predicted, atol=0.02)


def test_labels_stay_text():
    y = np.array([r"$\oops$", "_low"])[Y]
    ax = jlr.plot.decision_boundary(jlr.fit(X, y), X, y)
    assert get_legend_texts(ax)[:2] == [r"y = \$\oops\$", "y =  _low"]


@pytest.mark.parametrize("x", ["time", "passes", "iterations"])
def test_convergence(x):
    race = jlr.compare(
        X, Y, {"Newton": "newton", "large step": jlr.solvers.GradientDescent(1e3)}, l2=1
    )
    ax = jlr.plot.convergence(race, x)
    assert get_legend_texts(ax) == ["Newton", "large step (diverged)"]
    assert (ax.get_yscale(), "precondition=False" in ax.get_title()) == ("log", True)
    assert ax.lines[0].get_ydata()[-1] < 1e-8


def test_the_wrong_number_of_features(fit):
    with pytest.raises(ValueError, match="needs X with 1 column"):
        jlr.plot.probability_curve(fit, X, Y)


def test_a_missing_extra_is_named(fit, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match='"plot" extra'):
        jlr.plot.roc(fit, X, Y)


def test_the_demo(tmp_path, capsys):
    assert main(["demo", "--plot", str(tmp_path / "demo.png")]) == 0
    out, err = capsys.readouterr()
    assert (out.count("  converged"), "Accuracy" in out, err.count("\n")) == (6, True, 1)
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")
    assert main(["demo", "--plot", str(tmp_path / "absent" / "demo.png")]) == 1
    assert "does not exist" in capsys.readouterr().err


def test_more_than_two_classes():
    X, y = jlr.datasets.correlated(300, 2, correlation=0, n_classes=3)
    frame, labels = pd.DataFrame(X, columns=["width", "height"]), np.array(["a", "b", "c"])[y]
    fit = jlr.fit(frame, labels)
    ax = jlr.plot.decision_boundary(fit, frame[["height", "width"]], labels)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("width", "height")
    assert [len(points.get_offsets()) for points in ax.collections[:3]] == np.bincount(y).tolist()
    on_boundary = np.vstack([line.get_paths()[0].vertices for line in ax.collections[3:]])
    second, first = np.sort(fit.decision_function(on_boundary))[:, -2:].T
    assert abs(first - second).max() < 0.05
    proportions = jlr.plot.confusion(fit, frame, labels).images[0].get_array()
    np.testing.assert_allclose(
        np.diag(proportions), jlr.evaluate(fit, frame, labels).class_accuracy
    )


def get_band(ax):
    """Return its x, lower and upper edges."""
    [band] = [item for item in ax.collections if "Fill" in type(item).__name__]
    corners = pd.DataFrame(band.get_paths()[0].vertices).groupby(0)[1]
    return corners.min().index.to_numpy(), corners.min().to_numpy(), corners.max().to_numpy()


@pytest.fixture(scope="module")
def seeded_race():
    sweep = jlr.solvers.Sweep(lambda rate: jlr.solvers.Optax(optax.sgd(rate), 30), [3, 1e-4, 0.1])
    return jlr.compare(X, Y, {"$GD": sweep, "Newton": "newton"}, seeds=3, max_passes=6)


def test_seeds_are_a_median_in_a_band(seeded_race):
    ax = jlr.plot.convergence(seeded_race, "passes")
    assert get_legend_texts(ax)[0] == r"\$GD, 0.1"
    gaps = pd.DataFrame(seeded_race.curves()).query("value == 0.1").groupby("passes").gap
    np.testing.assert_allclose(ax.lines[0].get_data(), [range(7), gaps.median()])
    np.testing.assert_allclose(get_band(ax), [range(7), gaps.min(), gaps.max()])
    assert ax.lines[1].get_xydata()[0].tolist() == ax.lines[0].get_xydata()[0].tolist()
    assert (np.diff(get_band(jlr.plot.convergence(seeded_race, "time"))[0]) > 0).all()


def test_the_gap_against_the_step_size(seeded_race):
    ax = jlr.plot.convergence(seeded_race, "value")
    ends = pd.DataFrame(seeded_race.curves()).groupby(["value", "seed"]).gap.last()
    [line] = ax.lines
    np.testing.assert_allclose(line.get_data(), [[1e-4, 0.1, 3], ends.groupby("value").median()])
    assert ax.get_xscale() == "log"
    with pytest.raises(ValueError, match="Sweep"):
        jlr.plot.convergence(jlr.compare(X, Y, ["newton"]), "value")


def test_the_confidence_band():
    X, y = table_t()
    fit = jlr.fit(X, y)
    x, low, high = get_band(jlr.plot.probability_curve(fit, X, y, level=0.9))
    # The two groups' log-odds are independent, and each has a variance of 1/10 + 1/30.
    logit, error = np.log(3) * (2 * x - 1), np.sqrt((x**2 + (1 - x) ** 2) * 4 / 30)
    odds = np.array([low / (1 - low), high / (1 - high)])
    np.testing.assert_allclose(np.log(odds), logit + np.outer([-1, 1], 1.644854 * error), atol=1e-5)


def test_there_is_no_band_without_standard_errors():
    X, y = chdage()
    for fit, rows in ((jlr.fit(X, y, l2=0.1), slice(None)), (jlr.fit(X, y), slice(50))):
        assert not any(
            "band" in text
            for text in get_legend_texts(jlr.plot.probability_curve(fit, X[rows], y[rows]))
        )
    with pytest.raises(ValueError, match="penal"):
        jlr.plot.probability_curve(jlr.fit(X, y, l2=0.1), X, y, band=True)


def test_a_formula_is_drawn_over_its_column():
    age, y = chdage()
    table = pd.DataFrame({"note": "", "age": np.append(age, np.nan), "chd": np.append(y, 1)})
    fit = jlr.fit("chd ~ np.log(age) + I(age**2)", table, missing="drop")
    ax = jlr.plot.probability_curve(fit, table)
    x, curve = ax.lines[0].get_data()
    assert (ax.get_xlabel(), x[0], x[-1]) == ("age", 20, 69)
    np.testing.assert_allclose(curve, fit.predict_proba(pd.DataFrame({"age": x}))[:, 1])
    _, low, high = get_band(ax)
    assert ((low < curve) & (curve < high)).all()
    assert (
        f"AUC {jlr.evaluate(fit, table).auc:.3f}" in get_legend_texts(jlr.plot.roc(fit, table))[0]
    )


def test_a_fit_with_an_offset_is_drawn_at_its_mean():
    X, y = table_t()
    offset = 3 + np.tile([-0.5, 0.5], 40)
    fit = jlr.fit(X, y, offset=offset)
    with pytest.raises(ValueError, match="offset="):
        jlr.plot.probability_curve(fit, X, y)
    ax = jlr.plot.probability_curve(fit, X, y, offset=offset)
    x, curve = ax.lines[0].get_data()
    np.testing.assert_allclose(curve, fit.predict_proba(x[:, None], offset=3)[:, 1])
    assert {"Fitted probability at offset 3", "95% confidence band"} <= set(get_legend_texts(ax))
    colours = jlr.plot.probabilities(fit, X, offset=offset).collections[0].get_array()
    np.testing.assert_allclose(colours, fit.predict_proba(X, offset=offset)[:, 1])


def test_forest():
    X, y = table_t()
    frame = pd.DataFrame({"$x": X[:, 0]})
    ax = jlr.plot.forest(jlr.summary(jlr.fit(frame, y), frame, y))
    assert (ax.get_xscale(), [t.get_text() for t in ax.get_yticklabels()]) == ("log", [r"\$x"])
    np.testing.assert_allclose(ax.lines[0].get_xdata(), 9)
    [ends] = ax.collections[0].get_segments()
    np.testing.assert_allclose(ends[:, 0], 9 * np.exp([-1.012121, 1.012121]), rtol=1e-5)
    assert not jlr.plot.forest(jlr.summary(jlr.fit(X, y, l2=0.1), X, y)).collections


def test_a_forest_of_more_classes():
    X, y = jlr.datasets.correlated(300, 2, correlation=0, n_classes=3)
    fit = jlr.fit(X, y)
    ax = jlr.plot.forest(jlr.summary(fit, X, y))
    assert get_legend_texts(ax) == ["1", "2"]
    np.testing.assert_allclose([line.get_xdata() for line in ax.lines[:2]], np.exp(fit.coef[1:]))


def test_the_path():
    path = jlr.path(X, Y, l2=[1.0, 0.01, 0.1])
    np.testing.assert_allclose(jlr.plot.path(path).lines[0].get_ydata(), path.params[[1, 2, 0], 2])


def test_plots_compile_nothing_for_a_shape(compilations):
    for count in (100, 90):
        X, y = (values[:count] for values in chdage())
        fit = jlr.fit(X, y)
        compilations.clear()
        for plot in (jlr.plot.probability_curve, jlr.plot.roc, jlr.plot.calibration):
            plot(fit, X, y)
    assert not compilations


@pytest.fixture(scope="module")
def cohort():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({
        "age": rng.uniform(20, 80, 900),
        "bmi": rng.normal(27, 4, 900),
        "smoke": rng.choice(["no", "yes"], 900),
        "site": rng.choice(["north", "south"], 900),
    })  # fmt: skip
    signal = (table.age - 50) / 20 + (table.smoke == "yes") + rng.logistic(size=900)
    return table.assign(y=signal > 1, grade=np.digitize(signal, [0, 1]))


@pytest.mark.parametrize("formula", ["y ~ bs(age, df=4) + smoke + bmi", "y ~ age * bmi + smoke"])
def test_adjusted_curves_are_margins_with_bands_on_the_logit_scale(cohort, formula):
    fit, options = jlr.fit(formula, cohort), {"clusters": np.arange(900) % 30}
    ax = jlr.plot.probability_curve(fit, cohort, along="age", by="smoke", level=0.9, **options)
    assert get_legend_texts(ax) == ["no", "yes"]
    for line, smoke in zip(ax.lines, ["no", "yes"], strict=True):
        ages, curve = line.get_data()
        expected = [fit.predict_proba(cohort.assign(age=a, smoke=smoke))[:, 1] for a in ages[::13]]
        np.testing.assert_allclose(curve[::13], np.mean(expected, axis=1), rtol=1e-6)
    ax.collections[0].remove()
    margins = jlr.stats.margins(fit, cohort, at={"age": ages, "smoke": "yes"}, **options)
    p, half_widths = margins.estimates, margins.conf_int(0.9)[:, 1] - margins.estimates
    odds = p / (1 - p) * np.exp(half_widths / (p * (1 - p)))
    np.testing.assert_allclose(get_band(ax)[2], odds / (1 + odds), rtol=1e-5)


def test_adjusted_curves_by_subgroup_quartile_class_and_level(cohort):
    fit = jlr.fit("y ~ age + bmi + smoke", cohort, l2=1e-3)
    ax = jlr.plot.probability_curve(fit, cohort, along="age", by="site")
    north = cohort[cohort.site == "north"].assign(age=cohort.age.min())
    assert ax.lines[0].get_ydata()[0] == pytest.approx(fit.predict_proba(north)[:, 1].mean())
    assert (get_legend_texts(ax), len(ax.collections)) == (["north", "south"], 0)
    ax = jlr.plot.probability_curve(fit, cohort, along="smoke", by="bmi")
    assert get_legend_texts(ax)[1] == f"{cohort.bmi.median():.4g}"
    assert [label.get_text() for label in ax.get_xticklabels()] == ["no", "yes"]
    X = cohort[["age", "bmi"]].to_numpy()
    ax = jlr.plot.probability_curve(jlr.fit(X, cohort.grade), X, cohort.grade, along="x0")
    np.testing.assert_allclose(np.sum([line.get_ydata() for line in ax.lines], axis=0), 1)
    assert (get_legend_texts(ax), len(ax.collections)) == (["y = 0", "y = 1", "y = 2"], 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "takes along="),
        ({"by": "smoke"}, "by= needs along="),
        ({"along": "site"}, "'site', which is not among"),
        ({"along": "age", "by": "age"}, "pass two variables"),
        ({"along": "age", "by": "bmi"}, "up to 12 groups"),
    ],
)
def test_invalid_curve_arguments(cohort, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jlr.plot.probability_curve(jlr.fit("y ~ age + smoke", cohort), cohort, **options)


def test_a_forest_selects_relabels_and_overlays(cohort):
    crude, adjusted = (
        jlr.summary(jlr.fit(formula, cohort), cohort)
        for formula in ("y ~ smoke", "y ~ bs(age, df=4) + smoke + bmi")
    )
    models = {"Crude": crude, "Adjusted": adjusted}
    ax = jlr.plot.forest(models, terms=["bmi", "smoke"], labels={"smoke": "Smoker", "bmi": "BMI"})
    assert [label.get_text() for label in ax.get_yticklabels()] == ["BMI", "Smoker: yes"]
    assert get_legend_texts(ax) == ["Crude", "Adjusted"]
    np.testing.assert_allclose(ax.lines[0].get_xydata(), [[crude.odds_ratios[1], 0.825]])
    np.testing.assert_allclose(ax.lines[1].get_xdata(), adjusted.odds_ratios[-2:])
    assert ax.lines[1].get_ydata().round().tolist() == [1, 0]
    for options in ({"terms": ["age"]}, {"labels": {"age": "Age"}}):
        with pytest.raises(ValueError, match="'age', which is neither a coefficient nor a term"):
            jlr.plot.forest(adjusted, **options)


@pytest.mark.parametrize(
    ("formula", "by", "options"),
    [
        ("y ~ age * bmi + smoke", "smoke", {}),
        ("rare ~ bs(age, df=4) * bmi", "site", {"weights": "weight"}),
        ("grade ~ age * smoke + bmi", None, {"family": "ordinal"}),
        ("grade ~ age * bmi", None, {}),
        ("y ~ age + bmi", None, {}),
    ],
)
def test_adjusted_curves_of_many_rows_are_within_a_pixel_of_margins(formula, by, options):
    rng, row_count = np.random.default_rng(1), 70_000
    table = pd.DataFrame({
        "age": np.sort(rng.uniform(20, 80, row_count)),
        "bmi": rng.lognormal(0, 0.6, row_count),
        "smoke": np.tile(["no", "yes"], row_count // 2),
        "site": rng.choice(["north", "south"], row_count, p=[0.97, 0.03]),
        "weight": rng.gamma(1, size=row_count) * (rng.random(row_count) > 0.1),
    })  # fmt: skip
    signal = (table.age - 50) / 40 * table.bmi + rng.logistic(size=row_count)
    table = table.assign(y=signal > 1, rare=signal > 5, grade=np.digitize(signal, [0, 1]))
    fit = jlr.fit(formula, table, **options)
    ax = jlr.plot.probability_curve(fit, table, along="age", by=by)
    ages, curve = (values[::13] for values in ax.lines[-1].get_data())
    at = {"age": ages} | ({"smoke": "yes"} if by == "smoke" else {})
    margins = jlr.stats.margins(fit, table, at=at, by="site" if by == "site" else None)
    expected = margins.to_frame().tail(len(ages) * (1 + (by == "site")))
    expected = expected.query("site == 'south'") if by == "site" else expected
    np.testing.assert_allclose(curve, expected.estimate, atol=5e-4 * ax.get_ylim()[1])
    for band in ax.collections[:-1]:
        band.remove()
    _, low, high = get_band(ax)
    widths = np.log(high / (1 - high) * (1 - low) / low)[::13]
    std_errors = widths / (2 * 1.959964) * curve * (1 - curve)
    np.testing.assert_allclose(std_errors, expected.std_error, rtol=0.02)


@pytest.mark.parametrize("feature_map", [None, np.negative])
def test_soft_labels_are_drawn_as_their_largest_class(feature_map):
    X, y = jlr.datasets.correlated(300, 2, correlation=0, n_classes=3)
    soft_labels = 0.7 * np.eye(3)[y] + 0.1
    fit = jlr.fit(X, soft_labels, family="multinomial")
    ax = jlr.plot.decision_boundary(fit, X, soft_labels, feature_map=feature_map)
    assert get_legend_texts(ax)[0] == "y is mostly 0"
    np.testing.assert_array_equal(ax.collections[2].get_offsets(), X[y == 2])
    pairs = np.column_stack([1 - soft_labels[:, 0], soft_labels[:, 0]])
    fit = jlr.fit(X, pairs, family="multinomial")
    ax = jlr.plot.decision_boundary(fit, X, pairs, feature_map=feature_map)
    np.testing.assert_allclose(ax.collections[0].get_array(), soft_labels[:, 0])


def test_confusion_takes_an_offset(cohort):
    X, offset = cohort[["bmi"]], cohort.age.to_numpy() / 20
    fit = jlr.fit(X, cohort.grade, family="ordinal", offset=offset)
    proportions = jlr.plot.confusion(fit, X, cohort.grade, offset=offset).images[0].get_array()
    expected = jlr.evaluate(fit, X, cohort.grade, offset=offset).class_accuracy
    np.testing.assert_allclose(np.diag(proportions), expected)


def test_calibration_refuses_a_conditional_fit():
    fit = jlr.fit(X, Y, family="conditional", groups=np.arange(300) // 10)
    with pytest.raises(ValueError, match="groups' intercepts"):
        jlr.plot.calibration(fit, X, Y)
