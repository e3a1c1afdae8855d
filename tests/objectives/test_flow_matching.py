import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate

import gxflow as gx

Flow = gx.ContinuousNormalizingFlow
DATA = np.random.default_rng(0).normal(2, 0.5, (16_384, 1))


def exact(t, x, cond):
    return 2 + (1.25 * t - 1) * (x - 2 * t) / ((1 - t) ** 2 + t**2 / 4)


def test_the_exact_field_leaves_only_the_targets_variance(key):
    expected = integrate.quad(lambda t: 0.25 / ((1 - t) ** 2 + t**2 / 4), 0, 1)[0]
    loss, _ = gx.FlowMatching(crowding=1, pool=False)(Flow(exact, 1), {"x": DATA}, key)
    assert loss == pytest.approx(expected, rel=0.04)
    assert gx.FlowMatching(crowding=1)(Flow(exact, 1), {"x": DATA}, key)[0] < 0.1 * expected


@pytest.mark.parametrize("classes", [None, 2])
def test_pooling_keeps_the_gradients_mean(key, classes):
    labels = np.arange(8) % 2
    batch = {"x": DATA[:8] + 3 * labels[:, None], "cond": labels if classes else None}

    def gradients(pool):
        def loss(w, key):
            flow = Flow(
                lambda t, x, y: w[0] * x + w[1] * t + w[2] * (0 if y is None else y),
                1,
                classes=classes,
            )
            return gx.FlowMatching(pool=pool)(flow, batch, key)[0]

        return jax.vmap(jax.grad(loss), (None, 0))(jnp.zeros(3), jax.random.split(key, 20_000))

    plain, pooled = gradients(False), gradients(True)
    np.testing.assert_allclose(pooled.mean(0), plain.mean(0), atol=0.05)


def test_conditions_stay_with_their_samples_under_a_coupling(key):
    # With cond = x1, this field is the target exactly, whichever source sample is paired.
    flow = Flow(lambda t, x, cond: (cond - x) / (1 - t), 1, cond_shape=(1,))
    objective = gx.FlowMatching(coupling=gx.OptimalTransport())
    assert objective(flow, {"x": DATA[:64], "cond": DATA[:64]}, key)[0] < 1e-6


def test_given_pairs_are_used(key):
    objective, flow = gx.FlowMatching(coupling=gx.Paired()), Flow(lambda t, x, cond: 0 * x + 3, 1)
    assert objective(flow, {"x": DATA[:9], "x0": DATA[:9] - 3}, key)[0] < 1e-10
    with pytest.raises(ValueError, match="x0"):
        objective(flow, {"x": DATA[:9]}, key)


def test_a_label_out_of_range_is_not_taken_for_a_dropped_one(key):
    flow = Flow(gx.TimeDependentResNet(1, classes=2, key=key), 1, label_dropout=0.1)
    loss = jax.jit(lambda y: gx.FlowMatching()(flow, {"x": DATA[:2], "cond": y}, key)[0])
    assert np.isfinite(loss(jnp.array([0, 1])))
    assert np.isnan(loss(jnp.array([0, 2])))


def test_maximum_likelihood_and_its_penalties(key):
    a, x = 0.5, DATA[:16]
    flow = Flow(lambda t, x, cond: a * x, 1)
    loss, metrics = gx.MaximumLikelihood(kinetic=1.0, jacobian=2.0, tolerance=1e-6)(
        flow, {"x": x}, key
    )
    nll = np.mean((x * np.exp(-a)) ** 2) / 2 + a + np.log(2 * np.pi) / 2
    penalty = a * np.mean(x**2) * (1 - np.exp(-2 * a)) / 2 + 2 * a**2
    np.testing.assert_allclose([metrics["nll"], loss], [nll, nll + penalty], rtol=1e-4)
