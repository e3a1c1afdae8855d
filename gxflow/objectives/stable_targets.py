"""Targets averaged over the rows of a batch that could have led to the same `xt`.

They have the same expectation and much less variance, which is Rao-Blackwellisation (compare
Xu et al. 2023, "Stable target field"). The source must be independent, default noise.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..paths import Path
from ..spaces.base import Manifold
from ..spaces.manifolds import WINDING_SPREAD, Circle
from .ends import Ends

# Pooling costs the square of these.
_POOL_ROWS, _TORUS_POOL_ROWS = 512, 64
_POOL_PRECISION = 0.02  # the rounding error allowed in a log weight


def pooled_velocity(
    path: Path, manifold: Manifold, t: Float[Array, " n"], ends: Ends, noise: Array | None
) -> Array:
    """The path's velocity, pooled where the law of `xt` given `x1` is known."""
    if isinstance(manifold, Circle) and noise is not None:
        return _pooled_on_torus(path, t, path.sample(t, ends.x0, ends.x1, noise), ends)
    ends = pooled_ends(path, manifold, t, ends)
    return path.velocity(t, ends.x0, ends.x1, noise)


def pooled_ends(path: Path, manifold: Manifold, t: Float[Array, " n"], ends: Ends) -> Ends:
    """Other ends for the same `xt`: their means over the rows that could have led there."""
    if path.diffusion or not manifold.is_flat:
        return ends
    product = functools.partial(jnp.matmul, precision="highest")

    def pool(ratio: Array, x0: Array, x1: Array, labels: Array | None) -> Array:
        # Row j's path meets row i's point with the noise e = x0_i + ratio (x1_i - x1_j). Its log
        # weight, (|x0_i|^2 - |e|^2) / 2, is one matrix product.
        x1 = x1 - x1.mean(0)
        squares, ones = jnp.sum(x1**2, 1, keepdims=True), jnp.ones_like(ratio)
        pull = ratio * (x0 + ratio * x1)
        own = jnp.sum(pull * x1, 1, keepdims=True) - ratio**2 / 2 * squares
        logits = product(
            jnp.hstack([pull, -(ratio**2) / 2, -own]), jnp.hstack([x1, squares, ones]).T
        )
        weights = jnp.exp(jnp.minimum(logits, 60))
        if labels is not None:
            weights = jnp.where(labels[:, None] == labels, weights, 0)
        totals = product(weights, jnp.hstack([x1, ones]))
        # Next to the data, rounding would swamp the weights, and the row keeps its own target.
        reliable = ratio**2 * (squares + 1) < _POOL_PRECISION / jnp.finfo(x1.dtype).eps
        return jnp.where(reliable, totals[:, :-1] / totals[:, -1:] - x1, 0)

    ratio = path.alpha(t) / jnp.maximum(path.sigma(t), 1e-9)
    shift = _in_pools(pool, _POOL_ROWS, ends.cond, ratio, ends.x0, ends.x1)
    return ends._replace(x0=ends.x0 - jax.vmap(jnp.multiply)(ratio, shift), x1=ends.x1 + shift)


def _pooled_on_torus(path: Path, t: Array, xt: Array, ends: Ends) -> Array:
    """Given `x1`, each angle is a wrapped normal, whose three nearest windings hold nearly all."""

    def pool(spread: Array, xt: Array, x1: Array, labels: Array | None) -> Array:
        offsets, variance = Circle().log(x1.T, xt[..., None]), spread[..., None] ** 2 + 1e-12
        # The other windings' weights, relative to the nearest's.
        up, down = (jnp.exp(-math.tau * (math.pi + s * offsets) / variance) for s in (1, -1))
        logits = jnp.log(jnp.prod(1 + up + down, 1)) - jnp.sum(offsets**2 / variance, 1) / 2
        same = True if labels is None else labels[:, None] == labels
        weights = jax.nn.softmax(jnp.where(same, logits, -jnp.inf))
        means = offsets + math.tau * (up - down) / (1 + up + down)
        return jnp.sum(weights[:, None] * means, -1)

    at = path.coefficients(t)
    total = at.alpha + at.sigma
    offset = _in_pools(
        pool, _TORUS_POOL_ROWS, ends.cond, WINDING_SPREAD * at.sigma / total, xt, ends.x1
    )
    return jax.vmap(jnp.multiply)(-at.determinant / (total * jnp.maximum(at.sigma, 1e-5)), offset)


def _in_pools(pool: Callable[..., Array], most: int, cond: Array | None, *arrays: Array) -> Array:
    size = len(arrays[0])
    rows = max(n for n in range(1, most + 1) if size % n == 0)
    labels = None if cond is None else _fingerprints(cond).reshape(-1, rows)
    groups = (array.reshape(size // rows, rows, -1) for array in arrays)
    return jax.vmap(pool)(*groups, labels).reshape(arrays[-1].shape)


def _fingerprints(cond: Array) -> Array:
    """A number for each row, equal where the conditions are: only those rows may be pooled."""
    bits = jax.lax.bitcast_convert_type(cond.astype(jnp.float32), jnp.uint32).reshape(len(cond), -1)
    odd = np.random.default_rng(0).integers(2**32, size=bits.shape[1], dtype=np.uint32) | 1
    return jnp.sum((bits ^ (bits >> 16)) * odd, 1)
