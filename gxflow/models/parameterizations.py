"""How a net's output is scaled into a velocity or a jump."""

import abc

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from ..paths import Path
from ..storage import register


class Parameterization(eqx.Module):
    """Writes a jump from `t` to `t_to` as `skip * x + out * net(...)`."""

    @abc.abstractmethod
    def coefficients(self, path: Path, t: Array, t_to: Array) -> tuple[Array, Array]:
        """`skip` and `out`, which are 1 and 0 at `t_to = t`."""

    @abc.abstractmethod
    def rates(self, path: Path, t: Array) -> tuple[Array, Array]:
        """Their derivatives in `t_to` at `t_to = t`, which make the instantaneous velocity."""


@register
class EulerParameterization(Parameterization):
    """The net gives the mean velocity over the jump."""

    def coefficients(self, path: Path, t: Array, t_to: Array) -> tuple[Array, Array]:
        return jnp.ones_like(t), t_to - t

    def rates(self, path: Path, t: Array) -> tuple[Array, Array]:
        return jnp.zeros_like(t), jnp.ones_like(t)


@register
class EDMParameterization(Parameterization):
    """The net corrects the exact field of standard normal data, with a target of unit variance.

    This is the "simple EDM" form of Zhou et al. 2025.
    """

    def coefficients(self, path: Path, t: Array, t_to: Array) -> tuple[Array, Array]:
        at, alpha, sigma = path.coefficients(t), path.alpha(t_to), path.sigma(t_to)
        skip = (alpha * at.alpha + sigma * at.sigma) / at.variance
        return skip, (alpha * at.sigma - sigma * at.alpha) * jax.lax.rsqrt(at.variance)

    def rates(self, path: Path, t: Array) -> tuple[Array, Array]:
        at = path.coefficients(t)
        skip = (at.d_alpha * at.alpha + at.d_sigma * at.sigma) / at.variance
        return skip, at.determinant * jax.lax.rsqrt(at.variance)
