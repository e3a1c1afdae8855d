import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import gxflow as gx

LINEAR = gx.ConditionalOptimalTransport()


def spread(t):
    return jnp.sqrt((1 - t) ** 2 + t**2 / 4)


def exact(t, scaled, cond, t_to):
    """The mean velocity towards N(2, 0.5^2), from the scaled input that a net is given."""
    x = scaled * jnp.sqrt(t**2 + (1 - t) ** 2)
    rate = (1.25 * (t + t_to) - 2) / (spread(t) + spread(t_to))
    return 2 + (x - 2 * t) * rate / spread(t)


MODEL = gx.FlowMap(exact, (1,), parameterization=gx.EulerParameterization())


@pytest.mark.parametrize("steps", [1, 2, 5])
@pytest.mark.parametrize("options", [{}, {"grid": gx.EtaGrid()}, {"sampler": gx.Restart()}])
def test_an_exact_map_gives_the_data_in_any_number_of_steps(key, steps, options):
    x = MODEL.sample(key, 20_000, steps=steps, **options)
    np.testing.assert_allclose([x.mean(), x.std()], [2, 0.5], atol=0.012)


def test_to_flow_has_the_density():
    assert MODEL.to_flow().log_prob([2.0]) == pytest.approx(-0.5 * np.log(np.pi / 2), abs=1e-4)
    np.testing.assert_allclose(MODEL.from_source([[1.0]], steps=3), [[2.5]], atol=1e-5)


@pytest.mark.parametrize("path", [LINEAR, gx.CosinePath()])
@pytest.mark.parametrize("form", [gx.EulerParameterization(), gx.EDMParameterization()])
def test_the_velocity_is_the_limit_of_a_jump(path, form):
    field = gx.FlowMap(
        lambda t, x, cond, t_to: jnp.sin(x + t_to), 2, path=path, parameterization=form
    ).field
    t, x = jnp.array(0.3), jnp.array([1.0, -2.0])
    here, slope = jax.jvp(
        lambda to: field.jump(t, x, field.encode(None), to), (t,), (jnp.ones(()),)
    )
    np.testing.assert_allclose([here, slope], [x, field(t, x, None)], atol=1e-6)


def test_two_eta_steps_meet_at_the_papers_point():
    assert LINEAR.eta(gx.EtaGrid()(LINEAR, 0.006, 2)[1]) == pytest.approx(1.4)


def test_bad_calls_are_named(key):
    with pytest.raises(ValueError, match="`steps` must be an integer of at least 1"):
        MODEL.sample(key, steps=0)
    with pytest.raises(ValueError, match="Guidance needs"):
        MODEL.sample(key, guidance=2.0)
    with pytest.raises(ValueError, match="times=2"):
        gx.FlowMap(gx.TimeDependentResNet(1, key=key), 1).sample(key)


def test_an_exact_map_has_the_datas_density_and_gradient_and_exports_them(key):
    truth = stats.norm(2, 0.5)
    x, log_p = MODEL.sample_and_log_prob(key, 50, steps=3)
    np.testing.assert_allclose(x, MODEL.sample(key, 50, steps=3), atol=1e-5)
    np.testing.assert_allclose(log_p, truth.logpdf(x[:, 0]), atol=1e-4)
    np.testing.assert_allclose(gx.export_log_prob(MODEL).call(x), log_p, atol=1e-4)
    assert jax.grad(MODEL.log_prob)(jnp.array([3.0])) == pytest.approx(-4, abs=1e-3)


def random_map(shape, space, key):
    seen = jax.eval_shape(space.manifold.embed, jnp.ones(shape)).shape
    net, rng = gx.TimeDependentResNet(seen, 8, 8, 1, times=2, key=key), np.random.default_rng(0)
    net = jax.tree.map(lambda a: a + rng.normal(0, 0.06, a.shape).astype(a.dtype), net)
    return gx.FlowMap(net, shape, space=space)


@pytest.mark.parametrize(
    ("shape", "space"), [((5,), gx.Real()), ((3,), gx.Sphere()), ((3, 3), gx.Rotations())]
)
def test_both_densities_agree_and_are_normalised(shape, space, key):
    model = random_map(shape, space, key)
    x, log_p = model.sample_and_log_prob(key, 3000, steps=4)
    np.testing.assert_allclose(model.log_prob(x, steps=4), log_p, atol=5e-3)
    known = gx.Gaussian(shape, x.mean(0), 0.7 * x.std(0)) if space == gx.Real() else model.source
    weights = np.exp(known.log_prob(x) - log_p)
    assert weights.std() > 0.1
    assert abs(weights.mean() - 1) < 3 * weights.std() / np.sqrt(3000)


def test_the_gradient_in_the_weights_matches_differences_beside_a_bad_row(key, x64):
    weights, rest = eqx.partition(model := random_map((2,), gx.Real(), key), gx.trainable(model))

    @jax.jit
    def total(step):
        moved = eqx.combine(jax.tree.map(lambda a: a * (1 + step), weights), rest)
        return moved.log_prob(np.array([[0.5, -1], [np.nan, 0]]), steps=2)[0]

    assert jax.grad(total)(0.0) == pytest.approx(float(total(1e-5) - total(-1e-5)) / 2e-5, rel=1e-4)


def test_a_folded_row_fails(key):
    form = gx.EulerParameterization()
    folding = gx.FlowMap(lambda t, x, cond, t_to: 2 * jnp.sin(x), 1, parameterization=form)
    with pytest.warns(RuntimeWarning, match="1 of 2 rows"):
        x, log_p = folding.from_source_and_log_prob([[0.0], [np.pi]], steps=1)
    np.testing.assert_allclose(log_p, [stats.norm.logpdf(0) - np.log(3), np.nan], atol=1e-5)
    assert np.isnan(x[1, 0])
