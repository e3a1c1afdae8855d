"""Held-out NLL on real tables, with the same dequantised numbers for every model."""

import os
import subprocess
import sys
import tempfile

import jax
import numpy as np
import pandas as pd
from sklearn.mixture import GaussianMixture

import gxflow as gx

from .measure import Row, timed

SPLITS = 10
ALONE = """
import sys, time, jax, numpy as np
from gxflow import train
x, key, started = np.load(sys.argv[1]), jax.random.key(0), time.perf_counter()
train(x, key=key, progress=False)
print(time.perf_counter() - started)
"""


def magic(folder):
    x = np.unique(pd.read_csv(folder / "magic04.data", header=None).iloc[:, :10].to_numpy(), axis=0)
    x = np.random.default_rng(0).permutation(x)
    return x[1890:], x[:1890]


def small_tables(folder):
    frames = {
        "red wine": pd.read_csv(folder / "winequality-red.csv", sep=";").drop_duplicates(),
        "penguins": pd.read_csv(folder / "penguins.csv").iloc[:, 2:6].dropna(),
        "Old Faithful": pd.read_csv(folder / "faithful.csv").iloc[:, 1:],
    }
    return {name: frame.to_numpy(float) for name, frame in frames.items()}


def split(x, seed):
    """Each value is spread over its column's usual gap, and a fifth of the rows is held out."""
    rng = np.random.default_rng(seed)
    gaps = [np.median(np.diff(np.unique(column))) for column in x.T]
    x = rng.permutation(x + gaps * rng.uniform(-0.5, 0.5, x.shape))
    return x[len(x) // 5 :], x[: len(x) // 5]


def mixture_nll(train, test):
    mean, spread = train.mean(0), train.std(0)
    z = (train - mean) / spread
    fits = [GaussianMixture(k, n_init=3, random_state=0).fit(z) for k in range(1, 11)]
    return (
        -min(fits, key=lambda fit: fit.bic(z)).score((test - mean) / spread) + np.log(spread).sum()
    )


def compare(name, splits):
    from .peers import Spline

    results = []
    for seed, (train, test) in enumerate(splits):
        flow, ours = timed(gx.train, train, key=jax.random.key(seed), progress=False)
        spline, theirs = timed(Spline(train).fit_with_early_stopping)
        scores = (
            -flow.log_prob(test).mean(),
            -spline.log_prob(test).mean(),
            mixture_nll(train, test),
        )
        results.append([ours, theirs, *scores])
    _, theirs, nll, spline_nll, mixture = np.mean(results, 0)
    peer = "zuko", theirs, f"NLL {spline_nll:.3f}; Gaussian mixture {mixture:.3f}"
    first, *later = (result[0] for result in results)
    yield Row(f"train on {name}", first, f"NLL {nll:.3f}", *peer)
    if later:
        yield Row(f"{name}, later splits", np.mean(later), "", "zuko", theirs)


def in_a_later_process(name, x):
    """A first `train` that finds its programs in JAX's persistent cache."""
    from .peers import Spline

    with tempfile.TemporaryDirectory() as folder:
        np.save(f"{folder}/x.npy", x)
        cache = {"JAX_COMPILATION_CACHE_DIR": folder}
        env = os.environ | cache | {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
        command = [sys.executable, "-c", ALONE, f"{folder}/x.npy"]
        _, ours = (float(subprocess.check_output(command, env=env)) for _ in range(2))
    theirs = timed(Spline(x).fit_with_early_stopping)[1]
    return Row(f"{name}, from JAX's cache", ours, "", "zuko", theirs)


def run(options):
    yield from compare("MAGIC", [magic(options.data / "tables")])
    for name, x in small_tables(options.data / "tables").items():
        yield from compare(name, [split(x, seed) for seed in range(SPLITS)])
        yield in_a_later_process(name, split(x, 0)[0])
