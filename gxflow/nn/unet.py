"""The DDPM++ UNet (Song et al. 2021), as configured by Karras et al. 2022."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .._core.checks import ShapeLike, device_floats
from .._core.hardware import is_accelerated
from .._core.precision import working_dtype
from ..spaces.base import Space
from ..storage import register
from .attention import CrossAttention, SelfAttention
from .base import Net, check_one_sample
from .conditioning import Conditioning, Told
from .images import check_image, padded, shifted, with_channels
from .layers import (
    Dense,
    apply_block,
    check_dropout,
    dropout,
    dtype_name,
    keys_for,
)

Pixels = Float[Array, "height width channels"]


@register
class Convolution(Dense):
    """3 x 3. The weights are kept as one matrix, which is what Muon works on."""

    def __init__(self, inputs: int, outputs: int, *, key: PRNGKeyArray, gain: float = 1.0) -> None:
        super().__init__(9 * inputs, outputs, key=key, gain=gain)

    def __call__(self, x: Pixels) -> Pixels:
        if not is_accelerated():
            # Inside a loop, XLA's own convolution makes a step 40 times slower on a CPU.
            moves = itertools.product((1, 0, -1), (1, 0, -1))
            return Dense.__call__(self, jnp.concatenate([shifted(x, by) for by in moves], -1))
        kernel = self.weight.astype(x.dtype).reshape(3, 3, x.shape[-1], -1)
        layout = ("NHWC", "HWIO", "NHWC")
        y = jax.lax.conv_general_dilated(x[None], kernel, (1, 1), "SAME", dimension_numbers=layout)
        return y[0] + self.bias.astype(x.dtype)


@register
class GroupNorm(eqx.Module):
    """Up to 32 groups of at least 4 channels, with statistics in at least float32."""

    scale: Float[Array, " channels"]
    shift: Float[Array, " channels"]

    def __init__(self, channels: int) -> None:
        self.scale, self.shift = device_floats([1] * channels), device_floats([0] * channels)  # pyright: ignore[reportArgumentType]

    def __call__(self, x: Pixels) -> Pixels:
        channels, wide = x.shape[-1], x.astype(jnp.promote_types(x.dtype, jnp.float32))
        groups = math.gcd(channels, 32, max(channels // 4, 1))

        def mean(values: Array) -> Array:
            return values.mean((0, 1)).reshape(groups, -1).mean(1).repeat(channels // groups)

        wide -= mean(wide)
        gain = jax.lax.rsqrt(mean(wide**2) + 1e-6) * self.scale
        return (wide * gain + self.shift).astype(x.dtype)


@register
class UNetBlock(eqx.Module):
    """Two convolutions, which may halve or double the sides, and then perhaps attention."""

    norms: tuple[GroupNorm, ...]
    up: Convolution
    modulation: Dense
    down: Convolution
    skip: Dense | None
    attention: SelfAttention | None
    reading: CrossAttention | None
    zoom: float = eqx.field(static=True)
    dropout: float = eqx.field(static=True)

    def __init__(
        self,
        inputs: int,
        outputs: int,
        *,
        context: int,
        token_features: int,
        dropout: float,
        zoom: float = 1,
        attends: bool = False,
        key: PRNGKeyArray,
    ) -> None:
        keys, self.zoom, self.dropout = jax.random.split(key, 5), zoom, dropout
        self.norms = tuple(map(GroupNorm, [inputs, outputs, *[outputs] * attends]))
        self.up = Convolution(inputs, outputs, key=keys[0])
        self.modulation = Dense(context, outputs, key=keys[1])
        self.down = Convolution(outputs, outputs, key=key, gain=0.0)
        self.skip = Dense(inputs, outputs, key=keys[2]) if inputs != outputs or zoom != 1 else None
        self.attention = SelfAttention(outputs, 1, gain=0.0, key=keys[3]) if attends else None
        reads = attends and token_features
        self.reading = CrossAttention(outputs, token_features, 1, key=keys[4]) if reads else None

    def __call__(self, x: Pixels, told: Told, key: PRNGKeyArray | None) -> Pixels:
        h = self.up(self._zoomed(jax.nn.silu(self.norms[0](x))))
        h = jax.nn.silu(self.norms[1](h + self.modulation(told.context.astype(x.dtype))))
        skip = x if self.skip is None else self.skip(self._zoomed(x))
        x = (skip + self.down(dropout(h, self.dropout, key))) * math.sqrt(0.5)
        if self.attention is None:
            return x
        tokens = self.norms[2](x).reshape(-1, x.shape[-1])
        read = (
            0 if self.reading is None or told.tokens is None else self.reading(tokens, told.tokens)
        )
        return (x + (self.attention(tokens) + read).reshape(x.shape)) * math.sqrt(0.5)

    def _zoomed(self, x: Pixels) -> Pixels:
        if self.zoom < 1:
            return x.reshape(len(x) // 2, 2, -1, 2, x.shape[-1]).mean((1, 3))
        return x.repeat(2, 0).repeat(2, 1) if self.zoom > 1 else x


@register
class UNet(Net):
    """A convolutional net for images of any size. A new net outputs zero.

    The defaults are DDPM++ for CIFAR-10, with 55.7 million parameters.

    Args:
        shape: `(height, width)` or `(height, width, channels)`. Sides are padded inside the net.
        width: The channels that `multipliers` count in.
        blocks: The blocks at each resolution on the way down; the way up has one more.
        multipliers: The width of each resolution, from the finest.
        attention: The longest side at which blocks attend. The middle of the net always does.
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
        net = gx.UNet((15, 20, 3), 8, 1, multipliers=(1, 2), classes=10, key=jax.random.key(0))
        velocity = eqx.filter_jit(net)(0.5, jnp.ones((15, 20, 3)), 7)
        ```
    """

    conditioning: Conditioning
    first: Convolution
    descent: tuple[UNetBlock, ...]
    middle: tuple[UNetBlock, ...]
    ascent: tuple[UNetBlock, ...]
    norm: GroupNorm
    last: Convolution
    dropout: float = eqx.field(static=True)
    remat: bool = eqx.field(static=True)
    compute_dtype: str | None = eqx.field(static=True)

    def __init__(
        self,
        shape: ShapeLike,
        width: int = 128,
        blocks: int = 4,
        *,
        multipliers: Sequence[int] = (2, 2, 2),
        attention: int = 16,
        cond_shape: ShapeLike | None = None,
        cond_space: Space | None = None,
        classes: int | None = None,
        times: int = 1,
        dropout: float = 0.0,
        remat: bool = False,
        compute_dtype: Any = None,
        key: PRNGKeyArray,
    ) -> None:
        super().__init__(shape, cond_shape, classes, width=width, blocks=blocks)
        check_image(self.shape)
        self.dropout, self.remat = check_dropout(dropout), remat
        self.compute_dtype, channels = dtype_name(compute_dtype), math.prod(self.shape[2:])
        keys = iter(jax.random.split(key, 4 + len(multipliers) * (2 * blocks + 3)))
        self.conditioning = Conditioning(
            4 * width,
            width,
            times=times,
            cond_shape=self.cond_shape,
            cond_space=cond_space,
            classes=classes,
            key=next(keys),
        )
        self.first = Convolution(channels + self.conditioning.channels, width, key=next(keys))
        shared: dict = {"context": 4 * width, "dropout": dropout}
        shared["token_features"] = self.conditioning.token_features

        def block(inputs: int, outputs: int, **kind: Any) -> UNetBlock:
            return UNetBlock(inputs, outputs, **shared, **kind, key=next(keys))

        # As in DDPM++, one resolution attends: the finest that is small enough.
        sides = [math.ceil(max(self.shape[:2]) / 2**level) for level in range(len(multipliers))]
        attending = next((level for level, side in enumerate(sides) if side <= attention), None)
        descent, ascent, skips = [], [], [width]
        for level, multiplier in enumerate(multipliers):
            if level:
                descent.append(block(skips[-1], skips[-1], zoom=0.5))
                skips.append(skips[-1])
            for _ in range(blocks):
                descent.append(block(skips[-1], multiplier * width, attends=level == attending))
                skips.append(multiplier * width)
        size = skips[-1]
        self.middle = block(size, size, attends=True), block(size, size)
        for level, multiplier in reversed(list(enumerate(multipliers))):
            for index in range(blocks + 1):
                attends = level == attending and index == blocks
                ascent.append(block(size + skips.pop(), multiplier * width, attends=attends))
                size = multiplier * width
            ascent += [block(size, size, zoom=2)] if level else []
        self.descent, self.ascent = tuple(descent), tuple(ascent)
        self.norm, self.last = GroupNorm(size), Convolution(size, channels, key=key, gain=0.0)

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
        keys = keys_for(len(self.descent + self.middle + self.ascent), key)

        def through(block: UNetBlock, h: Pixels) -> Pixels:
            return apply_block(block, self.remat, h, told, next(keys))

        halvings = sum(block.zoom < 1 for block in self.descent)
        h = padded(with_channels(x, told.channels), 2**halvings)
        skips = [self.first(h.astype(working_dtype(x, self.compute_dtype)))]
        for block in self.descent:
            skips.append(through(block, skips[-1]))
        h = through(self.middle[1], through(self.middle[0], skips[-1]))
        for block in self.ascent:
            h = through(block, h if block.zoom > 1 else jnp.concatenate([h, skips.pop()], -1))
        out = self.last(jax.nn.silu(self.norm(h))).astype(x.dtype)
        return out[: self.shape[0], : self.shape[1]].reshape(self.shape)
