import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import gxflow as gx

LINEAR, COSINE = gx.ConditionalOptimalTransport(), gx.CosinePath()
PATHS = [
    LINEAR,
    COSINE,
    gx.MinimumNoisePath(0.1),
    gx.PolynomialPath(2.0),
    gx.VariancePreservingPath(),
    gx.CustomPath(lambda t: t, lambda t: jnp.sqrt(1 - t**2)),
]
X0, X1, NOISE = np.random.default_rng(0).normal(size=(3, 5, 3))


@pytest.mark.parametrize("path", [*PATHS, gx.BrownianBridge(0.7)])
def test_velocity_is_the_derivative_of_the_path(x64, path):
    t = np.array([0.1, 0.3, 0.5, 0.7, 0.9])
    slope = (path.sample(t + 1e-6, X0, X1, NOISE) - path.sample(t - 1e-6, X0, X1, NOISE)) / 2e-6
    np.testing.assert_allclose(path.velocity(t, X0, X1, NOISE), slope, atol=1e-6)
    assert all(np.isfinite(path.velocity(end, X0, X1, NOISE)).all() for end in (0.0, 1.0))


def test_conditional_density_counts_every_dimension():
    expected = stats.norm(0.25 * X1[0], 0.75).logpdf(X0[0]).sum()
    assert LINEAR.log_prob(0.25, X0[0], X1[0]) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("path", PATHS)
def test_predictions_convert_both_ways_and_stay_finite(path):
    t = 0.6
    truth = {
        gx.Prediction.VELOCITY: path.velocity(t, X0, X1),
        gx.Prediction.DATA: X1,
        gx.Prediction.NOISE: X0,
        gx.Prediction.SCORE: -X0 / path.sigma(t),
    }
    for given, wanted in itertools.product(truth, repeat=2):
        converted = path.convert(t, path.sample(t, X0, X1), truth[given], given, wanted)
        np.testing.assert_allclose(converted, truth[wanted], atol=2e-5)
        for end in (0.0, 1.0):
            assert np.isfinite(path.convert(end, X0, truth[given], given, wanted)).all()


@pytest.mark.parametrize(("path", "expected"), [(LINEAR, 1.4), (COSINE, 1.57133)])
def test_ddim(path, expected):
    assert path.ddim(0.2, -0.4, 2.0, 0.8) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("path", PATHS)
def test_eta_inverts(path):
    t = jnp.array([0.05, 0.5, 0.95])
    np.testing.assert_allclose(jax.jit(lambda t: path.time_of_eta(path.eta(t)))(t), t, atol=1e-5)


def test_bad_paths_and_ends_are_refused():
    with pytest.raises(ValueError, match="replace t with 1 - t"):
        gx.CustomPath(lambda t: 1 - t, lambda t: t)
    with pytest.raises(ValueError, match="one shape"):
        LINEAR.sample(0.5, np.ones(2), np.ones(3))
    with pytest.raises(ValueError, match="noise="):
        gx.BrownianBridge().sample(0.5, X0, X1)
