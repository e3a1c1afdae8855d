"""Simulation-based inference from 10,000 simulations, on tasks of Lueckmann et al. 2021."""

import jax
import numpy as np
from scipy import stats

import gxflow as gx

from .measure import Row, timed

SIMULATIONS = 10_000


def two_moons(rng, n):
    theta = rng.uniform(-1, 1, (n, 2))
    angle, radius = rng.uniform(-np.pi / 2, np.pi / 2, n), rng.normal(0.1, 0.01, n)
    across = radius * np.cos(angle) + 0.25 - np.abs(theta.sum(1)) / np.sqrt(2)
    return theta, np.c_[across, radius * np.sin(angle) + (theta[:, 1] - theta[:, 0]) / np.sqrt(2)]


def gaussian_linear(rng, n):
    """Parameters, observations, and the true posterior's log-density."""
    theta, noise = rng.normal(0, np.sqrt(0.1), (2, n, 10))
    x = theta + noise
    return theta, x, stats.norm.logpdf(theta, x / 2, np.sqrt(0.05)).sum(1)


def gaussian_mixture(rng, n):
    theta = rng.uniform(-10, 10, (n, 2))
    x = theta + rng.normal(size=(n, 2)) * rng.choice([1, 0.1], (n, 1))
    parts = [stats.norm(x, scale) for scale in (1, 0.1)]
    inside = sum((part.cdf(10) - part.cdf(-10)).prod(1) for part in parts)
    return theta, x, np.log(sum(part.pdf(theta).prod(1) for part in parts) / inside)


def train_both(theta, x):
    from .peers import Spline

    ours = timed(gx.train, theta, x, key=jax.random.key(0), progress=False)
    return ours, timed(Spline(theta, x, hidden=(50, 50), bins=10).fit_with_early_stopping)


def run(options):
    rng, key = np.random.default_rng(0), jax.random.key(1)
    (flow, ours), (spline, theirs) = train_both(*two_moons(rng, SIMULATIONS))
    task = np.load(options.data / "two_moons.npz")
    scores = [
        [
            gx.metrics.c2st(truth, x, key=key)
            for x in (flow.sample(key, len(truth), cond=seen), spline.sample(len(truth), seen))
        ]
        for seen, truth in zip(
            task["observations"].reshape(-1, 2), task["reference_samples"], strict=True
        )
    ]
    mine, other = (f"C2ST {score:.3f}" for score in np.mean(scores, 0))
    yield Row("two moons", ours, mine, "zuko", theirs, other)
    for simulate in (gaussian_linear, gaussian_mixture):
        (flow, ours), (spline, theirs) = train_both(*simulate(rng, SIMULATIONS)[:2])
        theta, x, truth = simulate(rng, 4000)
        mine, other = (
            f"KL {np.mean(truth - model.log_prob(theta, cond=x)):.3f}" for model in (flow, spline)
        )
        yield Row(simulate.__name__.replace("_", " "), ours, mine, "zuko", theirs, other)
