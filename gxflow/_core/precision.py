"""Every decision about precision.

On a GPU, float32 products run in TF32 unless told otherwise, and a net may compute in bfloat16.
That suits training and few-step sampling. But rounding shifts log-densities, and a step
controller mistakes it for truncation error.
"""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from .tracing import results

#: The tolerance for sampling images, in standard deviations: a fraction of one level in 256.
PIXEL_TOLERANCE = 2e-3

_TF32_ROUNDING = 2**-10
_TOLERANCE_IN_ROUNDINGS = 1 / 8


def for_solve(*, density: bool, tolerance: float | None) -> contextlib.AbstractContextManager:
    """Full precision for densities, and for adaptive steps whose tolerance TF32 would swamp."""
    is_tight = tolerance is not None and tolerance < _TF32_ROUNDING
    return full() if density or is_tight else contextlib.nullcontext()


def full() -> contextlib.AbstractContextManager:
    return jax.default_matmul_precision("highest")


def working_dtype(x: Array, compute_dtype: str | None) -> DTypeLike:
    """The type that our nets compute in. A reduced one gives way to full precision."""
    if compute_dtype is None or jax.default_matmul_precision.value == "highest":
        return jnp.promote_types(x.dtype, jnp.float32)
    return compute_dtype


def smallest_tolerance(jaxpr: Any) -> float:
    """The tolerance below which a field that computes in under 32 bits shows only its rounding."""
    types = {result.dtype for result in results(jaxpr)}
    coarse = [t for t in types if jnp.issubdtype(t, jnp.floating) and t.itemsize < 4]
    return max((_TOLERANCE_IN_ROUNDINGS * float(jnp.finfo(t).eps) for t in coarse), default=0.0)
