"""Which hardware the present call runs on."""

import contextlib
import contextvars
import os
from collections.abc import Callable, Iterator

import jax

_target: contextvars.ContextVar[str | None] = contextvars.ContextVar("target", default=None)


@contextlib.contextmanager
def targeting(name: str) -> Iterator[None]:
    """Trace with the defaults of a platform that need not be present, as for an export."""
    token = _target.set(name)
    try:
        yield
    finally:
        _target.reset(token)


def platform() -> str:
    """`"cpu"`, `"gpu"` or `"tpu"`: that of `jax.default_device` if one is set."""
    device = _target.get() or jax.default_device.value
    return jax.default_backend() if device is None else getattr(device, "platform", device)


def is_accelerated() -> bool:
    return platform() != "cpu"


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def thread_settings() -> Callable[[], contextlib.AbstractContextManager]:
    """A context that gives another thread this one's float type and default device."""
    x64, device = jax.enable_x64.value, jax.default_device.value

    @contextlib.contextmanager
    def settings() -> Iterator[None]:
        with jax.enable_x64(x64), jax.default_device(device):
            yield

    return settings


_fuses_attention = contextvars.ContextVar("fuses_attention", default=False)


@contextlib.contextmanager
def fusing_attention() -> Iterator[None]:
    """Marks code that takes no forward-mode derivative, which cuDNN's attention does not have."""
    token = _fuses_attention.set(True)
    try:
        yield
    finally:
        _fuses_attention.reset(token)


def has_cudnn_attention() -> bool:
    """It needs a card of the Ampere generation or later that is present, and not just a target."""
    if not _fuses_attention.get() or _target.get() is not None or platform() != "gpu":
        return False
    capability = getattr(jax.devices()[0], "compute_capability", "0")
    return "NVIDIA" in jax.devices()[0].device_kind and float(capability) >= 8
