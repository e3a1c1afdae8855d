"""A transformer whose blocks are modulated by the time and the condition (Peebles and Xie 2023)."""

import abc
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .._core.checks import Shape, ShapeLike, as_optional_shape, as_shape, check_count, device_floats
from ..storage import register
from .embeddings import Context
from .layers import Dense, check_one_sample, normal, normalize

Tokens = Float[Array, "tokens width"]


@register
class AttentionBlock(eqx.Module):
    """Self-attention, then an MLP on each token."""

    modulation: Dense
    attend: Dense
    merge: Dense
    up: Dense
    down: Dense

    def __init__(self, width: int, *, key: PRNGKeyArray) -> None:
        keys = jax.random.split(key, 4)
        self.modulation = Dense(width, 2 * width, key=key, gain=0.0)
        self.attend = Dense(width, 3 * width, key=keys[0])
        self.merge = Dense(width, width, key=keys[1], gain=0.5)
        self.up = Dense(width, 2 * width, key=keys[2])
        self.down = Dense(2 * width, width, key=keys[3], gain=0.5)

    def __call__(self, h: Tokens, context: Array, bias: Float[Array, "heads ..."]) -> Tokens:
        scale, shift = jnp.split(self.modulation(context), 2)
        queries, keys, values = jnp.unstack(
            self.attend(normalize(h)).reshape(len(h), 3, len(bias), -1), axis=1
        )
        logits = jnp.einsum("qhc,khc->hqk", queries, keys) / math.sqrt(keys.shape[-1]) + bias
        h += self.merge(jnp.einsum("hqk,khc->qhc", jax.nn.softmax(logits), values).reshape(h.shape))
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
    heads: int = eqx.field(static=True)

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
        if width % heads:
            raise ValueError(
                f"A width of {width} does not divide into {heads} heads. Change either."
            )
        bias_key, *keys = jax.random.split(key, blocks + 1)
        self.bias = bias and bias(tokens, width, blocks, heads, bias_key)
        self.blocks = tuple(AttentionBlock(width, key=k) for k in keys)
        self.heads = heads

    def __call__(self, h: Tokens, context: Array) -> Tokens:
        biases = jnp.zeros((len(self.blocks), self.heads, 1, 1), h.dtype)
        if self.bias is not None:
            h, biases = h + self.bias.positions, self.bias()
        for block, bias in zip(self.blocks, biases, strict=True):
            h = block(h, context, bias)
        return h


@register
class Transformer(eqx.Module):
    """A field whose tokens are the entries along a sample's first axis. A new net outputs zero.

    Args:
        shape: `(tokens, *features)`.
        width: The size of each token.
        blocks: The number of blocks.
        heads: The number of attention heads, which must divide `width`.
        positions: Whether order matters, as in a series. Without, the net suits a set.
        cond_shape: The shape of a real condition.
        classes: The number of labels, in place of `cond_shape`.
        times: 1 for a field, `net(t, x, cond)`; 2 for a flow map, `net(t, x, cond, t_to)`.
        key: Draws the initial weights.

    Example:
        ```python
        net = gx.Transformer(shape=(16, 3), key=jax.random.key(0))
        velocity = net(0.5, jnp.ones((16, 3)), None)
        ```
    """

    context: Context
    first: Dense
    trunk: Trunk
    last: Dense
    shape: Shape = eqx.field(static=True)
    cond_shape: Shape | None = eqx.field(static=True)
    classes: int | None = eqx.field(static=True)

    def __init__(
        self,
        shape: ShapeLike,
        width: int = 32,
        blocks: int = 4,
        *,
        heads: int = 4,
        positions: bool = True,
        cond_shape: ShapeLike | None = None,
        classes: int | None = None,
        times: int = 1,
        key: PRNGKeyArray,
    ) -> None:
        self.shape, self.cond_shape = as_shape(shape), as_optional_shape(cond_shape)
        self.classes, features = classes, math.prod(self.shape[1:])
        context_key, first_key, trunk_key = jax.random.split(key, 3)
        self.context = Context(
            width,
            frequencies=4,
            times=times,
            cond_shape=self.cond_shape,
            classes=classes,
            key=context_key,
        )
        self.first = Dense(features, width, key=first_key)
        bias = ByDistance if positions else None
        self.trunk = Trunk(self.shape[0], width, blocks, heads, bias=bias, key=trunk_key)
        self.last = Dense(width, features, key=key, gain=0.0)

    def __call__(
        self,
        t: ArrayLike,
        x: Float[Array, "*shape"],
        cond: Array | None = None,
        t_to: ArrayLike | None = None,
    ) -> Float[Array, "*shape"]:
        check_one_sample(x, self.shape)
        context = self.context(t, cond, t_to)
        h = self.trunk(self.first(x.reshape(len(x), -1)) + context, context)
        return self.last(h).reshape(self.shape)
