"""Layers that the networks share."""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from .._core.checks import device_floats, is_concrete
from .._core.hardware import is_accelerated
from ..storage import register


@register
class Dense(eqx.Module):
    """An affine map of the last axis, computed in the type of its input."""

    weight: Float[Array, "inputs outputs"]
    bias: Float[Array, " outputs"]

    def __init__(self, inputs: int, outputs: int, *, key: PRNGKeyArray, gain: float = 1.0) -> None:
        self.weight = normal(key, (inputs, outputs), gain / max(inputs, 1) ** 0.5)
        self.bias = normal(key, (outputs,), 0.0)

    def __call__(self, x: Float[Array, "... inputs"]) -> Float[Array, "... outputs"]:
        return x @ self.weight.astype(x.dtype) + self.bias.astype(x.dtype)


def products(x: Float[Array, " inputs"], weights: list[Array]) -> list[Array]:
    """`x @ weight` for weights of one shape. On a GPU it is one product, and one kernel."""
    if not is_accelerated():
        return [x @ weight.astype(x.dtype) for weight in weights]
    stack = jnp.concatenate([weight.ravel() for weight in weights]).reshape(-1, *weights[0].shape)
    # Without the barrier, XLA cuts the gradient up again before it transposes it.
    stack = jax.lax.optimization_barrier(stack)
    return list(jnp.unstack(jnp.einsum("i,kio->ko", x, stack.astype(x.dtype))))


def together(layers: list[Dense], x: Float[Array, " inputs"]) -> list[Array]:
    """Each layer's output, likewise."""
    if not is_accelerated():
        return [layer(x) for layer in layers]
    weight, bias = jax.tree.leaves(jax.tree.map(lambda *parts: jnp.concatenate(parts, -1), *layers))
    edges = np.cumsum([len(layer.bias) for layer in layers])[:-1]
    return jnp.split(x @ weight.astype(x.dtype) + bias.astype(x.dtype), edges, -1)


def normal(key: PRNGKeyArray, shape: tuple[int, ...], scale: float) -> Array:
    """Initial weights. Each new shape would compile a program, so draws come in few sizes."""
    size = math.prod(shape)
    if scale == 0:
        return device_floats(np.zeros(shape))
    draws = jax.random.normal(key, (max(4 ** ((size.bit_length() + 1) // 2), 2**16),))
    draws = np.asarray(draws) if is_concrete(draws) else draws
    return jax.device_put(scale * draws[:size].reshape(shape))


def normalize(x: Array) -> Array:
    """Scale the last axis to a root mean square of 1, summing in at least float32."""
    wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    return (wide * jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-6)).astype(x.dtype)


def dropout(x: Array, rate: float, key: PRNGKeyArray | None) -> Array:
    """With no key, as in sampling, nothing is dropped."""
    if key is None or not rate:
        return x
    return jnp.where(jax.random.bernoulli(key, rate, x.shape), 0, x / (1 - rate))


def check_dropout(rate: float) -> float:
    if not 0 <= rate < 1:
        raise ValueError(f"`dropout` must be at least 0 and below 1, not {rate}.")
    return float(rate)


def keys_for(count: int, key: PRNGKeyArray | None) -> Iterator[PRNGKeyArray | None]:
    return iter([None] * count if key is None else jax.random.split(key, count))


def apply_block(block: Callable[..., Array], remat: bool, *arguments: Any) -> Array:
    return eqx.filter_checkpoint(operator.call)(block, *arguments) if remat else block(*arguments)


def dtype_name(dtype: Any) -> str | None:
    return None if dtype is None else jnp.dtype(dtype).name
