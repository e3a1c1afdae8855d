import jax
import numpy as np
import pytest
from scipy import ndimage, signal

import gxflow as gx
from gxflow.spaces.inference import guess

RNG = np.random.default_rng(0)
SERIES = signal.lfilter([0.19**0.5], [1, -0.9], RNG.normal(size=(4000, 66, 8)), axis=1)[:, 50:]


def train(*data, **options):
    return gx.train(*data, **{"key": jax.random.key(0), "progress": False} | options)


@pytest.mark.parametrize(
    ("x", "kind"),
    [
        (SERIES, gx.Series),
        (SERIES + SERIES[..., :1], gx.Series),
        (ndimage.gaussian_filter(RNG.normal(size=(200, 16, 8)), (0, 1, 1)), gx.Image),
        (gx.datasets.digits()[0] / 255, gx.Image),
        (RNG.normal(size=(20, 32, 32, 16)), gx.Image),
        (RNG.normal(size=(200, 100, 3)), gx.Real),
    ],
)
def test_the_guess_follows_the_data(x, kind):
    assert type(guess(x)) is kind


@pytest.mark.slow
def test_a_series_keeps_its_correlation(key):
    x = np.asarray(train(SERIES, steps=20).sample(key, 500))
    assert np.mean(x[:, 1:] * x[:, :-1]) / x.var() == pytest.approx(0.9, abs=0.02)


@pytest.mark.slow
def test_a_sets_density_ignores_the_order_of_its_points(key):
    clouds = 3 * RNG.normal(size=(3000, 1, 2)) + RNG.normal(size=(3000, 6, 2))
    flow = train(clouds, space=gx.Set(), steps=300)
    np.testing.assert_allclose(
        flow.log_prob(clouds[:4, ::-1]), flow.log_prob(clouds[:4]), atol=0.01
    )
    samples = flow.sample(key, 500)
    np.testing.assert_allclose(
        [samples.mean(1).std(), samples.var(1, ddof=1).mean()], [3, 1], rtol=0.15
    )


@pytest.mark.slow
def test_sets_of_any_size_as_conditions(key):
    theta = RNG.normal(size=6000)
    trials = theta[:, None] + RNG.normal(size=(6000, 12))
    trials[np.arange(12) >= RNG.integers(1, 13, (6000, 1))] = np.nan
    flow = train(theta, trials, cond_space=gx.Set(), steps=600).with_solver(rtol=1e-6, atol=1e-6)
    for count in 2, 10:
        seen = np.where(
            np.arange(12) < count, np.linspace(0.5, 1.5, 12) + (-1) ** np.arange(12), np.nan
        )
        samples = flow.sample(key, 4000, cond=seen)
        expected = np.nansum(seen) / (count + 1), (count + 1) ** -0.5
        np.testing.assert_allclose([samples.mean(), samples.std()], expected, atol=0.1)
        np.testing.assert_allclose(flow.sample(key, 4000, cond=seen[::-1]), samples, atol=1e-3)
    assert np.isnan(jax.jit(flow.sample)(key, cond=np.full(12, np.nan)))
    with pytest.raises(ValueError, match="row 0 of `cond` is empty"):
        train(theta, np.nan * trials, cond_space=gx.Set())


@pytest.mark.parametrize(
    ("images", "values"),
    [
        (gx.datasets.digits()[0] / 255, None),
        ((gx.datasets.digits()[0] > 99).astype(float), {0, 1}),
        ((gx.datasets.digits()[0] > 99).astype(np.uint8), {0, 1}),
    ],
)
@pytest.mark.slow
def test_images_keep_to_their_range_and_levels(key, images, values):
    net = gx.PatchMixer((8, 8), 4, 1, times=2, key=key)
    samples = np.asarray(train(images, net=net, method=gx.IMM(), steps=1).sample(key, 100))
    assert (samples.min(), samples.max()) == (0, 1)
    assert values is None or set(samples.ravel()) == values


def test_large_float_images_estimate_their_divergence(key):
    net = gx.PatchMixer((18, 18), 4, 1, times=2, key=key)
    flow = gx.FlowMap(net, net.shape).to_flow()
    assert isinstance(flow.divergence, gx.Hutchinson)
    assert flow.sampling_tolerance > flow.integrator.rtol
    assert flow.with_solver(rtol=1e-6).sampling_tolerance is None
