import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import gxflow as gx

NORMAL = np.random.default_rng(0).normal(size=(4000, 2))


def train(*data, **options):
    return gx.train(*data, **{"key": jax.random.key(0), "progress": False} | options)


@pytest.fixture(scope="module")
def roll():
    return train(gx.datasets.swiss_roll(jax.random.key(1), 100_000))


def test_the_swiss_roll_with_defaults(roll, key):
    x = gx.datasets.swiss_roll(key, 10_000)
    assert np.mean(gx.datasets.swiss_roll_log_prob(x) - roll.log_prob(x)) < 0.01
    grid = np.stack(np.meshgrid(*[np.linspace(-2.5, 2.5, 126)] * 2), -1)
    assert np.exp(roll.log_prob(grid)).sum() * 0.04**2 == pytest.approx(1, abs=2e-3)


def test_default_tolerances_agree_with_a_tight_float64_solve(roll, key):
    x = np.asarray(gx.datasets.swiss_roll(key, 500))
    with jax.enable_x64():
        tight = np.asarray(roll.with_solver(diffrax.Dopri8(), rtol=1e-10, atol=1e-10).log_prob(x))
    assert tight.dtype == np.float64
    assert np.abs(roll.log_prob(x) - tight).mean() < 1e-3


@pytest.mark.slow
def test_reflow_and_distillation_need_few_steps(roll, key):
    x0 = NORMAL[:2000]
    goal = roll.from_source(x0)

    def error(x):
        return np.median(np.linalg.norm(x - goal, axis=1))

    options = {"key": key, "n": 10_000, "steps": 1000, "progress": False}
    bent = error(roll.with_solver(diffrax.Euler(), steps=1).from_source(x0))
    assert (
        error(gx.reflow(roll, **options).with_solver(diffrax.Euler(), steps=1).from_source(x0))
        < bent / 8
    )
    assert error(gx.distill(roll, **options).from_source(x0, steps=1)) < bent / 8


@pytest.mark.slow
def test_scales_and_constant_columns_come_back(key):
    x = np.c_[NORMAL * [0.01, 100] + [1000, 0], np.full(len(NORMAL), 0.1)]
    flow = train(x, steps=200)
    samples, log_p = flow.sample_and_log_prob(key, 4000)
    z = (np.asarray(samples, float)[:, :2] - [1000, 0]) / [0.01, 100]
    np.testing.assert_allclose([z.mean(0), z.std(0)], [[0, 0], [1, 1]], atol=0.07)
    assert np.all(samples[:, 2] == np.float32(0.1))
    np.testing.assert_allclose(flow.log_prob(samples), log_p, atol=0.05)
    assert flow.log_prob(x).mean() == pytest.approx(
        stats.norm.logpdf(NORMAL).sum(1).mean(), abs=0.02
    )


@pytest.mark.slow
def test_bounds_hold_and_data_on_them_trains(key):
    x = np.c_[stats.norm.cdf(NORMAL[:, 0]), np.abs(NORMAL[:, 1])]
    x[:3] = [[0, 0], [1, 1], [0.5, 0]]
    flow = train(x, bounds=(0, [1, None]), steps=400)
    samples = flow.sample(key, 5000)
    assert samples.min() >= 0
    assert samples[:, 0].max() <= 1
    assert flow.log_prob(x[3:]).mean() == pytest.approx(
        stats.halfnorm.logpdf(x[3:, 1]).mean(), abs=0.03
    )
    assert np.isfinite(flow.log_prob(x[:3])).all()
    assert np.all(flow.log_prob([[1.01, 1], [0.5, -0.01]]) == -np.inf)


@pytest.mark.slow
def test_real_conditions_in_any_units_through_an_embedding(key, tmp_path):
    x, cond = NORMAL[:, :1] + 0.3 * NORMAL[:, 1:], 500 + 40 * NORMAL[:, :1]
    embedding = eqx.nn.MLP(1, 4, 16, 1, key=key)
    gx.save(tmp_path / "m", train(x, cond, embedding=embedding, steps=500))
    flow = gx.load(tmp_path / "m")
    samples = flow.sample(key, (2000, 2), cond=[[460.0], [540.0]])[..., 0]
    np.testing.assert_allclose([samples.mean(0), samples.std(0)], [[-1, 1], [0.3, 0.3]], atol=0.06)
    assert not eqx.tree_equal(flow.field.encoder.embedding, embedding)


@pytest.mark.slow
def test_labels_and_guidance(key):
    labels = np.arange(4000) % 2
    flow = train((NORMAL[:, 0] + 8 * labels).tolist(), labels.tolist(), steps=600)
    assert flow.sample(key, 2000, cond=1).mean() == pytest.approx(8, abs=0.2)
    assert np.mean(flow.sample(key, 2000, cond=1, guidance=0) > 4) == pytest.approx(0.5, abs=0.06)


@pytest.mark.slow
def test_small_data_does_not_overfit():
    x = np.random.default_rng(1).normal(size=(1200, 6))
    flow = train(x[:200], steps=2000)
    assert flow.log_prob(x[200:]).mean() > stats.norm.logpdf(x[200:]).sum(1).mean() - 0.2


@pytest.mark.slow
def test_uint8_images_go_in_and_come_out(key):
    images, labels = gx.datasets.digits()
    net = gx.PatchMixer((8, 8), 32, 1, classes=10, times=2, key=key)
    model = train(images, labels, method=gx.IMM(), net=net, steps=400)
    samples = model.sample(key, (20, 10), cond=np.arange(10))
    assert (samples.dtype, samples.shape) == (np.uint8, (20, 10, 8, 8))
    means = np.stack([images[labels == digit].mean(0) for digit in range(10)])
    nearest = ((np.asarray(samples)[:, :, None] - means) ** 2).sum((-2, -1)).argmin(-1)
    assert np.mean(nearest == np.arange(10)) > 0.8
    assert 3 < model.to_flow().bits_per_dim(images[:4], cond=labels[:4], key=key).mean() < 8
    with pytest.raises(ValueError, match="pass `key=`"):
        model.to_flow().log_prob(images[:4], cond=labels[:4])


@pytest.mark.slow
def test_optimal_transport_between_two_data_sets(key):
    source, target = NORMAL + np.array([-10, 0]), 2 * NORMAL[::-1] + np.array([10, 0])
    flow = train(
        target,
        source=source,
        method=gx.FlowMatching(coupling=gx.OptimalTransport()),
        steps=400,
        batch_size=128,
    )
    np.testing.assert_allclose(flow.from_source([[-10, 1], [-11, 0]]), [[10, 2], [8, 0]], atol=0.3)
    with pytest.raises(NotImplementedError, match="no density"):
        flow.log_prob(target)
    with pytest.raises(ValueError, match="score follows"):
        flow.sample_sde(key)


@pytest.mark.slow
def test_maximum_likelihood_improves_a_rough_flow(key):
    x = gx.datasets.moons(key, 4000, 0.1)
    rough = train(x, net=gx.TimeDependentResNet(2, 16, 16, 1, key=key), steps=100)
    tuned = train(
        x, model=rough, method=gx.MaximumLikelihood(kinetic=0.001), steps=60, batch_size=64
    )
    assert tuned.log_prob(x).mean() > rough.log_prob(x).mean() + 0.05


def test_a_run_keeps_its_defaults_on_other_hardware(tmp_path, monkeypatch):
    x = np.tile(NORMAL, (6, 1))
    first = train(x, steps=20, checkpoint_dir=tmp_path)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert eqx.tree_equal(train(x, steps=20, checkpoint_dir=tmp_path), first)
    with pytest.raises(gx.CheckpointMismatchError, match="Pass at least steps="):
        train(x, steps=1, checkpoint_dir=tmp_path)


@pytest.mark.slow
def test_a_finished_run_can_be_extended(tmp_path, key):
    x, seen = gx.datasets.moons(key, 5000, 0.1), []
    short = train(x, steps=50, checkpoint_dir=tmp_path)
    watch = gx.Callback(lambda result: seen.append(result.step), 50)
    longer = train(x, steps=200, checkpoint_dir=tmp_path, callbacks=[watch])
    assert seen == [100, 150, 200]
    assert longer.log_prob(x).mean() > short.log_prob(x).mean() + 0.05


def test_a_plain_function_is_a_method_and_a_memory_map_is_data(tmp_path):
    def objective(flow, batch, key):
        return jnp.mean((jax.vmap(flow.field, (None, 0, None))(0.5, batch["x"], None) - 1) ** 2)

    np.save(tmp_path / "x.npy", (10 * NORMAL).astype(int))
    flow = train(np.load(tmp_path / "x.npy", mmap_mode="r"), method=objective, steps=3)
    assert flow.shape == (2,)
    assert flow.path is None


BAD = NORMAL[:50].copy()
BAD[7, 1] = np.inf


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([BAD], {}, "inf at row 7, column 1"),
        ([NORMAL[:50], BAD], {}, "`cond` holds inf"),
        ([np.zeros((0, 2))], {}, "empty"),
        ([[[1, 2], [3]]], {}, "equal length"),
        ([NORMAL, np.zeros(5)], {}, "5 rows but `x` has 4000"),
        ([NORMAL, np.arange(4000) % 7 * 10], {}, r"cond.astype\(float\)"),
        ([NORMAL, np.arange(4000)], {}, "under 5 rows"),
        ([NORMAL], {"bounds": (0, 1)}, "Column 0 runs from"),
        ([NORMAL], {"bounds": ([0, 0, 0], None)}, r"must be \(low, high\)"),
        ([NORMAL], {"source": np.ones((9, 3))}, "cannot change the shape"),
        ([NORMAL], {"method": gx.IMM}, "must be an object"),
        ([NORMAL], {"given": ["a"]}, "does not apply to arrays"),
        ([np.ones((9, 3, 16, 16), np.uint8)], {}, "move them last"),
    ],
)
def test_bad_input_is_refused_before_training(data, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        train(*data, **options)


def plain_matching(flow, batch, key):
    noise_key, time_key = jax.random.split(key)
    x1 = batch["x"]
    x0, t = flow.source.sample(noise_key, len(x1)), jax.random.uniform(time_key, (len(x1), 1))
    velocity = jax.vmap(flow.field, (0, 0, None))(t[:, 0], t * x1 + (1 - t) * x0, None)
    return jnp.mean((velocity - (x1 - x0)) ** 2)


@pytest.mark.parametrize("source", [None, gx.Gaussian(1, 900.0, 30.0)])
@pytest.mark.slow
def test_a_loss_written_for_a_flow_built_by_hand_works_in_any_units(source, key):
    x = 1000 + 50 * np.sign(NORMAL[:, :1]) + 10 * NORMAL[:, 1:]
    flow = train(x, method=plain_matching, source=source, steps=400)
    truth = np.log(stats.norm.pdf(x[:500], [950, 1050], 10).mean(1))
    assert np.mean(truth - flow.log_prob(x[:500])) == pytest.approx(0, abs=0.05)


def test_fine_tuning_refuses_rows_outside_the_models_bounds(key):
    flow = gx.ContinuousNormalizingFlow(
        gx.TimeDependentResNet(2, key=key), 2, transform=gx.Bounded(0.0, 1.0)
    )
    with pytest.raises(ValueError, match=r"1\.5 in column 1.*outside the model's bounds"):
        train(np.array([[0.5, 0.5], [0.2, 1.5]]), model=flow)
