"""Training on the swiss roll, compilation included: the KL that each library reaches, and when."""

import jax
import matplotlib.pyplot as plt
import numpy as np
import torch
from flow_matching.path import CondOTProbPath

import gxflow as gx

from . import by_hand, peers
from .measure import Row, from_scratch


def train_flow_matching(x, steps):
    torch.manual_seed(0)
    x, field, path = peers.tensor(x), peers.MLPField(2, 80, 4), CondOTProbPath()
    optimizer = torch.optim.Adam(field.parameters(), 1e-3, capturable=x.is_cuda)

    def loss():
        x1 = x[torch.randint(len(x), (128,), device=x.device)]
        point = path.sample(torch.randn_like(x1), x1, torch.rand(128, device=x.device))
        return ((field(point.x_t, point.t) - point.dx_t) ** 2).mean()

    step = peers.fastest_step(optimizer, loss)
    for _ in range(steps):
        step()
    return field


def libraries(x, key):
    """For each, the steps to try, a function that trains for so many, and one that scores."""
    net = gx.TimeDependentResNet(2, 16, 32, 5, key=key)
    return {
        "gxflow": (
            (None, 600, 12_000),
            lambda steps: gx.train(x, key=key, steps=steps, progress=False),
            gx.ContinuousNormalizingFlow.log_prob,
        ),
        "zuko": (
            (4000, 500),
            lambda steps: peers.Spline(x, hidden=(64, 64), bins=16).fit_for(steps),
            peers.Spline.log_prob,
        ),
        "flow_matching": (
            (30_000, 5000),
            lambda steps: train_flow_matching(x, steps),
            peers.flow_matching_log_prob,
        ),
        "JAX by hand": (
            (30_000, 10_000),
            lambda steps: by_hand.tutorial_recipe(net, x, key, steps),
            by_hand.log_prob,
        ),
    }


def draw(curves, path):
    figure, ax = plt.subplots(figsize=(6, 3.6), layout="constrained")
    for name, points in curves.items():
        ax.loglog(*zip(*sorted(points), strict=True), "o-", label=name)
    ax.set(xlabel="training time in seconds, with compilation", ylabel="KL from the truth")
    ax.xaxis.set_major_formatter("{x:g}")
    ax.set_xticks([2, 5, 10, 20, 50], minor=False)
    ax.tick_params(which="minor", labelbottom=False)
    ax.legend()
    figure.savefig(path, dpi=100)


def run(options):
    data_key, test_key, key = jax.random.split(jax.random.key(0), 3)
    x, test = gx.datasets.swiss_roll(data_key, 100_000), gx.datasets.swiss_roll(test_key, 10_000)
    truth, curves = np.asarray(gx.datasets.swiss_roll_log_prob(test)), {}
    for name, (lengths, train, log_prob) in libraries(x, key).items():
        runs = [from_scratch(train, steps) for steps in lengths]
        curves[name] = [(s, float(np.mean(truth - log_prob(model, test)))) for model, s in runs]
    if options.picture:
        draw(curves, options.picture)
    cells = {name: [(s, f"KL {kl:.4f}") for s, kl in points] for name, points in curves.items()}
    default, brief, long = cells.pop("gxflow")
    for name, points in cells.items():
        yield Row("defaults", *default, name, *points[0])
    yield Row("600 steps", *brief, "JAX by hand", *cells["JAX by hand"][0])
    yield Row("12,000 steps", *long, "zuko", *cells["zuko"][0])
