"""Patch networks for images, which are all matrix products."""

import abc
import itertools
import math
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .._core.checks import Shape, ShapeLike, check_count
from .._core.precision import working_dtype
from ..storage import register
from . import images
from .base import Net, check_one_sample
from .embeddings import Context
from .layers import Dense, dtype_name, normal, normalize, together

_SUMMARY = 8  # the whole-image path reads and writes one in this many of a patch's channels
_TEMPLATE = 16  # channels of each patch that the context writes
_MOST_PATCHES = 64

Patches = Float[Array, "patches width"]


class AbstractMixerBlock(eqx.Module):
    """Two residual updates: one from a summary of the whole image, one within each patch."""

    gather: Dense
    whole_up: Dense
    whole_context: Dense
    whole_down: Dense
    scatter: Dense
    modulation: Dense
    up: Dense
    down: Dense

    def __init__(self, patches: int, width: int, hidden: int, *, key: PRNGKeyArray) -> None:
        keys, summary = jax.random.split(key, 6), math.ceil(width / _SUMMARY)
        self.gather = Dense(width, summary, key=keys[0])
        self.whole_up = Dense(patches * summary, 2 * width, key=keys[1])
        self.whole_context = Dense(width, 2 * width, key=key, gain=0.0)
        self.whole_down = Dense(2 * width, patches * summary, key=keys[2])
        self.scatter = Dense(summary, width, key=keys[3], gain=0.3)
        self.modulation = Dense(width, 2 * width, key=key, gain=0.0)
        self.up = Dense(width, hidden, key=keys[4])
        self.down = Dense(hidden, width, key=keys[5], gain=0.5)

    def __call__(self, h: Patches, bias: Array, modulation: Array, grid: Shape) -> Patches:
        """`bias` and `modulation` are the outputs of `whole_context` and `modulation`."""
        whole = self.whole_up(self.gather(normalize(h)).ravel()) + bias
        h += self.scatter(self.whole_down(jax.nn.silu(whole)).reshape(len(h), -1))
        scale, shift = jnp.split(modulation, 2)
        return h + self.down(self.hidden(normalize(h) * (1 + scale) + shift, grid))

    @abc.abstractmethod
    def hidden(self, h: Patches, grid: Shape) -> Array:
        """The hidden layer of each patch, of which there are `grid` rows and columns."""


@register
class MixerBlock(AbstractMixerBlock):
    """Each patch is worked alone."""

    def __init__(self, patches: int, width: int, *, key: PRNGKeyArray) -> None:
        super().__init__(patches, width, 2 * width, key=key)

    def hidden(self, h: Patches, grid: Shape) -> Array:
        return jax.nn.silu(self.up(h))


@register
class ShiftBlock(AbstractMixerBlock):
    """A gated layer, half of whose channels come from a patch's four neighbours."""

    gate: Dense

    def __init__(self, patches: int, width: int, *, key: PRNGKeyArray) -> None:
        key, gate_key = jax.random.split(key)
        super().__init__(patches, width, width, key=key)
        self.gate = Dense(width, width, key=gate_key)

    def hidden(self, h: Patches, grid: Shape) -> Array:
        share = math.ceil(h.shape[1] / 8)
        *moving, staying = jnp.split(h.reshape(*grid, -1), [share * i for i in range(1, 5)], -1)
        moved = map(images.shifted, moving, [(0, 1), (0, -1), (1, 0), (-1, 0)])
        h = jnp.concatenate([*moved, staying], -1).reshape(h.shape)
        return self.up(h) * jax.nn.silu(self.gate(h))


class AbstractMixer(Net):
    """Patches meet through a narrow path that sees the whole image. A new net outputs zero.

    On a CPU, that learns much faster than attention does.
    """

    context: Context
    first: Dense
    positions: Float[Array, "patches width"]
    template: Dense
    paint: Dense
    blocks: tuple[AbstractMixerBlock, ...]
    last_scale: Dense
    last: Dense
    gain: Dense
    patch: int = eqx.field(static=True)
    compute_dtype: str | None = eqx.field(static=True)
    block: ClassVar[type[MixerBlock | ShiftBlock]]
    #: How many numbers the last layer gives for each pixel.
    outputs: ClassVar[int]

    def __init__(
        self,
        shape: ShapeLike,
        width: int = 64,
        blocks: int = 3,
        *,
        patch: int | None = None,
        cond_shape: ShapeLike | None = None,
        classes: int | None = None,
        times: int = 1,
        frequencies: int = 4,
        compute_dtype: Any = None,
        key: PRNGKeyArray,
    ) -> None:
        super().__init__(shape, cond_shape, classes, width=width, blocks=blocks)
        images.check_image(self.shape)
        self.patch = _default_patch(self.shape) if patch is None else patch
        check_count(self.patch, "patch")
        self.compute_dtype = dtype_name(compute_dtype)
        patches = math.prod(math.ceil(side / self.patch) for side in self.shape[:2])
        values = self.patch**2 * math.prod(self.shape[2:])
        context_key, first_key, position_key, paint_key, *keys = jax.random.split(key, blocks + 4)
        self.context = Context(
            width,
            frequencies=frequencies,
            times=times,
            cond_shape=self.cond_shape,
            classes=classes,
            key=context_key,
        )
        self.first = Dense(values, width, key=first_key)
        self.positions = normal(position_key, (patches, width), 0.5)
        self.template = Dense(width, patches * _TEMPLATE, key=key, gain=0.0)
        self.paint = Dense(_TEMPLATE, width, key=paint_key)
        self.blocks = tuple(self.block(patches, width, key=k) for k in keys)
        self.last_scale = Dense(width, width, key=key, gain=0.0)
        self.last = Dense(width, self.outputs * values, key=key, gain=0.0)
        self.gain = Dense(width, values, key=key, gain=0.0)

    def __call__(
        self,
        t: ArrayLike,
        x: Float[Array, "*shape"],
        cond: Array | None = None,
        t_to: ArrayLike | None = None,
    ) -> Float[Array, "*shape"]:
        check_one_sample(x, self.shape)
        precise_context = self.context(t, cond, t_to)
        grid = images.patches(images.with_channels(x, None), self.patch)
        patches = grid.reshape(-1, grid.shape[-1])
        dtype = working_dtype(x, self.compute_dtype)
        context = precise_context.astype(dtype)
        h = self.first(patches.astype(dtype)) + self.positions.astype(dtype)
        readers = [layer for b in self.blocks for layer in (b.whole_context, b.modulation)]
        template, last_scale, *read = together([self.template, self.last_scale, *readers], context)
        # A template made from the context alone gives each patch the look of its label.
        h += self.paint(template.reshape(len(h), _TEMPLATE))
        for block, bias, modulation in zip(self.blocks, read[::2], read[1::2], strict=True):
            h = block(h, bias, modulation, grid.shape[:2])
        out = self.pixels(self.last(normalize(h) * (1 + last_scale)), patches)
        out += self.gain(precise_context) * patches
        return images.from_patches(out.reshape(grid.shape), self.patch, self.shape)

    @abc.abstractmethod
    def pixels(self, last: Array, patches: Array) -> Array:
        """The output for each patch, from the last layer's and the input."""


@register
class PatchMixer(AbstractMixer):
    """An MLP-Mixer (Tolstikhin et al. 2021). It takes the arguments of `ShiftMixer`."""

    block, outputs = MixerBlock, 1
    __init__ = AbstractMixer.__init__  # for type checkers

    def pixels(self, last: Array, patches: Array) -> Array:
        return last


@register
class ShiftMixer(AbstractMixer):
    """A mixer whose patches also read their neighbours, by a spatial shift (Yu et al. 2022).

    It gives each pixel a gain as well as an offset, so it can cancel the noise on a flat area.

    Args:
        shape (ShapeLike): `(height, width)`, with any channels last. Sides are padded inside.
        width (int): The channels of each patch.
        blocks (int): The number of blocks.
        patch (int): The side of a patch. By default, the smallest that gives at most 64 patches.
        cond_shape (ShapeLike): The shape of a real condition.
        classes (int): The number of labels, in place of `cond_shape`.
        times (int): 1 for a field; 2 for a flow map, `net(t, x, cond, t_to)`.
        frequencies (int): The number of Fourier frequencies for each time.
        compute_dtype (Any): A type such as `jnp.bfloat16` for the blocks. Weights and times
            stay in float32.
        key (PRNGKeyArray): Draws the initial weights.

    Example:
        ```python
        net = gx.ShiftMixer(shape=(28, 28), classes=10, key=jax.random.key(0))
        velocity = net(0.5, jnp.ones((28, 28)), 7)
        ```
    """

    block, outputs = ShiftBlock, 2
    __init__ = AbstractMixer.__init__  # for type checkers

    def pixels(self, last: Array, patches: Array) -> Array:
        offset, gain = jnp.split(last, 2, -1)
        return offset + gain * patches


def _default_patch(shape: Shape) -> int:
    """The smallest that gives at most 64 patches, and needs no padding if a near one does not."""
    side = next(
        n
        for n in itertools.count(2)
        if math.ceil(shape[0] / n) * math.ceil(shape[1] / n) <= _MOST_PATCHES
    )
    return next((n for n in range(side, 2 * side) if shape[0] % n == shape[1] % n == 0), side)
