"""The built-in paths."""

from collections.abc import Callable

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from ..storage import register
from .base import Path


@register
class ConditionalOptimalTransport(Path):
    """The straight path `xt = t x1 + (1 - t) x0` (Lipman et al. 2023), gxflow's default."""

    def alpha(self, t: Array) -> Array:
        return t

    def sigma(self, t: Array) -> Array:
        return 1 - t

    def time_of_eta(self, eta: ArrayLike) -> Array:
        return 1 / (1 + jnp.asarray(eta, float))


@register
class CosinePath(Path):
    """`alpha = sin(pi t / 2)` and `sigma = cos(pi t / 2)`, which keeps the variance at 1."""

    def alpha(self, t: Array) -> Array:
        return jnp.sin(jnp.pi / 2 * t)

    def sigma(self, t: Array) -> Array:
        return jnp.sin(jnp.pi / 2 * (1 - t))  # the cosine of a rounded pi / 2 is not 0

    def time_of_eta(self, eta: ArrayLike) -> Array:
        return 2 / jnp.pi * jnp.arctan2(1, eta)


@register
class MinimumNoisePath(Path):
    """The straight path, ending on the data blurred by noise of spread `minimum`."""

    minimum: float = eqx.field(default=0.01, static=True)

    def __check_init__(self) -> None:
        if not 0 <= self.minimum < 1:
            raise ValueError(f"`minimum` must be at least 0 and below 1, not {self.minimum}.")

    def alpha(self, t: Array) -> Array:
        return t

    def sigma(self, t: Array) -> Array:
        return 1 - (1 - self.minimum) * t


@register
class PolynomialPath(Path):
    """`alpha = t^power` and `sigma = 1 - t^power`."""

    power: float = eqx.field(default=2.0, static=True)

    def alpha(self, t: Array) -> Array:
        return t**self.power

    def sigma(self, t: Array) -> Array:
        return 1 - t**self.power


@register
class VariancePreservingPath(Path):
    """The diffusion of Song et al. 2021, whose noise rate is linear from `beta_min` at the data."""

    beta_min: float = eqx.field(default=0.1, static=True)
    beta_max: float = eqx.field(default=20.0, static=True)

    def alpha(self, t: Array) -> Array:
        return jnp.exp(-self._integrated_rate(t) / 2)

    def sigma(self, t: Array) -> Array:
        return jnp.sqrt(-jnp.expm1(-self._integrated_rate(t)))

    def _integrated_rate(self, t: Array) -> Array:
        return (1 - t) * (self.beta_min + (1 - t) * (self.beta_max - self.beta_min) / 2)


@register
class BrownianBridge(Path):
    """The straight path plus noise of spread `diffusion * sqrt(t (1 - t))` (Tong et al. 2024)."""

    diffusion: float = eqx.field(default=1.0, static=True)

    def alpha(self, t: Array) -> Array:
        return t

    def sigma(self, t: Array) -> Array:
        return 1 - t


@register
class CustomPath(Path):
    """A path from two functions of `t`. To save a model that holds one, `register` both."""

    data_weight: Callable[[Array], Array] = eqx.field(static=True)
    source_weight: Callable[[Array], Array] = eqx.field(static=True)

    def alpha(self, t: Array) -> Array:
        return self.data_weight(t)

    def sigma(self, t: Array) -> Array:
        return self.source_weight(t)
