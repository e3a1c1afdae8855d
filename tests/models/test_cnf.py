import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, stats

import gxflow as gx
from gxflow.spaces.transforms import Asinh

Flow = gx.ContinuousNormalizingFlow


def still(t, x, cond):
    return jnp.zeros_like(x)


def linear(t, x, cond):
    return cond * x


def swirl(t, x, cond):
    return jnp.sin(2 * x[::-1] + 3 * t) + jnp.tanh(x)


def test_sign_of_the_log_determinant(key):
    flow = Flow(lambda t, x, cond: x * np.log(2), shape=(2,))
    assert flow.log_prob([0, 0]) == pytest.approx(-3.2242, abs=1e-4)
    x, log_p = flow.sample_and_log_prob(key, 20)
    np.testing.assert_allclose(log_p, stats.norm(0, 2).logpdf(x).sum(1), atol=1e-4)
    np.testing.assert_allclose(x, flow.sample(key, 20), atol=1e-4)


def test_densities_are_in_the_users_units():
    flow = Flow(still, (1,), transform=gx.Standardize(5.0, 10.0))
    assert flow.log_prob([5]) == pytest.approx(-3.2215, abs=1e-4)


def test_bounds():
    log_p = Flow(still, (1,), transform=gx.Bounded(0.0, 1.0)).log_prob([[0.5], [1.5], [1.0]])
    assert log_p[0] == pytest.approx(0.4674, abs=1e-4)
    assert log_p[1] == -np.inf
    assert np.isfinite(log_p[2])


@pytest.mark.parametrize("probes", [1, 5, 70])
def test_probes_are_averaged_and_need_a_key(key, probes):
    flow = Flow(
        lambda t, x, cond: jnp.array([0.1, 0.2, 0.3]) * x, 3, divergence=gx.Hutchinson(probes)
    )
    assert flow.log_prob(np.zeros(3), key=key) == pytest.approx(-3.3568, abs=1e-4)
    with pytest.raises(ValueError, match="pass `key=`"):
        flow.log_prob(np.zeros(3))


def test_hutchinson_is_unbiased(key):
    flow, x = Flow(swirl, 2), np.array([0.3, -0.5])
    estimates = flow.with_solver(divergence=gx.Hutchinson()).log_prob(
        np.tile(x, (4000, 1)), key=key
    )
    assert estimates.std() > 0.1
    assert abs(estimates.mean() - flow.log_prob(x)) < 4 * estimates.std() / np.sqrt(4000)


def test_exact_divergence_in_many_dimensions():
    rates = np.linspace(-0.2, 0.5, 135).reshape(9, 15)
    expected = stats.norm(0, np.exp(rates)).logpdf(1).sum()
    assert Flow(lambda t, x, cond: rates * x, (9, 15)).log_prob(np.ones((9, 15))) == pytest.approx(
        expected, abs=1e-3
    )


class Scale(eqx.Module):
    a: jax.Array

    def __call__(self, t, x, cond):
        return self.a * x


@pytest.mark.parametrize(
    ("options", "differentiate"),
    [
        ({}, jax.grad),
        ({"steps": 4}, jax.grad),
        ({"adjoint": diffrax.BacksolveAdjoint()}, jax.grad),
        ({"adjoint": diffrax.ForwardMode()}, jax.jacfwd),
    ],
)
def test_gradients_reach_parameters_and_inputs(options, differentiate):
    def log_p(a, x):
        return Flow(lambda t, x, cond: a * x, (1,), **options).log_prob(x)

    by_a, by_x = differentiate(log_p, (0, 1))(0.0, jnp.array([2.0]))
    np.testing.assert_allclose([by_a, by_x[0]], [3, -2], atol=1e-3)


def test_a_bad_input_row_does_not_spoil_the_gradient():
    x = np.array([[2.0], [np.nan]])
    gradient = jax.grad(lambda flow: flow.log_prob(x)[0])(Flow(Scale(jnp.zeros(())), (1,)))
    assert gradient.field.a == pytest.approx(3, abs=1e-3)


def test_rows_do_not_affect_each_other():
    flow = Flow(linear, (1,), cond_shape=())
    assert flow.log_prob([1], cond=1.0) == pytest.approx(-1.9866, abs=1e-4)
    assert flow.log_prob([[1], [1]], cond=[1.0, 30.0])[0] == pytest.approx(-1.9866, abs=1e-4)


@pytest.mark.parametrize("solver", [None, diffrax.Kvaerno3()])
def test_one_bad_row_fails_alone_and_promptly(solver):
    flow = Flow(lambda t, x, cond: cond * x**2, (1,), cond_shape=(), solver=solver)
    cond = np.array([0.5, 2, np.nan])
    with pytest.warns(RuntimeWarning, match="2 of 3 rows") as caught:
        x = flow.from_source(np.ones((3, 1)), cond=cond)
    assert len(caught) == 1
    np.testing.assert_allclose(x[:, 0], [2, np.nan, np.nan], atol=1e-3)
    solution = flow.solve(np.ones((3, 1)), cond=cond)
    assert solution.status.tolist() == [gx.Status.OK, gx.Status.DIVERGED, gx.Status.INVALID_INPUT]
    assert solution.steps.max() < (200 if solver is None else 1024)


def test_running_out_of_steps_is_nan_not_a_wrong_number():
    solution = Flow(swirl, 2, max_steps=2).solve(np.ones(2))
    assert solution.status == gx.Status.OUT_OF_STEPS
    assert np.isnan(solution.x).all()


def test_a_bound_method_can_be_jitted():
    flows = [Flow(Scale(jnp.array(a)), (1,)) for a in (0.0, 1.0)]
    log_ps = [jax.jit(flow.log_prob)(np.ones(1)) for flow in flows]
    np.testing.assert_allclose(log_ps, [-1.4189, -1.9866], atol=1e-4)


def test_a_traced_bad_label_is_nan():
    flow = Flow(linear, (1,), classes=2)
    log_p = jax.jit(lambda cond: flow.log_prob([1.0], cond=cond))(jnp.array([1, 2, -1]))
    np.testing.assert_allclose(log_p, [-1.9866, np.nan, np.nan], atol=1e-4)
    with pytest.raises(ValueError, match="Label 2 is out of range"):
        flow.log_prob([1.0], cond=2)


@pytest.mark.parametrize("steps", [1, 2, 10, 61])
def test_fixed_steps_make_exactly_that_many_calls(steps):
    calls = []

    def field(t, x, cond):
        jax.debug.callback(calls.append, t)
        return x

    x = Flow(field, (1,), solver=diffrax.Euler(), steps=steps).from_source([1.0])
    jax.effects_barrier()
    assert x[0] == pytest.approx((1 + 1 / steps) ** steps, rel=1e-5)
    np.testing.assert_allclose(np.ravel(calls), np.arange(steps) / steps, atol=1e-6)


def test_agrees_with_scipy_and_integrates_to_one():
    def dynamics(t, y):
        return [*np.sin(2 * y[1::-1] + 3 * t) + np.tanh(y[:2]), np.sum(np.cosh(y[:2]) ** -2)]

    flow, x = Flow(swirl, 2), np.random.default_rng(0).normal(size=(20, 2))
    ends = np.array(
        [
            integrate.solve_ivp(dynamics, (1, 0), [*row, 0], rtol=1e-10, atol=1e-10).y[:, -1]
            for row in x
        ]
    )
    np.testing.assert_allclose(
        flow.log_prob(x), stats.norm.logpdf(ends[:, :2]).sum(1) + ends[:, 2], atol=1e-3
    )
    np.testing.assert_allclose(flow.to_source(x), ends[:, :2], atol=5e-4)
    grid = np.stack(np.meshgrid(*[np.linspace(-7, 7, 141)] * 2), -1)
    assert np.exp(flow.log_prob(grid)).sum() * 0.1**2 == pytest.approx(1, abs=2e-3)


@pytest.mark.parametrize("options", [{}, {"steps": 6}, {"solver": diffrax.Tsit5()}])
def test_trajectory(options):
    flow = Flow(lambda t, x, cond: 0.5 * x, 2, transform=gx.Standardize(1.0, 3.0), **options)
    x0, ts = np.array([[1.0, -1.0], [0.2, 0.0]]), np.array([0, 0.25, 0.25, 0.9, 1])
    xs, log_ps = flow.trajectory(x0, ts)
    spread = 3 * np.exp(ts / 2)[:, None]
    np.testing.assert_allclose(xs, 1 + spread * x0[:, None], atol=1e-3)
    np.testing.assert_allclose(log_ps, stats.norm(1, spread).logpdf(xs).sum(-1), atol=1e-3)
    with pytest.raises(ValueError, match="from 0 to 1"):
        flow.trajectory(x0, [2.0])


def test_a_given_source_is_in_the_users_units(key):
    flow = Flow(still, 1, source=gx.Gaussian(1, 4.0, 2.0), transform=gx.Standardize(1.0, 3.0))
    x, log_p = flow.sample_and_log_prob(key, 10)
    np.testing.assert_allclose(
        [log_p, flow.log_prob(x)], [stats.norm(4, 2).logpdf(x[:, 0])] * 2, atol=1e-5
    )
    np.testing.assert_allclose(flow.to_source(x), x, atol=1e-5)


def test_guidance_mixes_with_the_dropped_label(key, compilations):
    flow = Flow(
        lambda t, x, y: jnp.array([1.0, 2.0, 10.0])[y] + 0 * x, (1,), classes=2, label_dropout=0.1
    )
    flow.from_source([0.0], cond=0, guidance=3.0)
    before = len(compilations)
    found = [flow.from_source([0.0], cond=1, guidance=w) for w in (0, 1, 1.5)]
    assert len(compilations) == before
    np.testing.assert_allclose(np.ravel(found), [10, 2, -2], atol=1e-4)
    with pytest.raises(ValueError, match="label_dropout"):
        Flow(linear, 1, classes=2).sample(key, cond=0, guidance=2.0)


@pytest.mark.parametrize("steps", [None, 2])
def test_densities_and_tight_solves_have_full_precision(key, steps):
    flow = Flow(gx.TimeDependentResNet(2, compute_dtype=jnp.bfloat16, key=key), 2, steps=steps)
    density, samples = (
        str(jax.make_jaxpr(method)(np.ones((3, 2)))) for method in (flow.log_prob, flow.from_source)
    )
    assert density.count("dot_general") == density.count("precision=(Precision.HIGHEST")
    assert "bf16" not in density
    assert ("bf16" in samples) == (steps is not None)
    assert "callback" not in density + samples


def test_a_bfloat16_field_takes_about_as_many_steps():
    def coarse(t, x, cond):
        return swirl(t.astype(jnp.bfloat16), x.astype(jnp.bfloat16), cond)

    x = np.random.default_rng(0).normal(size=(100, 2))
    rough, fine = (Flow(field, 2).solve(x, density=True) for field in (coarse, swirl))
    assert rough.steps.mean() < 1.3 * fine.steps.mean()
    assert np.abs(rough.x - fine.x).mean() < 0.01


def test_a_gradient_solves_forward_once():
    calls = []

    def field(t, x, cond):
        jax.debug.callback(calls.append, t)
        return swirl(t, x, cond)

    flow, x = Flow(field, 2), jnp.ones(2)
    flow.from_source(x)
    jax.effects_barrier()
    plain = len(calls)
    jax.vjp(flow.from_source, x)
    jax.effects_barrier()
    assert len(calls) == 2 * plain


def test_the_gradient_of_a_long_solve_of_many_rows():
    def total(a, x):
        flow = Flow(
            lambda t, x, cond: a * x * (1 + 20 * jnp.cos(60 * np.pi * t)), 1, rtol=1e-6, atol=1e-6
        )
        solution = flow.solve(x)
        return solution.x.sum(), solution.steps

    x = jnp.linspace(0.1, 2, 500)[:, None]
    (by_a, by_x), steps = jax.grad(total, (0, 1), has_aux=True)(0.5, x)
    assert steps.min() > 70  # more than are kept whole
    np.testing.assert_allclose(by_x, np.exp(0.5), rtol=1e-3)
    assert by_a == pytest.approx(np.exp(0.5) * float(x.sum()), rel=1e-3)


def test_an_overflow_is_a_failed_row():
    flow = Flow(linear, 1, cond_shape=(), transform=Asinh(0.0, 1.0))
    with pytest.warns(RuntimeWarning, match="1 of 2 rows"):
        x = flow.from_source(np.ones((2, 1)), cond=[0.0, 6.0])
    np.testing.assert_allclose(x[:, 0], [np.sinh(1), np.nan], rtol=1e-4)


@pytest.mark.parametrize("noise", [0.0, 1.0, 5.0])
def test_the_sde_keeps_the_marginals(key, noise):
    def field(t, x, cond):
        return 2 + (1.25 * t - 1) * (x - 2 * t) / ((1 - t) ** 2 + t**2 / 4)

    flow = Flow(field, 1, path=gx.ConditionalOptimalTransport())
    x = flow.sample_sde(key, 10_000, noise=noise)
    np.testing.assert_allclose([x.mean(), x.std()], [2, 0.5], atol=0.015)
    assert np.allclose(x, flow.sample(key, 10_000), atol=0.01) == (noise == 0)


@pytest.mark.parametrize(
    "options",
    [{}, {"path": gx.BrownianBridge()}, {"path": gx.CosinePath(), "source": gx.Gaussian(1, 3.0)}],
)
def test_the_sde_is_refused_where_there_is_no_score(key, options):
    with pytest.raises(ValueError, match="score follows"):
        Flow(still, 1, **options).sample_sde(key)


def test_bad_settings_are_named(key):
    with pytest.raises(ValueError, match="pass `steps=`"):
        Flow(still, 1, solver=diffrax.Euler())
    with pytest.raises(ValueError, match="same shape"):
        Flow(lambda t, x, cond: x[:1], 2).sample(key)
    with pytest.raises(ValueError, match="cannot change the shape"):
        Flow(still, 2, source=gx.Gaussian(3))


def test_a_failed_row_leaves_the_other_rows_gradient_alone():
    def first_row(a):
        flow = Flow(lambda t, x, cond: a * jnp.sqrt(x), 1)
        return flow.from_source(jnp.array([[1.0], [-1.0]]))[0, 0]

    # x(1) = (1 + a / 2)^2
    assert jax.jit(jax.grad(first_row))(1.0) == pytest.approx(1.5, abs=1e-3)


def test_a_backward_solve_that_runs_out_of_steps_is_an_error():
    def end(a):
        flow = Flow(
            lambda t, x, cond: x + (a - 1) * (1 + 10 * jnp.sin(200 * t)),
            1,
            adjoint=diffrax.BacksolveAdjoint(),
            max_steps=16,
        )
        return flow.from_source(jnp.ones(1))[0]

    with pytest.raises(RuntimeError, match="maximum number of solver steps"):
        jax.grad(end)(1.0)


def test_sde_samples_follow_the_flows_adjoint(key):
    def mean(shift):
        flow = Flow(
            lambda t, x, cond: shift + 0 * x,
            1,
            path=gx.ConditionalOptimalTransport(),
            adjoint=diffrax.ForwardMode(),
        )
        return flow.sample_sde(key, noise=0.0)[0]

    assert jax.jacfwd(mean)(1.0) == pytest.approx(1, abs=1e-4)


def test_sampling_under_a_mesh_with_explicit_axes(key):
    flow = Flow(swirl, 2)
    expected = flow.sample(key, 4)
    with jax.set_mesh(jax.make_mesh((1,), ("rows",), (jax.sharding.AxisType.Explicit,))):
        np.testing.assert_allclose(flow.sample(key, 4), expected, atol=1e-4)


def test_nested_vmaps_over_rows_conditions_and_weights_match_the_closed_form():
    def end(a, x, c):
        return Flow(lambda t, x, cond: a * cond * x, 1, cond_shape=()).from_source(x, cond=c)

    a, x, c = jnp.array([0.5, -1.0]), jnp.arange(1.0, 13).reshape(4, 3, 1), jnp.linspace(0, 2, 50)
    over_all = jax.vmap(jax.vmap(jax.vmap(end, (None, None, 0)), (None, 0, None)), (0, None, None))
    expected = x[:, None] * np.exp(a[:, None] * c)[:, None, :, None, None]
    np.testing.assert_allclose(jax.jit(over_all)(a, x, c), expected, rtol=1e-3)
