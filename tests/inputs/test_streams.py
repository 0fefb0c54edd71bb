import itertools
import tracemalloc

import jax
import numpy as np
import pytest

import jaxlogreg as jlr
from jaxlogreg.inputs import streams
from jaxlogreg.inputs.reading import Data, read_source
from jaxlogreg.models import ranking
from jaxlogreg.stats import scores
from tests.support import assert_optimal, assert_proved, in_batches

X, y = jlr.datasets.correlated(60_000, 6)
WEIGHTS, OFFSET = np.arange(len(y)) % 4.0, np.sin(np.arange(len(y)))


def test_a_sorted_stream_takes_few_passes_in_a_reused_buffer():
    X, y = jlr.datasets.correlated(1_000_000, 6)
    order, calls = np.argsort(y), []
    X, y = X[order], y[order]

    def make_batches():
        calls.append(jax.numpy.ones(1).dtype)
        buffer = np.empty((50_000, 6))
        for start in range(0, len(y), len(buffer)):
            buffer[:] = X[start : start + len(buffer)]
            yield buffer, y[start : start + len(buffer)]

    assert_proved(jlr.fit(jlr.Stream(make_batches)), X, y)
    assert len(calls) <= 8
    assert set(calls) == {np.dtype("float32")}


@pytest.mark.parametrize("solver", ["auto", "newton", "lbfgs"])
def test_weights_and_offsets(solver):
    fit = jlr.fit(in_batches(X, y, WEIGHTS, OFFSET), solver=solver, l2=1e-4)
    assert_proved(fit, X, y, weights=WEIGHTS, offset=OFFSET, l2=1e-4)


def test_proportions_text_labels_and_lasso():
    proportions = np.where(np.arange(len(y)) > 5000, 0.1 + 0.7 * y, y)
    assert_proved(jlr.fit(in_batches(X, proportions)), X, proportions)
    labels = np.array(["a", "bb", "ccc"])[y * (1 + np.arange(len(y)) // 50_000)][::6]
    fit = jlr.fit(in_batches(X[::6], labels), l1=1e-3)
    assert fit.classes.tolist() == ["a", "bb", "ccc"]
    assert_optimal(fit, X[::6], labels, l1=1e-3)


def test_statistics_and_prediction_match_those_in_memory():
    stream, vectors = in_batches(X, y, WEIGHTS, OFFSET), {"weights": WEIGHTS, "offset": OFFSET}
    fit = jlr.fit(stream, weights_are="counts")
    streamed, in_memory = (
        jlr.summary(fit, *data, cov="HC1", **v) for data, v in [([stream], {}), ((X, y), vectors)]
    )
    for name in ("std_errors", "loglik", "null_deviance", "bic"):
        np.testing.assert_allclose(getattr(streamed, name), getattr(in_memory, name), rtol=1e-7)
    assert vars(jlr.evaluate(fit, stream)) == pytest.approx(
        vars(jlr.evaluate(fit, X, y, **vectors))
    )
    np.testing.assert_allclose(fit.predict_proba(stream), fit.predict_proba(X, offset=OFFSET))


@pytest.mark.parametrize("decimals", [0, 9])
def test_the_auc_survives_merging(decimals, monkeypatch):
    monkeypatch.setattr(scores, "_MAX_EXACT_ROWS", 8000)
    monkeypatch.setattr(ranking, "_GROUP_COUNT", 2000)
    column = (X[:, :1] / X[:, 0].std()).round(decimals)
    fit = jlr.fit(column, y)
    merged = jlr.evaluate(fit, in_batches(column, y, sizes=[3000])).auc
    assert merged == pytest.approx(
        jlr.evaluate(fit, column, y).auc, abs=1e-4 if decimals else 1e-12
    )


def test_collinearity_and_separation_are_diagnosed():
    with pytest.warns(jlr.CollinearityWarning, match="x5"):
        jlr.fit(in_batches(np.column_stack([X[:, :5], X[:, 0] + X[:, 1]]), y))
    with pytest.raises(jlr.SeparationError, match="quasi-complete separation: column x5"):
        jlr.fit(in_batches(np.column_stack([X[:, :5], y * (np.arange(len(y)) > 59_980)]), y))


def make_corrupted_stream(first_corrupted_pass, corrupt):
    passes = itertools.count()

    def make_batches():
        is_corrupted = next(passes) >= first_corrupted_pass
        yield X[:500], y[:500]
        yield from (
            corrupt(X[500:900].copy(), y[500:900]) if is_corrupted else [(X[500:900], y[500:900])]
        )

    return jlr.Stream(make_batches)


def replace_entry(value):
    def corrupt(X, y):
        X[3, 2] = value
        return [(X, y)]

    return corrupt


@pytest.mark.parametrize(
    ("first_corrupted_pass", "corrupt", "message"),
    [
        (0, replace_entry(np.nan), "X has NaN at row 3, column 2"),
        (0, lambda X, y: [(X[:, :2], y)], "X has 2 columns here, and 6"),
        (0, lambda X, y: [X], "TypeError: a batch must be a tuple"),
        (3, lambda X, y: 1 / 0, "ZeroDivisionError"),
        (1, lambda X, y: [], "the stream ends here"),
        (2, lambda X, y: [(X[1:], y[1:])], "it changed between passes, from 400 rows to 399"),
        (2, replace_entry(0.123), "its values changed"),
        (2, lambda X, y: [(X, y[::-1])], "its values changed"),
    ],
)
def test_errors_name_the_batch(first_corrupted_pass, corrupt, message):
    with pytest.raises(jlr.StreamError, match=f"In batch 1, which starts at row 500: {message}"):
        jlr.fit(make_corrupted_stream(first_corrupted_pass, corrupt))


def test_unsupported_uses_are_refused():
    with pytest.raises(jlr.StreamError, match="empty"):
        jlr.fit(jlr.Stream(list))
    with pytest.raises(TypeError, match="must be a function"):
        jlr.Stream(iter([(X, y)]))
    with pytest.raises(TypeError, match="pass none beside it"):
        jlr.fit(in_batches(X, y), weights=WEIGHTS)
    with pytest.raises(ValueError, match="needs all the rows"):
        jlr.fit(in_batches(X, y), solver="saga")
    with pytest.raises(TypeError, match="bootstrap needs X in memory"):
        jlr.bootstrap(in_batches(X, y), None)


def test_memory_does_not_grow_with_the_rows():
    def measure_peak_bytes(n_copies):
        tracemalloc.start()
        try:
            assert jlr.fit(jlr.Stream(lambda: [(X, y)] * n_copies)).converged
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    measure_peak_bytes(1)  # The compiler takes memory too.
    assert measure_peak_bytes(60) < 1.2 * measure_peak_bytes(20)


@pytest.mark.parametrize("mode", ["r", "c"])
def test_a_memory_mapped_file(mode, tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "_LARGE_MAP_BYTES", 0)
    monkeypatch.setattr(streams, "_MAPPED_BATCH_ENTRIES", 100_000)
    np.save(tmp_path / "X.npy", X)
    mapped, expected = np.load(tmp_path / "X.npy", mode), X.copy()
    if mode == "c":
        mapped[:, 0] = expected[:, 0] = OFFSET
    fit = jlr.fit(mapped, y, weights=WEIGHTS, weights_are="sampling")
    assert_proved(fit, expected, y, weights=WEIGHTS)
    clusters = np.arange(len(y)) % 99
    errors = [
        jlr.summary(fit, form, y, clusters=clusters).std_errors for form in (mapped, expected)
    ]
    np.testing.assert_allclose(*errors, rtol=1e-7)


def test_one_large_batch_is_processed_in_small_blocks():
    wide = np.broadcast_to(np.tile(X[:1], 16), (400_000, 96))
    stream = jlr.Stream(lambda: [(wide, np.arange(len(wide)) % 2)])
    sizes = read_source(Data(stream))[0].reduce(lambda block: [block.X.stored()[0].nbytes])
    assert sum(sizes) == wide.nbytes
    assert max(sizes) <= 2**23


def test_a_streamed_offset_is_required_for_new_rows():
    fit = jlr.fit(in_batches(X, y, WEIGHTS, OFFSET))
    for call in (fit.predict, lambda stream: jlr.evaluate(fit, stream)):
        with pytest.raises(jlr.StreamError, match="fitted with an offset"):
            call(in_batches(X, y))
