"""The row kernel, and compilation under the user's JAX settings."""

import jax
import numpy as np
import pytest

import jaxlogreg as jlr
from jaxlogreg.backends import compilation
from jaxlogreg.backends.compilation import map_rows
from tests.support import T_PARAMS, table_t


def scale_and_add(factor, value, other):
    return factor * value, value + other


@pytest.mark.parametrize("row_count", [0, 1, 100, 20_000, 65_536, 200_001])
def test_later_calls_do_not_overwrite_results(row_count):
    inputs = np.random.default_rng(0).normal(size=(4, row_count))
    results = [map_rows(scale_and_add, 3.0, values, 1.0) for values in inputs]
    for values, (tripled, incremented) in zip(inputs, results, strict=True):
        np.testing.assert_array_equal(tripled, 3 * values)
        np.testing.assert_array_equal(incremented, values + 1)


def weight_logits(_, logits, y, weight):
    return weight * logits.sum() + y, weight * logits - y


def map_batch(logits, y, weights):
    return map_rows(weight_logits, None, logits, y, weights, class_ndims=(1, 0, 0))


def assert_batch_results(function, logit_batch, y_batch, weight_shape, row_count):
    rng = np.random.default_rng(0)
    logits, y, weights = (
        rng.integers(0, 9, shape).astype(np.float32)
        for shape in ((*logit_batch, 3, row_count), (*y_batch, row_count), weight_shape)
    )
    expected_sums = weights * logits.sum(-2) + y
    expected_logits = np.atleast_1d(weights)[..., None, :] * logits - y[..., None, :]
    sums, weighted_logits = function(logits, y, weights)
    np.testing.assert_array_equal(sums, expected_sums)
    np.testing.assert_array_equal(weighted_logits, expected_logits)


BATCH_SHAPES = [
    ((), (), None),
    ((1,), (), (1,)),
    ((5,), (), (5,)),
    ((3,), (3,), None),
    ((), (), (4,)),
    ((2, 1), (3,), (2, 3)),
]


@pytest.mark.parametrize("row_count", [1, 3, 9000, 30_001])
@pytest.mark.parametrize(("logit_batch", "y_batch", "weight_batch"), BATCH_SHAPES, ids=str)
def test_batch_axes_broadcast_on_the_host(logit_batch, y_batch, weight_batch, row_count):
    weight_shape = () if weight_batch is None else (*weight_batch, row_count)
    assert_batch_results(map_batch, logit_batch, y_batch, weight_shape, row_count)


@pytest.mark.parametrize(("logit_batch", "y_batch", "weight_batch"), BATCH_SHAPES, ids=str)
def test_batch_axes_broadcast_when_traced(logit_batch, y_batch, weight_batch):
    weight_shape = () if weight_batch is None else (*weight_batch, 7)
    assert_batch_results(jax.jit(map_batch), logit_batch, y_batch, weight_shape, 7)


@pytest.mark.parametrize("function", [map_batch, jax.jit(map_batch)], ids=["host", "traced"])
def test_the_row_axis_broadcasts(function):
    assert_batch_results(function, (2,), (), (2, 1), 30_001)


def test_one_kernel_serves_every_batch_size(compilations):
    assert_batch_results(map_batch, (), (), (), 10)
    compilations.clear()
    for batch_size in (1, 2, 50):
        assert_batch_results(map_batch, (batch_size,), (), (batch_size, 1000), 1000)
    assert not compilations


def test_a_kernel_is_compiled_inside_a_trace():
    def add_constant(x):
        return x + np.float32(map_rows(scale_and_add, 7.0, np.ones(3), 1.0)[0])

    np.testing.assert_array_equal(jax.jit(add_constant)(np.zeros(3, np.float32)), [7, 7, 7])


@pytest.mark.parametrize("solver", ["auto", "bfgs"])
def test_a_fit_under_disable_jit(solver):
    compilation._get_kernel_runner.cache_clear()
    compilation._get_program_slot.cache_clear()
    with jax.disable_jit():
        fit = jlr.fit(*table_t(), solver=solver)
    np.testing.assert_allclose(fit.params, T_PARAMS, atol=1e-3)


def test_a_rejected_compiler_option_is_dropped_with_a_warning():
    options = {"xla_cpu_prefer_vector_width": 512, "xla_removed_option": 1}
    with pytest.warns(RuntimeWarning, match="rejects the compiler option xla_removed_option"):
        program = compilation.compile_program(lambda x: 2 * x, [np.float32(0)], options)
    assert program.executable(np.float32(3)) == 6
    assert list(options) == ["xla_cpu_prefer_vector_width"]
