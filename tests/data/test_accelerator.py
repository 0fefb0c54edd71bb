"""The layout that a GPU gets, run on the CPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import jaxlogreg as jlr
from jaxlogreg.backends.compilation import tracing_context
from jaxlogreg.data import device, placement
from jaxlogreg.data.base import Block
from jaxlogreg.data.memory import Table
from jaxlogreg.matrices import device as device_matrices
from jaxlogreg.matrices.base import to_square
from jaxlogreg.matrices.categorical import CategoricalDesign
from jaxlogreg.matrices.dense import Dense
from jaxlogreg.matrices.device_resident import DeviceResidentDense
from jaxlogreg.matrices.hstack import hstack_designs
from jaxlogreg.matrices.sparse import Sparse
from jaxlogreg.matrices.standardized import Standardized

CPU = jax.devices("cpu")[0]


@pytest.fixture
def fit_on_accelerator(monkeypatch):
    """`fit` as on a GPU. It checks the result against the host's."""

    def fit(*data, **options):
        with monkeypatch.context() as patch:
            patch.setattr(placement, "is_accelerator", lambda devices: True)
            actual = jlr.fit(*data, device=CPU, **options)
        assert actual.plan.placement == "device"
        assert actual.converged
        expected = jlr.fit(*data, **options)
        assert actual.cost == pytest.approx(expected.cost, rel=1e-8)
        np.testing.assert_allclose(actual.params, expected.params, atol=2e-3)
        return actual

    return fit


@pytest.fixture
def uploads(monkeypatch):
    """The size in bytes of each array that is transferred to a device."""
    sizes, put = [], jax.device_put

    def record_upload(tree, *args):
        sizes.extend(leaf.nbytes for leaf in jax.tree.leaves(tree) if isinstance(leaf, np.ndarray))
        return put(tree, *args)

    monkeypatch.setattr(jax, "device_put", record_upload)
    return sizes


def make_table_with_levels(n_rows, n_levels):
    rng = np.random.default_rng(0)
    x, many, few = (
        rng.normal(5, 1, n_rows),
        rng.integers(0, n_levels, n_rows),
        rng.integers(0, 3, n_rows),
    )
    y = rng.random(n_rows) < 1 / (1 + np.exp(5 - x - 0.3 * np.sin(many) - 0.2 * few))
    return pd.DataFrame({"many": pd.Categorical(many), "x": x, "few": pd.Categorical(few)}), y


def make_designs():
    rng = np.random.default_rng(0)
    dense = rng.normal(size=(301, 5)).astype(np.float32)
    parts = [Dense(dense[:, :2])] + [
        CategoricalDesign(rng.integers(0, n + 1, 301), np.ones(n), values, n)
        for n, values in ((3, dense[:, 2].astype(float)), (260, None))
    ]
    yield Dense(dense)
    yield Sparse(
        sparse.csr_array(dense.astype(float) * (rng.random(dense.shape) < [1, 0.3, 0, 0.5, 0.1]))
    )
    yield hstack_designs(parts, [np.array([0, 264]), np.arange(1, 4), np.arange(4, 264)])


def _compute_products(block, centre, factor):
    X = Standardized(block.X, centre, factor)
    coefficients = jnp.stack([factor, factor**2])
    narrow = X.columns(np.array([0, 1, 4]))
    return (
        X.rmatvec(X.matvec(coefficients) * block.weights),
        to_square(X.gram(block.weights)),
        X.apply(jnp.square).rmatvec(block.weights),
        to_square(narrow.gram(jnp.stack([block.weights, -block.weights]))),
    )


@pytest.mark.usefixtures("as_accelerator")
@pytest.mark.parametrize("X", list(make_designs()), ids=["dense", "sparse", "coded"])
def test_each_design_has_the_same_products_in_blocks_and_windows(X, monkeypatch):
    monkeypatch.setattr(device, "_ACCELERATOR_BLOCK_ENTRIES", 1000)
    monkeypatch.setattr(device_matrices, "_GRAM_WINDOW_ENTRIES", 200)
    rng, n = np.random.default_rng(1), X.shape[1]
    weights, factor = rng.random(301), rng.uniform(1, 2, n + 1)
    centre = np.isin(np.arange(n), X.dense_columns) * 0.7
    rows = placement.transfer_rows(Table(Block(X, np.zeros(301), weights)), (CPU,), 2)
    full = np.column_stack([np.ones(301), X.to_dense() - centre]) * factor
    gram = (full.T * weights) @ full
    subgram = gram[np.ix_([0, 1, 4], [0, 1, 4])]
    expected = [factor, factor**2] @ gram, gram, gram.diagonal(), [subgram, -subgram]
    for actual, expected_product in zip(
        rows.reduce(_compute_products, centre, factor), expected, strict=True
    ):
        np.testing.assert_allclose(actual, expected_product, rtol=1e-11, atol=1e-11)


def test_tall_float32_rows_from_a_sample(fit_on_accelerator):
    X, y = jlr.datasets.correlated(40_000, 6)
    offset = np.sin(np.arange(40_000))
    assert fit_on_accelerator(
        X.astype(np.float32), y, offset=offset, standardize=True, l2=1e-4
    ).plan.sample_rows


@pytest.mark.parametrize("options", [{"l1": 0.01}, {"firth": True}, {"solver": "bfgs"}])
def test_other_models_and_solvers(fit_on_accelerator, options):
    fit_on_accelerator(*jlr.datasets.correlated(300, 4), **options)


def test_classes(fit_on_accelerator):
    fit_on_accelerator(
        *jlr.datasets.correlated(300, 4, n_classes=3), weights=np.arange(300) % 3 / 2
    )


def test_a_category_stays_as_its_codes(fit_on_accelerator, uploads):
    table, y = make_table_with_levels(6000, 300)
    assert "levels eliminated" in str(fit_on_accelerator(table, y, l2=1e-3).plan)
    assert sum(uploads) < 40 * len(y)


def test_wide_sparse_rows(fit_on_accelerator):
    X = sparse.random_array((300, 5000), density=0.01, format="csr", random_state=0)
    assert not fit_on_accelerator(X, np.arange(300) % 2, l2=0.01).plan.has_hessian


def test_sparse_padding_is_spread_over_the_columns():
    X = sparse.eye_array(200, format="lil")
    X[0, :20] = 1
    with tracing_context():
        padded = Sparse(sparse.csr_array(X, dtype=np.float32)).for_device().take(jnp.arange(200))
    assert np.bincount(padded.column_indices).max() <= 2 * len(padded.column_indices) / 200


@pytest.mark.usefixtures("as_accelerator")
def test_float32_does_not_hide_a_dummy_trap():
    rng = np.random.default_rng(0)
    X = np.eye(3, dtype=np.float32)[rng.integers(0, 3, 300_000)]
    y = rng.random(len(X)) < X @ [0.2, 0.4, 0.7]
    with pytest.warns(jlr.CollinearityWarning):
        assert jlr.fit(jnp.asarray(X), y).aliased == ["x2"]
    assert not jlr.solve(X, y).converged


@pytest.mark.usefixtures("as_accelerator")
def test_a_small_fit_transfers_only_its_data(uploads):
    X, y = jlr.datasets.correlated(100, 4)
    jlr.fit(X, y, device=CPU)
    assert X.nbytes <= sum(uploads) <= X.nbytes + 8 * len(y)


@pytest.mark.usefixtures("as_accelerator")
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_the_bootstrap_transfers_x_once(container, uploads):
    X, y = jlr.datasets.independent(1000, 70)
    actual = jlr.bootstrap(container(X), y, n_resamples=4, l2=0.01, device=CPU)
    assert np.isfinite(actual.params).all()
    assert uploads.count(X.nbytes) == 1


@pytest.mark.usefixtures("as_accelerator")
def test_summary_runs_on_the_fits_device(uploads):
    X, y = jlr.datasets.correlated(300, 4)
    expected = jlr.summary(jlr.fit(X, y), X, y, cov="HC0").std_errors
    assert not uploads
    fit = jlr.fit(X, y, device=CPU)
    uploads.clear()
    np.testing.assert_allclose(jlr.summary(fit, X, y, cov="HC0").std_errors, expected, rtol=1e-6)
    assert uploads.count(X.nbytes) == 1


@pytest.mark.usefixtures("as_accelerator")
def test_a_device_array_is_accepted_by_every_function(uploads):
    X, y = jlr.datasets.correlated(300, 4)
    X = X.astype(np.float32)
    on_device = jnp.asarray(X)
    fit, expected = jlr.fit(on_device, y), jlr.fit(X, y)
    assert fit.plan.placement == "device"
    assert X.nbytes not in uploads
    np.testing.assert_allclose(fit.params, expected.params, atol=1e-6)
    np.testing.assert_allclose(fit.predict_proba(on_device), fit.predict_proba(X))
    assert jlr.evaluate(fit, on_device, y).auc == jlr.evaluate(fit, X, y).auc
    for compute in (
        lambda X: jlr.path(X, y, l2=[1, 0.1]).params,
        lambda X: jlr.tune(X, y, n_penalties=8, folds=2).losses,
        lambda X: jlr.summary(fit, X, y, cov="HC3").std_errors,
        lambda X: jlr.stats.marginal_effects(fit, X, y).estimates,
    ):
        np.testing.assert_allclose(compute(on_device), compute(X), atol=1e-6)
    with pytest.raises(ValueError, match="NaN at row 7, column 2"):
        jlr.fit(on_device.at[7, 2].set(jnp.nan), y)
    with pytest.raises(jlr.SeparationError):
        jlr.fit(on_device, X[:, 0] > np.median(X[:, 0]))


def test_short_floats_are_fetched_as_float32():
    rows = DeviceResidentDense(jnp.arange(12, dtype=jnp.bfloat16).reshape(6, 2)).take(
        slice(1, None, 2)
    )
    np.testing.assert_array_equal(rows.values, np.float32([[2, 3], [6, 7], [10, 11]]), strict=True)
