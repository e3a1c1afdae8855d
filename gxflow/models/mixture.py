"""The exact field of a Gaussian mixture, as a starting point for a net."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from .._core import precision
from .._core.checks import device_floats
from .._core.frozen import Frozen
from ..paths import Coefficients, Path
from ..solvers.divergence import Traced
from ..spaces.base import Manifold
from ..storage import register


def _optional_floats(value: ArrayLike | None) -> Array | None:
    return None if value is None else device_floats(value)


@register
class MixtureField(Frozen):
    """The velocity that carries standard normal noise to a mixture, along any path.

    Attributes:
        variances: Each covariance's eigenvalues.
        axes: Its eigenvectors, as columns.
        slopes: How the means move with a real condition.
    """

    log_weights: Float[Array, " k"] = eqx.field(converter=device_floats)
    means: Float[Array, "k d"] = eqx.field(converter=device_floats)
    variances: Float[Array, "k d"] = eqx.field(converter=device_floats)
    axes: Float[Array, "k d d"] = eqx.field(converter=device_floats)
    slopes: Float[Array, "c d"] | None = eqx.field(default=None, converter=_optional_floats)

    def __call__(self, at: Coefficients, x: Array, cond: Array | None, active: Array) -> Traced:
        """The velocity and its divergence. Numbers that are not `active` must be standard normal."""
        with precision.full():  # narrow components magnify the rounding of an offset
            shift = self._shift(x, cond)
            centres = jnp.einsum("kde,kd->ek", self.axes, self.means)
            offsets = self._along_axes((active * x).ravel() - at.alpha * shift) - at.alpha * centres
            variances = at.alpha**2 * self.variances.T + at.sigma**2
            shares = self._shares(offsets, variances, variances)
            rates = (at.d_alpha * at.alpha * self.variances.T + at.d_sigma * at.sigma) / variances
            velocities, scores = at.d_alpha * centres + rates * offsets, -offsets / variances
            velocity, score = self._mean(shares, velocities), self._mean(shares, scores)
            # The components' own divergences, plus the covariance of their velocities and scores.
            divergence = shares @ jnp.sum(rates + velocities * scores, 0) - velocity @ score
        unit_rate = (at.d_alpha * at.alpha + at.d_sigma * at.sigma) / at.variance
        velocity = (velocity + at.d_alpha * shift).reshape(x.shape)
        return active * velocity, divergence - unit_rate * jnp.sum(1 - active)

    def jump(self, path: Path, t: Array, x: Array, cond: Array | None, t_to: Array) -> Array:
        """Where the flow of the first component alone carries `x`."""
        with precision.full():
            mean, axes = self.means[0] + self._shift(x, cond), self.axes[0]
            before, after = (
                path.alpha(s) ** 2 * self.variances[0] + path.sigma(s) ** 2 for s in (t, t_to)
            )
            offset = (x.ravel() - path.alpha(t) * mean) @ axes
            return (path.alpha(t_to) * mean + axes @ (jnp.sqrt(after / before) * offset)).reshape(
                x.shape
            )

    def _shift(self, x: Array, cond: Array | None) -> Float[Array, " d"]:
        if self.slopes is None or cond is None:
            return jnp.zeros(x.size, x.dtype)
        return cond.ravel() @ self.slopes

    def _along_axes(self, x: Float[Array, " d"]) -> Float[Array, "d k"]:
        # With the components last, the work on them is vectorised.
        return jnp.einsum("kde,d->ek", self.axes, x)

    def _shares(self, offsets: Array, variances: Array, normalising: Array) -> Float[Array, " k"]:
        exponents = jnp.sum(offsets**2 / variances, 0) + jnp.sum(jnp.log(normalising), 0)
        return jax.nn.softmax(self.log_weights - exponents / 2)

    def _mean(self, shares: Array, along_axes: Float[Array, "d k"]) -> Float[Array, " d"]:
        return jnp.einsum("kde,ek->d", self.axes, shares * along_axes)


@register
class EmbeddedMixtureField(MixtureField):
    """A mixture in a manifold's embedding, rescaled so that a path's noise there has unit spread.

    Its field is exact where components and noise are small beside the curvature. That is where
    the detail is, and a net can correct the rest.

    Attributes:
        scales: What each coordinate of the embedding is divided by.
        is_flat: Which of them are plain real numbers.
        stretch: For each number of a point, the inverse square of the embedding's slope.
        rank: The manifold's dimension. A component's first other axes are normal to it.
    """

    scales: Float[Array, " d"] = eqx.field(kw_only=True, converter=device_floats)
    is_flat: Float[Array, " d"] = eqx.field(kw_only=True, converter=device_floats)
    stretch: Float[Array, "..."] = eqx.field(kw_only=True, converter=device_floats)
    rank: int = eqx.field(kw_only=True, static=True)

    def on(self, manifold: Manifold, at: Coefficients, x: Array) -> Array:
        """The velocity at a point of the manifold."""

        def embed(x: Array) -> Array:
            return manifold.embed(x).ravel() / self.scales

        with precision.full():
            # Real numbers start from 0, and points of a curved space from where they will end.
            centres, flat = (
                jnp.einsum("kde,kd->ek", self.axes, means)
                for means in (self.means, self.is_flat * self.means)
            )
            y, pull = jax.vjp(embed, x)
            offsets = self._along_axes(y) - centres + (1 - at.alpha) * flat
            variances = self.variances.T + at.sigma**2
            shares = self._shares(offsets, variances, variances[-self.rank :])
            rates = at.d_sigma * at.sigma / variances
            velocity = self._mean(shares, at.d_alpha * flat + rates * offsets)
        return manifold.tangent(x, self.stretch * pull(velocity)[0])
