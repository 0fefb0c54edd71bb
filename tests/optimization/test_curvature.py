import numpy as np
import pytest

from jaxlogreg.matrices.base import Arrowhead, to_square
from jaxlogreg.optimization.factorization import factorize


def factor_matrix(hessian, rounding=2.2e-16):
    return factorize(hessian, np.zeros(len(hessian)), None, rounding)


@pytest.mark.parametrize("size", [6, 210])
def test_steps_and_reliability(size):
    rng = np.random.default_rng(0)
    units = 10 ** rng.uniform(-6, 6, size)
    X = rng.normal(size=(3 * size, size))
    grad = rng.normal(size=size)
    factorization = factor_matrix(X.T @ X * np.outer(units, units))
    assert factorization.is_reliable
    expected = np.linalg.solve(X.T @ X, grad)
    np.testing.assert_allclose(factorization.solve(grad * units) * units, expected, rtol=1e-8)

    X[:, -2] = X[:, 0] + 1e-4 * X[:, -2]
    assert factor_matrix(X.T @ X).is_reliable
    assert not factor_matrix(X.T @ X, rounding=1.2e-7).is_reliable

    for column in (X[:, 0] - X[:, 1], 0):
        X[:, -2] = column
        singular = factor_matrix(X.T @ X)
        assert not singular.is_reliable
        assert singular.solve(grad) @ grad > 0


def test_eliminating_a_diagonal_run_changes_nothing():
    rng = np.random.default_rng(0)
    X, levels = rng.normal(size=(200, 4)), np.eye(9)[np.arange(200) % 9]
    arrowhead = Arrowhead(X.T @ X, X.T @ levels, levels.sum(axis=0), diagonal_start=1)
    ridge, fixed_mask, grad = rng.random(13), np.isin(np.arange(13), [3, 11]), rng.normal(size=13)
    steps = [
        factorize(hessian, ridge, fixed_mask, 2.2e-16).solve(grad)
        for hessian in (arrowhead, to_square(arrowhead))
    ]
    np.testing.assert_allclose(*steps, atol=1e-14)
    assert not steps[0][fixed_mask].any()
