"""A GPU's defaults and code paths, on whatever hardware is present."""

import re
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gxflow as gx
from gxflow._core import batching


@pytest.mark.slow
def test_the_swiss_roll_from_training_to_densities(key, as_if_on_a_gpu):
    x = gx.datasets.swiss_roll(key, 21_000)
    with as_if_on_a_gpu():
        flow = gx.train(x[1000:], key=key, steps=300, batch_size=512, progress=False)
        samples, log_p = flow.sample(key, 1000), flow.log_prob(x[:1000])
    assert np.mean(gx.datasets.swiss_roll_log_prob(x[:1000]) - log_p) < 0.1
    np.testing.assert_allclose(samples, flow.sample(key, 1000), atol=5e-3)


@pytest.mark.slow
def test_images_from_training_to_densities(key, as_if_on_a_gpu):
    images, labels = gx.datasets.digits()
    net = gx.PatchMixer((8, 8), 32, 1, classes=10, times=2, compute_dtype=jnp.bfloat16, key=key)
    with as_if_on_a_gpu():
        model = gx.train(
            images,
            labels,
            key=key,
            net=net,
            method=gx.IMM(),
            steps=300,
            batch_size=32,
            progress=False,
        )
        samples = model.to_flow().sample(key, cond=labels[:50])
        bits = model.to_flow().bits_per_dim(images[:2], cond=labels[:2], key=key)
    assert np.abs(samples.mean(0) - images.mean(0)).mean() < 20
    assert np.all((bits > 3) & (bits < 9))


@pytest.mark.parametrize(("rows", "expected"), [(20_000, 32_768), (0, 1024), (600_000, 262_144)])
def test_rows_are_padded_little_and_stay_on_the_device(as_if_on_a_gpu, rows, expected):
    x = jnp.ones((rows, 2))
    with as_if_on_a_gpu(), mock.patch.object(batching, "_run", wraps=batching._run) as run:
        log_p = gx.Gaussian(2).log_prob(x)
    chunk = run.call_args.args[1][0]
    assert isinstance(chunk, jax.Array)
    assert len(chunk) == expected
    np.testing.assert_allclose(log_p, np.full(rows, -1 - np.log(2 * np.pi)), rtol=1e-6)


def test_a_wide_net_gets_fewer_rows_at_a_time(as_if_on_a_gpu):
    def wide(t, x, cond):
        return jnp.tanh(jnp.outer(jnp.arange(2.0**20), x)).mean(0)

    flow = gx.ContinuousNormalizingFlow(wide, 2)
    with as_if_on_a_gpu():
        program = str(jax.make_jaxpr(flow.from_source)(jnp.ones((10_000, 2))))
    assert set(re.findall(r"f32\[(\d+),1048576,2\]", program)) == {"32"}


def test_an_export_takes_its_lanes_from_its_platforms():
    flow = gx.ContinuousNormalizingFlow(lambda t, x, cond: -x, 2)
    both, cpu = (gx.export_log_prob(flow, platforms=names) for names in (["cpu", "cuda"], ["cpu"]))
    assert "32768x3xf32" in both.mlir_module()
    assert "32768x3xf32" not in cpu.mlir_module()
    np.testing.assert_allclose(both.call(np.zeros((3, 2), "f4")), 2 - np.log(2 * np.pi), atol=1e-3)


def test_a_teacher_is_no_constant_of_the_program(key):
    net = gx.TimeDependentResNet(2, 512, 512, 1, key=key)
    teacher = gx.ContinuousNormalizingFlow(net, 2, path=gx.ConditionalOptimalTransport())
    sizes = []

    def as_text(lowered, original=jax.stages.Lowered.as_text):
        sizes.append(len(original(lowered)))
        return original(lowered)

    with mock.patch.object(jax.stages.Lowered, "as_text", as_text):
        gx.train(
            gx.datasets.moons(key, 4000),
            key=key,
            method=gx.Distillation(teacher),
            steps=1,
            progress=False,
        )
    assert (
        0 < max(sizes) < sum(a.nbytes for a in jax.tree.leaves(eqx.filter(net, eqx.is_array))) / 2
    )
