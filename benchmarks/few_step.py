"""Flow maps on mixtures with unequal modes: mode weights, sampling speed and density."""

import jax
import numpy as np
from scipy import special, stats

import gxflow as gx

from .measure import Row, timed, warm

MIXTURES = {1: [0.75, 0.25], 3: [0.1, 0.6, 0.3], 10: [0.5, 0.25, 0.15, 0.1]}
SPREAD = 0.4


def mixture(size, weights, n):
    rng = np.random.default_rng(size)
    direction = rng.normal(size=size)
    centers = np.outer(4 * np.arange(len(weights)), direction / np.linalg.norm(direction))
    centers += (size > 1) * rng.normal(size=centers.shape)
    return centers, centers[rng.choice(len(weights), n, p=weights)] + SPREAD * rng.normal(
        size=(n, size)
    )


def run(options):
    key = jax.random.key(0)
    methods = {"IMM": gx.IMM(), "MeanFlow": gx.MeanFlow()}
    for size, weights in MIXTURES.items():
        centers, x = mixture(size, weights, 32_000)
        test, x = x[:2000], x[2000:]
        truth = special.logsumexp(
            stats.norm.logpdf(test[:, None], centers, SPREAD).sum(-1), 1, b=weights
        )
        papers = (
            {"IMM.paper()": gx.IMM.paper(), "MeanFlow.paper()": gx.MeanFlow.paper()}
            if size == 1
            else {}
        )
        for name, method in (methods | papers).items():
            model, seconds = timed(gx.train, x, key=key, method=method, progress=False)
            errors = []
            for steps in (1, 2, 8):
                nearest = (
                    ((np.asarray(model.sample(key, 50_000, steps=steps))[:, None] - centers) ** 2)
                    .sum(-1)
                    .argmin(1)
                )
                errors.append(
                    np.abs(
                        np.bincount(nearest, minlength=len(weights)) / len(nearest) - weights
                    ).max()
                )
            kl = np.mean(truth - model.to_flow().log_prob(test))
            accuracy = f"share error {' / '.join(f'{e:.3f}' for e in errors)}; KL {kl:.3f}"
            yield Row(f"{name}, {size}-D", seconds, accuracy)
        ode = warm(model.to_flow().sample, key, 10_000)[1]
        yield Row(
            f"two steps, 10,000 x {size}",
            warm(model.sample, key, 10_000)[1],
            "",
            "its own ODE",
            ode,
        )
