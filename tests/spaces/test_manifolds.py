"""Geometry against closed forms and SciPy, and flows on manifolds against known densities."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats
from scipy.spatial.transform import Rotation

import gxflow as gx

MIXED = gx.Product(
    {"a": gx.Real(), "b": gx.Circle(360), "c": gx.Sphere()}, {"a": (2,), "b": (), "c": (3,)}
)
SPACES = {
    "torus": (gx.Circle(), (3,)),
    "circle of vectors": (gx.Sphere(), (2,)),
    "two spheres": (gx.Sphere(), (2, 5)),
    "rotations": (gx.Rotations(), (3, 3)),
    "product": (MIXED, (6,)),
}


def train(*data, **options):
    return gx.train(*data, **{"key": jax.random.key(0), "progress": False} | options)


@pytest.mark.parametrize(("space", "shape"), SPACES.values(), ids=SPACES)
def test_exp_undoes_log_and_projections_agree(key, space, shape):
    m = space.manifold

    @jax.jit
    def gaps():
        x, y = m.sample_noise(key, (2, 200, *shape))
        v, w = m.log(x, y), jax.random.normal(key, x.shape)
        slope = jax.jvp(m.project, (x,), (w,))[1]
        return (
            m.embed(m.exp(x, v)) - m.embed(y),
            m.tangent(x, v) - v,
            m.project(x) - x,
            slope - m.tangent(x, w),
        )

    for gap in gaps():
        np.testing.assert_allclose(gap, 0, atol=1e-4)


def test_rotations_match_scipy():
    a, b = Rotation.random(100, random_state=0), Rotation.random(100, random_state=1)
    x, y, space = a.as_matrix(), b.as_matrix(), gx.Rotations()
    turn = a.inv() * b
    halfway = (a * Rotation.from_rotvec(turn.as_rotvec() / 2)).as_matrix()
    np.testing.assert_allclose(
        jax.jit(lambda: space.exp(x, space.log(x, y) / 2))(), halfway, atol=1e-5
    )
    np.testing.assert_allclose(space.squared_distance(x, y), turn.magnitude() ** 2, atol=2e-3)


@pytest.mark.parametrize(
    ("space", "x0", "x1"),
    [
        (gx.Circle(), [0.0], [np.pi]),
        (gx.Sphere(), [0.0, 0, 1], [0.0, 0, -1]),
        (gx.Rotations(), np.eye(3), np.diag([1.0, -1, -1])),
    ],
)
def test_antipodal_and_equal_pairs_give_a_finite_loss_and_gradient(key, space, x0, x1):
    x0, x1 = jnp.array([x0, x0]), jnp.array([x1, x0])
    net = gx.TimeDependentResNet(x0.shape[1:], 4, 4, 1, key=key)
    flow = gx.ContinuousNormalizingFlow(net, net.shape, space=space)
    objective = gx.FlowMatching(coupling=gx.Paired())
    found = jax.jit(jax.value_and_grad(lambda f: objective(f, {"x": x1, "x0": x0}, key)[0]))(flow)
    assert all(np.isfinite(a).all() for a in jax.tree.leaves(found))
    np.testing.assert_allclose(space.squared_distance(x0, x1).ravel(), [np.pi**2, 0], atol=1e-4)


@pytest.mark.parametrize("divergence", [gx.ExactDivergence(), gx.Hutchinson(400)])
def test_a_pull_towards_the_pole_has_its_closed_form_density(key, divergence):
    # The height is tanh(artanh(z0) + t), and z0 is uniform.
    pole = jnp.array([0.0, 0, 1])
    flow = gx.ContinuousNormalizingFlow(
        lambda t, x, cond: pole, 3, space=gx.Sphere(), divergence=divergence
    )
    xs, log_ps = flow.trajectory(flow.source.sample(key, 50), [0.5, 1], key=key)
    t, height = np.array([0.5, 1]), np.asarray(xs[..., 2])
    expected = -2 * np.log(np.cosh(t) - height * np.sinh(t)) - np.log(4 * np.pi)
    error = 0.1 if divergence.estimates else 1e-3
    np.testing.assert_allclose(np.linalg.norm(xs, axis=-1), 1, atol=1e-6)
    np.testing.assert_allclose(log_ps, expected, atol=error)
    np.testing.assert_allclose(flow.log_prob(xs[:, 1], key=key), expected[:, 1], atol=error)


def test_a_manifold_of_ones_own_in_a_curved_chart():
    class HalfLine(gx.Manifold):
        """Positive numbers with the metric dx^2 / x^2, so that log x is flat."""

        ndim = 0

        def exp(self, x, v):
            return x * jnp.exp(v / x)

        def log(self, x, y):
            return x * jnp.log(y / x)

        def project(self, x):
            return jnp.abs(x)

        def tangent(self, x, v):
            return v

        def sample_noise(self, key, shape):
            return jnp.exp(jax.random.normal(key, shape))

        def noise_log_prob(self, x):
            return jax.scipy.stats.norm.logpdf(jnp.log(x))

        def log_volume(self, x):
            return -jnp.log(x)

    flow = gx.ContinuousNormalizingFlow(lambda t, x, cond: x, (), space=HalfLine())
    x = np.array([0.5, 3, 9])
    np.testing.assert_allclose(flow.log_prob(x), stats.norm.logpdf(np.log(x), 1), atol=1e-3)


@pytest.mark.slow
def test_degrees_across_the_seam_under_labels_and_guidance(key, tmp_path):
    labels = np.arange(6000) % 2
    degrees = np.degrees(np.random.default_rng(0).vonmises(np.pi * labels, 8)) % 360
    gx.save(tmp_path / "m", train(degrees, labels, space=gx.Circle(360), steps=600))
    flow, grid = gx.load(tmp_path / "m"), np.arange(360.0)
    log_p, truth = (
        flow.log_prob(grid, cond=0),
        stats.vonmises.pdf(np.radians(grid), 8) * np.pi / 180,
    )
    assert np.exp(log_p).sum() == pytest.approx(1, abs=0.005)
    assert truth @ (np.log(truth) - log_p) < 0.02
    np.testing.assert_allclose(flow.log_prob(grid - 720, cond=0), log_p, atol=0.01)
    samples = flow.sample(key, 2000, cond=0, guidance=0)
    assert 0 <= samples.min() <= samples.max() < 360
    assert np.mean(np.abs(samples - 180) < 90) == pytest.approx(0.5, abs=0.08)


@pytest.mark.slow
def test_rotations_are_learnt_with_respect_to_their_volume(key):
    quaternions = stats.vonmises_fisher([0, 1, 0, 0], 20)  # around a half turn
    q = quaternions.rvs(6300, random_state=0)
    x = Rotation.from_quat(q).as_matrix()
    flow = train(
        x[300:], space=gx.Rotations(), steps=800, net=gx.TimeDependentResNet((3, 3), key=key)
    )
    truth = np.log((quaternions.pdf(q[:300]) + quaternions.pdf(-q[:300])) / 8)
    assert np.mean(truth - flow.log_prob(x[:300])) == pytest.approx(0.02, abs=0.06)
    samples = np.asarray(flow.sample(key, 300))
    np.testing.assert_allclose(samples @ samples.swapaxes(1, 2) - np.eye(3), 0, atol=1e-5)


@pytest.mark.parametrize("method", [gx.IMM(), gx.MeanFlow()])
@pytest.mark.slow
def test_flow_maps_on_a_sphere(key, method):
    x = stats.vonmises_fisher([0, 0, 1], 10).rvs(5000, random_state=0)
    model = train(x, space=gx.Sphere(), method=method, steps=800)
    for sampler in gx.Pushforward(), gx.Restart():
        samples = model.sample(key, 2000, sampler=sampler)
        np.testing.assert_allclose(np.linalg.norm(samples, axis=1), 1, atol=1e-5)
        np.testing.assert_allclose(samples.mean(0), [0, 0, 0.9], atol=0.04)


@pytest.mark.parametrize("coupling", [gx.OptimalTransport(), gx.Sinkhorn(0.01)])
def test_couplings_pair_across_the_seam(key, coupling):
    paired = coupling.on(gx.Circle())(key, np.array([3.1, -1.0]), np.array([-3.1, 0.0]))
    np.testing.assert_allclose(paired, [3.1, -1])


@pytest.mark.slow
def test_a_dict_with_bounds_and_an_angle_given_a_dict(key, tmp_path):
    rng = np.random.default_rng(0)
    shift, hour = rng.normal(size=6500), rng.uniform(0, 24, 6500)
    x = {"mass": rng.lognormal(shift, 0.5), "phase": rng.vonmises(hour * np.pi / 12, 4)}
    cond = {"shift": shift, "hour": hour}
    spaces = {
        "space": {"mass": gx.Real(low=0), "phase": gx.Circle()},
        "cond_space": {"hour": gx.Circle(24)},
    }
    gx.save(tmp_path / "m", train(x, cond, steps=800, **spaces))
    flow = gx.load(tmp_path / "m")
    seen = {"shift": 0.0, "hour": 23.9}
    samples, log_p = jax.jit(lambda: flow.sample_and_log_prob(key, 1000, cond=seen))()
    assert samples["mass"].min() > 0
    np.testing.assert_allclose(flow.log_prob(samples, cond=seen), log_p, atol=0.01)
    truth = stats.lognorm.logpdf(samples["mass"], 0.5) + stats.vonmises.logpdf(
        samples["phase"], 4, 23.9 * np.pi / 12
    )
    assert np.mean(log_p - truth) == pytest.approx(0, abs=0.06)
    exported = gx.export_log_prob(flow).call(
        samples, {k: np.full(1000, v, "f4") for k, v in seen.items()}
    )
    np.testing.assert_allclose(exported, log_p, atol=0.01)
    with pytest.raises(ValueError, match="lacks the entry 'phase'"):
        flow.log_prob({"mass": 1.0}, cond=seen)
    with pytest.raises(ValueError, match="extra entry 'day'"):
        flow.sample(key, cond=seen | {"day": 3})


@pytest.mark.parametrize("space", [gx.Real(), gx.Sphere()])
@pytest.mark.slow
def test_fine_detail_is_resolved_and_normalised(key, space):
    rng = np.random.default_rng(0)
    size, spread = 2 + isinstance(space, gx.Sphere), 0.004
    centres = np.asarray(space.manifold.project(rng.normal(size=(120, size))))
    x = np.asarray(
        space.manifold.project(
            centres[rng.integers(120, size=2600)] + spread * rng.normal(size=(2600, size))
        )
    )
    flow = train(x[100:], space=space, steps=300)

    def truth(x):
        squares = np.sum((np.asarray(x)[:, None] - centres) ** 2, -1)
        return special.logsumexp(-squares / (2 * spread**2), 1) - np.log(
            120 * 2 * np.pi * spread**2
        )

    assert np.mean(truth(x[:100]) - flow.log_prob(x[:100])) == pytest.approx(0.25, abs=0.3)
    assert np.median(truth(flow.sample(key, 100))) > np.median(truth(x[:100])) - 1
    assert train(x, model=flow, steps=1).field.detail is None


X = np.random.default_rng(0).normal(size=(20, 3))


@pytest.mark.parametrize(
    ("x", "space", "message"),
    [
        (X, gx.Sphere(), "Row 0 of `x` has length.*np.linalg.norm"),
        ({"axis": X}, {"axis": gx.Sphere()}, r"x\['axis'\]` has length"),
        (X[:, 0], gx.Sphere(), "one point in each row"),
        (X, gx.Rotations(), "has 2 axes"),
        (np.tile(np.diag([1.0, 1, -1]), (9, 1, 1)), gx.Rotations(), "is a reflection"),
        (np.tile(2 * np.eye(3), (9, 1, 1)), gx.Rotations(), "is not orthogonal"),
        ({"wind": 90 * X}, {"wind": gx.Circle()}, r"x\['wind'\]` reaches.*period=360"),
        (X, gx.Image(), r"needs \(n, height, width\)"),
        (X, gx.Sphere, "takes objects"),
        (X, {"a": gx.Circle()}, "must be a dict of arrays"),
        ({"a": X}, {"b": gx.Circle()}, "names 'b'"),
        ({"a": X, "b": X[:5]}, None, "'a': 20, 'b': 5"),
        ({"a": X}, {"a": gx.Real(low=0)}, "Column 0 of 'a' runs from"),
    ],
)
def test_data_that_does_not_fit_its_space_is_named(x, space, message):
    with pytest.raises((ValueError, TypeError), match=message):
        train(x, space=space)
