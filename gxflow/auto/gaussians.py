"""Fitting one Gaussian to weighted rows, with shrinkage chosen by leaving each row out."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

_FLOOR = 1e-4  # keeps a variance from collapsing on repeated values


class Weighted(NamedTuple):
    """Standardised rows, their shares, which sum to 1, and their effective number."""

    z: Float[np.ndarray, "n d"]
    shares: Float[np.ndarray, " n"]
    ess: float

    @property
    def leverage(self) -> Float[np.ndarray, " n"]:
        """The share of the data that goes with each row, its neighbours in a chain included."""
        return np.minimum(self.shares / (self.ess * np.sum(self.shares**2)), 0.5)


def shrunk_covariance(
    rows: Weighted, leverage: np.ndarray | None = None
) -> Float[np.ndarray, "d d"]:
    """That of centred rows, shrunk towards the identity and widened to cover new rows."""
    z, shares, ess = rows
    own, size = rows.leverage[:, None], z.shape[1]
    values, axes = np.linalg.eigh((z.T * shares) @ z)
    squares, level = (z @ axes) ** 2, max(values.mean(), _FLOOR)
    stretch = (1 - (rows.leverage if leverage is None else leverage)) ** -2

    def left_out(shrinkage: float) -> tuple[float, float, float]:
        # Without a row, the covariance loses a term of rank one.
        variances = (1 - shrinkage) * values.clip(0) / (1 - own) + shrinkage * level + _FLOOR**2
        distances = np.sum(squares / variances, 1)
        remainder = np.maximum(1 - (1 - shrinkage) * (own / (1 - own) ** 2)[:, 0] * distances, 1e-9)
        widening = max(shares @ (stretch * distances / remainder) / size, 1)
        loss = shares @ (np.log(variances).sum(1) + np.log(remainder)) + size * np.log(widening)
        return loss + (1 - shrinkage) / ess, shrinkage, widening

    candidates = np.r_[np.logspace(-6, -1, 11), np.linspace(0.2, 1, 5)] if ess >= 5 else [1.0]
    _, shrinkage, widening = min(map(left_out, candidates))
    variances = widening * ((1 - shrinkage) * values.clip(0) + shrinkage * level) + _FLOOR
    return (axes * variances) @ axes.T


def regress(
    rows: Weighted, cond: Float[np.ndarray, "n c"]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The intercept, slopes and residual covariance of a ridge regression on any conditions."""
    z, shares, ess = rows
    centre, mean = shares @ cond, shares @ z
    values, axes = np.linalg.eigh(((cond - centre).T * shares) @ (cond - centre))
    scores = (cond - centre) @ axes
    moments = (scores.T * shares) @ (z - mean)

    def left_out(ridge: float) -> tuple[float, float]:
        residuals, leverage = fitted(ridge)[1:]
        errors = shares @ (residuals / (1 - leverage[:, None])) ** 2
        return np.log(errors + _FLOOR).sum() + np.isfinite(ridge) * 2 / ess, ridge

    def fitted(ridge: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        inverse = 1 / (values.clip(0) + ridge)
        slopes = inverse[:, None] * moments
        leverage = np.minimum(rows.leverage * (1 + scores**2 @ inverse), 0.99)
        return axes @ slopes, z - mean - scores @ slopes, leverage

    ridges = [*np.logspace(0, 4, 9) / ess, np.inf] if cond.size and ess >= 8 else [np.inf]
    slopes, residuals, leverage = fitted(min(map(left_out, ridges))[1])
    return mean - centre @ slopes, slopes, shrunk_covariance(rows._replace(z=residuals), leverage)


def is_related(features: Float[np.ndarray, "n c"], z: Float[np.ndarray, "n d"]) -> np.ndarray:
    """Whether each feature is correlated with some number of `z` beyond what chance would give."""
    a, b = (np.nan_to_num(x - np.nanmean(x, 0)) for x in (features, z))
    a, b = (x / (np.linalg.norm(x, axis=0) + 1e-12) for x in (a, b))
    return ((a.T @ b) ** 2).max(1) * len(z) > 2 * np.log(20 * a.shape[1] * b.shape[1])
