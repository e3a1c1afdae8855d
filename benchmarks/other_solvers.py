"""Sampling on a sphere and sampling tokens, beside flow_matching's solvers for those."""

import jax
import numpy as np
import torch
from flow_matching.path import MixtureDiscreteProbPath
from flow_matching.path.scheduler import PolynomialConvexScheduler
from flow_matching.solver import MixtureDiscreteEulerSolver, RiemannianODESolver
from flow_matching.utils.manifolds import Sphere
from torch import nn

import gxflow as gx

from .measure import Row, warm
from .peers import DEVICE, array, resnet_in_torch, tensor
from .spaces import von_mises_fisher

KEY, STATES, LENGTH = jax.random.key(0), 27, 64


def on_the_sphere():
    """The same weights. The peer takes the fewest of its fixed steps that match our error."""
    x = von_mises_fisher(np.random.default_rng(0), 3)[0]
    flow = gx.train(x, key=KEY, space=gx.Sphere(), steps=1000, progress=False)
    net = resnet_in_torch(flow.field.net)
    scale = 3**0.5  # of the sphere's embedding, which is what the net sees
    solver = RiemannianODESolver(Sphere(), lambda x, t: scale * net(scale * x, t.to(DEVICE)))
    for rows in (10_000, 10):
        x0 = np.asarray(flow.source.sample(KEY, rows))
        with jax.enable_x64():
            truth = np.asarray(flow.with_solver(rtol=1e-8, atol=1e-8).from_source(x0[:1000]))

        def error(x, truth=truth):
            return np.abs(np.asarray(x)[:1000] - truth).mean()

        def theirs(steps, x0=x0):
            return array(solver.sample(tensor(x0), 1 / steps, method="rk4"))

        ours, seconds = warm(flow.from_source, x0)
        steps = next(n for n in range(4, 64, 2) if error(theirs(n)) <= error(ours))
        found, their_seconds = warm(theirs, steps)
        peer = "flow_matching", their_seconds, f"error {error(found):.1e}; {steps} RK4 steps"
        yield Row(f"sphere, {rows:,} rows", seconds, f"error {error(ours):.1e}", *peer)


class Denoiser(nn.Module):
    """A transformer of the size of gxflow's default for tokens."""

    def __init__(self, width, blocks):
        super().__init__()
        self.tokens, self.last = nn.Embedding(STATES + 1, width), nn.Linear(width, STATES + 1)
        self.positions = nn.Parameter(torch.randn(LENGTH, width))
        block = nn.TransformerEncoderLayer(width, 4, 2 * width, batch_first=True)
        self.blocks = nn.TransformerEncoder(block, blocks)

    def forward(self, x, t):
        return self.last(self.blocks(self.tokens(x) + self.positions)).softmax(-1)


def of_tokens():
    """Nets of one size at the same NFE. Their time does not depend on what they have learnt."""
    x = np.random.default_rng(0).integers(STATES, size=(2000, LENGTH))
    model = gx.train(x, key=KEY, space=gx.Series(gx.Categorical(STATES)), steps=2, progress=False)
    trunk = model.field.net.trunk
    net = Denoiser(trunk.bias.positions.shape[1], len(trunk.blocks)).to(DEVICE).eval()
    path = MixtureDiscreteProbPath(PolynomialConvexScheduler(1.0))
    solver = MixtureDiscreteEulerSolver(net, path, STATES + 1)
    for rows in (256, 1):
        masked, span = torch.full((rows, LENGTH), STATES, device=DEVICE), torch.tensor([0.0, 1])
        theirs = warm(solver.sample, masked, 1 / 16, time_grid=span)[1]
        ours = warm(model.sample, KEY, rows, steps=16)[1]
        yield Row(f"{rows} x {LENGTH} tokens, 16 NFE", ours, "", "flow_matching", theirs)


def run(options):
    yield from on_the_sphere()
    yield from of_tokens()
