"""The four 2-D tasks of Tong et al. 2024, beside torchcfm's OT-CFM."""

import diffrax
import jax
import numpy as np
import ot
import torch
from sklearn.datasets import make_moons, make_s_curve
from torchcfm import ExactOptimalTransportConditionalFlowMatcher

import gxflow as gx

from .measure import Row, from_scratch, timed
from .peers import MLPField, array, descend, tensor

TRAIN_ROWS, TEST_ROWS, PEER_STEPS, SHORT_RUN = 20_000, 2000, 4000, 1200


def normal(n, seed):
    return np.random.default_rng(seed).normal(size=(n, 2))


def ring(radius, scale):
    return lambda n, seed: np.asarray(
        gx.datasets.eight_gaussians(jax.random.key(seed), n, radius, scale)
    )


def wide_moons(n, seed):
    x = make_moons(n, noise=0.1, random_state=seed)[0]
    return 7 * (x - x.mean()) / x.std()


TASKS = {
    "N to 8 Gaussians": (normal, ring(5.0, 1.0)),
    "N to moons": (
        normal,
        lambda n, seed: 2 * make_moons(n, noise=0.05, random_state=seed)[0] - [1, 0],
    ),
    "N to S-curve": (
        normal,
        lambda n, seed: 1.5 * make_s_curve(n, noise=0.05, random_state=seed)[0][:, ::2],
    ),
    "moons to 8 Gaussians": (wide_moons, ring(12.0, 1.5)),
}


def w2(a, b):
    return np.sqrt(
        ot.emd2([], [], ot.dist(np.asarray(a, float), np.asarray(b, float)), numItermax=10**8)
    )


def train_torchcfm(source, target, seed):
    torch.manual_seed(seed)
    np.random.seed(seed)
    sets, field = (tensor(source), tensor(target)), MLPField(2, 64, 3, torch.nn.SELU)
    matcher = ExactOptimalTransportConditionalFlowMatcher(sigma=0.1)
    optimizer = torch.optim.AdamW(field.parameters(), 1e-3, weight_decay=1e-5)
    for _ in range(PEER_STEPS):
        t, xt, velocity = matcher.sample_location_and_conditional_flow(
            *(x[torch.randint(len(x), (256,))] for x in sets)
        )
        descend(optimizer, ((field(xt, t) - velocity) ** 2).mean())
    return lambda t, x: array(field(tensor(x), tensor(t)))


def in_data_units(flow):
    field, units = jax.jit(jax.vmap(flow.field, (None, 0, None))), flow.transform
    return lambda t, x: np.asarray(units.scale * field(t, units.forward(x), None))


def walk(velocity, x, steps=100):
    """The end points and the path energy, by the midpoint rule."""
    energy = 0
    for t in np.arange(steps) / steps:
        v = velocity(t + 0.5 / steps, x + velocity(t, x) / (2 * steps))
        x, energy = x + v / steps, energy + np.mean(np.sum(v**2, 1)) / steps
    return x, energy


def summary(scores):
    def spread(values):
        return f" ± {np.std(values, ddof=1):.3f}" if len(values) > 1 else ""

    distance, energy = (f"{np.mean(values):.3f}{spread(values)}" for values in np.transpose(scores))
    return f"W2 {distance}; energy {energy}"


def train_ours(source, target, seed, coupling, steps=None):
    key, method = jax.random.key(seed), gx.FlowMatching(coupling=coupling)
    return gx.train(target, source=source, key=key, method=method, steps=steps, progress=False)


def compare(name, seeds):
    source, target = TASKS[name]
    times, scores, floors = [], [], []
    for seed in range(seeds):
        sets = source(TRAIN_ROWS, seed), target(TRAIN_ROWS, 10 + seed)
        flow, ours = from_scratch(train_ours, *sets, seed, gx.OptimalTransport())
        short, brief = from_scratch(train_ours, *sets, seed, gx.OptimalTransport(), SHORT_RUN)
        peer, theirs = timed(train_torchcfm, *sets, seed)
        x0, x1 = source(TEST_ROWS, 20 + seed), target(TEST_ROWS, 30 + seed)
        least = w2(x0, x1) ** 2
        ends = [
            walk(velocity, x0) for velocity in (in_data_units(flow), in_data_units(short), peer)
        ]
        scores.append([(w2(x, x1), abs(energy - least) / least) for x, energy in ends])
        times.append((ours, brief, theirs))
        floors.append(w2(x1, target(TEST_ROWS, 40 + seed)))
    summaries = map(summary, np.swapaxes(scores, 0, 1))
    ours, brief, theirs = zip(np.mean(times, 0), summaries, strict=True)
    yield Row(f"{name} (true samples: W2 {np.mean(floors):.3f})", *ours, "torchcfm", *theirs)
    yield Row(f"{name}, {SHORT_RUN:,} training steps", *brief, "torchcfm", *theirs)
    plain = train_ours(*sets, seed, gx.Independent())
    few, many = (
        w2(f.with_solver(diffrax.Euler(), steps=n).from_source(x0), x1)
        for f, n in ((flow, 4), (plain, 16))
    )
    yield Row(
        f"{name}, 4 Euler steps",
        None,
        f"W2 {few:.3f}",
        "no coupling, 16 steps",
        None,
        f"W2 {many:.3f}",
    )


def run(options):
    yield from compare("N to 8 Gaussians", options.seeds)


def further(options):
    for name in list(TASKS)[1:]:
        yield from compare(name, options.seeds)
