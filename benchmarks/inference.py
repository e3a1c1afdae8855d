"""Simulation-based inference from 10,000 simulations, on tasks of Lueckmann et al. 2021."""

import jax
import numpy as np
from scipy import stats

import gxflow as gx

from .measure import Row, from_scratch, timed

SIMULATIONS, SHORT_RUN = 10_000, 3000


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


def compare(name, theta, x, accuracy):
    """The default run, and a short one, which shows how soon the peer's quality is passed."""
    from .peers import Spline

    spline, theirs = timed(Spline(theta, x, hidden=(50, 50), bins=10).fit_with_early_stopping)
    peer = ("zuko", theirs, accuracy(spline))
    for case, steps in ((name, None), (f"{name}, {SHORT_RUN:,} steps", SHORT_RUN)):
        flow, ours = from_scratch(
            gx.train, theta, x, key=jax.random.key(0), steps=steps, progress=False
        )
        yield Row(case, ours, accuracy(flow), *peer)


def run(options):
    rng, key = np.random.default_rng(0), jax.random.key(1)
    task = np.load(options.data / "two_moons.npz")

    def c2st(model):
        cases = zip(task["observations"].reshape(-1, 2), task["reference_samples"], strict=True)
        scores = [
            gx.metrics.c2st(truth, model.sample(key, len(truth), cond=seen), key=key)
            for seen, truth in cases
        ]
        return f"C2ST {np.mean(scores):.3f}"

    yield from compare("two moons", *two_moons(rng, SIMULATIONS), c2st)
    for simulate in (gaussian_linear, gaussian_mixture):
        simulations, (theta, x, truth) = simulate(rng, SIMULATIONS)[:2], simulate(rng, 4000)

        def kl(model, theta=theta, x=x, truth=truth):
            return f"KL {np.mean(truth - model.log_prob(theta, cond=x)):.3f}"

        yield from compare(simulate.__name__.replace("_", " "), *simulations, kl)
