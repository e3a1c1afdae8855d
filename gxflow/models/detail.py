"""The field of a kernel estimate, which takes over from a net once the noise is small."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._core import precision
from .._core.checks import device_floats
from .._core.frozen import Frozen
from ..paths import Coefficients
from ..spaces.base import Manifold
from ..storage import register


@register
class Detail(Frozen):
    """Gaussian kernels of many widths, each stretched along one direction.

    They lie in the manifold's embedding, in units where the path's noise has unit spread. Their
    field is exact in flat space, and on a manifold once the noise is small beside the curvature.

    Attributes:
        along: The kernels' variances along their `directions`.
        across: Their variances in every other direction.
        scales: What each coordinate of the embedding is divided by.
        is_flat: Which coordinates are plain real numbers.
        stretch: For each number of a point, the inverse square of the scaled embedding's slope.
        rank: The manifold's dimension.
        handover: The levels of `sigma` between which the kernels take over.
    """

    weights: Float[Array, " k"] = eqx.field(converter=device_floats)
    centres: Float[Array, "d k"] = eqx.field(converter=device_floats)
    directions: Float[Array, "d k"] = eqx.field(converter=device_floats)
    along: Float[Array, " k"] = eqx.field(converter=device_floats)
    across: Float[Array, " k"] = eqx.field(converter=device_floats)
    scales: Float[Array, " d"] = eqx.field(converter=device_floats)
    is_flat: Float[Array, " d"] = eqx.field(converter=device_floats)
    stretch: Float[Array, "..."] = eqx.field(converter=device_floats)
    rank: int = eqx.field(static=True)
    handover: tuple[float, float] = eqx.field(static=True, default=(0.4, 0.15))

    def blend(self, velocity: Array, manifold: Manifold, at: Coefficients, x: Array) -> Array:
        """A net's `velocity` at `x`, giving way smoothly to that of the kernels."""
        start, end = self.handover
        share = jnp.clip((start - at.sigma) / (start - end), 0, 1)
        x = manifold.project(x)
        y, pull = jax.vjp(lambda x: manifold.embed(x).ravel() / self.scales, x)
        own = manifold.tangent(x, self.stretch * pull(self._velocity(at, y))[0])
        return velocity + share**2 * (3 - 2 * share) * (own - velocity)

    def _velocity(self, at: Coefficients, y: Float[Array, " d"]) -> Float[Array, " d"]:
        # Real numbers start from 0, and points of a curved space from where they will end.
        drift = self.is_flat[:, None] * self.centres
        # A list of coordinates, so that each pass over the kernels is one fused loop.
        offsets = list(y[:, None] - self.centres + (1 - at.alpha) * drift)
        lengthwise = sum(r * u for r, u in zip(offsets, self.directions, strict=True))
        inverse_along, inverse_across = (
            1 / (at.alpha**2 * v + at.sigma**2) for v in (self.along, self.across)
        )
        exponents = sum(r**2 for r in offsets) * inverse_across + lengthwise**2 * (
            inverse_along - inverse_across
        )
        heights = (
            self.weights * jnp.sqrt(inverse_along) * jnp.sqrt(inverse_across) ** (self.rank - 1)
        )
        shares = heights * jnp.exp((jax.lax.stop_gradient(jnp.min(exponents)) - exponents) / 2)
        rate_along, rate_across = (
            (at.d_alpha * at.alpha * v + at.d_sigma * at.sigma) * inverse
            for v, inverse in ((self.along, inverse_along), (self.across, inverse_across))
        )
        velocities = (
            at.d_alpha * m + rate_across * r + (rate_along - rate_across) * lengthwise * u
            for m, r, u in zip(drift, offsets, self.directions, strict=True)
        )
        with precision.full():
            return jnp.stack(list(velocities)) @ shares / jnp.sum(shares)
