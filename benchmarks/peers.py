"""The PyTorch peers, driven through their public interfaces."""

import contextlib
import copy
import itertools
import tempfile

import jax
import numpy as np
import torch
import zuko
from torch.nn.functional import linear, silu

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def tensor(array):
    return None if array is None else torch.tensor(np.asarray(array, "float32"), device=DEVICE)


def array(tensor):
    return tensor.detach().cpu().numpy()


class MLPField(torch.nn.Module):
    """The net of the peers' own examples: time is one more input."""

    def __init__(self, size, width, depth, activation=torch.nn.SiLU):
        super().__init__()
        pairs = itertools.pairwise([size + 1, *[width] * depth])
        hidden = [layer for pair in pairs for layer in (torch.nn.Linear(*pair), activation())]
        self.layers = torch.nn.Sequential(*hidden, torch.nn.Linear(width, size)).to(DEVICE)

    def forward(self, x, t):
        return self.layers(torch.cat([x, t.reshape(-1, 1).expand(len(x), 1)], 1))


def resnet_in_torch(net):
    """A `TimeDependentResNet`, with its weights, as a function of a batch at one time."""
    net = jax.tree.map(lambda a: tensor(a.T), net)
    frequencies = tensor(np.pi / 2 * np.arange(1, net.context.frequencies + 1))

    def dense(layer, x):
        return linear(x, layer.weight, layer.bias)

    def forward(x, t):
        angles = t * frequencies
        context = silu(dense(net.context.time, torch.cat([angles.sin(), angles.cos()])))
        h = dense(net.first, x)
        for block in net.blocks:
            scale, shift = linear(context, block.scale), linear(context, block.shift)
            h = h + dense(block.down, silu(dense(block.up, h) * (1 + scale) + shift))
        return dense(net.last, h) + dense(net.gain, context) * x

    return forward


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def fastest_step(optimizer, loss):
    """A function that takes one step. On a GPU the step is compiled and put in a CUDA graph."""
    if DEVICE == "cpu":
        return lambda: descend(optimizer, loss())
    loss = torch.compile(loss)
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            descend(optimizer, loss())
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    optimizer.zero_grad()
    with torch.cuda.graph(graph):
        descend(optimizer, loss())
    return graph.replay


def standard_normal(z):
    return -0.5 * (z**2 + np.log(2 * np.pi)).sum(1)


def flow_matching_log_prob(field, x, tolerance=1e-5):
    from flow_matching.solver import ODESolver

    _, log_p = ODESolver(field).compute_likelihood(
        tensor(x), standard_normal, None, "dopri5", tolerance, tolerance, exact_divergence=True
    )
    return array(log_p)


def flow_matching_sample(field, x0, tolerance=1e-5):
    from flow_matching.solver import ODESolver

    return array(ODESolver(field).sample(tensor(x0), None, "dopri5", tolerance, tolerance))


class Spline:
    """zuko's neural spline flow on standardised data, with densities in the data's units."""

    def __init__(self, x, cond=None, hidden=(128, 128), bins=8):
        torch.manual_seed(0)
        self.x, self.cond = np.asarray(x), cond
        context = 0 if cond is None else cond.shape[1]
        self.flow = zuko.flows.NSF(
            x.shape[1], context, transforms=5, hidden_features=hidden, bins=bins
        ).to(DEVICE)

    def _scaled(self, x, cond):
        pairs = (x, self.x), (cond, self.cond)
        return [None if a is None else tensor((a - b.mean(0)) / b.std(0)) for a, b in pairs]

    def _loss(self, x, cond, rows):
        return -self.flow(None if cond is None else cond[rows]).log_prob(x[rows]).mean()

    def fit_for(self, steps):
        x, cond = self._scaled(self.x, self.cond)
        optimizer = torch.optim.Adam(self.flow.parameters(), 3e-3)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        for _ in range(steps):
            descend(optimizer, self._loss(x, cond, torch.randint(len(x), (512,), device=DEVICE)))
            schedule.step()
        return self

    def fit_with_early_stopping(self, patience=20):
        x, cond = self._scaled(self.x, self.cond)
        held, kept = torch.randperm(len(x)).tensor_split([len(x) // 10])
        optimizer = torch.optim.Adam(self.flow.parameters(), 1e-3)
        best, weights, waited = np.inf, None, 0
        while waited < patience:
            for rows in kept[torch.randperm(len(kept))].split(256):
                descend(optimizer, self._loss(x, cond, rows))
            with torch.no_grad():
                score, waited = self._loss(x, cond, held).item(), waited + 1
            if score < best:
                best, weights, waited = score, copy.deepcopy(self.flow.state_dict()), 0
        self.flow.load_state_dict(weights)
        return self

    @torch.no_grad()
    def log_prob(self, x, cond=None):
        x, cond = self._scaled(np.asarray(x), cond)
        return array(self.flow(cond).log_prob(x)) - np.log(self.x.std(0)).sum()

    @torch.no_grad()
    def sample(self, key, n, cond):
        """The key is for gxflow's call form; PyTorch has its own seed."""
        z = array(self.flow(self._scaled(None, cond)[1]).sample((n,)))
        return z * self.x.std(0) + self.x.mean(0)


class Sbi:
    """One of sbi's methods, with its defaults."""

    def __init__(self, method, theta, x):
        import sbi.inference

        torch.manual_seed(0)
        self.inference = getattr(sbi.inference, method)(device=DEVICE, show_progress_bars=False)
        self.inference.append_simulations(tensor(theta), tensor(x))

    def fit(self):
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            self.net = self.inference.train()
        return self

    @torch.no_grad()
    def log_prob(self, x, cond):
        if not hasattr(self.net, "ode_fn"):
            return array(self.net.log_prob(tensor(x)[None], tensor(cond))[0])
        from sbi.samplers.ode_solvers import build_neural_ode

        net = self.net
        ode = build_neural_ode(
            net.ode_fn,
            net.net,
            net.mean_base,
            net.std_base,
            net.condition_shape,
            t_min=net.t_min,
            t_max=net.t_max,
        )
        return array(ode(tensor(cond)).log_prob(tensor(x)))
