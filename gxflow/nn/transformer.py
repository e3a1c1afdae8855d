"""A transformer whose blocks are modulated by the time and the condition (Peebles and Xie 2023)."""

import math
from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .._core.checks import ShapeLike, check_count
from .._core.precision import working_dtype
from ..spaces.base import Space
from ..storage import register
from .attention import CrossAttention, SelfAttention, Tokens
from .base import Net, check_one_sample
from .conditioning import Conditioning, Told
from .images import check_image, from_patches, patches, with_channels
from .layers import (
    Dense,
    apply_block,
    check_dropout,
    dropout,
    dtype_name,
    keys_for,
    normal,
    normalize,
)

_DIT_SIZES = {"S": (384, 12, 6), "B": (768, 12, 12), "L": (1024, 24, 16), "XL": (1152, 28, 16)}
_DIT_HEAD, _DIT_TIME_FEATURES = 64, 256


@register
class DiTBlock(eqx.Module):
    """The adaLN-Zero block, with cross-attention between its halves if there are tokens to read."""

    modulation: Dense
    attention: SelfAttention
    reading: CrossAttention | None
    up: Dense
    down: Dense
    dropout: float = eqx.field(static=True)

    def __init__(
        self, width: int, heads: int, token_features: int, dropout: float, *, key: PRNGKeyArray
    ) -> None:
        keys, self.dropout = jax.random.split(key, 4), dropout
        self.modulation = Dense(width, 6 * width, key=key, gain=0.0)
        self.attention = SelfAttention(width, heads, gain=1.0, key=keys[0])
        self.reading = (
            CrossAttention(width, token_features, heads, key=keys[1]) if token_features else None
        )
        self.up = Dense(width, 4 * width, key=keys[2])
        self.down = Dense(4 * width, width, key=keys[3])

    def __call__(self, h: Tokens, told: Told, key: PRNGKeyArray | None) -> Tokens:
        first, second = self.modulation(told.context.astype(h.dtype)).reshape(2, 3, -1)
        h += first[2] * self.attention(_modulated(h, first))
        if self.reading is not None and told.tokens is not None:
            h += self.reading(normalize(h), told.tokens)
        hidden = jax.nn.gelu(self.up(_modulated(h, second)))
        return h + second[2] * self.down(dropout(hidden, self.dropout, key))


def _modulated(h: Tokens, modulation: Array) -> Tokens:
    return normalize(h - h.mean(-1, keepdims=True)) * (1 + modulation[0]) + modulation[1]


@register
class Transformer(Net):
    """A DiT, whose tokens are an image's patches or the entries along a sample's first axis.

    A new net outputs zero.

    Args:
        shape: `(tokens, *features)`; or with a `patch`, that of an image, which is padded to fit.
        width: The size of each token.
        blocks: The number of blocks.
        patch: The side of a patch.
        heads: The number of attention heads, which must divide `width`. By default, width / 64.
        positions: Whether order matters, as in a series. Without, the net suits a set.
        cond_shape: The shape of a real condition.
        cond_space: `Series()` or `Set()` to attend to the condition's tokens, or `Image()` to
            resize it and add it as channels. Otherwise it is read as a vector.
        classes: The number of labels, in place of `cond_shape`.
        times: 1 for a field, `net(t, x, cond)`; 2 for a flow map, `net(t, x, cond, t_to)`.
        dropout: The share of activations that are dropped when the net is given a `key`.
        remat: Recompute each block in the backward pass, to save memory.
        compute_dtype: A type such as `jnp.bfloat16` for the blocks.
        key: Draws the initial weights.

    Example:
        ```python
        net = gx.Transformer(shape=(16, 16, 3), patch=4, classes=10, key=jax.random.key(0))
        velocity = net(0.5, jnp.ones((16, 16, 3)), 7)
        ```
    """

    conditioning: Conditioning
    first: Dense
    positions: Tokens | None
    blocks: tuple[DiTBlock, ...]
    modulation: Dense
    last: Dense
    patch: int | None = eqx.field(static=True)
    dropout: float = eqx.field(static=True)
    remat: bool = eqx.field(static=True)
    compute_dtype: str | None = eqx.field(static=True)

    def __init__(
        self,
        shape: ShapeLike,
        width: int = 32,
        blocks: int = 4,
        *,
        patch: int | None = None,
        heads: int | None = None,
        positions: bool = True,
        cond_shape: ShapeLike | None = None,
        cond_space: Space | None = None,
        classes: int | None = None,
        times: int = 1,
        dropout: float = 0.0,
        remat: bool = False,
        compute_dtype: Any = None,
        key: PRNGKeyArray,
    ) -> None:
        heads = max(width // _DIT_HEAD, 2 - width % 2) if heads is None else heads
        check_count(1 if patch is None else patch, "patch")
        super().__init__(shape, cond_shape, classes, width=width, blocks=blocks, heads=heads)
        self.patch, self.remat = patch, remat
        self.dropout, self.compute_dtype = check_dropout(dropout), dtype_name(compute_dtype)
        context_key, first_key, position_key, *keys = jax.random.split(key, blocks + 3)
        self.conditioning = reading = Conditioning(
            width,
            min(width, _DIT_TIME_FEATURES),
            times=times,
            cond_shape=self.cond_shape,
            cond_space=cond_space,
            classes=classes,
            key=context_key,
        )
        if patch is None:
            if reading.channels:
                raise ValueError("An aligned image needs a net of images: pass `patch`.")
            tokens, inputs = self.shape[0], (outputs := math.prod(self.shape[1:]))
        else:
            check_image(self.shape)
            tokens = math.prod(math.ceil(side / patch) for side in self.shape[:2])
            outputs = patch**2 * math.prod(self.shape[2:])
            inputs = outputs + patch**2 * reading.channels
        self.first = Dense(inputs, width, key=first_key)
        self.positions = normal(position_key, (tokens, width), 0.5) if positions else None
        self.blocks = tuple(
            DiTBlock(width, heads, reading.token_features, dropout, key=k) for k in keys
        )
        self.modulation = Dense(width, 2 * width, key=key, gain=0.0)
        self.last = Dense(width, outputs, key=key, gain=0.0)

    @staticmethod
    def dit(size: str, shape: ShapeLike, *, patch: int = 2, **options: Any) -> "Transformer":
        """DiT-S, B, L or XL, by that letter: 33, 130, 458 or 675 million parameters."""
        if size not in _DIT_SIZES:
            raise ValueError(f"`size` must be one of {list(_DIT_SIZES)}, not {size!r}.")
        width, blocks, heads = _DIT_SIZES[size]
        return Transformer(shape, width, blocks, heads=heads, patch=patch, **options)

    def __call__(
        self,
        t: ArrayLike,
        x: Float[Array, "*shape"],
        cond: Array | None = None,
        t_to: ArrayLike | None = None,
        *,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "*shape"]:
        check_one_sample(x, self.shape)
        told = self.conditioning(t, cond, t_to, self.shape[:2])
        grid = (
            x.reshape(len(x), -1)
            if self.patch is None
            else patches(with_channels(x, told.channels), self.patch)
        )
        h = self.first(
            grid.reshape(-1, grid.shape[-1]).astype(working_dtype(x, self.compute_dtype))
        )
        h = h if self.positions is None else h + self.positions.astype(h.dtype)
        for block, block_key in zip(self.blocks, keys_for(len(self.blocks), key), strict=True):
            h = apply_block(block, self.remat, h, told, block_key)
        out = self.last(_modulated(h.astype(x.dtype), self.modulation(told.context).reshape(2, -1)))
        if self.patch is None:
            return out.reshape(self.shape)
        return from_patches(out.reshape(*grid.shape[:2], -1), self.patch, self.shape)
