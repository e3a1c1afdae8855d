"""Held-out NLL on real tables, with the same dequantised numbers for every model."""

import tempfile

import jax
import numpy as np
import pandas as pd
from sklearn.mixture import GaussianMixture

import gxflow as gx

from .measure import Row, alone, timed

SPLITS = 10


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
        setup = f"from gxflow import train; x = np.load({folder!r} + '/x.npy')"
        cache = {
            "JAX_COMPILATION_CACHE_DIR": folder,
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        _, ours = (alone(setup, "train(x, key=key, progress=False)", **cache)[0] for _ in range(2))
    theirs = timed(Spline(x).fit_with_early_stopping)[1]
    return Row(f"{name}, from JAX's cache", ours, "", "zuko", theirs)


def over_splits(name, folder):
    x = small_tables(folder)[name]
    yield from compare(name, [split(x, seed) for seed in range(SPLITS)])
    yield in_a_later_process(name, split(x, 0)[0])


def run(options):
    yield from compare("MAGIC", [magic(options.data / "tables")])
    yield from over_splits("penguins", options.data / "tables")


def further(options):
    for name in "red wine", "Old Faithful":
        yield from over_splits(name, options.data / "tables")
