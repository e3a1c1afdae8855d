"""Maps between the user's units and a field's. Each acts on every number separately."""

import abc
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from .._core.checks import Shape, device_floats
from .._core.frozen import Frozen
from ..storage import register


class Transform(Frozen):
    """An increasing map from data `x` to the field's `z`. Its arrays are never trained."""

    #: Whether `forward` spreads whole numbers over their cells, and so needs a key.
    dequantizes = False

    @abc.abstractmethod
    def forward(self, x: Array, key: PRNGKeyArray | None = None) -> Array:
        """From the user's units to the field's. A value with no density becomes infinite."""

    @abc.abstractmethod
    def inverse(self, z: Array) -> Array:
        """From the field's units to the user's."""

    @abc.abstractmethod
    def log_slope(self, z: Array) -> Array:
        """`log dx/dz` at each number of `z`."""

    def varies(self, shape: Shape) -> Bool[np.ndarray, "..."]:
        """Which numbers of a sample are not constant."""
        return np.ones(shape, bool)


@register
class Identity(Transform):
    """The transform of a model built by hand."""

    def forward(self, x: Array, key: PRNGKeyArray | None = None) -> Array:
        return x

    def inverse(self, z: Array) -> Array:
        return z

    def log_slope(self, z: Array) -> Array:
        return jnp.zeros_like(z)


@register
class Standardize(Transform):
    """`z = (x - shift) / scale`."""

    shift: Float[Array, "..."] = eqx.field(converter=device_floats)
    scale: Float[Array, "..."] = eqx.field(converter=device_floats)

    def forward(self, x: Array, key: PRNGKeyArray | None = None) -> Array:
        return (x - self.shift) / self.scale

    def inverse(self, z: Array) -> Array:
        return self.shift + self.scale * z

    def log_slope(self, z: Array) -> Array:
        return jnp.broadcast_to(jnp.log(self.scale), z.shape)

    def location_and_scale(self) -> tuple[Array, Array]:
        return self.shift, self.scale


@register
class Asinh(Transform):
    """`z = asinh((x - center) / width)`: linear near `center` and logarithmic far from it."""

    center: Float[Array, "..."] = eqx.field(converter=device_floats)
    width: Float[Array, "..."] = eqx.field(converter=device_floats)

    def forward(self, x: Array, key: PRNGKeyArray | None = None) -> Array:
        return jnp.arcsinh((x - self.center) / self.width)

    def inverse(self, z: Array) -> Array:
        return self.center + self.width * jnp.sinh(z)

    def log_slope(self, z: Array) -> Array:
        return jnp.log(self.width / 2) + jnp.logaddexp(z, -z)

    def location_and_scale(self) -> tuple[Array, Array]:
        return self.center, self.width


@register
class Bounded(Transform):
    """A logit between two bounds, a logarithm beside one, and the identity with none.

    Attributes:
        low: Lower bounds; `-inf` for none.
        high: Upper bounds; `inf` for none.
        margin: A value exactly on a bound is treated as lying this far inside it.
        unit: The odds, or the distance from the bound, that maps to 0.
    """

    low: Float[Array, "..."] = eqx.field(converter=device_floats)
    high: Float[Array, "..."] = eqx.field(converter=device_floats)
    margin: Float[Array, "..."] = eqx.field(converter=device_floats, default=1e-6)
    unit: Float[Array, "..."] = eqx.field(converter=device_floats, default=1.0)

    def forward(self, x: Array, key: PRNGKeyArray | None = None) -> Array:
        has_low, has_high, low, high = self._sides()
        above, below = jnp.where(has_low, x - low, 1), jnp.where(has_high, high - x, 1)
        odds = jnp.where(above > 0, above, self.margin) / jnp.where(below > 0, below, self.margin)
        z = jnp.where(has_low | has_high, jnp.log(odds / self.unit), x)
        return jnp.where((above < 0) | (below < 0), jnp.inf, z)

    def inverse(self, z: Array) -> Array:
        has_low, has_high, low, high = self._sides()
        odds = self.unit * jnp.exp(jnp.clip(z, -60, 60))
        both = has_low & has_high
        from_low = low + jnp.where(both, (high - low) * odds / (1 + odds), odds)
        from_high = high - jnp.where(both, (high - low) / (1 + odds), 1 / odds)
        # Measuring from the nearer bound keeps the precision where the density can be steep.
        x = jnp.where(has_low & ~(both & (odds > 1)), from_low, from_high)
        ends = jax.lax.stop_gradient(jnp.broadcast_arrays(self.low, self.high))
        inside = jnp.clip(x, jnp.nextafter(*ends), jnp.nextafter(*ends[::-1]))
        return jnp.where(has_low | has_high, inside, z)

    def log_slope(self, z: Array) -> Array:
        has_low, has_high, low, high = self._sides()
        log_odds = z + jnp.log(self.unit)
        span = jnp.where(has_low & has_high, high - low, 1)
        between = jnp.log(span) + log_odds - 2 * jax.nn.softplus(log_odds)
        return jnp.select([has_low & has_high, has_low, has_high], [between, log_odds, -log_odds])

    def location_and_scale(self) -> tuple[Array, Array]:
        has_low, has_high, low, high = self._sides()
        location = jnp.where(has_low, low, high)
        distance = jnp.where(has_low, self.unit, 1 / self.unit)
        return location, jnp.where(has_low & has_high, high - low, distance)

    def _sides(self) -> tuple[Array, Array, Array, Array]:
        has_low, has_high = jnp.isfinite(self.low), jnp.isfinite(self.high)
        return has_low, has_high, jnp.where(has_low, self.low, 0), jnp.where(has_high, self.high, 0)


@register
class PiecewiseLinear(Transform):
    """Takes each column's `knots` to its `levels`, with a slope of 1 beyond them."""

    knots: Float[Array, "columns k"] = eqx.field(converter=device_floats)
    levels: Float[Array, "columns k"] = eqx.field(converter=device_floats)

    def forward(self, x: Array, key: PRNGKeyArray | None = None) -> Array:
        return _through(x, self.knots, self.levels)[0]

    def inverse(self, z: Array) -> Array:
        return _through(z, self.levels, self.knots)[0]

    def log_slope(self, z: Array) -> Array:
        return jnp.log(_through(z, self.levels, self.knots)[1])


def _through(x: Array, xs: Array, ys: Array) -> tuple[Array, Array]:
    slopes = jnp.pad(jnp.diff(ys) / jnp.diff(xs), ((0, 0), (1, 1)), constant_values=1)
    piece, column = jnp.sum(x[..., None] >= xs, -1), np.arange(len(xs))
    start, slope = (column, jnp.maximum(piece - 1, 0)), slopes[column, piece]
    return ys[start] + slope * (x - xs[start]), slope


@register
class Chain(Transform):
    """Several transforms, listed from the data's side to the field's."""

    parts: tuple[Transform, ...] = eqx.field(converter=tuple)

    @property
    def dequantizes(self) -> bool:
        return any(part.dequantizes for part in self.parts)

    def forward(self, x: Array, key: PRNGKeyArray | None = None) -> Array:
        for part in self.parts:
            x = part.forward(x, key)
        return x

    def inverse(self, z: Array) -> Array:
        for part in reversed(self.parts):
            z = part.inverse(z)
        return z

    def log_slope(self, z: Array) -> Array:
        total = jnp.zeros_like(z)
        for part in reversed(self.parts):
            total, z = total + part.log_slope(z), part.inverse(z)
        return total


@register
class Dequantize(Transform):
    """Spreads each value uniformly over a cell of the given `width`; 0 leaves it as it is."""

    width: Float[Array, "..."] = eqx.field(converter=device_floats)
    dequantizes = True

    def forward(self, x: Array, key: PRNGKeyArray | None = None) -> Array:
        return _spread(x, self.width, key)

    def inverse(self, z: Array) -> Array:
        return z

    def log_slope(self, z: Array) -> Array:
        return jnp.zeros_like(z)


@register
class Pixels(Transform):
    """uint8 values: dequantised on the way in, and rounded and clipped on the way out."""

    dequantizes = True

    def forward(self, x: Array, key: PRNGKeyArray | None = None) -> Array:
        return _spread(x, 1.0, key)

    def inverse(self, z: Array) -> Array:
        return jnp.clip(jnp.round(z), 0, 255).astype(jnp.uint8)

    def log_slope(self, z: Array) -> Array:
        return jnp.zeros_like(z)


@register
class Levels(Transform):
    """Leaves data as it is, and clips samples to a range, or rounds them to its nearer end."""

    low: float = eqx.field(static=True, converter=float)
    high: float = eqx.field(static=True, converter=float)
    is_binary: bool = eqx.field(static=True, default=False)

    def forward(self, x: Array, key: PRNGKeyArray | None = None) -> Array:
        return x

    def inverse(self, z: Array) -> Array:
        z = jnp.clip(z, self.low, self.high)
        if not self.is_binary:
            return z
        return self.low + (self.high - self.low) * jnp.round(
            (z - self.low) / (self.high - self.low)
        )

    def log_slope(self, z: Array) -> Array:
        return jnp.zeros_like(z)


@register
class Angle(Transform):
    """Angles of any `period` as radians. They come back within one period from `start`."""

    period: float = eqx.field(static=True)
    start: float = eqx.field(static=True)

    def forward(self, x: Array, key: PRNGKeyArray | None = None) -> Array:
        return x * (math.tau / self.period)

    def inverse(self, z: Array) -> Array:
        turned = (z * (self.period / math.tau) - self.start) % self.period
        return self.start + jnp.where(turned == self.period, 0, turned)

    def log_slope(self, z: Array) -> Array:
        return jnp.full_like(z, math.log(self.period / math.tau))


def _spread(x: Array, width: ArrayLike, key: PRNGKeyArray | None) -> Array:
    # Short of the cell's edges, so that rounding cannot carry a value past a bound on one.
    offset = 0.0 if key is None else jax.random.uniform(key, jnp.shape(x), float, -0.4999, 0.4999)
    return x + width * offset


@register
class ConstantColumns(Transform):
    """`inner`, except that the numbers marked `constant` always hold `values`."""

    inner: Transform
    constant: Bool[Array, "..."] = eqx.field(converter=jax.device_put)
    values: Float[Array, "..."] = eqx.field(converter=device_floats)

    @property
    def dequantizes(self) -> bool:
        return self.inner.dequantizes

    def forward(self, x: Array, key: PRNGKeyArray | None = None) -> Array:
        matches = jnp.isclose(x, self.values, rtol=1e-6, atol=0)
        return jnp.where(self.constant, jnp.where(matches, 0, jnp.inf), self.inner.forward(x, key))

    def inverse(self, z: Array) -> Array:
        return jnp.where(self.constant & ~jnp.isnan(z), self.values, self.inner.inverse(z))

    def log_slope(self, z: Array) -> Array:
        return self.inner.log_slope(z)

    def varies(self, shape: Shape) -> Bool[np.ndarray, "..."]:
        return np.broadcast_to(~np.asarray(self.constant), shape)


@register
class Flags(Transform):
    """`inner`, except that the numbers marked `is_flag`, such as a mask's, stay as they are."""

    inner: Transform
    is_flag: Bool[Array, "..."] = eqx.field(converter=jax.device_put)

    def forward(self, x: Array, key: PRNGKeyArray | None = None) -> Array:
        return jnp.where(self.is_flag, x, self.inner.forward(x, key))

    def inverse(self, z: Array) -> Array:
        return jnp.where(self.is_flag, z, self.inner.inverse(z))

    def log_slope(self, z: Array) -> Array:
        return jnp.where(self.is_flag, 0, self.inner.log_slope(z))
