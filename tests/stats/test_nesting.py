"""`lr_test` accepts nested fits and refuses others, from the fingerprint that a fit keeps."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import jaxlogreg as jlr
from jaxlogreg.data.base import Block
from jaxlogreg.data.fingerprint import choose_fingerprint_rows, compute_fingerprint
from jaxlogreg.matrices.dense import Dense
from jaxlogreg.stats import lr_test
from tests.support import in_batches


def make_table(row_count):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(row_count, 3)), columns=list("abc"))
    table["g"], table["unit"] = np.arange(row_count) % 4, np.arange(row_count) // 2 % 300
    table["y"] = table.a / 4 + table.b + rng.logistic(size=row_count) > 0
    return table


@pytest.mark.parametrize("row_count", [60, 4096])
@pytest.mark.parametrize(
    ("reduced", "full", "df"),
    [
        ("a", "bs(a, df=4)", 3),
        ("I(a + b)", "a + b", 1),
        ("I(g < 2)", "C(g)", 2),
        ("1", "C(g) - 1", 3),
        ("a - 1", "a", 1),
        ("I(a + 1e7)", "scale(a) + b", 1),
        ("a", "b + c", None),
        ("a", "a + b + c - 1", None),
        ("I(g % 2)", "b + c", None),
        ("I(a + c / 1000)", "a + b", None),
        ("I(a + 1e7)", "b + c", None),
    ],
)
def test_formulas(reduced, full, df, row_count):
    table = make_table(row_count)
    fits = jlr.fit(f"y ~ {reduced}", table), jlr.fit(f"y ~ {full}", table)
    if df is None:
        with pytest.raises(ValueError, match=r"nested fits.*no linear combination"):
            lr_test(*fits)
    else:
        assert lr_test(*fits).df == df


def test_arrays_streams_and_loaded_models(tmp_path):
    table = make_table(3000)
    X, y = table[list("abc")].to_numpy(), table.y.to_numpy()
    jlr.fit(X[:, 1:], y).save(tmp_path / "model.json")
    full_fits = [
        jlr.load(tmp_path / "model.json"),
        pickle.loads(pickle.dumps(jlr.fit(X[:, 1:].astype(np.float32), y))),
        jlr.fit(sparse.csr_array(X[:, 1:]), y),
        jlr.fit(in_batches(X[:, 1:], y)),
        jlr.path(X[:, 1:], y, l2=[1, 0]).fits[1],
    ]
    for full in full_fits:
        assert lr_test(jlr.fit(X[:, 1:2] - X[:, 2:], y), full).df == 1
        with pytest.raises(ValueError, match="column x0 is no linear combination"):
            lr_test(jlr.fit(X[:, :1], y), full)


def test_designs_too_wide_to_sketch():
    table = make_table(12_000)
    fits = {
        terms: jlr.fit(f"y ~ {terms} + C(unit)", table) for terms in ("a", "b + c", "bs(a, df=4)")
    }
    assert lr_test(fits["a"], fits["bs(a, df=4)"]).df == 3
    assert lr_test(jlr.fit("y ~ a", table), fits["a"]).df == 299
    with pytest.raises(ValueError, match="column a is not among"):
        lr_test(fits["a"], fits["b + c"])


def test_offsets_and_outcomes_must_be_equal():
    table = make_table(500)
    full = jlr.fit("y ~ a + b", table, offset="c")
    assert lr_test(jlr.fit("y ~ a", table, offset=table.c), full).df == 1
    for offset in (None, table.c / 2):
        with pytest.raises(ValueError, match="same offset"):
            lr_test(jlr.fit("y ~ a", table, offset=offset), full)
    with pytest.raises(ValueError, match="y differs"):
        lr_test(jlr.fit("y ~ a", table.assign(y=np.roll(table.y, 1)), offset="c"), full)


def test_a_saved_fingerprint_is_small_and_penalised_fits_have_none(tmp_path):
    table = make_table(20_000)
    jlr.fit("y ~ a + b", table).save(tmp_path / "model.json")
    saved = json.loads((tmp_path / "model.json").read_text())["model"]["fingerprint"]
    assert len(json.dumps(saved)) < 5000
    assert jlr.fit("y ~ a + b", table, l2=0.1).training.fingerprint is None


def test_the_projection_is_that_of_saved_files():
    assert choose_fingerprint_rows(1024 * 1000)[:3].tolist() == [0, 1085, 2601]
    fingerprint = compute_fingerprint(Block(Dense(np.arange(8.0)[:, None]), np.arange(8) < 4))
    multipliers = 1 + np.array([pow(48271, 1025 + row, 2**31 - 1) for row in range(8)]) / 2**31
    expected = (multipliers * np.arange(8)).reshape(4, 2).sum(axis=1)
    np.testing.assert_allclose(fingerprint.sketch[1], expected, rtol=1e-15)
