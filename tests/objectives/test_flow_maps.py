import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import gxflow as gx
from gxflow.models.conditions import Code
from gxflow.objectives.ends import Ends
from gxflow.objectives.mean_flow import mean_flow_errors

LINEAR, COSINE = gx.ConditionalOptimalTransport(), gx.CosinePath()
EULER = gx.EulerParameterization()


@pytest.mark.parametrize(
    ("path", "s", "t", "r"),
    [
        (LINEAR, 0.1, 0.5, 0.490040),
        (COSINE, 0.1, 0.5, 0.487320),
        (LINEAR, 0.495, 0.5, 0.495),
        (LINEAR, 0, 0.99, 0.9899),
    ],
)
def test_the_papers_mapping_in_the_papers_time(path, s, t, r):
    assert 1 - gx.EtaDecrement()(path, 1 - t, 1 - s) == pytest.approx(r, abs=2e-6)


def test_the_papers_weighting_in_the_papers_time():
    weights = gx.PaperMatching().weight(LINEAR, 1 - np.array([0.1, 0.5, 0.9]))
    np.testing.assert_allclose(weights, [4.91033, 3.92806, 1.35471], rtol=1e-5)


@pytest.mark.parametrize(
    ("method", "k", "a", "is_euler"),
    [
        (gx.IMM.paper(), 12, 1, True),
        (gx.IMM.imagenet(), 12, 2, True),
        (gx.IMM.cifar10(), 15, 1, False),
    ],
)
def test_the_papers_loss_matches_its_formula(x64, method, k, a, is_euler):
    sd, t, s = 0.5, 0.6, 0.2  # in the paper's time
    e, x = np.random.default_rng(0).normal(0, sd, size=(2, 4, 3))
    eta, labels, some_dropped = (
        t / (1 - t) - 160 / 2**k,
        np.array([0, 1, 0, 1]),
        np.array([0, 2, 0, 1]),
    )

    def coefficients(t):
        n = (1 - t) ** 2 + t**2
        edm = ((1 - s) * (1 - t) + s * t) / n, -sd * ((1 - s) * t - s * (1 - t)) / np.sqrt(n)
        return (1, -(t - s) * sd) if is_euler else edm

    def landing(t, labels):
        xt, (skip, out) = (1 - t) * x + t * e, coefficients(t)
        return skip * xt - out * np.sin(xt / (sd * np.hypot(t, 1 - t)) + t * s + labels[:, None])

    def kernel(p, q):
        return np.exp(-np.linalg.norm(p[:, None] - q, axis=-1) / (3 * -coefficients(t)[1])).mean()

    y, z = landing(t, some_dropped), landing(eta / (1 + eta), labels)
    weight = t * (1 - t) ** (a - 1) / ((t**2 + np.exp(-4) * (1 - t) ** 2) * (t**2 + (1 - t) ** 2))
    model = gx.FlowMap(
        lambda t, x, cond, to: jnp.sin(x + (1 - t) * (1 - to) + cond),
        3,
        parameterization=method.parameterization,
        classes=2,
    )
    ends = Ends(e / sd, x / sd, some_dropped, None, labels)
    loss = method.at_times(model, ends, jnp.array([1 - t]), jnp.array([1 - s]))
    assert loss == pytest.approx(
        weight * (kernel(y, y) + kernel(z, z) - 2 * kernel(y, z)), rel=1e-7
    )


def test_mean_flows_paper_loss_matches_its_formula(key):
    model = gx.FlowMap(lambda t, x, cond, to: 0 * x, 5, parameterization=EULER)
    x0, x1 = np.random.default_rng(0).normal(0, 0.03, (2, 8, 5))
    sums = np.sum((x1 - x0) ** 2, 1)
    loss = gx.MeanFlow.paper()(model, {"x": x1, "x0": x0}, key)[0]
    assert loss == pytest.approx(np.mean(sums / (sums + 0.01)), rel=1e-5)
    t, to = gx.MeanFlow.paper().jumps(key, 20_000, model)
    logits = special.logit(1 - np.r_[t, to])
    np.testing.assert_allclose(
        [logits.mean(), logits.std(), np.mean(t <= to)], [-0.4, 1, 1], atol=0.02
    )


def test_mean_flow_matches_its_formula():
    model = gx.FlowMap(lambda t, x, cond, to: jnp.full_like(x, t**2), 1, parameterization=EULER)
    t, to, v = jnp.array([0.25]), jnp.array([0.75]), jnp.array([[3.0]])
    expected = (0.25**2 - (3 + 0.5 * 2 * 0.25)) ** 2
    assert mean_flow_errors(model, t, jnp.ones((1, 1)), Code(None), to, v)[0] == pytest.approx(
        expected
    )


@pytest.mark.parametrize("path", [LINEAR, COSINE])
def test_no_pair_of_times_gives_nan(key, path):
    t, to = jnp.array(
        list(itertools.combinations_with_replacement([0, 1e-7, 0.5, 1 - 1e-7, 1], 2))
    ).T
    model = gx.FlowMap(gx.TimeDependentResNet(2, 8, 8, 1, times=2, key=key), 2, path=path)
    ends = Ends(*jax.random.normal(key, (2, 4 * len(t), 2)), None)

    def total(model):
        methods = gx.IMM(), gx.IMM.paper(), gx.IMM(matching=gx.RobustMatching())
        losses = [m.at_times(model, ends, t, to, pool=m.pool) for m in methods]
        return (
            sum(losses)
            + mean_flow_errors(model, t, ends.x0[::4], Code(None), to, ends.x1[::4]).sum()
        )

    assert all(
        np.isfinite(a).all() for a in jax.tree.leaves(jax.jit(jax.value_and_grad(total))(model))
    )


@pytest.mark.parametrize(("method", "size"), [(gx.IMM(), 1), (gx.MeanFlow(), 4)])
@pytest.mark.slow
def test_modes_get_their_weights_by_default(key, method, size):
    rng = np.random.default_rng(0)
    x = rng.normal(0, 0.4, (20_000, size)) + 4 * (rng.random((20_000, 1)) < 0.25)
    model = gx.train(x, key=key, method=method, steps=1500, progress=False)
    shares = [np.mean(model.sample(key, 20_000, steps=n).mean(1) > 2) for n in (1, 2, 8)]
    np.testing.assert_allclose(shares, 0.25, atol=0.02)


def test_bad_combinations_are_named(key):
    x = np.arange(20.0).reshape(10, 2)
    with pytest.raises(ValueError, match="multiple of 4"):
        gx.train(x, key=key, method=gx.IMM(), batch_size=30)
    with pytest.raises(TypeError, match="trains a FlowMap"):
        gx.IMM()(gx.ContinuousNormalizingFlow(lambda t, x, cond: x, 2), {"x": x}, key)
    with pytest.raises(ValueError, match="another path"):
        gx.MeanFlow(path=COSINE)(gx.FlowMap(lambda t, x, cond, to: x, 2), {"x": x}, key)
