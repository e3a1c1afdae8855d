"""Copies, chains, weights, few rows and odd conditions, each against a known truth."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import signal, stats
from scipy.spatial.distance import cdist
from sklearn.covariance import LedoitWolf

import gxflow as gx
from gxflow.auto.dataset import Dataset
from gxflow.auto.gaussians import Weighted, shrunk_covariance

TEST, X = np.split(np.random.default_rng(0).normal(size=(1500, 8)), [1000])
ENTROPY = -stats.norm.logpdf(TEST).sum(1).mean()


def train(*data, **options):
    return gx.train(*data, **{"key": jax.random.key(0), "progress": False} | options)


def chain(rng, steps, walkers=1, size=8):
    noise = rng.normal(size=(steps + 200, walkers, size))
    return signal.lfilter([(1 - 0.95**2) ** 0.5], [1, -0.95], noise, axis=0)[200:].reshape(-1, size)


@pytest.mark.parametrize("as_given", [np.asarray, pd.DataFrame])
@pytest.mark.slow
def test_copies_count_as_one_row(as_given):
    flow = train(as_given(np.random.default_rng(0).permutation(np.repeat(X, 10, 0))))
    assert -flow.log_prob(as_given(TEST)).mean() < ENTROPY + 0.1


def test_a_chain_is_not_memorised():
    x = chain(np.random.default_rng(0), 4000)
    assert train(x).log_prob(TEST).mean() > LedoitWolf().fit(x).score(TEST) - 0.05


def test_what_counts_as_a_copy_or_a_chain():
    rng = np.random.default_rng(0)

    def read(x):
        return Dataset.of({"x": x})

    bootstrap = rng.integers(500, size=500)
    distinct, first, counts = np.unique(bootstrap, True, return_counts=True)
    merged = read(X[bootstrap])
    np.testing.assert_array_equal(merged.arrays["x"], X[distinct[np.argsort(first)]])
    np.testing.assert_allclose(merged.weights, counts[np.argsort(first)] / 500)
    ties = (
        rng.poisson(3, (5000, 2)),
        np.maximum(rng.normal(size=5000), 0),
        rng.normal(size=5000).round(2),
    )
    assert [len(read(x)) for x in ties] == [5000] * 3
    groups = np.repeat(9 * rng.normal(size=(25, 2)), 200, 0) + rng.normal(size=(5000, 2))
    ordered = groups, np.sort(groups[:, 0]), groups[np.argsort(groups[:, 0])]
    assert [read(x).span for x in ordered] == [1] * 3
    assert 16 <= read(chain(rng, 10_000)).span <= 64  # its autocorrelation time is 39
    assert read(chain(rng, 5000, walkers=16)).walkers == 16


@pytest.mark.parametrize("rows", [4, 29])
def test_few_rows_are_no_worse_than_a_shrunk_gaussian(rows):
    assert train(X[:rows]).log_prob(TEST).mean() > LedoitWolf().fit(X[:rows]).score(TEST) - 0.05


def test_shrinkage_spares_a_strong_correlation():
    x = X[:40, :3] @ np.array([[1, 1, 0], [0, 0.05, 0], [0, 0, 1]])
    covariance = shrunk_covariance(Weighted(x - x.mean(0), np.full(40, 1 / 40), 40))
    assert np.linalg.eigvalsh(covariance)[0] == pytest.approx(0.05**2 / 2, rel=0.8)


@pytest.mark.slow
def test_a_flow_map_does_not_copy_few_rows(key):
    samples = train(X[:29], method=gx.IMM(), steps=600).sample(key, 1000)
    assert cdist(samples, X[:29]).min(1).mean() == pytest.approx(
        cdist(TEST, X[:29]).min(1).mean(), rel=0.1
    )


def test_importance_weights_give_the_target():
    x = 2 * np.random.default_rng(0).normal(size=(15_000, 6))
    x = x[np.argsort(-np.sum(x**2, 1))]  # as nested sampling leaves them
    flow = train(x, weights=np.exp(-3 / 8 * np.sum(x**2, 1)), steps=400)
    assert np.mean(stats.norm.logpdf(TEST[:, :6]).sum(1) - flow.log_prob(TEST[:, :6])) < 0.05


@pytest.mark.slow
def test_weights_reach_a_tables_numbers_and_categories(key):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"kind": rng.choice(["a", "b"], 4000), "size": rng.normal(size=4000)})
    frame["w"] = np.where(frame["kind"] == "a", 3, 1) * np.exp(frame["size"] / 2)
    samples = train(frame, weights="w", steps=300).sample(key, 4000)
    assert list(samples) == ["kind", "size"]
    np.testing.assert_allclose(
        [np.mean(samples["kind"] == "a"), samples["size"].mean()], [0.75, 0.5], atol=0.07
    )


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, -1, 1], "-1.0 at row 1"),
        ([1, 1, np.nan], "nan at row 2"),
        ([0, 0, 0], "all zero"),
        ([1, 1], "3 rows"),
    ],
)
@pytest.mark.parametrize("as_given", [np.asarray, pd.DataFrame])
def test_bad_weights_are_named(weights, message, as_given):
    with pytest.raises(ValueError, match=message):
        train(as_given(X[:3]), weights=weights)


@pytest.mark.slow
def test_a_condition_that_tells_nothing_has_no_effect_and_far_ones_warn(key):
    rng = np.random.default_rng(0)
    cond = {"signal": rng.normal(size=2000), "jitter": 1 + 1e-4 * rng.normal(size=2000)}
    flow = train(cond["signal"] + 0.3 * rng.normal(size=2000), cond, steps=200)
    usual = flow.sample(key, 1000, cond={"signal": 0.5, "jitter": 1.0})
    with pytest.warns(RuntimeWarning, match="Column 'jitter' of the condition is 1.003"):
        np.testing.assert_allclose(
            flow.sample(key, 1000, cond={"signal": 0.5, "jitter": 1.003}), usual, atol=0.01
        )
    with pytest.warns(RuntimeWarning, match="Column 'signal'"):
        flow.sample(key, 1000, cond={"signal": 50.0, "jitter": 1.0})


def test_masked_values_are_not_data():
    x = np.ma.masked_equal([[1.0, 2], [-9999, 3], [0, 1]], -9999)
    with pytest.raises(ValueError, match=r"row 1, column 0.*Masked"):
        train(x)
    with pytest.warns(RuntimeWarning, match="1 of 3 rows"):
        assert np.isnan(gx.Gaussian(2).log_prob(x)).tolist() == [False, True, False]
