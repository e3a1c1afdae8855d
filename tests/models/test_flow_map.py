import jax
import jax.numpy as jnp
import numpy as np
import pytest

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
    with pytest.raises(NotImplementedError, match="to_flow"):
        MODEL.log_prob([1.0])
    with pytest.raises(ValueError, match="times=2"):
        gx.FlowMap(gx.TimeDependentResNet(1, key=key), 1).sample(key)
