"""Flow maps on mixtures with unequal modes: mode weights, sampling speed and density."""

import jax
import numpy as np
from scipy import special, stats

import gxflow as gx

from .measure import Row, timed, warm

MIXTURES = {1: [0.75, 0.25], 3: [0.1, 0.6, 0.3], 10: [0.5, 0.25, 0.15, 0.1]}
METHODS = {"IMM": gx.IMM(), "MeanFlow": gx.MeanFlow()}
KEY, SPREAD = jax.random.key(0), 0.4


def mixture(size, weights, n):
    rng = np.random.default_rng(size)
    direction = rng.normal(size=size)
    centers = np.outer(4 * np.arange(len(weights)), direction / np.linalg.norm(direction))
    centers += (size > 1) * rng.normal(size=centers.shape)
    chosen = centers[rng.choice(len(weights), n, p=weights)]
    return centers, chosen + SPREAD * rng.normal(size=(n, size))


def share_error(model, centers, weights, steps):
    x = np.asarray(model.sample(KEY, 50_000, steps=steps))
    nearest = np.sum((x[:, None] - centers) ** 2, -1).argmin(1)
    return np.abs(np.bincount(nearest, minlength=len(weights)) / len(x) - weights).max()


def compare(size, methods):
    weights = MIXTURES[size]
    centers, x = mixture(size, weights, 32_000)
    test, x = x[:2000], x[2000:]
    truth = special.logsumexp(stats.norm.logpdf(test[:, None], centers, SPREAD).sum(-1), 1, weights)
    for name, method in methods.items():
        model, seconds = timed(gx.train, x, key=KEY, method=method, progress=False)
        errors = (f"{share_error(model, centers, weights, steps):.3f}" for steps in (1, 2, 8))
        kl = np.mean(truth - model.to_flow().log_prob(test))
        yield Row(f"{name}, {size}-D", seconds, f"share error {' / '.join(errors)}; KL {kl:.3f}")
    ours, ode = (warm(m.sample, KEY, 10_000)[1] for m in (model, model.to_flow()))
    yield Row(f"two steps, 10,000 x {size}", ours, "", "its own ODE", ode)


def run(options):
    yield from compare(3, METHODS)


def further(options):
    papers = {"IMM.paper()": gx.IMM.paper(), "MeanFlow.paper()": gx.MeanFlow.paper()}
    yield from compare(1, papers | METHODS)
    yield from compare(10, METHODS)
