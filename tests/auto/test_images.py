import io
import tarfile

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gxflow as gx
from gxflow.auto import budget
from gxflow.auto.draws import draws_of

KEY, RNG = jax.random.key(0), np.random.default_rng(0)


def test_a_stream_of_flipped_images_is_super_resolved_and_guided():
    def batches():
        while True:
            small = RNG.normal(size=(32, 2, 2)).astype("f4") + np.float32([2, 0])
            yield small.repeat(2, 1).repeat(2, 2) + 0.1 * RNG.normal(size=(32, 4, 4)), small

    spaces = {"space": gx.Image(), "cond_space": gx.Image()}
    net = gx.Transformer((4, 4), 16, 1, patch=2, cond_shape=(2, 2), cond_space=gx.Image(), key=KEY)
    flow = gx.train(
        batches(),
        key=KEY,
        net=net,
        flip=True,
        label_dropout=0.4,
        steps=400,
        progress=False,
        **spaces,
    )
    flow, small = flow.with_solver(steps=6), np.array([[0.0, 2], [-1, 1]])
    told, untold = (flow.sample(KEY, 500, cond=small, guidance=w).mean(0) for w in (1, 0))
    np.testing.assert_allclose(told[::2, ::2], small, atol=0.25)
    np.testing.assert_allclose(untold, 1, atol=0.4)


def test_a_stream_whose_shapes_change_is_named():
    with pytest.raises(ValueError, match=r"Batch 1 of the stream .*\[4\].* the first had .*\[3\]"):
        draws_of(iter([np.ones((2, 3)), np.ones((2, 4))]), None, None, KEY)
    with pytest.raises(ValueError, match="has 3 parts"):
        draws_of(iter([(np.ones((2, 3)),) * 3]), None, None, KEY)


@pytest.mark.parametrize("method", [gx.MeanFlow(guidance=2.0), gx.IMM(guidance=2.0)])
@pytest.mark.slow
def test_guidance_is_trained_in(method):
    labels = np.arange(8000) % 2
    x = RNG.normal(labels - 0.5)[:, None]
    model = gx.train(
        x, labels, key=KEY, method=method, label_dropout=0.4, steps=1000, progress=False
    )
    # Twice the conditional field less the nearly normal unconditional one, by quadrature.
    mean, t = 0.0, np.arange(0.0005, 1, 0.001)
    for own, shared, s in zip(
        *((v * t - 1 + t) / (v * t**2 + (1 - t) ** 2) for v in (1, 1.25)), t, strict=True
    ):
        mean += 0.001 * (2 * (0.5 + own * (mean - 0.5 * s)) - shared * mean)
    assert model.sample(KEY, 4000, cond=1).mean() == pytest.approx(mean, abs=0.08)


def test_both_of_imms_passes_share_their_dropout():
    def noisy(t, x, cond, t_to, *, key):
        return jax.random.normal(key, x.shape)

    model = gx.FlowMap(noisy, 1000, parameterization=gx.EulerParameterization())
    method = gx.IMM(group_size=1, pool=False, matching=gx.SmoothMatching(gx.EnergyKernel()))
    # With one mask the two landings differ by a hundredth of the noise, and else by all of it.
    assert method(model, {"x": jnp.zeros((64, 1000))}, KEY)[0] == pytest.approx(
        2 * 2**0.5, rel=0.05
    )


def test_a_time_budget_sets_the_steps(monkeypatch):
    ticks = iter(np.arange(0, 1000, 0.5))
    monkeypatch.setattr(budget, "time", type("Clock", (), {"monotonic": lambda: next(ticks)}))
    run = gx.Trainer(), jnp.ones(()), lambda w, batch, key: w**2, None, optax.sgd(0.1)
    steps = budget.affordable_steps(*run, deadline=13.0)
    assert steps == 0.9 * (13 - 2 - 1) / (0.5 / 4)


def test_cifar10_is_read_from_its_archive(tmp_path):
    rows = RNG.integers(10, size=(3, 3073), dtype=np.uint8)
    with tarfile.open(tmp_path / "cifar.tar.gz", "w:gz") as archive:
        info = tarfile.TarInfo("cifar-10-batches-bin/data_batch_1.bin")
        info.size = rows.size
        archive.addfile(info, io.BytesIO(rows.tobytes()))
    images, labels = gx.datasets.cifar10(tmp_path / "cifar.tar.gz")
    assert (images[2, 1, 3, 2], labels[2]) == (rows[2, 1 + 2048 + 32 + 3], rows[2, 0])
    with pytest.raises(ValueError, match="binary version"):
        gx.datasets.cifar10(tmp_path / "cifar.tar.gz", "test")
