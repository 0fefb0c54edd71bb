"""Costs that no result shows: compilations, imports, and changes to global state."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxlogreg as jlr


@pytest.mark.parametrize("n_rows", [300, 140_001])
def test_arrays_and_settings_are_untouched(n_rows):
    X, y = jlr.datasets.correlated(n_rows, 6)
    arrays = {"X": X, "y": y, "weights": 1.0 + y, "offset": X[:, 0] / 100, "init": np.zeros(7)}
    copies = {name: array.copy() for name, array in arrays.items()}
    settings = dict(jax.config.values), np.geterr()
    assert jlr.fit(**arrays).converged
    assert (dict(jax.config.values), np.geterr()) == settings
    assert jax.numpy.ones(1).dtype == np.float32
    for name, array in arrays.items():
        np.testing.assert_array_equal(array, copies[name])
        assert array.flags.writeable


@pytest.mark.parametrize("n_rows", [300, 140_001])
def test_new_rows_and_penalties_do_not_recompile(n_rows, compilations):
    X, y = jlr.datasets.correlated(n_rows, 6)
    jlr.fit(X, y, l2=1, device="cpu")
    compilations.clear()
    for fold in range(1, 6):
        for l2 in (0.001, 0.1, 10):
            rows = slice(7 * fold, None)
            options = {"l2": l2, "tol": 1e-9, "max_iter": 50 + fold, "device": "cpu"}
            assert jlr.fit(X[rows], y[rows], solver=jlr.solvers.Auto(), **options).converged
    assert not compilations


def test_no_program_is_compiled_for_the_shape_of_x(compilations):
    jlr.fit(*jlr.datasets.independent(50, 1))
    compilations.clear()
    for width in range(2, 150, 21):
        X, y = jlr.datasets.correlated(1000 + width, width)
        for options in ({}, {"l1": 0.01}, {"l2": 0.1, "solver": "lbfgs"}):
            assert jlr.fit(X, y, **options).predict(X).shape == y.shape
    assert not compilations


def test_fits_from_several_threads():
    problems = [jlr.datasets.correlated(n, 6, seed=n) for n in (300, 301, 140_001, 140_002) * 2]
    sequential = [jlr.fit(*problem).params for problem in problems]
    with ThreadPoolExecutor(4) as pool:
        concurrent = list(pool.map(lambda problem: jlr.fit(*problem).params, problems))
    np.testing.assert_array_equal(concurrent, sequential)


def get_loaded_modules(code):
    script = f"import sys, jaxlogreg as jlr; {code}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


def test_importing_loads_no_jax():
    assert "jax" not in get_loaded_modules("import jaxlogreg.cli")


def test_a_default_fit_loads_no_extra():
    loaded = get_loaded_modules("jlr.fit([[0], [0], [1], [1]], [0, 1, 0, 1])")
    assert not loaded & {"optax", "matplotlib", "pandas", "sklearn", "tqdm", "scipy.optimize"}
    assert not loaded & {"scipy.linalg", "scipy.sparse", "scipy.special"}


DEFAULT_SETTINGS_SCRIPT = """
import multiprocessing, warnings
import numpy as np, optax, jaxlogreg as jlr
from tests.support import assert_optimal, assert_proved

X, y = jlr.datasets.correlated(100_000, 12)
assert_proved(jlr.fit(X, y), X, y)
X, y = jlr.datasets.independent(400, 4)
assert_proved(jlr.fit(X, y, solver=optax.adam(0.1)), X, y)
np.testing.assert_allclose(jlr.solve(X, y).params, jlr.fit(X, y).params, atol=1e-4)
X, y = jlr.datasets.correlated(400, 4, n_classes=3)
assert_optimal(jlr.fit(X, y, l1=0.01), X, y, l1=0.01)

if "fork" in multiprocessing.get_all_start_methods():
    warnings.simplefilter("ignore")
    with multiprocessing.get_context("fork").Pool(1) as pool:
        try:
            pool.apply_async(jlr.fit, (X, y)).get(60)
        except RuntimeError as error:
            assert "spawn" in str(error)
        else:
            raise AssertionError("a forked worker was not refused")
"""


def test_with_the_optimiser_on_and_then_in_a_forked_worker():
    environment = {
        k: v for k, v in os.environ.items() if k not in ("XLA_FLAGS", "OPENBLAS_NUM_THREADS")
    }
    root = Path(__file__).resolve().parents[1]
    process = subprocess.run(
        [sys.executable, "-c", DEFAULT_SETTINGS_SCRIPT], env=environment, cwd=root
    )
    assert process.returncode == 0
