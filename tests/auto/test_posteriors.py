import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import gxflow as gx

KEY = jax.random.key(0)
SPACE = {"mean": gx.Real(), "phase": gx.Circle()}


def simulate(key):
    """A narrow posterior that is known: `x` is the parameters plus noise, or fails."""
    keys = jax.random.split(key, 3)
    mean, phase = jax.random.normal(keys[0]), jax.random.uniform(keys[1], maxval=2 * np.pi)
    noise = 0.1 * jax.random.normal(keys[2], (2,))
    x = jnp.stack([mean + noise[0], jnp.cos(phase + noise[1]), jnp.sin(phase + noise[1])])
    return {"mean": mean, "phase": phase}, jnp.where(x[0] > 2, jnp.nan, x)


def exact(theta, x):
    turn = gx.Circle().log(np.arctan2(x[..., 2], x[..., 1]), theta["phase"])
    of_mean = stats.norm.logpdf(theta["mean"], x[..., 0] / 1.01, 101**-0.5)
    return of_mean + stats.norm.logpdf(turn, 0, 0.1)


@pytest.fixture(scope="module")
def posterior():
    with pytest.warns(RuntimeWarning, match=r"Dropped 4\d\d of 20,000 rows"):
        return gx.train(simulate, key=KEY, space=SPACE, drop_failed=True, steps=700, progress=False)


@pytest.fixture(scope="module")
def cases():
    theta, x = jax.device_get(jax.vmap(simulate)(jax.random.split(jax.random.key(1), 600)))
    return jax.tree.map(lambda a: a[np.isfinite(x[:, 0])], (theta, x))


def test_a_simulator_that_can_fail_gives_the_exact_posterior(posterior, cases, tmp_path):
    gx.save(tmp_path / "posterior.safetensors", posterior)
    log_p = gx.load(tmp_path / "posterior.safetensors").log_prob(cases[0], cond=cases[1])
    assert abs(np.mean(exact(*cases) - log_p)) < 0.06


def test_the_field_is_the_whole_velocity_of_a_whitened_flow(posterior, cases):
    x, ts = cases[1][0], np.array([0.59, 0.6, 0.61, 1])
    path, log_p = posterior.trajectory(np.array([0.3, 1.0]), ts, cond=x)
    z = posterior.transform.forward(posterior.space.pack(path, "x"))
    velocity = jax.jit(lambda flow: flow.field(0.6, z[1], x))(posterior)
    np.testing.assert_allclose(posterior.manifold.log(z[0], z[2]) / 0.02, velocity, atol=0.02)
    assert log_p[-1] == pytest.approx(exact({k: v[-1] for k, v in path.items()}, x), abs=0.4)


def test_the_checks_pass_a_good_posterior_and_catch_a_bad_one(posterior, cases):
    theta, x = cases
    samples = posterior.sample(KEY, (17, len(x)), cond=x)
    shifted = theta | {"mean": theta["mean"] + 0.1}
    for check in (gx.metrics.calibration, gx.metrics.tarp):
        good, bad = check(samples, theta), check(samples, shifted)
        assert good.error < good.band < bad.error
    assert gx.metrics.local_c2st(posterior, theta, x, x[0], key=KEY).p_value > 0.02
    assert gx.metrics.local_c2st(posterior, shifted, x, x[0], key=KEY).p_value < 0.01
    assert gx.metrics.misspecification(posterior, x[1:], x[0]).p_value > 0.05
    assert gx.metrics.misspecification(posterior, x, x[0] * [1, 0.3, 0.3]).p_value < 0.01


@pytest.mark.slow
def test_a_frame_of_parameters_given_sets_of_any_size(tmp_path):
    rng = np.random.default_rng(0)
    mean, spread = rng.normal(size=6000), rng.choice([1, 2], 6000)
    trials = [rng.normal(m, s, rng.integers(3, 13)) for m, s in zip(mean, spread, strict=True)]
    frame = pd.DataFrame({"mean": mean, "noise": np.where(spread == 1, "low", "high")})
    model = gx.train(frame, trials, key=KEY, cond_space=gx.Set(), steps=500, progress=False)
    gx.save(tmp_path / "sets.safetensors", model)
    model = gx.load(tmp_path / "sets.safetensors")

    errors = []
    for seen in trials[:12]:
        laws = (stats.multivariate_normal(cov=s**2 * np.eye(len(seen)) + 1) for s in (1, 2))
        drawn = model.sample(KEY, 1000, cond=seen)
        errors += [
            np.mean(drawn["noise"] == "low") - special.softmax([a.logpdf(seen) for a in laws])[0]
        ]
    assert np.abs(errors).mean() < 0.04
    pd.testing.assert_frame_equal(model.sample(KEY, 1000, cond=seen[::-1]), drawn, atol=2e-3)
    for bad, message in (
        (np.ones(13), "longest in training"),
        ([], "empty"),
        ([1.0], "fewer than"),
    ):
        with pytest.raises(ValueError, match=message):
            model.sample(KEY, 5, cond=bad)
    with pytest.raises(ValueError, match="its choices are"):
        model.log_prob({"mean": [0.0], "noise": ["none"]}, cond=seen)


@pytest.mark.slow
def test_a_long_vector_is_read_for_its_correlations():
    rng = np.random.default_rng(0)
    phi, x = rng.uniform(-0.7, 0.7, 5000), rng.normal(size=(5000, 48))
    x[:, 0] /= np.sqrt(1 - phi**2)
    for t in range(1, 48):
        x[:, t] += phi * x[:, t - 1]
    model = gx.train(phi[500:], x[500:], key=KEY, bounds=(-0.7, 0.7), steps=400, progress=False)

    def log_likelihood(phi):
        squares = ((x[:500, 1:] - phi[..., None] * x[:500, :-1]) ** 2).sum(-1)
        return (np.log(1 - phi**2) - (1 - phi**2) * x[:500, 0] ** 2 - squares) / 2

    grid = np.linspace(-0.695, 0.695, 140)[:, None]
    truth = log_likelihood(phi[:500]) - special.logsumexp(log_likelihood(grid), 0, 0.01)
    assert abs(np.mean(truth - model.log_prob(phi[:500], cond=x[:500]))) < 0.06


def test_a_simulator_of_the_wrong_form_is_named():
    with pytest.raises(TypeError, match=r"returns `\(parameters, observation\)`"):
        gx.train(lambda key: jax.random.normal(key, (3,)), key=KEY)
    with pytest.raises(ValueError, match="looks like a batch"):
        gx.train(lambda key: (jnp.ones((100, 2)), jnp.ones((100, 3))), key=KEY)
    with pytest.raises(ValueError, match="drop_failed=True"):
        gx.train(simulate, key=KEY)
