import gc
import os
from unittest import mock

import jax
import pytest

gc.set_threshold(200_000)  # tracing makes many objects, and compiled programs keep them alive
os.environ["MPLBACKEND"] = "Agg"
# The tests are mostly compilation of small programs, so quick compilation pays.
QUICKLY = "--xla_backend_optimization_level=1 --xla_llvm_disable_expensive_passes=true"
if os.environ.get("JAX_PLATFORMS") == "cpu":
    os.environ.setdefault("XLA_FLAGS", QUICKLY)
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture
def key():
    return jax.random.key(0)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def compilations():
    """A list that grows by one each time that XLA compiles something."""
    seen = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def as_if_on_a_gpu():
    """A context in which gxflow takes a GPU's defaults, whatever it runs on."""
    return lambda: mock.patch.object(jax, "default_backend", lambda: "gpu")
