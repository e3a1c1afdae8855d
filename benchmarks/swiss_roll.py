"""Training on the swiss roll, compilation included, and the KL that each peer reaches."""

import jax
import numpy as np

import gxflow as gx

from . import by_hand
from .measure import Row, timed, warm


def train_flow_matching(x):
    import torch
    from flow_matching.path import CondOTProbPath

    from .peers import MLPField, fastest_step, tensor

    torch.manual_seed(0)
    x, field, path = tensor(x), MLPField(2, 80, 4), CondOTProbPath()
    optimizer = torch.optim.Adam(field.parameters(), 1e-3, capturable=x.is_cuda)

    def loss():
        x1 = x[torch.randint(len(x), (128,), device=x.device)]
        point = path.sample(torch.randn_like(x1), x1, torch.rand(128, device=x.device))
        return ((field(point.x_t, point.t) - point.dx_t) ** 2).mean()

    step = fastest_step(optimizer, loss)
    for _ in range(30_000):
        step()
    return field


def run(options):
    data_key, test_key, key = jax.random.split(jax.random.key(0), 3)
    x, test = gx.datasets.swiss_roll(data_key, 100_000), gx.datasets.swiss_roll(test_key, 10_000)
    truth = np.asarray(gx.datasets.swiss_roll_log_prob(test))

    def kl(log_p):
        return f"KL {np.mean(truth - log_p):.4f}"

    flow, ours = timed(gx.train, x, key=key, progress=False)
    log_p, scoring = warm(flow.log_prob, test)
    mine = ("train with defaults", ours, kl(log_p))

    from . import peers

    spline, seconds = timed(peers.Spline(x, hidden=(64, 64), bins=16).fit_for, 4000)
    spline_log_p, spline_scoring = warm(spline.log_prob, test)
    yield Row(*mine, "zuko", seconds, kl(spline_log_p))
    field, seconds = timed(train_flow_matching, x)
    yield Row(*mine, "flow_matching", seconds, kl(peers.flow_matching_log_prob(field, test)))
    net, seconds = timed(
        by_hand.tutorial_recipe, gx.TimeDependentResNet(2, 16, 32, 5, key=key), x, key
    )
    baseline = ("JAX by hand", seconds, kl(by_hand.log_prob(net, test)))
    yield Row(*mine, *baseline)
    brief, seconds = timed(gx.train, x, key=key, steps=600, progress=False)
    yield Row("train for 600 steps", seconds, kl(brief.log_prob(test)), *baseline)

    one_pass = ("zuko", spline_scoring, kl(spline_log_p))
    yield Row("log_prob of 10,000 rows", scoring, kl(log_p), *one_pass)
