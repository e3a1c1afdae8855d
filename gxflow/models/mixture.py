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
        """The velocity and its divergence. The numbers not `active` must be standard normal."""
        with precision.full():  # narrow components magnify the rounding of an offset
            shift = self._shift(x, cond)
            centres = jnp.einsum("kde,kd->ek", self.axes, self.means)
            offsets = jnp.einsum("kde,d->ek", self.axes, (active * x).ravel() - at.alpha * shift)
            offsets -= at.alpha * centres
            variances = at.alpha**2 * self.variances.T + at.sigma**2
            exponents = jnp.sum(offsets**2 / variances + jnp.log(variances), 0)
            shares = jax.nn.softmax(self.log_weights - exponents / 2)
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

    def _mean(self, shares: Array, along_axes: Float[Array, "d k"]) -> Float[Array, " d"]:
        return jnp.einsum("kde,ek->d", self.axes, shares * along_axes)
