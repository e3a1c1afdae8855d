"""Fitting Gaussian mixtures to weighted rows by EM."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from .gaussians import Weighted

_MOST_COMPONENTS, _REFITS = 10, 6
_RIDGE, _FINEST_RIDGE = 1e-3, 4e-8
_LEVELS = (1, 4, 16, 64, 256, 1024)
_DETAIL_ROWS, _DETAIL_NATS = 8000, 0.2


class Mixture(NamedTuple):
    """Each covariance is given by its eigenvalues and its eigenvectors, as columns."""

    weights: Float[np.ndarray, " k"]
    means: Float[np.ndarray, "k d"]
    variances: Float[np.ndarray, "k d"]
    axes: Float[np.ndarray, "k d d"]


def fit_by_bic(rows: Weighted) -> Mixture | None:
    """An average of mixtures of about the size that BIC picks, or None if that is one."""
    size, rng = rows.z.shape[1], np.random.default_rng(0)
    rank, each = size, (size + 1) * (size + 2) / 2

    def fitted(components: int, shares: np.ndarray) -> tuple[Mixture, float]:
        chosen = rows._replace(shares=shares / shares.sum())
        return _em(chosen, _spread_out(chosen, components, rng), rank, _RIDGE, 0.0, 100)

    fits, scores = [], []
    while len(fits) < min(_MOST_COMPONENTS, rows.ess // 20, np.argmin([*scores, np.inf]) + 3):
        fit, likelihood = fitted(len(fits) + 1, rows.shares)
        fits.append(fit)
        scores.append(len(fits) * each * math.log(rows.ess) - 2 * rows.ess * likelihood)
    if not scores or (best := int(np.argmin(scores)) + 1) == 1:
        return None
    subsets = (rows.shares * (rng.random(len(rows.z)) < 0.85) for _ in range(_REFITS))
    fits = [fits[best - 1], *(fitted(best + i % 2, shares)[0] for i, shares in enumerate(subsets))]
    return _joined(fits, np.full(len(fits), 1 / len(fits)))


def has_fine_detail(z: Float[np.ndarray, "n d"], rank: int) -> bool:
    """Whether the entropy by near neighbours is well below that by the far ones a net resolves."""
    from scipy.spatial import KDTree

    z = np.unique(z[:: 1 + len(z) // _DETAIL_ROWS], axis=0)
    near, far = 3, max(len(z) // 200, 24)
    if len(z) < 10 * far:
        return False
    distances = KDTree(z).query(z[:: 1 + len(z) // 1000], [near + 1, far + 1])[0]
    gap = rank * np.diff(np.log(distances)).mean() - np.sum(1 / np.arange(near, far))
    return bool(gap > _DETAIL_NATS * max(rank / 2, 1))


def fit_at_all_scales(rows: Weighted, rank: int, is_held: np.ndarray) -> Mixture:
    """Mixtures from coarse to fine, stacked by their likelihood on the held rows.

    The rows lie on a surface of dimension `rank`, and densities are per unit of that.
    """
    rng, z = np.random.default_rng(0), rows.z
    kept, held = (
        Weighted(z[m], rows.shares[m] / rows.shares[m].sum(), rows.ess * m.mean())
        for m in (~is_held, is_held)
    )
    finest = kept.ess / 6
    sizes = [size for size in _LEVELS if 2 * size < finest] + [int(min(finest, 2 * _LEVELS[-1]))]
    fits = []
    for size in sizes:
        centres = kept.z[rng.choice(len(kept.z), size, replace=False, p=kept.shares)]
        fits.append(_em(kept, centres, rank, _FINEST_RIDGE, 2.0, 8)[0])
    likelihoods = np.stack([_log_densities(fit, held.z, rank)[0] for fit in fits], 1)
    likelihoods = np.exp(likelihoods - likelihoods.max(1, keepdims=True))
    shares = np.full(len(fits), 1 / len(fits))
    for _ in range(200):
        shares *= held.shares @ (likelihoods / (likelihoods @ shares)[:, None])
    shares[0] += 3 / held.ess  # new rows may fall where none has yet
    useful = [index for index, share in enumerate(shares) if index == 0 or share > 0.01]
    fits = [_em(rows, fits[index], rank, _FINEST_RIDGE, 2.0, 1)[0] for index in useful]
    return _joined(fits, shares[useful] / shares[useful].sum())


def _em(
    rows: Weighted, start: Mixture | np.ndarray, rank: int, ridge: float, prior: float, most: int
) -> tuple[Mixture, float]:
    """The fit and its mean log-likelihood. `prior` rows' worth of each covariance is round."""
    from scipy.spatial import KDTree

    z, shares, _ = rows
    features = _quadratic(z) * shares[:, None]
    if isinstance(start, Mixture):
        moments = _log_densities(start, z, rank, features)[1]
    else:
        moments = np.zeros((len(start), features.shape[1]))
        np.add.at(moments, KDTree(start).query(z)[1], features)
    likelihood = -np.inf
    for index in range(most):
        mixture = _maximise(moments, rows, rank, ridge, prior)
        if index == most - 1:
            break
        log_p, moments = _log_densities(mixture, z, rank, features)
        before, likelihood = likelihood, shares @ log_p
        if abs(likelihood - before) < 1e-3:
            break
    return mixture, likelihood  # pyright: ignore[reportPossiblyUnbound]


def _maximise(
    moments: np.ndarray, rows: Weighted, rank: int, ridge: float, prior: float
) -> Mixture:
    size = rows.z.shape[1]
    moments = moments[moments[:, 0] * rows.ess > min(prior, 1.5) + 1e-6]  # one row shows no spread
    _, means, squares = np.split(moments / moments[:, :1], [1, 1 + size], 1)
    covariances = squares.reshape(-1, size, size) - means[:, :, None] * means[:, None]
    variances, axes = np.linalg.eigh(covariances)
    counts = moments[:, :1] * rows.ess
    round_ = variances.clip(0).sum(1, keepdims=True) / rank
    variances = (
        (counts * variances.clip(0) + prior * round_) / (counts + prior) * (1 + prior / counts)
    )
    # Off a curved surface a component falls away as it does along it, like a von Mises-Fisher's.
    variances[:, : size - rank] = variances[:, -1:]
    return Mixture(moments[:, 0] / moments[:, 0].sum(), means, variances + ridge, axes)


def _log_densities(
    mixture: Mixture, z: np.ndarray, rank: int, features: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's log-density, and each component's sums of `features` by its responsibilities."""
    weights, means, variances, axes = mixture
    precisions = (axes / variances[:, None]) @ axes.swapaxes(1, 2)
    linear = np.einsum("kde,ke->kd", precisions, means)
    constant = np.sum(linear * means, 1) + np.log(math.tau * variances[:, -rank:]).sum(1)
    natural = np.c_[np.log(weights) - constant / 2, linear, -precisions.reshape(len(means), -1) / 2]
    log_p, sums = np.zeros(len(z)), np.zeros(natural.shape)
    length = max(2**17 // len(means), 1)
    for start in range(0, len(z), length):
        part = slice(start, start + length)
        terms = _quadratic(z[part]) @ natural.T
        top = terms.max(1, keepdims=True)
        terms = np.exp(np.maximum(terms - top, -50), dtype=np.float32)
        total = terms.sum(1, keepdims=True)
        log_p[part] = (top + np.log(total))[:, 0]
        if features is not None:
            sums += terms.T @ (features[part] / total)
    return log_p, sums


def _quadratic(z: np.ndarray) -> np.ndarray:
    return np.c_[np.ones(len(z)), z, (z[:, :, None] * z[:, None]).reshape(len(z), -1)]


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


def _joined(fits: list[Mixture], shares: np.ndarray) -> Mixture:
    fits = [
        fit._replace(weights=share * fit.weights) for fit, share in zip(fits, shares, strict=True)
    ]
    return Mixture(*map(np.concatenate, zip(*fits, strict=True)))
