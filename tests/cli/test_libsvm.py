import bz2
import gzip
import io
import json
import lzma
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from compression import zstd
from sklearn.datasets import dump_svmlight_file, load_svmlight_file

import jaxlogreg as jlr
from jaxlogreg.cli.readers import libsvm
from tests.cli.samples import T, assert_fit_of_t

TEXT = "".join(f"{2 * y - 1:+d}{' 1:1' * x}\n" for _, x, y in T.itertuples())


@pytest.mark.parametrize(
    ("name", "compress"),
    [
        ("t.libsvm", bytes),
        ("t.svm.gz", gzip.compress),
        ("t.SVM.bz2", bz2.compress),
        ("t.svm.zst", zstd.compress),
        ("t.xz --format libsvm", lzma.compress),
    ],
)
def test_names_and_compressions(name, compress, run_cli, tmp_path):
    (tmp_path / name.split()[0]).write_bytes(compress(TEXT.encode()))
    output = run_cli(f"fit {name} --json")
    assert_fit_of_t(output)
    assert json.loads(output)["classes"] == [-1, 1]


def test_predicting_from_fewer_or_more_columns(run_cli):
    run_cli("fit data.csv --format libsvm --save model.json", TEXT)
    for text, expected in (("0\n0\n", [0.25, 0.25]), ("0 1:1 7:3\n0 2:1\n", [0.75, 0.25])):
        output = pd.read_csv(
            io.StringIO(run_cli("predict model.json data.csv --format libsvm", text))
        )
        np.testing.assert_allclose(output.p_1, expected, rtol=1e-6)
    assert "ignored 2 values" in run_cli.stderr


def test_index_0_needs_zero_based(run_cli):
    arguments, text = "fit data.csv --format libsvm --json", TEXT.replace("1:", "0:")
    assert "--zero-based" in run_cli(arguments, text, 1)
    assert_fit_of_t(run_cli(f"{arguments} --zero-based --save model.json", text))
    # A file with no index 0 is indistinguishable from one whose indices start at 1.
    output = run_cli("predict model.json data.csv --format libsvm", "0 1:1\n")
    assert pd.read_csv(io.StringIO(output)).p_1[0] == pytest.approx(0.25)


def test_matrix_stays_sparse(run_cli):
    """As an array it would take 6 GB."""
    text = "".join(f"{index % 2} {1 + index % 2}:1 {50 * index + 3}:1\n" for index in range(4000))
    run_cli("fit data.csv --format libsvm --l2 0.01 --test 0.25 --save model.json", text)
    assert "100.00%" in run_cli.stdout
    assert jlr.load("model.json").coef.shape == (199_953,)


def test_compare(run_cli):
    result = json.loads(run_cli("compare data.csv --format libsvm --solvers newton --json", TEXT))
    assert result["optimum"] == pytest.approx(0.5623351446)


@pytest.mark.parametrize(
    "text",
    [
        TEXT.replace("\n", "\r"),
        "\ufeff" + TEXT.replace("\n", " \r\n").rstrip(),
        "# A comment\n\n" + TEXT.replace("\n", " # 2:5\n"),
        TEXT.replace(" 1:1", "\tqid:3  1:.1E1").replace("+1", "1.0"),
    ],
    ids=["cr", "bom", "comments", "qid"],
)
def test_ordinary_variants_are_read(text, run_cli):
    assert_fit_of_t(run_cli("fit data.csv --format libsvm --json", text))


def test_values_match_scikit_learn_whatever_the_chunks_and_the_order(tmp_path, monkeypatch):
    X, y = jlr.datasets.power_law(50, 300, per_row=4)
    dump_svmlight_file(X, y, path := str(tmp_path / "t.libsvm"), zero_based=False)
    expected = load_svmlight_file(path, zero_based=False)
    rows = [line.split() for line in Path(path).read_text().splitlines()]
    Path(path).write_text("".join(" ".join([row[0], *row[:0:-1]]) + "\n" for row in rows))
    monkeypatch.setattr(libsvm, "_CHUNK_LINES", 7)
    X, y = libsvm.read_libsvm(path, zero_based=False)
    np.testing.assert_array_equal(X.toarray(), expected[0].toarray(), strict=True)
    np.testing.assert_array_equal(y, expected[1])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,y\n0,1\n", "not in LIBSVM's format: line 1 is 'x,y'"),
        ("1 1:1\n\n0 1:1 2\n", "line 3"),
        ("1 1:1\n0 1:2,5\n", "line 2"),
        ("1 1:1\n0 1:1 2:1 1:2\n", "row 2 of data.csv has two values for one index"),
        ("", "is empty"),
        ("# A comment\n", "is empty"),
    ],
)
def test_other_files_are_refused(text, message, run_cli):
    assert message in run_cli("fit data.csv --format libsvm", text, 1)
