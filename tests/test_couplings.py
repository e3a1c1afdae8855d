import jax
import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

import gxflow as gx

COUPLINGS = [gx.OptimalTransport(), gx.Sinkhorn(0.1)]


def test_the_permutation_is_not_inverted(key):
    x0, x1 = np.array([[0.0], [1], [2]]), np.array([[1.1], [2.1], [0.1]])
    paired = jax.jit(lambda: gx.OptimalTransport()(key, x0, x1))()
    assert np.sum((paired - x1) ** 2) == pytest.approx(0.03, abs=1e-5)


@pytest.mark.parametrize("seed", range(4))
def test_the_cost_is_scipys_optimum(key, seed):
    rng = np.random.default_rng(seed)
    x0, x1 = rng.normal(size=(2, 100, 1 + 3 * seed)).astype("float32")
    x1 = x1**3 * 10.0 ** (seed - 1) + 5
    cost = cdist(x1, x0, "sqeuclidean")
    paired = np.asarray(gx.OptimalTransport()(key, x0, x1), float)
    assert np.sum((paired - x1) ** 2) == pytest.approx(
        cost[linear_sum_assignment(cost)].sum(), rel=1e-9
    )


def test_groups_use_each_source_sample_once(key):
    x0, x1 = np.random.default_rng(0).normal(size=(2, 70, 1)).astype("float32")
    paired = gx.OptimalTransport(group_size=32)(key, x0, x1)
    np.testing.assert_array_equal(np.sort(paired, 0), np.sort(x0, 0))


@pytest.mark.parametrize("coupling", COUPLINGS)
@pytest.mark.parametrize("as_cond", [lambda y, x: y, lambda y, x: y.astype(float), lambda y, x: x])
def test_each_condition_sees_the_whole_source(key, coupling, as_cond):
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=512)
    x0, x1 = rng.normal(size=(512, 1)), 10.0 * labels[:, None] - 5 + rng.normal(size=(512, 1))
    paired = coupling(key, x0, x1, as_cond(labels, x1))
    assert max(abs(paired[labels == label].mean()) for label in (0, 1)) < 0.2
    assert abs(coupling(key, x0, x1)[labels == 1].mean()) > 0.6


def test_sinkhorn_does_not_underflow(key):
    paired = gx.Sinkhorn(0.05)(key, np.array([[0.0], [1]]), np.array([[101.0], [100]]))
    np.testing.assert_array_equal(paired, [[1], [0]])


@pytest.mark.parametrize("coupling", [*COUPLINGS, gx.Sinkhorn(1e-4, max_iterations=2)])
def test_failure_is_never_random_pairs(key, coupling):
    x0, x1 = np.random.default_rng(0).normal(size=(2, 16, 2))
    x1[0, 0] = np.nan if coupling in COUPLINGS else 0
    assert np.isnan(jax.jit(lambda: coupling(key, x0, x1))()).all()
    with pytest.raises(ValueError, match="found no pairs"):
        coupling(key, x0, x1)
    with pytest.raises(ValueError, match="one shape"):
        coupling(key, x0, x1[:, :1])
