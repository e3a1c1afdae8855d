"""Solving one trained field: the same weights in every library, against a float64 reference."""

import diffrax
import jax
import numpy as np

import gxflow as gx

from . import by_hand
from .measure import Row, warm

Flow = gx.ContinuousNormalizingFlow
CHECKED_ROWS = 1000


def curved_data(key, n, size):
    """The swiss roll, then columns that bend with it."""
    roll = gx.datasets.swiss_roll(key, n)
    rng = np.random.default_rng(0)
    bends = np.sin(roll @ rng.normal(size=(2, size - 2))) + 0.3 * jax.random.normal(
        key, (n, size - 2)
    )
    return np.hstack([roll, bends])


def in_torch(net):
    """The default field around a `TimeDependentResNet`, as a function for torchdiffeq."""
    from .peers import resnet_in_torch

    net = resnet_in_torch(net)

    def field(x, t):
        variance = t**2 + (1 - t) ** 2
        return (2 * t - 1) / variance * x + net(x * variance.rsqrt(), t) * variance.rsqrt()

    return field


def compare(trained, x):
    from . import peers

    rows, size = x.shape
    flow = Flow(trained.field, size, space=gx.Real())
    z = np.asarray(trained.transform.forward(x))
    x0 = np.asarray(flow.source.sample(jax.random.key(2), rows))
    torch_field = in_torch(flow.field.net)
    with jax.enable_x64():
        tight = flow.with_solver(diffrax.Dopri8(), rtol=1e-9, atol=1e-9)
        truths = (
            np.asarray(tight.log_prob(z[:CHECKED_ROWS])),
            np.asarray(tight.from_source(x0[:CHECKED_ROWS])),
        )
    tasks = [
        ("log_prob", Flow.log_prob, by_hand.log_prob, peers.flow_matching_log_prob, z),
        ("sample", Flow.from_source, by_hand.sample, peers.flow_matching_sample, x0),
    ]
    for (name, ours, plain, theirs, points), truth in zip(tasks, truths, strict=True):

        def measure(function, *arguments, truth=truth, points=points):
            result, seconds = warm(function, *arguments, points)
            return seconds, f"error {np.abs(np.asarray(result)[:CHECKED_ROWS] - truth).mean():.1e}"

        case = f"{name}, {rows:,} x {size}"
        mine, baseline = measure(ours, flow), ("JAX by hand", *measure(plain, flow.field))
        yield Row(case, *mine, "flow_matching", *measure(theirs, torch_field))
        yield Row(case, *mine, *baseline)
        if size <= 10:
            yield Row(f"{case}, in jit", *measure(jax.jit(ours), flow), *baseline)


def of_size(size, *row_counts):
    key, steps = jax.random.key(0), None if size == 2 else 1000 if size <= 100 else 300
    data = curved_data(key, 100_000 if size <= 100 else 20_000, size)
    flow = gx.train(data, key=key, steps=steps, progress=False)
    for rows in row_counts:
        yield from compare(flow, curved_data(jax.random.key(1), rows, size))


def run(options):
    yield from of_size(2, 10_000, 1)
    yield from of_size(10, 1000)


def further(options):
    yield from of_size(100, 100)
    yield from of_size(784, 4)
