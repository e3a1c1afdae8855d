"""Fitting Gaussian mixtures to weighted rows by EM."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from .gaussians import Weighted

_MOST_COMPONENTS, _REFITS = 10, 6
_RIDGE = 1e-3  # keeps a component from collapsing on repeated values


class Mixture(NamedTuple):
    """Each covariance is given by its eigenvalues and its eigenvectors, as columns."""

    weights: Float[np.ndarray, " k"]
    means: Float[np.ndarray, "k d"]
    variances: Float[np.ndarray, "k d"]
    axes: Float[np.ndarray, "k d d"]


def fit_by_bic(rows: Weighted) -> Mixture | None:
    """An average of mixtures of about the size that BIC picks, or None if that is one."""
    size, rng = rows.z.shape[1], np.random.default_rng(0)
    each = (size + 1) * (size + 2) / 2

    def fitted(components: int, shares: np.ndarray) -> tuple[Mixture, float]:
        chosen = rows._replace(shares=shares / shares.sum())
        return _em(chosen, _spread_out(chosen, components, rng))

    fits, scores = [], []
    while len(fits) < min(_MOST_COMPONENTS, rows.ess // 20, np.argmin([*scores, np.inf]) + 3):
        fit, likelihood = fitted(len(fits) + 1, rows.shares)
        fits.append(fit)
        scores.append(len(fits) * each * math.log(rows.ess) - 2 * rows.ess * likelihood)
    if not scores or (best := int(np.argmin(scores)) + 1) == 1:
        return None
    subsets = (rows.shares * (rng.random(len(rows.z)) < 0.85) for _ in range(_REFITS))
    fits = [fits[best - 1], *(fitted(best + i % 2, shares)[0] for i, shares in enumerate(subsets))]
    weights, *others = map(np.concatenate, zip(*fits, strict=True))
    return Mixture(weights / len(fits), *others)


def _em(rows: Weighted, centres: np.ndarray) -> tuple[Mixture, float]:
    """The fit from these first centres, and its mean log-likelihood."""
    z, shares, _ = rows
    size = z.shape[1]
    # Both steps are linear in a row's first two moments.
    features = np.c_[np.ones(len(z)), z, (z[:, :, None] * z[:, None]).reshape(len(z), -1)]
    owners = np.eye(len(centres))[np.sum((z[:, None] - centres) ** 2, -1).argmin(1)]
    likelihoods = [-np.inf]
    while True:
        sums = (owners.T * shares) @ features
        sums = sums[sums[:, 0] > 1e-9]
        _, means, squares = np.split(sums / sums[:, :1], [1, 1 + size], 1)
        covariances = squares.reshape(-1, size, size) - means[:, :, None] * means[:, None]
        variances, axes = np.linalg.eigh(covariances + _RIDGE * np.eye(size))
        precisions = (axes / variances[:, None]) @ axes.swapaxes(1, 2)
        linear = np.einsum("kde,ke->kd", precisions, means)
        constant = np.log(sums[:, 0]) - np.sum(linear * means + np.log(math.tau * variances), 1) / 2
        terms = features @ np.c_[constant, linear, -precisions.reshape(len(means), -1) / 2].T
        log_p = np.logaddexp.reduce(terms, 1)
        owners = np.exp(terms - log_p[:, None])
        likelihoods.append(shares @ log_p)
        if len(likelihoods) > 100 or abs(likelihoods[-1] - likelihoods[-2]) < 1e-3:
            return Mixture(sums[:, 0], means, variances, axes), likelihoods[-1]


def _spread_out(rows: Weighted, count: int, rng: np.random.Generator) -> np.ndarray:
    """Centres by greedy k-means++ (Arthur and Vassilvitskii 2007)."""
    z, centres = rows.z, []
    nearest = np.full(len(z), 1e12)
    for _ in range(count):
        chances = rows.shares * nearest + 1e-300
        tries = z[rng.choice(len(z), 4, p=chances / chances.sum())]
        distances = np.minimum(nearest, np.sum((z - tries[:, None]) ** 2, -1))
        best = np.argmin(distances @ rows.shares)
        centres.append(tries[best])
        nearest = distances[best]
    return np.array(centres)
