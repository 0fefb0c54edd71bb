"""Small tables whose answers are known."""

import io
import json

import numpy as np
import pandas as pd

import jaxlogreg as jlr

X, y = jlr.datasets.independent(120, 1)
TABLE = pd.DataFrame(
    {
        "dose": X[:, 0].round(2),
        "town": ["Rome", "Oslo", "Bern"] * 40,
        "ill": np.array(["no", "yes"])[y],
    }
)
CSV_TEXT = TABLE.to_csv(index=False)
HEADER, FIRST_ROW, OTHER_ROWS = CSV_TEXT.split("\n", 2)


# At x = 0 there are 10 ones and 30 zeros, and at x = 1 the reverse.
T = pd.DataFrame({"x": np.repeat([0, 1], 40), "y": np.repeat([1, 0, 1, 0], [10, 30, 30, 10])})
T_PARAMS = [-np.log(3), np.log(9)]


def format_t(zero, one, **csv_options):
    """Return T as CSV text, with `zero` and `one` for the values of x."""
    return T.assign(x=T.x.map({0: zero, 1: one})).to_csv(index=False, **csv_options)


def parse_predictions(output):
    return pd.read_csv(io.StringIO(output), skip_blank_lines=False)


def assert_fit_of_table(output):
    expected = jlr.fit(TABLE[["dose", "town"]], TABLE.ill)
    np.testing.assert_allclose(json.loads(output)["params"], expected.params, rtol=1e-6)


def assert_fit_of_t(output, names=None):
    result = json.loads(output)
    np.testing.assert_allclose(result["params"], T_PARAMS, rtol=1e-6)
    np.testing.assert_allclose(result["std_errors"], [0.365148, 0.516398], atol=1e-6)
    assert names in (None, result["names"][1:])
