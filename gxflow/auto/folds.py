"""Finding how many jumps a flow map needs so as not to fold."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from .._core import precision
from .._core.batching import in_blocks
from ..models.base import replaced
from ..models.flow_map import FlowMap, change_of_variables
from .dataset import Dataset

LARGEST_PROBED = 64  # numbers in a sample
#: The jumps that `distill` trains for.
FEWEST_JUMPS = 4
_CANDIDATES = (FEWEST_JUMPS, 8, 16, 32, 64)
_PROBED_NUMBERS, _WIDENING = 2**15, 1.2


def with_density_steps(model: FlowMap, data: Dataset, key: PRNGKeyArray) -> FlowMap:
    """The fewest in which none of thousands of samples fold, tails included."""
    size = math.prod(model.shape)
    if size > LARGEST_PROBED:
        return model
    count = min(_PROBED_NUMBERS // size, 8192)
    cond = data.arrays["cond"][data.drawn(count)] if "cond" in data.arrays else None
    for steps in _CANDIDATES[not model.jumps_back :]:
        z, is_folded = _starts(model, key, count), False
        times = np.asarray(model.grid(model.path, model.start, steps))
        for leg in np.stack([times[:-1], times[1:]], 1):
            z, is_folded = _jumped(model, z, cond, leg)
            if is_folded:
                break
        if not is_folded:
            break
    return replaced(model, density_steps=steps)  # pyright: ignore[reportPossiblyUnboundVariable]


@eqx.filter_jit
def _starts(model: FlowMap, key: PRNGKeyArray, count: int) -> Array:
    z = jax.vmap(model.draw_start)(jax.random.split(key, count))
    return _WIDENING * z if model.manifold.is_flat and model.explicit_source is None else z


@eqx.filter_jit
def _jumped(model: FlowMap, z: Array, cond: Any, leg: Array) -> tuple[Array, Array]:
    def one(z: Array, cond: Any) -> tuple[Array, Array]:
        return change_of_variables(model, model.field.encode(cond), None, z, leg)

    with precision.full():
        z, log_determinants = in_blocks(one, 256, z, cond)
    return z, jnp.isnan(log_determinants).any()
