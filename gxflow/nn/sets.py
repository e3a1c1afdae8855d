"""A net for sets, to which the order of the points means nothing (Zaheer et al. 2017)."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .._core.checks import ShapeLike
from ..storage import register
from .base import Net, check_one_sample
from .embeddings import Context
from .layers import Dense
from .resnet import ResidualBlock


@register
class DeepSet(Net):
    """A field for sets: reordering the points reorders the output. A new net outputs zero.

    Each block works on the points one by one, after they have all read their mean.

    Args:
        shape: `(points, *features)`.
        width: The size of each point's residual stream.
        blocks: The number of blocks.
        cond_shape: The shape of a real condition.
        classes: The number of labels, in place of `cond_shape`.
        times: 1 for a field, `net(t, x, cond)`; 2 for a flow map, `net(t, x, cond, t_to)`.
        key: Draws the initial weights.

    Example:
        ```python
        net = gx.DeepSet(shape=(100, 3), key=jax.random.key(0))
        velocity = net(0.5, jnp.ones((100, 3)), None)
        ```
    """

    context: Context
    first: Dense
    pools: tuple[Dense, ...]
    blocks: tuple[ResidualBlock, ...]
    last: Dense
    gain: Dense

    def __init__(
        self,
        shape: ShapeLike,
        width: int = 32,
        blocks: int = 3,
        *,
        cond_shape: ShapeLike | None = None,
        classes: int | None = None,
        times: int = 1,
        key: PRNGKeyArray,
    ) -> None:
        super().__init__(shape, cond_shape, classes, width=width, blocks=blocks)
        features = math.prod(self.shape[1:])
        context_key, first_key, *keys = jax.random.split(key, 2 * blocks + 2)
        self.context = Context(
            width,
            frequencies=4,
            times=times,
            cond_shape=self.cond_shape,
            classes=classes,
            key=context_key,
        )
        self.first = Dense(features, width, key=first_key)
        self.pools = tuple(Dense(width, 2 * width, key=k, gain=0.5) for k in keys[:blocks])
        self.blocks = tuple(ResidualBlock(width, 2 * width, width, key=k) for k in keys[blocks:])
        self.last = Dense(width, features, key=key, gain=0.0)
        self.gain = Dense(width, features, key=key, gain=0.0)

    def __call__(
        self,
        t: ArrayLike,
        x: Float[Array, "*shape"],
        cond: Array | None = None,
        t_to: ArrayLike | None = None,
    ) -> Float[Array, "*shape"]:
        check_one_sample(x, self.shape)
        points, context = x.reshape(len(x), -1), self.context(t, cond, t_to)
        h = self.first(points)
        for pool, block in zip(self.pools, self.blocks, strict=True):
            shift, summary = jnp.split(pool(h.mean(0)), 2)
            h = block(h + shift, context + summary)
        return (self.last(h) + self.gain(context) * points).reshape(self.shape)
