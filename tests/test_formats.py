"""The keys of saved models and of `--json`, which users' programs read."""

import json

import numpy as np
import pandas as pd

import jaxlogreg as jlr
from jaxlogreg.cli import main

X, y = jlr.datasets.independent(90, 2)
TABLE = pd.DataFrame({"x": X[:, 0], "g": ["a", "b", "c"] * 30, "y": y})


def split_keys(text):
    return set(text.split())


def test_keys_of_a_saved_model(tmp_path):
    jlr.fit("y ~ x * g", TABLE).save(tmp_path / "model.json")
    saved = json.loads((tmp_path / "model.json").read_text())
    model = saved["model"]
    assert set(saved) == split_keys("format version sha256 model")
    assert set(model) >= split_keys(
        "params classes class_dtype positive_index baseline_index columns formula aliased_columns "
        "named drops_missing needs_offset zero_based l2 l1 standardize penalty_factors "
        "has_intercept firth weights_are status cost least_cost gap tol n_iter n_passes plan tally"
    )
    assert set(model["tally"]) >= split_keys(
        "n_rows n_counted n_events total_weight n_weighted n_fractional_weights n_proportions "
        "n_offsets weight_checksum n_dropped dropped_checksum"
    )
    assert set(model["columns"][0]) >= split_keys("name levels")
    assert set(model["formula"]) >= split_keys("text response variables terms")
    assert set(model["formula"]["variables"][0]) >= split_keys("source columns states suffixes")
    assert set(model["formula"]["terms"][0]) == split_keys("variables whole")


def run_json(capsys, tmp_path, command, *options):
    TABLE.to_csv(tmp_path / "table.csv", index=False)
    assert main([command, str(tmp_path / "table.csv"), "--target", "y", "--json", *options]) == 0
    return json.loads(capsys.readouterr().out)


def test_keys_of_fit_json(capsys, tmp_path):
    printed = run_json(capsys, tmp_path, "fit")
    assert set(printed) >= split_keys(
        "names params classes positive aliased cost converged n_iter status n loglik deviance "
        "null_deviance aic bic pseudo_r2 std_errors z p_values lr_p_value judged_on report"
    )
    assert set(printed["report"]) >= split_keys(
        "n positives negatives accuracy sensitivity specificity false_positives false_negatives "
        "log_loss auc brier baseline_accuracy cutoff positive"
    )
    assert np.shape(printed["params"]) == (4,)


def test_keys_of_compare_json(capsys, tmp_path):
    printed = run_json(capsys, tmp_path, "compare", "--solvers", "newton")
    assert set(printed) >= split_keys("optimum solvers notes")
    assert set(printed["solvers"][0]) >= split_keys(
        "solver converged status iterations cost gap passes seconds compile_seconds check_passes "
        "check_seconds seconds_to_0.01 seconds_to_1e-08 precondition"
    )
