"""Compiles each default program for an H100 with the GPU's plan, and holds it to a budget.

It needs no card. Names on the command line pick the programs that contain them.
"""

import functools
import sys
from typing import NamedTuple
from unittest import mock

import equinox as eqx
import jax
import numpy as np
import optax

import gxflow as gx
from gxflow._core.hardware import targeting

from . import cifar10, h100

KEY, RNG = jax.random.key(0), np.random.default_rng(0)


class Budget(NamedTuple):
    kernels: int
    waits: int = 0
    callbacks: int = 0
    gigabytes: int = 12  # JAX takes three quarters of a card, here one of 16 GB
    text_megabytes: int = 3


LARGE_NET = Budget(4000, gigabytes=60, text_megabytes=16)  # on a card of 80 GB


class Prepared(Exception):
    """Carries a run out of `gx.train` just before its first step."""


def prepared(*data, **options):
    def stop(trainer, run, *arguments):
        raise Prepared(run)

    try:
        with mock.patch.object(gx.Trainer, "_loop", stop):
            gx.train(*data, key=KEY, progress=False, **options)
    except Prepared as stopped:
        return stopped.args[0]


def training(*data, **options):
    run = prepared(*data, **options)
    window = next(run.feed.windows(run.seed, 0, 1, None))
    return run.scan.run, *run.scan.arguments(run.state, window, 1)


def dit_recipe(size, parts, key):
    shape, method = (32, 32, 4), gx.IMM.imagenet()
    net = gx.Transformer.dit(size, shape, classes=1000, times=2, compute_dtype="bfloat16", key=key)
    units = gx.Standardize(0.0, 1.0)
    model = method.build(
        gx.Parts(gx.Image(), shape, units, classes=1000, label_dropout=0.1, net=net)
    )
    data = gx.Batches(
        {"x": np.zeros((1, *shape), "f4"), "cond": np.zeros(1, "i4")}, 256, on_device=True
    )
    optimizer = optax.adamw(1e-4)
    return {
        "model": model,
        "objective": method,
        "data": data,
        "optimizer": optimizer,
        "average": 0.9999,
        "accumulate": parts,
    }


def abstract_step(recipe, *arguments):
    """A step of a model that is too large to make here, from its shapes alone."""
    run = {}

    def initial_state(key):
        run.update(recipe(*arguments[:-1], key))
        run["learner"] = gx.Learner(
            *map(run.get, ("objective", "optimizer", "average", "accumulate"))
        )
        return run["learner"].init(run["model"], key=key)

    state, data = jax.eval_shape(initial_state, arguments[-1]), run["data"]
    batch = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct((data.batch_size, *a.shape[1:]), a.dtype), data.data
    )
    return run["learner"].step, state, batch


def calling(function, model, *arguments):
    weights, rest = eqx.partition(model, eqx.is_array)

    def program(weights, *arguments):
        return function(eqx.combine(weights, rest), *arguments)

    return program, weights, *arguments


def programs():
    """Each program's name and budget, and how to make its function and arguments."""
    roll = np.asarray(gx.datasets.swiss_roll(KEY, 100_000))
    digits = RNG.integers(256, size=(60_000, 28, 28), dtype=np.uint8), np.arange(60_000) % 10
    places = gx.Sphere().project(RNG.normal(size=(20_000, 3)))
    named = {"mass": RNG.lognormal(size=20_000), "phase": RNG.uniform(size=20_000)}
    trials = RNG.normal(size=(20_000, 30, 1))
    simulations = {"theta": RNG.normal(size=(20_000, 5)), "x": RNG.normal(size=(20_000, 8))}
    tokens, words = RNG.integers(8, size=(20_000, 32)), gx.Series(gx.Categorical(8))
    mixed, kinds = {"kind": tokens[:, :4], "x": simulations["x"]}, {"kind": gx.Categorical(8)}

    @functools.cache
    def model(data, method=gx.FlowMatching):
        return prepared(*{"roll": [roll], "digits": digits}[data], method=method()).state.model

    def step(name, budget, *data, method=gx.FlowMatching, **options):
        return f"step: {name}", budget, lambda: training(*data, method=method(), **options)

    def coupled(coupling):
        return lambda: gx.FlowMatching(coupling=coupling)

    yield step("swiss roll, flow matching", Budget(90), roll)
    yield step("swiss roll, weighted", Budget(100), roll, weights=RNG.random(len(roll)))
    yield step("swiss roll, IMM", Budget(110), roll, method=gx.IMM)
    yield step("swiss roll, MeanFlow", Budget(110), roll, method=gx.MeanFlow)
    yield step("swiss roll, likelihood", Budget(120, waits=3), roll, method=gx.MaximumLikelihood)
    yield step(
        "swiss roll, distilling", Budget(120), roll, method=lambda: gx.Distillation(model("roll"))
    )
    yield step(
        "exact coupling", Budget(100, callbacks=1), roll, method=coupled(gx.OptimalTransport())
    )
    yield step("Sinkhorn coupling", Budget(110, waits=1), roll, method=coupled(gx.Sinkhorn()))
    yield step("sphere", Budget(100), places, space=gx.Sphere())
    yield step(
        "dict given a set",
        Budget(260),
        named,
        trials,
        space={"phase": gx.Circle(1)},
        cond_space=gx.Set(),
    )
    yield step("joint dict", Budget(350), simulations, method=gx.Joint)
    yield step("tokens", Budget(350), tokens, space=words)
    yield step("categories and numbers", Budget(230), mixed, space=kinds, method=gx.Joint)
    yield step("MNIST", Budget(400), *digits)
    yield step("MNIST, IMM", Budget(450), *digits, method=gx.IMM)
    yield step("MNIST, MeanFlow", Budget(450), *digits, method=gx.MeanFlow)
    yield step(
        "MNIST, distilling", Budget(500), *digits, method=lambda: gx.Distillation(model("digits"))
    )

    photographs = RNG.integers(256, size=(1024, 32, 32, 3), dtype=np.uint8)
    yield (
        "step: CIFAR-10 recipe",
        LARGE_NET,
        lambda: abstract_step(cifar10.recipe, photographs, KEY),
    )
    for size, parts in (("B", 1), ("XL", 4)):
        make = functools.partial(abstract_step, dit_recipe, size, parts, KEY)
        yield f"step: DiT-{size}, batch 256", LARGE_NET, make

    def call(name, budget, function, data, method=gx.FlowMatching):
        x, cond = (roll, None) if data == "roll" else (digits[0][:8192], digits[1][:8192])
        return name, budget, lambda: calling(function, model(data, method), x, cond, KEY)

    def sample(model, x, cond, key):
        return model.sample(key, len(x), cond=cond)

    def log_prob(flow, x, cond, key):
        return flow.log_prob(x, cond=cond, key=key)

    def gradient(flow, x, cond, key):
        x, cond = jax.tree.map(lambda a: a[: 4096 if x.ndim == 2 else 64], (x, cond))
        return eqx.filter_grad(lambda flow: log_prob(flow, x, cond, key).mean())(flow)

    for data, name, scale in (("roll", "swiss roll", 1), ("digits", "MNIST", 4)):
        yield call(f"sample: {name}", Budget(40 * scale, waits=1), sample, data)
        yield call(f"two jumps: {name}", Budget(40 * scale), sample, data, gx.IMM)
        yield call(f"log_prob: {name}", Budget(60 * scale, waits=1), log_prob, data)
        yield call(f"its gradient: {name}", Budget(150 * scale, waits=3), gradient, data)

    def complete_and_score():
        joint = prepared(mixed, space=kinds, method=gx.Joint()).state.model

        def both(joint, x, key):
            return joint.sample_and_log_prob(key, observed={"x": x})

        return calling(both, joint, mixed["x"], KEY)

    yield "sample and log_prob: joint", Budget(80, waits=2), complete_and_score


def faults(report, budget):
    limits = budget._asdict()
    return [name for name, limit in limits.items() if getattr(report, name) > limit]


def check(name, budget, make):
    with targeting("gpu"):
        report = h100.inspect(*make(), donate=(0,) * name.startswith("step"))
    over = faults(report, budget)
    counts = f"{report.kernels} | {report.launches} | {report.waits} | {report.callbacks}"
    verdict = f" over budget: {', '.join(over)}" * bool(over)
    print(f"| {name} | {counts} | {1000 * report.gigabytes:,.0f} MB |{verdict}", flush=True)
    return bool(over)


def main():
    print("| program | kernels | launches | host waits | host callbacks | memory |")
    print("| --- " * 6 + "|")
    chosen = [
        p for p in programs() if not sys.argv[1:] or any(word in p[0] for word in sys.argv[1:])
    ]
    return int(any([check(*program) for program in chosen]))


if __name__ == "__main__":
    sys.exit(main())
