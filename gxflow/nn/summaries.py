"""Summary nets, which turn one condition into a vector. NaN is padding."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from .._core import precision
from .._core.checks import ShapeLike, as_shape, device_floats
from .._core.frozen import Frozen
from ..storage import register
from .images import patches
from .layers import Dense

Summary = Callable[[Any], Array]

_LAGS, _MOST_CROSSED = 8, 8
_FEWEST_PATCHES, _MOST_PATCHES = 6, 128


def _present(x: Array) -> tuple[Array, Array]:
    """The values with 0 for padding, and a mask with one entry for each point."""
    is_present = ~jnp.isnan(x).any(-1, keepdims=True)
    return jnp.where(is_present, x, 0), is_present.astype(x.dtype)


def _mean(values: Array, is_present: Array) -> Array:
    axes = tuple(range(is_present.ndim - 1))
    return jnp.sum(is_present * values, axes) / jnp.maximum(is_present.sum(), 1)


def _moments(points: Array, is_present: Array) -> tuple[Array, Array]:
    """Points with a mean of 0 and a spread of 1, and features of their mean, spread and number."""
    mean, share = _mean(points, is_present), jnp.maximum(is_present.sum(), 1) / len(points)
    spread = jnp.sqrt(_mean((points - mean) ** 2, is_present) + 1e-8)
    size = jnp.stack([2 * share - 1, jnp.log(share) + 1])
    levels = jnp.concatenate([spread, jnp.hypot(mean, spread)])
    features = [jnp.arcsinh(mean), 2 * jnp.arcsinh(jnp.log(levels) / 2), size]
    return is_present * (points - mean) / spread, jnp.concatenate(features)


@register
class Summaries(eqx.Module):
    """One vector from a dict of conditions. Entries that have no summary net are flattened."""

    nets: dict[str, Summary]

    def __call__(self, cond: dict[str, Any]) -> Float[Array, " size"]:
        parts = (
            self.nets[name](cond[name]) if name in self.nets else cond[name]
            for name in sorted(cond)
        )
        return jnp.concatenate([jnp.ravel(part) for part in parts])


@register
class Concatenated(eqx.Module):
    """Several summaries of one condition, side by side."""

    nets: tuple[Summary, ...]

    def __call__(self, x: Array) -> Float[Array, " size"]:
        return jnp.concatenate([net(x) for net in self.nets])


@register
class Projection(Frozen):
    """Fixed linear features, such as principal components, of a condition's numbers."""

    mean: Float[Array, " p"] = eqx.field(converter=device_floats)
    axes: Float[Array, "p size"] = eqx.field(converter=device_floats)

    def __call__(self, x: Array) -> Float[Array, " size"]:
        with precision.full():
            return jnp.where(jnp.isnan(x.ravel()), 0, x.ravel() - self.mean) @ self.axes


@register
class Autocorrelations(eqx.Module):
    """A series' moments, its partial autocorrelations, and how its channels relate.

    These are nearly sufficient for any linear process of a low order.
    """

    def __call__(self, x: Float[Array, "length ..."]) -> Float[Array, " size"]:
        points, is_present = _present(x.reshape(len(x), -1))
        (z, moments), count = _moments(points, is_present), jnp.maximum(is_present.sum(), 1)
        later = jnp.pad(z, ((0, _LAGS), (0, 0)))
        later = jnp.stack([later[lag : lag + len(z)] for lag in range(_LAGS + 1)])
        correlations = [_partial(jnp.sum(later * z, 1) / count).ravel()]
        if 1 < z.shape[1] <= _MOST_CROSSED:
            pairs = ~np.eye(z.shape[1], dtype=bool)
            correlations += [(z.T @ z)[np.triu(pairs)] / count, (z.T @ later[1])[pairs] / count]
        # Unlike a correlation, neighbours' sums and differences are not blurred by the two ends.
        neighbours = jnp.hstack([points[1:] + points[:-1], points[1:] - points[:-1]])
        powers = _mean(neighbours**2, is_present[1:] * is_present[:-1])
        features = [jnp.arctanh(0.999 * c) for c in correlations]
        return jnp.concatenate([moments, jnp.log(powers + 1e-8) / 2, *features])


def _partial(correlations: Float[Array, "lags+1 c"]) -> Float[Array, "lags c"]:
    """Partial autocorrelations, by Schur's recursion."""

    def step(carry: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
        ahead, behind = jnp.roll(carry[0], -1, 0), carry[1]
        partial = jnp.clip(ahead[0] / (behind[0] + 1e-6), -1, 1)
        return (ahead - partial * behind, behind - partial * ahead), partial

    return jax.lax.scan(step, (correlations, correlations), length=len(correlations) - 1)[1]


@register
class PatchPyramid(eqx.Module):
    """Strided convolutions over a series or an image, with the mean of each level's features.

    Args:
        shape: `(length, *channels)`, or `(height, width, *channels)`.
        axes: How many of those axes are positions.
        width: The features at each position.
        size: The features in the summary.
        key: Draws the initial weights.
    """

    first: Dense
    merges: tuple[Dense, ...]
    mixes: tuple[Dense, ...]
    last: Dense
    strides: tuple[int, ...] = eqx.field(static=True)
    axes: int = eqx.field(static=True)

    def __init__(
        self, shape: ShapeLike, axes: int, width: int = 16, size: int = 8, *, key: PRNGKeyArray
    ) -> None:
        shape, self.axes, stride = as_shape(shape), axes, 4 // axes
        places = math.prod(shape[:axes])
        first = max(stride, math.ceil((places / _MOST_PATCHES) ** (1 / axes)))
        # A level with few positions would share its weights too little, and memorise.
        levels = int(math.log(max(places / first**axes / _FEWEST_PATCHES, 1), 4) + 1e-6)
        self.strides = (first, *[stride] * levels)
        keys = iter(jax.random.split(key, 2 * len(self.strides) + 1))
        inputs = first**axes * (math.prod(shape[axes:]) + 1) + axes
        self.first = Dense(inputs, width, key=next(keys), gain=2.0)
        self.merges = tuple(
            Dense(stride**axes * width, width, key=next(keys)) for _ in self.strides[1:]
        )
        self.mixes = tuple(Dense(width, width, key=next(keys), gain=2.0) for _ in self.strides)
        self.last = Dense(len(self.strides) * width, size, key=key, gain=0.1)

    def __call__(self, x: Array) -> Float[Array, " size"]:
        values, is_present = _present(x.reshape(*x.shape[: self.axes], -1))
        h, means = patches(jnp.concatenate([values, is_present], -1), self.strides[0]), []
        places = np.meshgrid(*(np.linspace(-1, 1, n) for n in h.shape[:-1]), indexing="ij")
        h = self.first(jnp.concatenate([h, np.stack(places, -1).astype(h.dtype)], -1))
        for stride, merge, mix in zip(self.strides, [None, *self.merges], self.mixes, strict=True):
            h = h if merge is None else merge(patches(h, stride))
            is_present = patches(is_present, stride).mean(-1, keepdims=True)
            h = (is_present > 0) * (h + jax.nn.silu(mix(jax.nn.silu(h))))
            means.append(jnp.sum(is_present * h, range(self.axes)) / (is_present.sum() + 1e-6))
        return self.last(jnp.concatenate(means))


@register
class SetSummary(eqx.Module):
    """A set's size and moments, and the mean of learnt features (Zaheer et al. 2017)."""

    first: Dense
    second: Dense
    last: Dense

    def __init__(
        self, shape: ShapeLike, width: int = 32, size: int = 16, *, key: PRNGKeyArray
    ) -> None:
        keys = jax.random.split(key, 3)
        self.first = Dense(2 * math.prod(as_shape(shape)[1:]), width, key=keys[0], gain=2.0)
        self.second = Dense(width, width, key=keys[1], gain=2.0)
        self.last = Dense(width, size, key=keys[2], gain=0.1)

    def __call__(self, x: Float[Array, "points ..."]) -> Float[Array, " size"]:
        points, is_present = _present(x.reshape(len(x), -1))
        z, moments = _moments(points, is_present)
        h = jax.nn.silu(self.second(jax.nn.silu(self.first(jnp.concatenate([points, z], 1)))))
        return jnp.concatenate([moments, self.last(_mean(h, is_present))])
