"""What the Trainer adds to a step, once it is compiled."""

import functools
import itertools
import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gxflow as gx

from . import by_hand
from .measure import Row, timed

STEPS, ROUNDS = 3000, 3


def step_seconds(net, data, key, **options):
    marks = []
    clock = gx.Callback(lambda result: marks.append(time.perf_counter()), STEPS)
    gx.Trainer(progress=False, **options).train(
        net,
        by_hand.matching_loss,
        data,
        optax.adam(1e-3),
        steps=STEPS * (ROUNDS + 1),
        key=key,
        callbacks=[clock],
    )
    return np.median(np.diff(marks)) / STEPS


def resident_megabytes(entry="VmRSS"):
    return int(re.search(rf"{entry}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def peak_over_state(folder, steps, layers):
    """On a CPU: the process's growth, the caller's model included, with frequent checkpoints."""
    key = jax.random.key(0)
    trainer = gx.Trainer(checkpoint_dir=folder, checkpoint_every=2, progress=False)
    before = resident_megabytes()

    def objective(weights, batch, key):
        return jnp.mean(functools.reduce(jnp.matmul, weights, batch) ** 2)

    width = round((49e6 / layers) ** 0.5)
    weights = [jnp.eye(width) for _ in range(layers)]
    data = gx.Batches(np.ones((8, width), "float32"), 8)
    result = trainer.train(weights, objective, data, optax.adam(1e-5), steps=steps, key=key)
    state = sum(leaf.nbytes for leaf in jax.tree.leaves(result.state)) / 1e6
    return (resident_megabytes("VmHWM") - before) / state


def overheads(batch_size):
    key = jax.random.key(0)
    x, net = gx.datasets.swiss_roll(key, 100_000), gx.TimeDependentResNet(2, key=key)
    scan, state = by_hand.scan_training(
        by_hand.matching_loss, net, optax.adam(1e-3), x, batch_size, STEPS
    )
    bare = np.median([timed(scan, state, key)[1] for _ in range(ROUNDS + 1)][1:]) / STEPS
    with tempfile.TemporaryDirectory() as folder:
        ours = step_seconds(net, gx.Batches(x, batch_size), key, checkpoint_dir=folder)
    yield Row(f"a step of {batch_size} rows, checkpoints on", ours, "", "bare scan", bare)
    rows, rng = np.asarray(x), np.random.default_rng(0)
    batches = (rows[rng.integers(len(rows), size=n)] for n in itertools.repeat(batch_size))
    yield Row(
        f"a step of {batch_size} rows, from an iterator",
        step_seconds(net, batches, key),
        "",
        "gx.Batches",
        ours,
    )


def run(options):
    yield from overheads(128)


def further(options):
    yield from overheads(1024)
    key = jax.random.key(0)
    x = gx.datasets.swiss_roll(key, 100_000)
    sizes = []
    watch = gx.Callback(lambda result: sizes.append(resident_megabytes()), 100_000)
    with tempfile.TemporaryDirectory() as folder:
        _, seconds = timed(
            gx.Trainer(checkpoint_dir=folder, progress=False).train,
            jnp.zeros(2),
            lambda w, batch, key: jnp.mean((w - batch) ** 2),
            gx.Batches(x, 8),
            optax.sgd(0.01),
            steps=1_000_000,
            key=key,
            callbacks=[watch],
        )
    yield Row(
        "a million tiny steps",
        seconds,
        f"{sizes[0]:.0f} MB at 100,000, {sizes[-1]:.0f} MB at the end",
    )
    for layers in 3, 12:
        with tempfile.TemporaryDirectory() as folder:
            peaks = [in_new_process(peak_over_state, folder, steps, layers) for steps in (6, 12)]
        memory = "peak memory {:.1f} times the state; {:.1f} on resuming".format(*peaks)
        yield Row(f"Adam on 49 M parameters in {layers} matrices", None, memory)


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
