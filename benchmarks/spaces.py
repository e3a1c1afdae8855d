"""Default training on manifolds: real places, and mixtures whose densities are known."""

import jax
import numpy as np
import pandas as pd
from scipy import special, stats
from scipy.spatial.transform import Rotation

import gxflow as gx

from .measure import Row, timed

ROWS, TEST_ROWS = 20_000, 5000


def von_mises(rng, size):
    """Angles, and the density of a mixture of four."""
    means, sharpness = rng.uniform(-np.pi, np.pi, (4, size)), rng.uniform(3, 20, (4, size))
    chosen = rng.integers(4, size=ROWS + TEST_ROWS)

    def log_prob(x):
        return special.logsumexp(
            stats.vonmises.logpdf(x[:, None], sharpness, means).sum(-1), 1, 1 / 4
        )

    x = rng.vonmises(means[chosen], sharpness[chosen])
    return x, log_prob, means[chosen] + np.asarray(gx.Circle().log(means[chosen], x))


def von_mises_fisher(rng, size):
    means = stats.uniform_direction(size).rvs(4, random_state=rng)
    parts = [
        stats.vonmises_fisher(mean, k) for mean, k in zip(means, (5, 20, 50, 100), strict=True)
    ]
    x = np.concatenate([part.rvs((ROWS + TEST_ROWS) // 4, random_state=rng) for part in parts])

    def log_prob(x):
        x = x / np.linalg.norm(np.asarray(x, float), axis=1, keepdims=True)
        return special.logsumexp([part.logpdf(x) for part in parts], 0, 1 / 4)

    return rng.permutation(x), log_prob


def rotations(rng):
    quaternions, of_quaternions = von_mises_fisher(rng, 4)

    def log_prob(x):
        q = Rotation.from_matrix(x).as_quat()
        return np.logaddexp(of_quaternions(q), of_quaternions(-q)) - np.log(8)

    return Rotation.from_quat(quaternions).as_matrix(), log_prob


def known(name, space, x, log_prob):
    flow, seconds = timed(
        gx.train, x[TEST_ROWS:], key=jax.random.key(0), space=space, progress=False
    )
    gaps = log_prob(x[:TEST_ROWS]) - np.asarray(flow.log_prob(x[:TEST_ROWS]))
    # The mean of the model's density over the truth's is its mass.
    return Row(name, seconds, f"KL {gaps.mean():.3f}; mass {np.exp(-gaps).mean():.3f}")


def on_earth(name, folder):
    places = np.unique(pd.read_csv(folder / "earth" / f"{name}.csv").to_numpy(float), axis=0)
    x = gx.Sphere.from_degrees(*np.random.default_rng(0).permutation(places).T)
    test, x = np.split(x, [len(x) // 10])
    flow, seconds = timed(gx.train, x, key=jax.random.key(0), space=gx.Sphere(), progress=False)
    log_p, scoring = timed(flow.log_prob, test)
    yield Row(name, seconds, f"NLL {-log_p.mean():.3f}")
    yield Row(f"first log_prob of its {len(test):,} test rows", scoring)


def run(options):
    rng = np.random.default_rng(0)
    yield from on_earth("earthquakes", options.data)
    yield known("2-D torus", gx.Circle(), *von_mises(rng, 2)[:2])
    yield known("sphere", gx.Sphere(), *von_mises_fisher(rng, 3))


def further(options):
    rng = np.random.default_rng(1)
    yield from on_earth("fires", options.data)
    angles, log_prob, unwrapped = von_mises(rng, 7)
    yield known("7-D torus", gx.Circle(), angles, log_prob)
    yield known("the same, unwrapped in R^7", gx.Real(), unwrapped, log_prob)
    yield known("sphere in R^8", gx.Sphere(), *von_mises_fisher(rng, 8))
    yield known("rotations", gx.Rotations(), *rotations(rng))
