"""Tests at one observation: whether the simulator could give it, and the posterior is right."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from .._core.checks import as_key, check_finite
from .._core.frames import OfFrames, without_frames
from .columns import as_columns, like

_DRAWS, _LOCAL_DRAWS, _PERMUTATIONS = 16, 1000, 499
_FOURIER_FEATURES, _COMPONENTS, _RIDGE = 256, 4, 10.0
_NEIGHBOURS = 5


class HypothesisTest(NamedTuple):
    """A `statistic`, which is large if something is wrong, and draws of it when nothing is."""

    statistic: float
    null: Float[np.ndarray, " n"]

    @property
    def p_value(self) -> float:
        return float((1 + np.sum(self.null >= self.statistic)) / (1 + len(self.null)))

    @property
    def band(self) -> float:
        """The statistic's 95th percentile when nothing is wrong."""
        return float(np.quantile(self.null, 0.95))


def local_c2st(
    model: Any, truths: Any, cond: Any, observation: Any, *, key: PRNGKeyArray
) -> HypothesisTest:
    """Whether the posterior is right at one `observation` (L-C2ST; Linhart et al. 2023).

    A classifier learns to tell true parameters from the model's, given their observations. The
    statistic is the mean of `(its probability - 1/2)^2` over the posterior at `observation`. The
    classifier is a kernel ridge regression, so its refits to swapped labels cost nearly nothing.

    Args:
        model: A conditional model.
        truths: Parameters from the prior: a thousand or more, that training did not see.
        cond: Their simulated observations.
        observation: The one to test at.
        key: The randomness.
    """
    from scipy.linalg import solve

    if isinstance(model, OfFrames):
        truths, model = model.encode(truths), model.model
    summaries = _summaries(model, cond, observation)
    draw_key, local_key, seed_key = jax.random.split(as_key(key), 3)
    cases = len(summaries) - 1
    rng = np.random.default_rng(np.asarray(jax.random.key_data(seed_key)))
    draws, names = as_columns(model.sample(draw_key, (_DRAWS + 1, cases), cond=cond), "samples", 2)
    local = like(model.sample(local_key, _LOCAL_DRAWS, cond=observation), names, "samples")
    truth = like(truths, names, "truths")
    if truth.shape != draws[0].shape:
        raise ValueError(
            f"There are {len(truth)} truths and {cases} conditions. Give one for each."
        )
    check_finite(draws, "samples")

    # In units of each posterior's own spread, an error looks the same whatever the observation.
    means = np.vstack([draws[1:].mean(0), local.mean(0)])
    spreads = np.vstack([draws[1:].std(0), local.std(0)])
    spreads = np.where(spreads > 0, spreads, truth.std(0) + 1e-30)
    places = np.hstack([_leading(means), _leading(summaries)])
    sizes = truth.shape[1], places.shape[1]
    frequencies = [rng.normal(size=(n, _FOURIER_FEATURES)) / np.sqrt(n) for n in sizes]
    frequencies[1][:, ::2] = 0  # half of the features see errors that all observations share
    phases = rng.uniform(0, 2 * np.pi, _FOURIER_FEATURES)

    def features(x: np.ndarray, rows: Any) -> np.ndarray:
        angles = (x - means[rows]) / spreads[rows] @ frequencies[0] + places[rows] @ frequencies[1]
        return np.cos(angles + phases) * np.sqrt(2 / _FOURIER_FEATURES)

    true, drawn = features(truth, slice(cases)), features(draws[0], slice(cases))
    swaps = np.c_[np.ones(cases), rng.choice([-1.0, 1], (cases, _PERMUTATIONS))]
    gram = true.T @ true + drawn.T @ drawn + _RIDGE * np.eye(_FOURIER_FEATURES)
    weights = solve(gram, (true - drawn).T @ swaps / 2, assume_a="pos")
    statistics = np.mean((features(local, -1) @ weights) ** 2, 0)
    return HypothesisTest(float(statistics[0]), statistics[1:])


def misspecification(model: Any, cond: Any, observation: Any) -> HypothesisTest:
    """Whether an `observation` is unlike the simulated ones, `cond`, in the model's summary.

    It may lie far from its nearest simulations, or be extreme in one feature. The statistic is
    `-log` of the share of simulations that are as odd in its oddest way, so the test is conformal.
    """
    from scipy.stats import rankdata
    from sklearn.neighbors import NearestNeighbors

    z = _standardised(_summaries(without_frames(model), cond, observation))
    variances, axes = np.linalg.eigh(z.T @ z / len(z))
    whitened = z @ axes / np.sqrt(variances + 1e-3)
    distances = NearestNeighbors(n_neighbors=_NEIGHBOURS).fit(whitened).kneighbors()[0].mean(1)
    scores = np.stack([distances, np.abs(z).max(1)])
    shares = rankdata(-scores, axis=1) / len(z)
    # Beyond every simulation, ranks tie, and the distance itself decides.
    oddness = -np.log(shares.min(0)) + 1e-3 * (scores / np.median(scores, 1, keepdims=True)).max(0)
    return HypothesisTest(float(oddness[-1]), oddness[:-1])


def _summaries(model: Any, cond: Any, observation: Any) -> np.ndarray:
    """Those of the simulations, and last the observation's."""
    simulated, observed = (np.asarray(model.summary(c), float) for c in (cond, observation))
    if simulated.ndim != 2 or len(simulated) < 20 or observed.size != simulated.shape[1]:
        raise ValueError("Pass 20 or more simulated observations as `cond`, and one `observation`.")
    summaries = np.vstack([simulated, observed.ravel()])
    check_finite(summaries, "cond")
    return summaries


def _standardised(x: np.ndarray) -> np.ndarray:
    return (x - x.mean(0)) / np.where(x.std(0) > 0, x.std(0), 1)


def _leading(x: np.ndarray) -> np.ndarray:
    """The first few principal components, with unit spread."""
    scores, sizes, _ = np.linalg.svd(_standardised(x), full_matrices=False)
    return (scores * (sizes > 1e-6))[:, :_COMPONENTS] * np.sqrt(len(x))
