"""Whether a posterior's credible regions hold the truth as often as they claim."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from .._core.checks import check_finite
from .columns import as_columns, like

_LEVELS = np.linspace(0.05, 0.95, 19)


class Calibration(NamedTuple):
    """How often credible regions of conditional samples hold the truth.

    Attributes:
        levels: The regions' nominal probabilities.
        coverage: The share of cases covered, for each level and dimension.
        ranks: The share of samples below the truth. These are uniform if all is well.
        error: The largest gap between a coverage and its level.
        names: The dimensions' names.
    """

    levels: Float[np.ndarray, " levels"]
    coverage: Float[np.ndarray, "levels d"]
    ranks: Float[np.ndarray, "cases d"]
    error: float
    names: list[str]

    @property
    def band(self) -> float:
        """The `error` that a perfect posterior stays within 95% of the time, by the DKW bound."""
        cases, size = self.ranks.shape
        return float(np.sqrt(np.log(2 * size / 0.05) / (2 * cases)))


def calibration(samples: Any, truths: Any) -> Calibration:
    """Simulation-based calibration (Talts et al. 2018), by central intervals of each dimension.

    `samples` are those of `model.sample(key, (n, cases), cond=)`, as an array or a dict.
    """
    draws, truth, names = _read(samples, truths)
    ranks = _ranks(draws, truth)
    return _summarised(2 * np.abs(ranks - 0.5), ranks, names)


def tarp(samples: Any, truths: Any, references: Any = None) -> Calibration:
    """The coverage of balls around `references`, which tests all dimensions at once.

    This is TARP (Lemos et al. 2023). By default each case's first sample is its reference. To catch
    a posterior that ignores the observation, pass references that are computed from that.
    """
    draws, truth, names = _read(samples, truths)
    centres, draws = (
        (draws[0], draws[1:])
        if references is None
        else (like(references, names, "references"), draws)
    )
    points = np.concatenate([truth[None], draws])
    distances = np.sum(((points - centres) / (points.std(0) + 1e-30)) ** 2, -1, keepdims=True)
    ranks = _ranks(distances[1:], distances[0])
    return _summarised(ranks, ranks, ["TARP"])


def _read(samples: Any, truths: Any) -> tuple[np.ndarray, np.ndarray, list[str]]:
    (draws, names), (truth, own) = as_columns(samples, "samples", 2), as_columns(truths, "truths")
    if draws.shape[1:] != truth.shape or sorted(names) != sorted(own) or len(draws) < 2:
        raise ValueError(
            f"`samples` must have the shape (n, *truths.shape), but has {draws.shape} "
            f"beside {truth.shape}."
        )
    check_finite(draws, "samples")
    check_finite(truth, "truths")
    return draws, like(truths, names, "truths"), names


def _ranks(draws: np.ndarray, truth: np.ndarray) -> np.ndarray:
    # A random place among equal values makes ranks uniform for discrete ones and few draws too.
    places = np.random.default_rng(0).random(truth.shape) * (1 + (draws == truth).sum(0))
    return ((draws < truth).sum(0) + places) / (len(draws) + 1)


def _summarised(smallest: np.ndarray, ranks: np.ndarray, names: list[str]) -> Calibration:
    """From the level of the `smallest` region that holds each truth."""
    coverage = (smallest <= _LEVELS[:, None, None]).mean(1)
    return Calibration(_LEVELS, coverage, ranks, float(np.abs(coverage.T - _LEVELS).max()), names)
