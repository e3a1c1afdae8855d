"""What the image nets share: checks, padding and patches."""

import itertools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._core.checks import Shape
from ..spaces.inference import is_channels_first


def check_image(shape: Shape) -> None:
    if len(shape) not in (2, 3) or is_channels_first(shape):
        raise ValueError(
            f"Images must be (height, width) or (height, width, channels), not {shape}. "
            "If the channels come first, move them last: images.transpose(0, 2, 3, 1)."
        )


def with_channels(x: Array, extra: Array | None) -> Float[Array, "height width channels"]:
    x = x.reshape(*x.shape[:2], -1)
    return x if extra is None else jnp.concatenate([x, extra], -1)


def padded(x: Array, multiple: int) -> Array:
    """With zeros beyond the far edges, so that every axis but the last is such a multiple."""
    return jnp.pad(x, [(0, -n % multiple) for n in x.shape[:-1]] + [(0, 0)])


def shifted(x: Array, by: tuple[int, int]) -> Array:
    """An image moved down and to the right, with zeros where it came from."""
    return jax.lax.pad(x, jnp.zeros((), x.dtype), [*((n, -n, 0) for n in by), (0, 0, 0)])


def patches(x: Array, side: int) -> Array:
    """Each block of positions as one position, with its numbers along the last axis."""
    x = padded(x, side)
    grid = tuple(n // side for n in x.shape[:-1])
    x = x.reshape(*itertools.chain.from_iterable((n, side) for n in grid), -1)
    return x.transpose(*range(0, x.ndim - 1, 2), *range(1, x.ndim - 1, 2), -1).reshape(*grid, -1)


def from_patches(x: Float[Array, "rows columns numbers"], side: int, shape: Shape) -> Array:
    """The inverse of `patches`, for an image of this shape."""
    rows, columns, _ = x.shape
    x = (
        x.reshape(rows, columns, side, side, -1)
        .swapaxes(1, 2)
        .reshape(rows * side, columns * side, -1)
    )
    return x[: shape[0], : shape[1]].reshape(shape)
