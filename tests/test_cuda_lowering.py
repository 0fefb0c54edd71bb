"""A GPU multiplies float32 in TF32 unless told otherwise. Lowering shows what it is told."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlogreg as jlr
from bench import h100
from jaxlogreg.backends.compilation import tracing_context
from jaxlogreg.inputs.reading import Data, read_table
from jaxlogreg.models.families.binomial import Binomial
from jaxlogreg.optimization.options import Model
from jaxlogreg.optimization.problem import build_problem
from jaxlogreg.solvers.auto import DEFAULT_OPTIONS

pytestmark = pytest.mark.usefixtures("as_accelerator")


def list_products(function, *args):
    text = jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    assert "lapack" not in text
    return re.findall(r".*dot_general.*", text)


def assert_full_precision(actual):
    assert actual
    assert [line for line in actual if "[HIGHEST, HIGHEST]" not in line] == []


@pytest.mark.parametrize(
    ("shape", "options"),
    [((20_000, 3), {"l1": 0.1}), ((9, 3), {"solver": "bfgs"}), ((9, 30), {"n_classes": 3})],
)
def test_solve_and_its_gradient(shape, options):
    gradient = jax.grad(lambda X, y: jlr.solve(X, y, 0.1, **options).params.sum())
    assert_full_precision(list_products(gradient, jnp.ones(shape), jnp.ones(shape[0])))


@pytest.mark.parametrize("function", [jax.grad(jlr.cost), jax.hessian(jlr.cost), jlr.covariance])
def test_cost_and_covariance(function):
    assert_full_precision(list_products(function, jnp.ones(4), jnp.ones((9, 3)), jnp.ones(9)))


def test_a_fit_multiplies_in_float64_and_its_gradient_converts_x_as_it_reads():
    X, y = jlr.datasets.correlated(1009, 6)
    table, options = (
        read_table(Data(X.astype(np.float32), y))[0],
        DEFAULT_OPTIONS._replace(devices=(jax.devices()[0],)),
    )
    objective = build_problem(table, Model(Binomial()), options).objective
    with jax.enable_x64(True), tracing_context():
        gradient, hessian = (
            list_products(getattr(type(objective), name), objective, np.zeros(7))
            for name in ("evaluate", "hessian")
        )
    assert not any("1009x" in line for line in gradient)
    assert any("1009x" in line for line in hessian)
    assert not any("f32" in line for line in hessian)


def test_counting_the_count_reading_kernels_x():
    hlo = """
%inner (p: f32[6,5]) -> f32[6] {
  %p = f32[6,5]{1,0} parameter(0)
  ROOT %copy = f32[6,5]{0,1} copy(%p)
}

ENTRY %main (X: f32[6,5], a: f32[5]) -> f32[5] {
  %X = f32[6,5]{1,0} parameter(0)
  %a = f32[5]{0} parameter(1)
  %flat = f32[30]{0} bitcast(%X)
  %logits = f32[6]{0} fusion(%X, %a), kind=kLoop, calls=%inner
  %slopes = f32[6]{0} fusion(%logits), kind=kLoop, calls=%other
  ROOT %grad = f32[5]{0} custom-call(%slopes, %flat), custom_call_target="gemm"
}
"""
    assert h100.count_reading_kernels(hlo, 30) == 2
