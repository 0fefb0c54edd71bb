"""Files in format 3, which must never change, load as the models that wrote them."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jaxlogreg as jlr

ROWS = np.arange(48)
X = np.column_stack([np.sin(ROWS), ROWS % 5 / 4, np.cos(3 * ROWS)])
LATENT = X[:, 0] - X[:, 1] + 2 * np.sin(ROWS**2)
Y, GRADES = (LATENT > 0).astype(int), np.digitize(LATENT, [-1, 0.5])
TABLE = pd.DataFrame({"y": Y, "x": X[:, 0], "z": X[:, 2], "g": ["a", "b", "c"] * 16})
NEW_TABLE = TABLE.assign(g=["a", "b", "new"] * 16)
CASES = {
    "formula": (("y ~ ns(x, df=2) + g", TABLE), {"unseen": "baseline"}, (NEW_TABLE,), {}),
    "bounds": ((X, Y), {"lower_bounds": 0, "class_weight": "balanced"}, (X,), {}),
    "groups": ((X, GRADES), {"l1": 0.04, "l1_groups": "classes", "label_smoothing": 0.1}, (X,), {}),
    "ordinal": ((X, GRADES), {"family": "ordinal"}, (X,), {}),
    "conditional": (
        (X, Y),
        {"family": "conditional", "groups": ROWS // 6},
        (X,),
        {"groups": ROWS // 6},
    ),
    "multilabel": ((X, np.column_stack([Y, GRADES == 1])), {"family": "multilabel"}, (X,), {}),
}


@pytest.mark.parametrize("name", CASES)
def test_a_version_3_file_loads(name):
    data, options, rows, prediction_options = CASES[name]
    loaded = jlr.load(Path(__file__).parent / "models" / f"version-3-{name}.json")
    expected = jlr.fit(*data, **options)
    assert (type(loaded), loaded.names, loaded.converged) == (type(expected), expected.names, True)
    assert (loaded.family, loaded.is_penalised) == (expected.family, expected.is_penalised)
    np.testing.assert_allclose(loaded.params, expected.params, atol=1e-5)
    probabilities = (fit.predict_proba(*rows, **prediction_options) for fit in (loaded, expected))
    np.testing.assert_allclose(*probabilities, atol=1e-5)
