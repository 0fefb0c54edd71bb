"""The workloads of `python -m bench gpu`, and their data."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxlogreg as jlr

# Rows, columns and classes.
type Shape = tuple[int, int, int]

_jit = partial(jax.jit, compiler_options={"xla_gpu_autotune_level": 0})


class Workload(NamedTuple):
    shape: Shape
    rehearsal_shape: Shape
    generate: Callable[[Shape], tuple[Any, Any]]
    # Takes X, y and `device`.
    run: Callable[..., Any]
    timeout: float
    # "device" data is generated there. "host" data is timed with each value of `device`.
    location: str = "host"
    # The tolerances at which to try scikit-learn, loosest first.
    peer_tolerances: tuple[float, ...] = ()


def generate_correlated(shape: Shape) -> tuple[jax.Array, jax.Array]:
    """Neighbouring columns have a correlation of 0.9."""
    n_rows, n_columns, _ = shape
    lag = np.abs(np.arange(n_columns) - np.arange(n_columns)[:, None])
    mixing = np.linalg.cholesky(0.9**lag).T.astype(np.float32)
    coef = np.random.default_rng(0).normal(0, 1.5 / n_columns**0.5, n_columns).astype(np.float32)

    def draw(mixing: jax.Array, coef: jax.Array) -> tuple[jax.Array, jax.Array]:
        X = jax.random.normal(jax.random.key(0), (n_rows, n_columns), np.float32) @ mixing
        noise = jax.random.logistic(jax.random.key(1), (n_rows,), np.float32)
        return X, (X @ coef + noise > 0).astype(np.int32)

    return _jit(draw)(mixing, coef)  # type: ignore[no-any-return]


def generate_embeddings(shape: Shape) -> tuple[jax.Array, jax.Array]:
    """Normal classes, in a rotated basis whose variances follow a power law."""
    (n_rows, n_columns, n_classes), rng = shape, np.random.default_rng(4)
    y = jax.device_put(rng.integers(0, n_classes, n_rows).astype(np.int32))
    basis = np.linalg.qr(rng.standard_normal((n_columns, n_columns)))[0]
    mixing = (np.arange(1, n_columns + 1)[:, None] ** -0.5 * basis).astype(np.float32)
    # The distance between two classes does not depend on the number of columns.
    centres = rng.normal(0, 3.88 / n_columns**0.5, (n_classes, n_columns)).astype(np.float32)

    def draw(centres: jax.Array, mixing: jax.Array, y: jax.Array) -> jax.Array:
        noise = jax.random.normal(jax.random.key(2), (n_rows, n_columns), np.float32)
        return (centres[y] + noise) @ mixing + np.float32(0.1)

    return _jit(draw)(centres, mixing, y), y


def _generate_small_sets(shape: Shape) -> tuple[jax.Array, jax.Array]:
    X, y = generate_correlated(shape)
    return X.reshape(-1, 400, shape[1]), y.reshape(-1, 400)


def _draw_labels(logits: Any) -> Any:
    return logits + np.random.default_rng(1).logistic(size=len(logits)) > 0


def _generate_dense(shape: Shape) -> tuple[Any, Any]:
    return jlr.datasets.correlated(*shape[:2])


def _generate_sparse(shape: Shape) -> tuple[Any, Any]:
    from scipy.sparse import csr_array

    (n_rows, n_columns, _), rng, row_length = shape, np.random.default_rng(0), 20
    columns = (n_columns * rng.random(n_rows * row_length) ** 3).astype(np.int32)
    values = np.full(len(columns), row_length**-0.5)
    X = csr_array((values, columns, np.arange(n_rows + 1) * row_length), shape[:2])
    X.sum_duplicates()
    return X, _draw_labels(X @ rng.normal(0, 2, n_columns))


def _generate_table(shape: Shape) -> tuple[Any, Any]:
    import pandas as pd

    (n_rows, n_levels, _), rng = shape, np.random.default_rng(0)
    columns: dict[str, Any] = {f"x{index}": rng.normal(size=n_rows) for index in range(4)}
    logits = columns["x0"] - columns["x1"] / 2
    for index, size in enumerate((n_levels - 44, 40, 4)):
        columns[f"category{index}"] = pd.Categorical(codes := rng.integers(0, size, n_rows))
        logits = logits + rng.normal(0, 0.4, size)[codes]
    return pd.DataFrame(columns), _draw_labels(logits)


def _fit(X: Any, y: Any, device: object = None) -> jlr.Fit:
    return jlr.fit(X, y, l2=1 / len(y), device=device)


def _sweep_penalties(X: Any, y: Any, device: object = None) -> Any:
    return jlr.path(X, y, l2=np.geomspace(1e4, 1, 9) / len(y), device=device)


@jax.jit
def _solve_each(X: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.asarray(jax.vmap(lambda X, y: jlr.solve(X, y, 1 / len(y)).params)(X, y))


def _follow_lasso_path(X: Any, y: Any, device: object) -> Any:
    return jlr.path(X, y, l1="auto", n_penalties=50, device=device)


def _tune(X: Any, y: Any, device: object) -> Any:
    return jlr.tune(X, y, device=device).best


def _bootstrap(X: Any, y: Any, device: object) -> Any:
    return jlr.bootstrap(X, y, min(300, len(y) // 30), device=device)


_IMAGENET, _TOLERANCES = ((1_281_167, 768, 1000), (8400, 24, 16)), (1e-5, 1e-6, 1e-7, 1e-8)
WORKLOADS = {
    "tall": Workload(
        (20_000_000, 100, 2), (400_000, 10, 2), generate_correlated, _fit, 70, "device", _TOLERANCES
    ),
    "wide": Workload(
        (200_000, 4000, 2), (10_000, 200, 2), generate_correlated, _fit, 50, "device", _TOLERANCES
    ),
    "classes": Workload(
        (200_000, 768, 100), (10_000, 48, 20), generate_embeddings, _fit, 50, "device", _TOLERANCES
    ),
    "imagenet": Workload(*_IMAGENET, generate_embeddings, _fit, 80, "device", (1e-5,)),
    "lasso path": Workload(
        (50_000, 1000, 2), (2000, 40, 2), _generate_dense, _follow_lasso_path, 50
    ),
    "tune": Workload((500_000, 100, 2), (5000, 10, 2), _generate_dense, _tune, 50),
    "bootstrap": Workload((100_000, 50, 2), (2000, 5, 2), _generate_dense, _bootstrap, 40),
    "sweep": Workload(*_IMAGENET, generate_embeddings, _sweep_penalties, 70, "device"),
    "small": Workload((100_000, 50, 2), (5000, 10, 2), _generate_dense, _fit, 25),
    "medium": Workload((1_000_000, 100, 2), (100_000, 10, 2), _generate_dense, _fit, 30),
    "sparse": Workload((1_000_000, 200_000, 2), (5000, 5000, 2), _generate_sparse, _fit, 35),
    "table": Workload((2_000_000, 644, 2), (10_000, 344, 2), _generate_table, _fit, 30),
    "vmap": Workload(
        (40_000_000, 10, 2), (8000, 10, 2), _generate_small_sets, _solve_each, 30, "device"
    ),
}
