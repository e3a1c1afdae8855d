"""Joint models: a census table, a hard posterior, and tokens whose entropy is known."""

import jax
import numpy as np
import pandas as pd
from ctgan import CTGAN
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import cross_val_score

import gxflow as gx

from .measure import Row, timed

KEY, SCORED_ROWS = jax.random.key(0), 4000
CTGAN_EPOCHS = 20  # its default of 300 would take longer than all the other benchmarks


def trained(data, **options):
    return timed(gx.train, data, key=KEY, progress=False, **options)


def detection_auc(real, samples):
    both = pd.concat([real, samples], ignore_index=True)
    both = both.astype(dict.fromkeys(both.select_dtypes(exclude="number"), "category"))
    trees = HistGradientBoostingClassifier(categorical_features="from_dtype", random_state=0)
    return cross_val_score(trees, both, both.index < len(real), cv=3, scoring="roc_auc").mean()


def adult(folder):
    train, test = (
        pd.read_csv(folder / f"adult-{part}.csv.gz", skipinitialspace=True)
        for part in ("train", "test")
    )
    test["salary"] = test["salary"].str.rstrip(".")
    table, seconds = trained(train)
    samples = table.sample(KEY, len(test))
    text, peer = list(train.select_dtypes(exclude="number")), CTGAN(epochs=CTGAN_EPOCHS)
    theirs = timed(peer.fit, train, text)[1]
    aucs = [detection_auc(test, rows) for rows in (samples, peer.sample(len(test)))]
    ours, peers = (f"detection AUC {auc:.3f}" for auc in aucs)
    yield Row("Adult", seconds, ours, f"CTGAN, {CTGAN_EPOCHS} epochs", theirs, peers)
    once = train[text].drop_duplicates(keep=False)
    ours, real = (len(rows[text].merge(once)) / len(rows) for rows in (samples, test))
    yield Row("categories of a once-seen row", None, f"samples {ours:.1%}; held-out {real:.1%}")
    seen, held = (-table.log_prob(rows[:SCORED_ROWS], key=KEY) for rows in (train, test))
    yield Row("its NLL", None, f"training {seen.mean():.2f}; held-out {held.mean():.2f}")


def slcp(path):
    rng = np.random.default_rng(0)
    theta, (a, b) = rng.uniform(-3, 3, (10_000, 5)), rng.normal(size=(2, 10_000, 4))
    correlation = np.tanh(theta[:, 4:])
    noise = np.stack([a, correlation * a + np.sqrt(1 - correlation**2) * b], -1)
    x = (theta[:, None, :2] + theta[:, None, 2:4] ** 2 * noise).reshape(-1, 8)
    joint, seconds = trained({"theta": theta, "x": x}, method=gx.Joint())
    task = np.load(path)
    scores = [
        gx.metrics.c2st(truth, joint.sample(KEY, len(truth), observed={"x": x})["theta"], key=KEY)
        for x, truth in zip(
            task["observations"].reshape(-1, 8), task["reference_samples"], strict=True
        )
    ]
    return Row("SLCP", seconds, f"C2ST {np.mean(scores):.3f}")


def markov_chain(states=8, length=32):
    rng = np.random.default_rng(0)
    moves = rng.dirichlet(np.full(states, 0.5), states)
    columns = [rng.integers(states, size=21_000)]
    while len(columns) < length:
        columns.append((rng.random((21_000, 1)) > moves.cumsum(1)[columns[-1]]).sum(1))
    test, train = np.split(np.stack(columns, 1), [1000])
    model, seconds = trained(train, space=gx.Series(gx.Categorical(states)))
    truth = np.log(moves[test[:, :-1], test[:, 1:]]).sum(1) - np.log(states)
    gap = np.mean(truth - model.log_prob(test)) / length
    return Row(f"Markov chain of {length} tokens", seconds, f"KL {gap:.4f} a token")


def run(options):
    yield from adult(options.data / "tables")
    yield markov_chain()


def further(options):
    yield slcp(options.data / "slcp.npz")
