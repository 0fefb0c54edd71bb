"""Traces, progress and Ctrl-C."""

import _thread
import signal
import sys
import threading

import numpy as np
import optax
import pytest

import jaxlogreg as jlr
from jaxlogreg import progress
from jaxlogreg.optimization import trace as traces
from tests.support import SOLVERS

DATA = jlr.datasets.correlated(500, 4)


@pytest.mark.parametrize(
    ("solver", "n_rows"), [*((name, 500) for name in SOLVERS), ("auto", 140_001), ("bfgs", 140_001)]
)
def test_a_trace_is_true(solver, n_rows):
    X, y = jlr.datasets.correlated(n_rows, 4)
    fit = jlr.fit(X, y, l2=1e-3, solver=solver, trace=True)
    trace = fit.trace
    assert trace.params.shape == (fit.n_iter, 5)
    np.testing.assert_allclose(trace.params[-1], fit.params, rtol=1e-14)
    assert (np.diff(trace.passes) > 0).all()
    assert (np.diff(trace.seconds) > 0).all()
    assert trace.passes[-1] <= fit.n_passes
    design, slopes = np.column_stack([np.ones(n_rows), X]), trace.params * (np.arange(5) > 0)
    logits = trace.params @ design.T
    costs = (np.logaddexp(0, logits) - y * logits).mean(1) + 1e-3 / 2 * (slopes**2).sum(1)
    grads = (1 / (1 + np.exp(-logits)) - y) @ design / n_rows + 1e-3 * slopes
    np.testing.assert_allclose(trace.cost, costs, rtol=1e-12)
    np.testing.assert_allclose(
        trace.grad_norm, np.linalg.norm(grads, axis=1), rtol=1e-6, atol=1e-11
    )


@pytest.mark.filterwarnings("ignore::jaxlogreg.ConvergenceWarning")
def test_the_bfgs_curve_is_its_real_iterates():
    trace = jlr.fit(*DATA, solver="bfgs", trace=True).trace
    assert len(trace) > 10
    stopped = [jlr.fit(*DATA, solver="bfgs", max_iter=1 + k).params for k in range(len(trace))]
    np.testing.assert_allclose(trace.params, stopped, rtol=1e-8)


def test_a_trace_spans_the_legs_of_a_hard_fit():
    X = DATA.X.copy()
    X[np.argmax(DATA.y), 0] = 1e12 * np.sign(jlr.fit(*DATA).coef[0])
    fit = jlr.fit(X, DATA.y, trace=True)
    assert fit.converged
    assert len(fit.trace) == fit.n_iter > 20
    assert (np.diff(fit.trace.passes) > 0).all()


def test_a_long_trace_is_kept_out_of_memory(monkeypatch):
    in_memory = jlr.fit(*DATA, solver="lbfgs", trace=True).trace.params
    monkeypatch.setattr(traces, "_MAX_BYTES_IN_MEMORY", 100)
    spilt = jlr.fit(*DATA, solver="lbfgs", trace=True).trace.params
    assert isinstance(spilt, np.memmap)
    np.testing.assert_array_equal(spilt, in_memory)


def test_there_is_no_trace_unless_asked():
    assert jlr.fit(*DATA).trace is None


@pytest.mark.parametrize(
    ("progress_option", "is_terminal", "is_shown"),
    [(None, False, False), (None, True, True), (False, True, False), (True, False, True)],
)
def test_progress_shows_only_where_it_is_watched(
    progress_option, is_terminal, is_shown, capsys, monkeypatch
):
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    jlr.fit(*jlr.datasets.correlated(140_001, 6), progress=progress_option, solver="lbfgs")
    out, err = capsys.readouterr()
    assert (out, "cost" in err) == ("", is_shown)


@pytest.fixture
def interruptible():
    """A job in the background starts with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("interruptible")
def test_ctrl_c_stops_an_endless_fit():
    endless = {"solver": optax.sgd(1e-12), "l2": 1.0}
    with pytest.warns(jlr.ConvergenceWarning):
        jlr.fit(*DATA, max_iter=1, trace=True, **endless)
    threading.Timer(0.3, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        jlr.fit(*DATA, max_iter=10**9, **endless)
    assert jlr.fit(*DATA).converged
