"""Paths on manifolds (Chen and Lipman 2024)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from ..spaces.base import Manifold
from .base import Path


def on_manifold(path: Path, manifold: Manifold) -> Path:
    """The path with the same schedule that stays on the manifold."""
    if manifold.is_flat:
        return path
    if path.diffusion:
        raise ValueError("A bridge adds noise that would leave the manifold. Use another path.")
    return GeodesicPath(path, manifold)


class GeodesicPath(Path):
    """`xt = exp(x1, sigma / (alpha + sigma) * log(x1, x0))`.

    Its `noise`, if there is any, takes the place of `log(x1, x0)`.
    """

    schedule: Path
    manifold: Manifold

    @property
    def minimum(self) -> float:
        return self.schedule.minimum

    def alpha(self, t: Array) -> Array:
        return self.schedule.alpha(t)

    def sigma(self, t: Array) -> Array:
        return self.schedule.sigma(t)

    def draw(self, key: PRNGKeyArray, x0: Array, x1: Array, *, independent: bool) -> Array | None:
        return self.manifold.draw_displacement(key, x0, x1) if independent else None

    def sample(self, t: ArrayLike, x0: Array, x1: Array, noise: Array | None = None) -> Array:
        return self._point_and_velocity(t, x0, x1, noise)[0]

    def velocity(self, t: ArrayLike, x0: Array, x1: Array, noise: Array | None = None) -> Array:
        return self._point_and_velocity(t, x0, x1, noise)[1]

    def _point_and_velocity(
        self, t: ArrayLike, x0: Array, x1: Array, noise: Array | None
    ) -> tuple[Array, Array]:
        def for_one(t: Array, x1: Array, v: Array) -> tuple[Array, Array]:
            at = self.coefficients(t)
            return jax.jvp(
                lambda alpha, sigma: self.manifold.interpolate(alpha, sigma, x1, v),
                (at.alpha, at.sigma),
                (at.d_alpha, at.d_sigma),
            )

        t, function = jnp.asarray(t, float), for_one
        for _ in range(t.ndim):
            function = jax.vmap(function)
        return function(t, x1, self.manifold.log(x1, x0) if noise is None else noise)
