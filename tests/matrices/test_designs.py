"""Every design's products, for every shape of batch."""

import numpy as np
import pytest
from scipy import sparse

from jaxlogreg.data.base import Block
from jaxlogreg.data.memory import Table
from jaxlogreg.matrices.base import Arrowhead, to_square
from jaxlogreg.matrices.categorical import CategoricalDesign
from jaxlogreg.matrices.dense import Dense
from jaxlogreg.matrices.hstack import hstack_designs
from jaxlogreg.matrices.sparse import Sparse
from jaxlogreg.matrices.standardized import Standardized

ROW_COUNT = 1001


def make_designs():
    rng = np.random.default_rng(0)
    X = rng.integers(-9, 9, (ROW_COUNT, 30)).astype(float)

    def make_table(level_count):
        parts = [Dense(X[:, :2])] + [
            CategoricalDesign(rng.integers(0, size + 1, ROW_COUNT), np.ones(size), values, size)
            for size, values in ((3, X[:, 2]), (level_count, None))
        ]
        indices = [np.array([0, level_count + 4]), np.arange(1, 4), 4 + np.arange(level_count)]
        return hstack_designs(parts, indices)

    return {
        "row-major": Dense(X),
        "column-major": Dense(np.asfortranarray(X)),
        "int8": Dense(X.astype(np.int8)),
        "float32 products": Dense(X).to_float32(),
        "no columns": Dense(X[:, :0]),
        "sparse": Sparse(sparse.csr_array(np.tile(X, 4) * (rng.random((ROW_COUNT, 120)) < 0.02))),
        "sparse, mostly full": Sparse(sparse.csr_array(X)),
        "table": make_table(5),
        "arrowhead": make_table(260),
        "standardized": Standardized(Dense(X), np.ones(30), np.full(31, 2.0)),
    }


DESIGNS = make_designs()
BATCH_SHAPES = [(), (1,), (3,), (16,), (1, 1), (2, 9)]


@pytest.mark.parametrize("batch_shape", [*BATCH_SHAPES, (40,)], ids=str)
@pytest.mark.parametrize("name", DESIGNS)
def test_products_with_a_batch_of_vectors(name, batch_shape):
    rng, design = np.random.default_rng(0), DESIGNS[name]
    X = np.asarray(design.to_dense(), float)
    values, coef = (rng.integers(-9, 9, (*batch_shape, size)).astype(float) for size in X.shape)
    dtype = np.float32 if coef.ndim > 1 and getattr(design, "is_float32", False) else np.float64
    np.testing.assert_array_equal(design.matvec(coef), (coef @ X.T).astype(dtype), strict=True)
    np.testing.assert_array_equal(design.rmatvec(values), values @ X, strict=True)


@pytest.mark.parametrize("batch_shape", BATCH_SHAPES, ids=str)
@pytest.mark.parametrize("name", DESIGNS)
def test_gram_matrices_with_a_batch_of_weights(name, batch_shape):
    design = DESIGNS[name]
    X = np.asarray(design.to_dense(), float)
    weights = np.random.default_rng(0).integers(0, 3, (*batch_shape, ROW_COUNT)) ** 2.0
    if batch_shape:
        weights[-1] -= 1
    gram = design.gram(weights)
    assert isinstance(gram, Arrowhead) == (name == "arrowhead")
    np.testing.assert_array_equal(to_square(gram), (X.T * weights[..., None, :]) @ X, strict=True)


@pytest.mark.parametrize("form", ["table", "mapped", "cached", "sample"])
def test_blocks_shrink_with_the_batch_size(form):
    rows = Table(Block(Dense(np.ones((50_000, 3))), np.arange(50_000) % 2))
    if form == "sample":
        rows = rows.sample(50_000).rows
    elif form != "table":
        rows = rows.map(lambda block: block, cache=form == "cached")
    sizes = rows.for_batch(500).reduce(lambda block: [block.n_rows])
    assert sum(sizes) == 50_000
    assert 500 * max(sizes) <= 2**22 < 500 * max(rows.reduce(lambda block: [block.n_rows]))
