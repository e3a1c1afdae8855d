"""Ironing out a column's fine ripples, which a net would smooth over."""

import numpy as np
from jaxtyping import Float
from scipy import ndimage, special

from .transforms import PiecewiseLinear

_KNOTS, _FEWEST_ROWS = 256, 5000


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
