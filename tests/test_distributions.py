import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import gxflow as gx


class Shifted(gx.ProbabilityDistribution):
    shape = (2,)
    cond_shape = (2,)

    def sample_one(self, key, cond):
        return cond + 0.01 * jax.random.normal(key, (2,))

    def log_prob_one(self, x, cond):
        return -jnp.sum((x - cond) ** 2)


def test_gaussian_matches_scipy(key):
    x, log_p = gx.Gaussian(2, mean=[1, -2], scale=[0.5, 3]).sample_and_log_prob(key, 20_000)
    np.testing.assert_allclose(log_p, stats.norm([1, -2], [0.5, 3]).logpdf(x).sum(1), rtol=1e-5)
    np.testing.assert_allclose([x.mean(0), x.std(0)], [[1, -2], [0.5, 3]], atol=0.06)


def test_a_subclass_gets_batching_and_broadcasting(key):
    conds = np.arange(6.0).reshape(3, 2)
    x = Shifted().sample(key, (5, 3), cond=conds)
    np.testing.assert_allclose(x, np.broadcast_to(conds, (5, 3, 2)), atol=0.06)
    assert Shifted().sample(key, cond=conds).shape == (3, 2)
    assert Shifted().sample(key, 0, cond=conds[0]).shape == (0, 2)
    np.testing.assert_allclose(Shifted().log_prob([0, 1], cond=conds), [0, -8, -32])


@pytest.mark.parametrize("n", [1, 2, 33, 513, 5000])
def test_samples_do_not_depend_on_the_count_or_on_tracing(key, n):
    gaussian = gx.Gaussian(3)
    np.testing.assert_allclose(gaussian.sample(key, n), gaussian.sample(key, 6000)[:n], atol=1e-6)
    traced = jax.jit(lambda key: gaussian.sample(key, n))(jax.random.PRNGKey(0))
    np.testing.assert_allclose(traced, gaussian.sample(key, n), atol=1e-6)


def test_empirical_samples_and_batches_are_its_rows(key):
    data = gx.EmpiricalDistribution([[1.0, 2.0], [3.0, 4.0]])
    batches = data.batches(key, 500)
    first, second = next(batches)["x"], next(batches)["x"]
    assert set(map(tuple, first.tolist())) == {(1, 2), (3, 4)}
    assert not np.array_equal(first, second)
    with pytest.raises(NotImplementedError, match="no density"):
        data.log_prob([1.0, 2.0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda key: Shifted().sample(key, 3), "pass `cond=`"),
        (lambda key: Shifted().sample(key, 3, cond=np.ones((4, 2))), "do not fit"),
        (lambda key: Shifted().log_prob(np.ones(3), cond=np.ones(2)), r"last axes to be \(2,\)"),
        (lambda key: gx.Gaussian(2).sample(key, cond=1), "unconditional"),
        (lambda key: gx.Gaussian(2).sample(key, -1), "negative"),
        (lambda key: gx.Gaussian(2).sample(7), "JAX key"),
        (lambda key: gx.Gaussian(2).log_prob(["a", "b"]), "real numbers"),
        (lambda key: gx.Gaussian(2, scale=0), "positive"),
    ],
)
def test_bad_input_is_named(key, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(key)


def test_rbg_keys_give_the_same_rows_plainly_and_in_jit():
    key, normal = jax.random.key(0, impl="rbg"), gx.Gaussian(2)
    traced = jax.jit(lambda key: normal.sample(key, 600))(key)
    np.testing.assert_allclose(normal.sample(key, 600), traced, atol=1e-6)
