"""Distances between two sets of samples. These run on the host, in NumPy, and cannot be traced."""

from typing import Any

import jax
import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray

from .._core.checks import as_key, as_numbers, check_finite

_LARGEST_EXACT = 20_000


def _as_rows(a: Any, b: Any) -> tuple[np.ndarray, np.ndarray]:
    a, b = as_numbers(a, "a").astype(float), as_numbers(b, "b").astype(float)
    if not (a.ndim and b.ndim) or a.shape[1:] != b.shape[1:] or min(len(a), len(b)) < 2:
        raise ValueError(f"Pass two sets of samples of one shape, not {a.shape} and {b.shape}.")
    check_finite(a, "a")
    check_finite(b, "b")
    return a.reshape(len(a), -1), b.reshape(len(b), -1)


def c2st(a: ArrayLike, b: ArrayLike, *, key: PRNGKeyArray, folds: int = 5) -> float:
    """The cross-validated accuracy of a classifier at telling `a` from `b`: 0.5 is a perfect match.

    As in Lueckmann et al. 2021, it is an MLP with two layers of ten units for each dimension, on
    inputs z-scored by `a`. The larger set is cut to the size of the smaller.
    """
    from sklearn.model_selection import StratifiedKFold, cross_val_score
    from sklearn.neural_network import MLPClassifier

    a, b = _as_rows(a, b)
    seed = int(jax.random.bits(as_key(key), dtype=np.uint32))
    size, rng = min(len(a), len(b)), np.random.default_rng(seed)
    both = np.concatenate([rng.permutation(a)[:size], rng.permutation(b)[:size]])
    both = (both - a.mean(0)) / np.where(a.std(0) > 0, a.std(0), 1)
    classifier = MLPClassifier((10 * a.shape[1],) * 2, max_iter=10_000, random_state=seed)
    splits = StratifiedKFold(folds, shuffle=True, random_state=seed)
    return float(cross_val_score(classifier, both, np.repeat([0, 1], size), cv=splits).mean())


def w2(a: ArrayLike, b: ArrayLike) -> float:
    """The exact 2-Wasserstein distance (not squared) between two sets of equal size."""
    from scipy.optimize import linear_sum_assignment
    from scipy.spatial.distance import cdist

    a, b = _as_rows(a, b)
    if len(a) != len(b) or len(a) > _LARGEST_EXACT:
        raise ValueError(
            f"Exact W2 needs two sets of one size, at most {_LARGEST_EXACT}, not {len(a)} and "
            f"{len(b)}. Take subsets, or use `sliced_w2`."
        )
    _, order = linear_sum_assignment(cdist(a - a.mean(0), b - b.mean(0), "sqeuclidean"))
    return float(np.sqrt(np.mean(np.sum((a - b[order]) ** 2, 1))))


def sliced_w2(a: ArrayLike, b: ArrayLike, *, key: PRNGKeyArray, directions: int = 256) -> float:
    """The root mean square of the 2-Wasserstein distances along random directions."""
    a, b = _as_rows(a, b)
    axes = np.asarray(jax.random.normal(as_key(key), (directions, a.shape[1])), float)
    # Both quantile functions are steps, so they differ by a constant between these levels.
    levels = np.union1d(np.linspace(0, 1, len(a) + 1), np.linspace(0, 1, len(b) + 1))
    in_a, in_b = (((levels[1:] + levels[:-1]) / 2 * len(v)).astype(int) for v in (a, b))
    in_a, in_b = np.minimum(in_a, len(a) - 1), np.minimum(in_b, len(b) - 1)
    squares = [
        np.diff(levels) @ (np.sort(a @ axis)[in_a] - np.sort(b @ axis)[in_b]) ** 2 / (axis @ axis)
        for axis in axes
    ]
    return float(np.sqrt(np.mean(squares)))


def frechet_distance(a: ArrayLike, b: ArrayLike) -> float:
    """The squared Frechet distance between Gaussians fitted to two sets of features, as in FID."""
    a, b = _as_rows(a, b)
    first, second = np.atleast_2d(np.cov(a.T)), np.atleast_2d(np.cov(b.T))
    values, vectors = np.linalg.eigh(first)
    root = vectors * np.sqrt(values.clip(0))
    shared = np.sqrt(np.linalg.eigvalsh(root.T @ second @ root).clip(0)).sum()
    return float(
        max(np.sum((a.mean(0) - b.mean(0)) ** 2) + np.trace(first + second) - 2 * shared, 0)
    )


def precision_and_recall(real: ArrayLike, samples: ArrayLike, *, k: int = 3) -> tuple[float, float]:
    """Those of Kynkaanniemi et al. 2019, on any features.

    Precision is the share of `samples` within some real row's distance to its `k`-th neighbour.
    Recall is the same with the two sets swapped.
    """
    from sklearn.metrics import pairwise_distances_chunked
    from sklearn.neighbors import NearestNeighbors

    def covered(a: np.ndarray, b: np.ndarray) -> float:
        radii = NearestNeighbors(n_neighbors=k).fit(a).kneighbors()[0][:, -1]
        parts = pairwise_distances_chunked(b, a, reduce_func=lambda d, _: (d <= radii).any(1))
        return float(np.concatenate(list(parts)).mean())

    a, b = _as_rows(real, samples)
    return covered(a, b), covered(b, a)
