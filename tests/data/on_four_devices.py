"""Run by test_distributed.py with four CPU devices, whose count is fixed once JAX has started."""

import re
from functools import partial

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxlogreg as jlr
from jaxlogreg.data.placement import transfer_rows
from jaxlogreg.inputs.reading import Data, read_table
from tests.data.test_accelerator import make_table_with_levels
from tests.support import assert_proved, in_batches


def check_host_arrays(devices):
    X, y = jlr.datasets.correlated(1003, 6)
    problem = {"weights": np.arange(1003) % 3.0, "offset": np.sin(np.arange(1003))}
    fit = jlr.fit(X, y, solver="lbfgs", device=devices, **problem)
    assert "on 4 devices" in str(fit.plan)
    assert_proved(fit, X, y, **problem)
    assert_proved(jlr.fit(in_batches(X, y), device=devices[1:]), X, y)
    with pytest.raises(ValueError, match="distinct"):
        jlr.fit(X, y, device=devices[:1] * 2)

    traced = jlr.fit(X, y, solver="bfgs", trace=True, device=devices[:2])
    assert_proved(traced, X, y)
    assert len(traced.trace.cost) == traced.n_iter > 3
    assert (np.diff(traced.trace.cost) <= 1e-15).all()

    table, y = make_table_with_levels(3001, 300)
    fits = [jlr.fit(table, y, l2=1e-3, device=device) for device in (devices[1:], None)]
    np.testing.assert_allclose(fits[0].params, fits[1].params, atol=1e-6)


def check_sharded_arrays(devices):
    X, y = jlr.datasets.correlated(40_000, 6)
    X, y = X[np.argsort(y)].astype(np.float32), np.sort(y)
    mesh = jax.make_mesh((2, 2), ("data", "model"), (AxisType.Explicit,) * 2, devices=devices)
    on_device, labels = jax.device_put((X, y), NamedSharding(mesh, PartitionSpec("data")))
    with jax.set_mesh(mesh):
        fit = jlr.fit(on_device, labels)
        np.testing.assert_allclose(fit.predict_proba(on_device), fit.predict_proba(X))
        errors = [
            jlr.summary(fit, container, y, cov="HC0").std_errors for container in (on_device, X)
        ]
    assert "on 2 devices" in str(fit.plan)
    assert_proved(fit, X, y)
    np.testing.assert_allclose(*errors, rtol=1e-7)
    with pytest.raises(jlr.SeparationError):
        jlr.fit(on_device, X[:, 0] > np.median(X[:, 0]))
    with pytest.raises(ValueError, match="sharded by columns"):
        jlr.fit(jax.device_put(X, NamedSharding(mesh, PartitionSpec("data", "model"))), y)

    rows = transfer_rows(read_table(Data(on_device, y))[0], (devices[0], devices[2]), 2)
    assert get_addresses(rows.rows.block.X.values) == get_addresses(on_device)[::2]
    gram = jax.jit(lambda rows: rows.reduce(lambda block: block.X.gram(1.0 * block.y)))
    assert 0 < measure_largest_exchange(gram.lower(rows).compile()) <= 6 * 6


def check_pure_functions(devices):
    X, y = jlr.datasets.correlated(6000, 3)
    expected = jlr.fit(X, y, l2=0.01).params
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Explicit,), devices=devices)
    shard_rows = partial(jax.device_put, device=NamedSharding(mesh, PartitionSpec("data")))

    def compute_outputs(l2, X, y):
        a = jlr.solve(X, y, l2).params
        return jlr.cost(a, X, y), (a, jlr.covariance(a, X, y))

    data = shard_rows((X, y))
    program = jax.jit(jax.grad(compute_outputs, has_aux=True)).lower(0.01, *data).compile()
    gradient, (params, covariance) = program(0.01, *data)
    np.testing.assert_allclose(params, expected, atol=1e-4)
    assert gradient > 0
    assert np.isfinite(covariance).all()
    # The columns' medians come from nine rows.
    assert 0 < measure_largest_exchange(program) <= 9 * 3

    with jax.set_mesh(mesh):
        batch = jax.vmap(lambda y: jlr.solve(X, y, 0.01).params)(
            shard_rows(np.array([y, 1 - y] * 2))
        )
    np.testing.assert_allclose(batch, [expected, -expected] * 2, atol=1e-4)


def measure_largest_exchange(program):
    text = program.as_text()
    collectives = re.findall(
        r"= (.*?) (?:all-reduce|all-gather|all-to-all|collective-permute)", text
    )
    shapes = re.findall(r"\[([\d,]+)\]", "".join(collectives))
    return max(np.prod(list(map(int, shape.split(",")))) for shape in shapes)


def get_addresses(array):
    return [shard.data.unsafe_buffer_pointer() for shard in array.addressable_shards]


if __name__ == "__main__":
    for check in (check_host_arrays, check_sharded_arrays, check_pure_functions):
        check(jax.devices("cpu"))
