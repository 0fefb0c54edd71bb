"""Each private JAX name still does what the package needs, and is used in one file only."""

import re
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlogreg
from jaxlogreg.backends import compilation, jax_private


def test_the_cpu_device_is_synchronous():
    device = jax_private.create_synchronous_cpu_device()
    assert device.platform == "cpu"
    assert device not in jax.devices("cpu")
    matrix = jax.device_put(np.ones((400, 400), np.float32), device)
    assert jax.jit(lambda matrix: jnp.sin(matrix) @ matrix)(matrix).is_ready()


def test_a_missing_cpu_client_is_a_warning(monkeypatch):
    monkeypatch.delattr("jaxlib.xla_client.make_cpu_client")
    with pytest.warns(RuntimeWarning, match="cannot create a synchronous CPU client"):
        assert jax_private.create_synchronous_cpu_device() in jax.devices("cpu")


def test_outside_trace_gives_concrete_arrays():
    def add_concrete_sum(x):
        with jax_private.outside_trace():
            return_value = float(jnp.ones(3).sum())
        return x + return_value

    assert jax.jit(add_concrete_sum)(1.0) == 4


def test_an_initialized_backend_is_reported():
    jax.devices()
    assert jax_private.is_backend_initialized()


def test_the_barrier_uses_the_distributed_client(monkeypatch):
    from jaxlib._jax import DistributedRuntimeClient

    client = mock.create_autospec(DistributedRuntimeClient, instance=True)
    monkeypatch.setattr("jax._src.distributed.global_state.client", client)
    jax_private.wait_at_barrier("name", 2)
    client.wait_at_barrier.assert_called_once_with("name", 2000)


@pytest.mark.parametrize("name", ["OPTIONS", "_KERNEL_OPTIONS"])
def test_xla_accepts_every_compiler_option(name):
    options = getattr(compilation, name)
    expected = dict(options)
    compilation.compile_program(jnp.negative, [np.float32(0)], options)
    assert options == expected


def test_no_other_file_uses_a_private_name():
    pattern = re.compile(r"jax\._src|\bjaxlib\.|from jaxlib|jax\.core\.(?!Tracer)|__version_info__")
    paths = Path(jaxlogreg.__file__).parent.rglob("*.py")
    assert [path.name for path in paths if pattern.search(path.read_text())] == ["jax_private.py"]
