"""`train_sampler` on densities whose integrals are known, then 10,000 weighted samples."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from scipy.integrate import quad

import gxflow as gx

from .measure import Row, timed

KEY, CENTRES = jax.random.key(0), np.random.default_rng(0).uniform(-40, 40, (40, 2))


def forty_gaussians(x):
    return jax.nn.logsumexp(norm.logpdf(x, CENTRES, 1.3).sum(1))


def funnel(x):
    return norm.logpdf(x[0], 0, 3) + norm.logpdf(x[1:], 0, jnp.exp(x[0] / 2)).sum()


def well(a):
    return -(a**4) + 6 * a**2 + a / 2


def many_well(x):
    return jnp.sum(well(x[::2]) + norm.logpdf(x[1::2]))


def modes_found(result):
    nearest = np.linalg.norm(result.samples[:, None] - CENTRES, axis=-1).argmin(1)
    return f"; {np.sum(np.bincount(nearest, minlength=40) > 100)} modes"


def top_spread(result):
    return f"; top sd {np.sqrt(np.cov(result.samples[:, 0], aweights=result.weights)):.2f}"


def sampled(name, log_density, start, log_z, more=lambda result: ""):
    flow, seconds = timed(gx.train_sampler, log_density, start, key=KEY, progress=False)
    result = gx.importance_sample(flow, log_density, KEY, 10_000)
    accuracy = f"ESS {result.ess:.2f}; log Z off by {result.log_z - log_z:.3f}"
    return Row(name, seconds, accuracy + more(result))


def run(options):
    yield sampled(
        "40 Gaussians", forty_gaussians, gx.Gaussian(2, scale=30), np.log(40), modes_found
    )


def further(options):
    yield sampled("Neal's funnel, 10-D", funnel, gx.Gaussian(10, scale=3), 0, top_spread)
    wells = 16 * np.log(quad(lambda a: np.exp(well(a)), -5, 5)[0])
    yield sampled("many-well, 32-D", many_well, gx.Gaussian(32, scale=3), wells)
