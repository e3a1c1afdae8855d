"""Simulation-based calibration."""

from typing import NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Float

from .._core.checks import as_numbers, check_finite


class Calibration(NamedTuple):
    """How often central intervals of conditional samples hold the truth.

    Attributes:
        levels: The intervals' nominal probabilities.
        coverage: The share of cases covered, for each level and dimension.
        ranks: The share of samples below the truth. These are uniform if all is well.
        error: The largest gap between a coverage and its level.
    """

    levels: Float[np.ndarray, " levels"]
    coverage: Float[np.ndarray, "levels d"]
    ranks: Float[np.ndarray, "cases d"]
    error: float


def calibration(
    samples: Float[ArrayLike, "n cases ..."], truths: Float[ArrayLike, "cases ..."]
) -> Calibration:
    """Simulation-based calibration (Talts et al. 2018) of `flow.sample(key, (n, cases), cond=)`."""
    draws, truth = as_numbers(samples, "samples"), as_numbers(truths, "truths")
    if not truth.ndim or draws.shape[1:] != truth.shape:
        raise ValueError(
            f"`samples` must have the shape (n, *truths.shape), but has {draws.shape} "
            f"beside {truth.shape}."
        )
    check_finite(draws, "samples")
    check_finite(truth, "truths")
    # A random place among equal values makes ranks uniform for discrete ones and few draws too.
    places = np.random.default_rng(0).random(truth.shape) * (1 + (draws == truth).sum(0))
    ranks = (((draws < truth).sum(0) + places) / (len(draws) + 1)).reshape(len(truth), -1)
    levels = np.linspace(0.05, 0.95, 19)
    coverage = (np.abs(ranks - 0.5) <= levels[:, None, None] / 2).mean(1)
    return Calibration(levels, coverage, ranks, float(np.abs(coverage - levels[:, None]).max()))
