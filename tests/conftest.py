import os

import jax
import matplotlib as mpl
import pytest
from hypothesis import HealthCheck, settings

from jaxlogreg.data import placement

# Most of the tests' time is compilation. The workers also share the cores, so BLAS gets one each.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
mpl.use("agg")
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

_compilations = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **__: _compilations.append(event) if "backend_compile" in event else None
)


@pytest.fixture
def compilations():
    """A list that grows by one for each XLA compilation."""
    _compilations.clear()
    return _compilations


@pytest.fixture
def as_accelerator(monkeypatch):
    """Lay rows out as for a GPU, on whatever device there is."""
    monkeypatch.setattr(placement, "is_accelerator", lambda device: True)
