"""A residual network for vectors."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .._core.checks import ShapeLike
from .._core.precision import working_dtype
from ..storage import register
from .base import Net, check_one_sample
from .embeddings import Context
from .layers import Dense, dtype_name, normal, normalize, products


class Factors(NamedTuple):
    """A net at one time and condition, as `leave(core(enter(x))) + gain * x` on flat samples.

    `enter` and `leave` are affine, so their part of a divergence is the same for every row.
    """

    enter: Callable[[Array], Array]
    core: Callable[[Array], tuple[Array, Array]]
    leave: Callable[[tuple[Array, Array]], Array]
    gain: Array


@register
class ResidualBlock(eqx.Module):
    """`h + down(silu(up(h) * (1 + scale) + shift))`, with scale and shift from the context."""

    up: Dense
    down: Dense
    scale: Float[Array, "context hidden"]
    shift: Float[Array, "context hidden"]

    def __init__(self, width: int, hidden: int, context: int, *, key: PRNGKeyArray) -> None:
        up_key, down_key = jax.random.split(key)
        self.up = Dense(width, hidden, key=up_key)
        self.down = Dense(hidden, width, key=down_key, gain=0.5)
        self.scale = normal(key, (context, hidden), 0.0)
        self.shift = normal(key, (context, hidden), 0.0)

    def __call__(self, h: Array, context: Array) -> Array:
        return h + self.down(self.hidden(h, *products(context, [self.scale, self.shift])))

    def hidden(self, h: Array, scale: Array, shift: Array) -> Array:
        return jax.nn.silu(self.up(h) * (1 + scale) + shift)


@register
class GatedBlock(eqx.Module):
    """`h + down(silu(a) * b)`, with `a` and `b` from the normalised `h` (Shazeer 2020)."""

    up: Dense
    down: Dense

    def __init__(self, width: int, *, key: PRNGKeyArray) -> None:
        up_key, down_key = jax.random.split(key)
        self.up = Dense(width, 2 * width, key=up_key)
        self.down = Dense(width, width, key=down_key, gain=0.5)

    def __call__(self, h: Array) -> Array:
        gate, value = jnp.split(self.up(normalize(h)), 2, -1)
        return h + self.down(jax.nn.silu(gate) * value)


@register
class TimeDependentResNet(Net):
    """Residual blocks modulated by Fourier features of time. A new net outputs zero.

    Args:
        shape: The shape of one sample, which the net flattens.
        width: The size of the residual stream.
        hidden: The size of each block's hidden layer.
        blocks: The number of blocks.
        cond_shape: The shape of a real condition.
        classes: The number of labels, in place of `cond_shape`.
        times: 1 for a field, `net(t, x, cond)`; 2 for a flow map, `net(t, x, cond, t_to)`.
        frequencies: The number of Fourier frequencies for each time.
        compute_dtype: A type such as `jnp.bfloat16` for the blocks. Weights and times
            stay in float32.
        key: Draws the initial weights.

    Example:
        ```python
        net = gx.TimeDependentResNet(shape=(2,), key=jax.random.key(0))
        velocity = net(0.5, jnp.ones(2), None)
        ```
    """

    context: Context
    first: Dense
    blocks: tuple[ResidualBlock, ...]
    last: Dense
    gain: Dense
    compute_dtype: str | None = eqx.field(static=True)

    def __init__(
        self,
        shape: ShapeLike,
        width: int = 32,
        hidden: int = 64,
        blocks: int = 3,
        *,
        cond_shape: ShapeLike | None = None,
        classes: int | None = None,
        times: int = 1,
        frequencies: int = 4,
        compute_dtype: Any = None,
        key: PRNGKeyArray,
    ) -> None:
        super().__init__(shape, cond_shape, classes, width=width, blocks=blocks, hidden=hidden)
        self.compute_dtype = dtype_name(compute_dtype)
        size = math.prod(self.shape)
        inputs = size if self.cond_shape is None else size + math.prod(self.cond_shape)
        context = max(16, width // 4)
        context_key, first_key, *block_keys = jax.random.split(key, blocks + 2)
        self.context = Context(
            context,
            frequencies=frequencies,
            times=times,
            cond_shape=self.cond_shape,
            classes=classes,
            key=context_key,
        )
        self.first = Dense(inputs, width, key=first_key)
        self.blocks = tuple(ResidualBlock(width, hidden, context, key=k) for k in block_keys)
        self.last = Dense(width, size, key=key, gain=0.0)
        self.gain = Dense(context, size, key=key, gain=0.0)

    def __call__(
        self,
        t: ArrayLike,
        x: Float[Array, "*shape"],
        cond: Array | None = None,
        t_to: ArrayLike | None = None,
    ) -> Float[Array, "*shape"]:
        enter, core, leave, gain = self.affine_factors(t, x, cond, t_to)
        flat = jnp.ravel(x)
        # The direct term carries the noise that a stream narrower than the data cannot.
        return (leave(core(enter(flat))) + gain * flat).reshape(self.shape)

    def affine_factors(
        self, t: ArrayLike, x: Array, cond: Array | None = None, t_to: ArrayLike | None = None
    ) -> Factors:
        """The net in the form from which its exact divergence is cheapest."""
        check_one_sample(x, self.shape)
        context, dtype = self.context(t, cond, t_to), working_dtype(x, self.compute_dtype)
        weights = [weight for block in self.blocks for weight in (block.scale, block.shift)]
        modulations = iter(products(context.astype(dtype), weights))
        *blocks, final = [(block, next(modulations), next(modulations)) for block in self.blocks]

        def enter(flat: Array) -> Array:
            if self.cond_shape is not None and cond is not None:
                flat = jnp.concatenate([flat, jnp.ravel(cond)])
            return self.first(flat.astype(dtype))

        def core(h: Array) -> tuple[Array, Array]:
            for block, scale, shift in blocks:
                h += block.down(block.hidden(h, scale, shift))
            return h, final[0].hidden(h, *final[1:])

        def leave(inner: tuple[Array, Array]) -> Array:
            return self.last(inner[0] + final[0].down(inner[1]))

        return Factors(enter, core, leave, self.gain(context))
