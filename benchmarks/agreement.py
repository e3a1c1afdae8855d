"""Paths and likelihoods against the flow_matching package's, and couplings against torchcfm's."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from flow_matching.path import AffineProbPath, scheduler
from torchcfm.optimal_transport import OTPlanSampler

import gxflow as gx

from .measure import Row, warm
from .peers import array, flow_matching_log_prob, tensor

PATHS = [
    (gx.ConditionalOptimalTransport(), scheduler.CondOTScheduler()),
    (gx.CosinePath(), scheduler.CosineScheduler()),
    (gx.PolynomialPath(3.0), scheduler.PolynomialConvexScheduler(3.0)),
    (gx.VariancePreservingPath(), scheduler.VPScheduler()),
]


def agreed(case, ours, theirs):
    gap = np.abs(np.asarray(ours) - theirs).max()
    if not gap < 1e-4:
        raise AssertionError(f"{case} differs from flow_matching's by {gap}")
    return Row(case, None, f"largest gap {gap:.1e}", "flow_matching")


def run(options):
    key = jax.random.key(0)
    x0 = np.asarray(gx.Gaussian(2).sample(key, 256))
    x1 = np.asarray(gx.datasets.eight_gaussians(key, 256))
    t = np.linspace(0.01, 0.98, 256)
    for path, schedule in PATHS:
        point = AffineProbPath(schedule).sample(tensor(x0), tensor(x1), tensor(t))
        ours = [path.sample(t, x0, x1), path.velocity(t, x0, x1)]
        yield agreed(type(path).__name__, ours, np.array([array(point.x_t), array(point.dx_t)]))
    flow = gx.ContinuousNormalizingFlow(
        lambda t, x, cond: jnp.sin(x[::-1] + 3 * t) + jnp.tanh(x), 2, rtol=1e-6, atol=1e-6
    )
    theirs = flow_matching_log_prob(lambda x, t: torch.sin(x.flip(1) + 3 * t) + x.tanh(), x0, 1e-7)
    yield agreed("log_prob of a fixed field", flow.log_prob(x0), theirs)

    exact = warm(gx.OptimalTransport(), key, x0, x1)[1]
    yield Row(
        "exact coupling of 256",
        exact,
        "",
        "torchcfm",
        warm(OTPlanSampler("exact").sample_plan, tensor(x0), tensor(x1))[1],
    )
    hungarian = jax.jit(
        lambda a, b: optax.assignment.hungarian_algorithm(((a[:, None] - b) ** 2).sum(-1))
    )
    yield Row("exact coupling of 256", exact, "", "optax's Hungarian", warm(hungarian, x0, x1)[1])
    theirs = warm(OTPlanSampler("sinkhorn", reg=0.5).sample_plan, tensor(x0), tensor(x1))[1]
    yield Row(
        "Sinkhorn of 256, epsilon 0.5",
        warm(gx.Sinkhorn(0.5), key, x0, x1)[1],
        "",
        "torchcfm",
        theirs,
    )
