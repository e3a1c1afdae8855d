"""Real numbers."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .._core.checks import Shape
from ..storage import register
from . import pixels, scaling
from .base import Manifold, Space
from .scaling import Observations
from .transforms import Transform


@register
class Euclidean(Manifold):
    """Flat space, with standard normal noise."""

    ndim = 0
    is_flat = True

    def exp(self, x: Array, v: Array) -> Array:
        return x + v

    def log(self, x: Array, y: Array) -> Array:
        return y - x

    def project(self, x: Array) -> Array:
        return x

    def tangent(self, x: Array, v: Array) -> Array:
        return v

    def sample_noise(self, key: PRNGKeyArray, shape: Shape) -> Array:
        return jax.random.normal(key, shape)

    def noise_log_prob(self, x: Array) -> Float[Array, "..."]:
        return jax.scipy.stats.norm.logpdf(x)

    def interpolate(self, alpha: ArrayLike, sigma: ArrayLike, x1: Array, v: Array) -> Array:
        return jnp.multiply(alpha, x1) + sigma * (x1 + v)


#: Made once, as making a module takes a tenth as long as sampling a row.
FLAT = Euclidean()


def as_hashable(side: Any) -> Any:
    side = np.asarray(side).tolist()
    return tuple(map(as_hashable, side)) if isinstance(side, list) else side


@register
class Real(Space):
    """Real numbers, each with its own scale, and perhaps between bounds.

    Attributes:
        low: A lower bound, one for each column, or None for an open side.
        high: The same for upper bounds.
    """

    low: Any = eqx.field(default=None, static=True, converter=as_hashable)
    high: Any = eqx.field(default=None, static=True, converter=as_hashable)

    @property
    def manifold(self) -> Manifold:
        return FLAT

    @property
    def is_bounded(self) -> bool:
        return self.low is not None or self.high is not None

    def fit(self, data: Observations) -> Transform:
        if self.is_bounded and (data.source is not None or pixels.is_pixels(data.x)):
            raise ValueError("Bounds cannot be combined with `source` or uint8 pixels. Drop them.")
        if pixels.is_pixels(data.x):
            return pixels.fit_pixels(data, scaling.fit_shared_scale(data.typical()))
        if data.source is not None:
            return scaling.fit_shared_scale(data.typical(), data.source)
        return scaling.fit_columns(data, (self.low, self.high) if self.is_bounded else None)

    def fit_condition(self, data: Observations) -> Transform:
        return scaling.fit_conditions(data)
