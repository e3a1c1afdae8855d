"""Ironing out a column's fine ripples, which a net would smooth over."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from scipy import ndimage, special

from .._core.checks import device_floats
from ..storage import register
from .transforms import Transform

_KNOTS, _FEWEST_ROWS = 256, 5000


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


def fit_quantiles(z: Float[np.ndarray, "n columns"], ess: float) -> PiecewiseLinear | None:
    """To normal quantiles, for columns that have ripples. Warping others would add noise."""
    shares = (np.arange(_KNOTS) + 0.5) / _KNOTS
    levels = np.tile(special.ndtri(shares), (z.shape[1], 1))
    knots = levels.copy()
    for index, column in enumerate(z.T):
        values = column[np.isfinite(column)]
        rows = min(ess * len(values) / len(column), len(values))
        if rows >= _FEWEST_ROWS and _has_ripples(found := np.quantile(values, shares), rows):
            knots[index] = found
    return None if np.array_equal(knots, levels) else PiecewiseLinear(knots, levels)


def _has_ripples(quantiles: Float[np.ndarray, " k"], rows: float) -> bool:
    """Whether log gaps stray from their neighbours' by more than chance, whose variance is k/n."""
    gaps = np.diff(quantiles)
    if gaps.min() < 1e-5:  # float32 could not tell the knots apart
        return False
    strays = np.log(gaps) - ndimage.uniform_filter1d(np.log(gaps), 15)
    return bool((1.48 * np.median(np.abs(strays))) ** 2 > max(2 * len(quantiles) / rows, 0.01))
