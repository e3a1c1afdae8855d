"""Multi-head attention."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from .._core.hardware import has_cudnn_attention
from ..storage import register
from .layers import Dense

Tokens = Float[Array, "tokens width"]
Heads = Float[Array, "tokens heads size"]

_LARGEST_FUSED_HEAD = 128


def check_heads(width: int, heads: int) -> None:
    if width % heads:
        raise ValueError(f"A width of {width} does not divide into {heads} heads. Change either.")


def attend(queries: Heads, keys: Heads, values: Heads, bias: Array | None = None) -> Tokens:
    """Softmax attention. In half precision on an NVIDIA card, it is cuDNN's fused kernel."""
    size = keys.shape[-1]
    is_fusable = bias is None and keys.dtype.itemsize == 2 and size % 8 == 0
    if (
        is_fusable
        and size <= _LARGEST_FUSED_HEAD
        and len(keys) % 2 == len(queries) % 2 == 0
        and has_cudnn_attention()
    ):
        mixed = jax.nn.dot_product_attention(queries, keys, values, implementation="cudnn")
        return mixed.reshape(len(queries), -1)
    wide = jnp.promote_types(keys.dtype, jnp.float32)
    logits = jnp.einsum("qhc,khc->hqk", queries, keys, preferred_element_type=wide)
    logits /= math.sqrt(size)
    weights = jax.nn.softmax(logits if bias is None else logits + bias).astype(values.dtype)
    return jnp.einsum("hqk,khc->qhc", weights, values).reshape(len(queries), -1)


@register
class SelfAttention(eqx.Module):
    """Each token reads the others."""

    project: Dense
    merge: Dense
    heads: int = eqx.field(static=True)

    def __init__(self, width: int, heads: int, *, gain: float, key: PRNGKeyArray) -> None:
        check_heads(width, heads)
        project_key, merge_key = jax.random.split(key)
        self.project, self.heads = Dense(width, 3 * width, key=project_key), heads
        self.merge = Dense(width, width, key=merge_key, gain=gain)

    def __call__(self, h: Tokens, bias: Array | None = None) -> Tokens:
        parts = jnp.unstack(self.project(h).reshape(len(h), 3, self.heads, -1), axis=1)
        return self.merge(attend(*parts, bias))  # pyright: ignore[reportCallIssue]


@register
class CrossAttention(eqx.Module):
    """Each token reads a condition's tokens, of which those that are NaN are padding."""

    ask: Dense
    offer: Dense
    merge: Dense
    heads: int = eqx.field(static=True)

    def __init__(self, width: int, features: int, heads: int, *, key: PRNGKeyArray) -> None:
        keys, self.heads = jax.random.split(key, 2), heads
        self.ask = Dense(width, width, key=keys[0])
        self.offer = Dense(features, 2 * width, key=keys[1])
        self.merge = Dense(width, width, key=key, gain=0.0)

    def __call__(self, h: Tokens, tokens: Float[Array, "length features"]) -> Tokens:
        is_padding = jnp.isnan(tokens).any(1)
        offers = self.offer(jnp.where(is_padding[:, None], 0, tokens).astype(h.dtype))
        keys, values = jnp.unstack(offers.reshape(len(tokens), 2, self.heads, -1), axis=1)
        queries = self.ask(h).reshape(len(h), self.heads, -1)
        return self.merge(attend(queries, keys, values, jnp.where(is_padding, -1e9, 0)))
