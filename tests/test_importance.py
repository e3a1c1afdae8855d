import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import gxflow as gx
from gxflow import smc

KEY = jax.random.key(0)


def narrow(x):
    return -jnp.sum((x - 1) ** 2) * 2


def test_weights_give_the_integral_its_error_and_the_target():
    run = jax.jit(jax.vmap(lambda key: gx.importance_sample(gx.Gaussian(1), narrow, key, 2000)))
    runs = run(jax.random.split(KEY, 200))
    assert runs.log_z.mean() == pytest.approx(np.log(np.pi / 2) / 2, abs=0.01)
    assert runs.log_z.std() == pytest.approx(float(runs.log_z_error.mean()), rel=0.15)
    x = jax.tree.map(lambda a: a[0], runs).resample(KEY)
    np.testing.assert_allclose([x.mean(), x.std()], [1, 0.5], atol=0.05)


def test_heavy_tails_are_measured_and_a_dominant_weight_gives_no_error_bar():
    def wide(x):  # weights have the tail index 1 - 1 / variance
        return -jnp.sum(x**2) / 4

    assert gx.importance_sample(gx.Gaussian(1), wide, KEY, 50_000).pareto_k == pytest.approx(
        0.5, abs=0.15
    )
    with pytest.warns(RuntimeWarning, match=r"the ESS is 1\.\d of 1,000"):
        assert gx.importance_sample(gx.Gaussian(30), narrow, KEY, 1000).log_z_error == np.inf


@pytest.mark.parametrize(
    ("log_density", "message"),
    [
        (lambda x: jnp.log(x[0]), "is nan at"),
        (lambda x: jnp.where(x[0] > 9, 0, -jnp.inf), "-inf at all but 0"),
        (lambda x: -(x**2), "one number"),
    ],
)
def test_bad_densities_are_named(log_density, message):
    with pytest.raises(ValueError, match=message):
        gx.importance_sample(gx.Gaussian(2), log_density, KEY, 100)
    with pytest.raises(ValueError, match=message):
        gx.train_sampler(log_density, gx.Gaussian(2), key=KEY, particles=100)


@pytest.mark.slow
def test_a_sampler_weighs_distant_modes_within_bounds():
    def log_density(x):
        modes = jax.scipy.stats.norm.logpdf(x["place"], jnp.array([-9.0, 9]), 0.7)
        return jax.nn.logsumexp(modes, b=jnp.array([1.0, 3])) - x["rate"]

    start = {"place": gx.Gaussian((), scale=12.0), "rate": gx.Gaussian((), scale=3.0)}
    options = {"particles": 2048, "moves": 8, "steps": 500, "progress": False}
    flow = gx.train_sampler(log_density, start, key=KEY, space={"rate": gx.Real(0)}, **options)
    result = gx.importance_sample(flow, log_density, KEY, 2000)
    assert result.ess > 0.8
    assert result.log_z == pytest.approx(np.log(4), abs=0.04)
    assert np.mean(result.samples["place"] > 0) == pytest.approx(0.75, abs=0.05)


def test_tempering_on_a_sphere_reaches_a_von_mises_fisher():
    def ends(z):
        return jnp.stack([0.0, 20 * z[2]])

    z = gx.Sphere().sample_noise(KEY, (2048, 3))
    z = smc.temper(ends, gx.Sphere(), np.zeros(3, bool), z, 10, KEY).z
    assert stats.kstest(20 * (1 - z[:, 2]), "expon").pvalue > 0.01


def log_normal():
    return gx.FlowMap(
        lambda t, x, cond, t_to: jnp.full_like(x, 0.5),
        1,
        parameterization=gx.EulerParameterization(),
        space=gx.Real(0),
        transform=gx.Bounded(0.0, np.inf),
    )


def test_a_model_is_a_prior_in_numpyro():
    numpyro = pytest.importorskip("numpyro")

    def model():
        rate = numpyro.sample("rate", gx.NumPyroDistribution(log_normal()))
        numpyro.sample("seen", numpyro.distributions.Normal(jnp.log(rate[0])), obs=2.5)

    kernel = numpyro.infer.HMC(model, trajectory_length=1.5)
    chain = numpyro.infer.MCMC(kernel, num_warmup=100, num_samples=1500, progress_bar=False)
    chain.run(KEY)
    draws = np.log(chain.get_samples()["rate"])
    np.testing.assert_allclose([draws.mean(), draws.var()], [1.5, 0.5], atol=0.1)


def test_a_model_reparameterises_a_target_for_blackjax():
    blackjax, model = pytest.importorskip("blackjax"), log_normal()
    mala = blackjax.mala(gx.reparameterize(model, lambda x: jnp.sum(2 * jnp.log(x) - x)), 0.3)

    def step(state, key):
        state = mala.step(key, state)[0]
        return state, state.position

    x0 = jax.lax.scan(step, mala.init(jnp.zeros(1)), jax.random.split(KEY, 8000))[1]
    x = model.from_source_and_log_prob(x0)[0]
    np.testing.assert_allclose([x.mean(), x.var()], [3, 3], rtol=0.1)  # a gamma distribution's
