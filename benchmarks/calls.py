"""Every other call that users make: first calls, scaling, memory, files and commands."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import gxflow as gx

from .measure import Row, alone, duration, timed, warm


def first_call(case, path, call, rows):
    setup = (
        f"flow = gx.load({str(path)!r}); x = np.random.RandomState(0).randn({rows}, *flow.shape)"
    )
    seconds, peak = alone(setup, f"np.asarray_chkfinite({call})")
    return Row(case, seconds, f"peak {peak:.2f} GB")


def first_calls(path, rows):
    yield first_call(f"first sample, {rows:,} rows", path, "flow.sample(key, len(x))", rows)
    yield first_call(f"first log_prob, {rows:,} rows", path, "flow.log_prob(x)", rows)


def both(case, function, *arguments, **options):
    first = timed(function, *arguments, **options)[1]
    return Row(case, warm(function, *arguments, **options)[1], f"first call {duration(first)}")


def table(rows):
    rng = np.random.default_rng(0)
    columns = {f"x{i}": rng.lognormal(size=rows).round(4) for i in range(4)}
    return pd.DataFrame(
        columns | {"kind": rng.choice(list("abc"), rows), "count": rng.poisson(9, rows)}
    )


def models(folder, key):
    x = gx.datasets.swiss_roll(key, 100_000)
    flow, path, few = gx.train(x, key=key, progress=False), folder / "roll", np.asarray(x[:1000])
    yield both("save", gx.save, path, flow)
    yield both("load", gx.load, path)
    yield from first_calls(path, 1000)
    yield from first_calls(path, 100_000)
    yield both("sample, 1 row", flow.sample, key)
    yield both("log_prob, 1 row", flow.log_prob, few[0])
    yield both("log_prob, 1,000 rows", flow.log_prob, few)
    yield Row("log_prob, then 1,371 rows", timed(flow.log_prob, np.asarray(x)[:1371])[1])
    yield both("log_prob, 1,000 rows, in jit(vmap)", jax.jit(jax.vmap(flow.log_prob)), few)
    yield both("sample_and_log_prob, 1,000 rows", flow.sample_and_log_prob, key, 1000)
    yield both("trajectory, 1,000 rows, 6 times", flow.trajectory, few, np.linspace(0, 1, 6))
    yield both("sample, 1,000 rows, in jit", jax.jit(lambda key: flow.sample(key, 1000)), key)
    yield both("grad of log_prob, 100 rows", jax.jit(jax.vmap(jax.grad(flow.log_prob))), few[:100])
    yield both("sample_sde, 1,000 rows", flow.sample_sde, key, 1000)
    net = gx.TimeDependentResNet(784, 256, 512, 3, key=key)
    net = jax.tree.map(lambda a: a + 0.01 * jax.random.normal(key, a.shape), net)
    gx.save(folder / "wide", gx.ContinuousNormalizingFlow(net, 784))
    yield first_call("first exact log_prob, 8 x 784", folder / "wide", "flow.log_prob(x)", 8)
    a, b = np.random.default_rng(0).normal(size=(2, 512, 784)).astype("float32")
    yield both("mmd, 512 x 784, groups of 4", gx.mmd, a, b, group_size=4)


def tables_and_commands(folder, key):
    model, seconds = timed(gx.train, table(100_000), key=key, steps=300, progress=False)
    yield Row("train for 300 steps on a table of 100,000 rows", seconds)
    yield both("sample a table, 10,000 rows", model.sample, key, 10_000)
    yield both("score a table, 10,000 rows", model.log_prob, table(10_000), key=key)
    table(1000).to_csv(folder / "t.csv", index=False)
    env = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(folder / "cache")}
    lines = ["--help", "train t.csv -o m", "sample m -o s.csv", "score m t.csv -o s.csv", "info m"]
    commands = {"import gxflow": ["-c", "import gxflow"]}
    commands |= {f"gxflow {line.split()[0]}": ["-m", "gxflow", *line.split()] for line in lines}
    for name, arguments in commands.items():
        call = {
            "args": [sys.executable, *arguments],
            "cwd": folder,
            "env": env,
            "capture_output": True,
            "check": True,
        }
        first, again = (timed(subprocess.run, **call)[1] for _ in range(2))
        yield Row(f"`{name}`", again, f"first run {duration(first)}")


def run(options):
    with tempfile.TemporaryDirectory() as folder:
        yield from models(Path(folder), jax.random.key(0))
        yield from tables_and_commands(Path(folder), jax.random.key(0))


def further(options):
    key = jax.random.key(0)
    with tempfile.TemporaryDirectory() as folder:
        flow = gx.train(gx.datasets.swiss_roll(key, 100_000), key=key, progress=False)
        gx.save(f"{folder}/roll", flow)
        yield from first_calls(f"{folder}/roll", 1_000_000)
    seconds = timed(gx.train, table(1_000_000), key=key, steps=300, progress=False)[1]
    yield Row("train for 300 steps on a table of 1,000,000 rows", seconds)
