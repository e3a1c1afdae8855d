"""A light transformer over a joint model's variables."""

import abc

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from .._core.checks import check_count, device_floats
from ..storage import register
from .attention import SelfAttention, Tokens
from .layers import (
    Dense,
    normal,
    normalize,
)


@register
class AttentionBlock(eqx.Module):
    """Self-attention, then an MLP on each token. It is the lighter block, for small models."""

    modulation: Dense
    attention: SelfAttention
    up: Dense
    down: Dense

    def __init__(self, width: int, heads: int, *, key: PRNGKeyArray) -> None:
        keys = jax.random.split(key, 3)
        self.modulation = Dense(width, 2 * width, key=key, gain=0.0)
        self.attention = SelfAttention(width, heads, gain=0.5, key=keys[0])
        self.up = Dense(width, 2 * width, key=keys[1])
        self.down = Dense(2 * width, width, key=keys[2], gain=0.5)

    def __call__(self, h: Tokens, context: Array, bias: Array | None) -> Tokens:
        scale, shift = jnp.split(self.modulation(context), 2)
        h += self.attention(normalize(h), bias)
        return h + self.down(jax.nn.silu(self.up(normalize(h) * (1 + scale) + shift)))


class AttentionBias(eqx.Module):
    """A learnt embedding of each token's position, and a learnt bias of the attention logits."""

    positions: Tokens

    @abc.abstractmethod
    def __call__(self) -> Float[Array, "blocks heads tokens tokens"]:
        """The biases."""


@register
class ByDistance(AttentionBias):
    """For a series. It starts by favouring near tokens."""

    distances: Float[Array, "blocks heads 2*tokens-1"]

    def __init__(self, tokens: int, width: int, blocks: int, heads: int, key: PRNGKeyArray) -> None:
        slopes = np.tile(np.r_[1, 0.5, np.zeros(heads)][:heads], (blocks, 1))
        self.positions = normal(key, (tokens, width), 0.3)
        self.distances = device_floats(-slopes[..., None] * np.abs(np.arange(1 - tokens, tokens)))

    def __call__(self) -> Float[Array, "blocks heads tokens tokens"]:
        index = np.arange(len(self.positions))
        return self.distances[..., index - index[:, None] + len(index) - 1]


@register
class ByPair(AttentionBias):
    """For a few variables whose order means nothing."""

    pairs: Float[Array, "blocks heads tokens tokens"]

    def __init__(self, tokens: int, width: int, blocks: int, heads: int, key: PRNGKeyArray) -> None:
        self.positions = normal(key, (tokens, width), 1.0)
        self.pairs = normal(key, (blocks, heads, tokens, tokens), 0.0)

    def __call__(self) -> Float[Array, "blocks heads tokens tokens"]:
        return 3 * self.pairs  # so that they learn sooner than the weights


@register
class Trunk(eqx.Module):
    """Attention blocks over tokens of any origin. With no `bias`, the tokens are a set."""

    bias: AttentionBias | None
    blocks: tuple[AttentionBlock, ...]

    def __init__(
        self,
        tokens: int,
        width: int,
        blocks: int,
        heads: int,
        *,
        bias: type[ByDistance | ByPair] | None,
        key: PRNGKeyArray,
    ) -> None:
        for name, value in {"width": width, "blocks": blocks, "heads": heads}.items():
            check_count(value, name)
        bias_key, *keys = jax.random.split(key, blocks + 1)
        self.bias = bias and bias(tokens, width, blocks, heads, bias_key)
        self.blocks = tuple(AttentionBlock(width, heads, key=k) for k in keys)

    def __call__(self, h: Tokens, context: Array) -> Tokens:
        biases = [None] * len(self.blocks)
        if self.bias is not None:
            h, biases = h + self.bias.positions, self.bias()
        for block, bias in zip(self.blocks, biases, strict=True):
            h = block(h, context, bias)
        return h
