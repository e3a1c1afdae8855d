"""Each gives parameters, observations and, where it is known, the exact posterior's log-density."""

import numpy as np
from scipy import special, stats

TIMES = np.linspace(0, 1, 128)
SINUSOID_BOUNDS = [0.5, 2, 0], [2, 6, 2 * np.pi]


def sinusoid_mean(theta):
    amplitude, frequency, phase = np.moveaxis(theta, -1, 0)[..., None]
    return amplitude * np.sin(2 * np.pi * frequency * TIMES + phase)


def sinusoid(rng, n):
    theta = rng.uniform(*SINUSOID_BOUNDS, (n, 3))
    return theta, sinusoid_mean(theta) + 0.5 * rng.normal(size=(n, len(TIMES)))


def autoregression(rng, n, length=100):
    """AR(1), whose coefficient and noise leave no trace in the series' mean."""
    theta = rng.uniform([-0.95, 0.3], [0.95, 2], (n, 2))
    x = theta[:, 1:] * rng.normal(size=(n, length))
    x[:, 0] /= np.sqrt(1 - theta[:, 0] ** 2)
    for t in range(1, length):
        x[:, t] += theta[:, 0] * x[:, t - 1]
    return theta, x


def autoregression_log_prob(theta, x):
    squares, products, inner = (
        (a * b).sum(1) for a, b in ((x, x), (x[:, 1:], x[:, :-1]), (x[:, 1:-1],) * 2)
    )

    def log_likelihood(phi, scale):
        errors = squares - 2 * phi * products + phi**2 * inner
        return np.log(1 - phi**2) / 2 - x.shape[1] * np.log(scale) - errors / (2 * scale**2)

    phis, scales = np.arange(-0.9475, 0.95, 0.005)[:, None], np.arange(0.305, 2, 0.01)
    evidence = special.logsumexp([special.logsumexp(log_likelihood(phis, s), 0) for s in scales], 0)
    return log_likelihood(*theta.T) - evidence - np.log(0.005 * 0.01)


def trials(rng, n):
    """3 to 30 normal draws with an unknown mean and a spread of 1 or 2."""
    mean, wide = rng.normal(size=n), rng.integers(2, size=n)
    draws = [rng.normal(m, 1 + w, rng.integers(3, 31)) for m, w in zip(mean, wide, strict=True)]
    return {"mean": mean, "wide": wide}, draws


def chance_of_wide(draws):
    laws = (stats.multivariate_normal(cov=s**2 * np.eye(len(draws)) + 1) for s in (1, 2))
    return special.softmax([law.logpdf(draws) for law in laws])[1]


# The rest are tasks of Lueckmann et al. 2021.


def two_moons(rng, n):
    theta = rng.uniform(-1, 1, (n, 2))
    angle, radius = rng.uniform(-np.pi / 2, np.pi / 2, n), rng.normal(0.1, 0.01, n)
    across = radius * np.cos(angle) + 0.25 - np.abs(theta.sum(1)) / np.sqrt(2)
    return theta, np.c_[across, radius * np.sin(angle) + (theta[:, 1] - theta[:, 0]) / np.sqrt(2)]


def gaussian_linear(rng, n):
    theta, noise = rng.normal(0, np.sqrt(0.1), (2, n, 10))
    x = theta + noise
    return theta, x, stats.norm.logpdf(theta, x / 2, np.sqrt(0.05)).sum(1)


def gaussian_mixture(rng, n):
    theta = rng.uniform(-10, 10, (n, 2))
    x = theta + rng.normal(size=(n, 2)) * rng.choice([1, 0.1], (n, 1))
    parts = [stats.norm(x, scale) for scale in (1, 0.1)]
    inside = sum((part.cdf(10) - part.cdf(-10)).prod(1) for part in parts)
    return theta, x, np.log(sum(part.pdf(theta).prod(1) for part in parts) / inside)


def bernoulli_glm(rng, n):
    """Spikes from a smooth filter of a fixed stimulus, as their sufficient statistics."""
    stimulus = np.random.RandomState(42).randn(100)
    design = np.c_[np.ones(100), np.stack([np.eye(100, k=-lag) @ stimulus for lag in range(9)], 1)]
    steps = np.eye(9) - np.eye(9, k=-1)
    roughness = steps @ steps + np.diag(np.sqrt(np.arange(9) / 9))
    weights = np.linalg.solve(roughness, rng.normal(size=(9, n))).T
    theta = np.c_[rng.normal(0, np.sqrt(2), n), weights]
    return theta, (rng.random((n, 100)) < special.expit(theta @ design.T)) @ design
