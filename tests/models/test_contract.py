"""What every model promises, with every net."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gxflow as gx

NETS = {
    "resnet": lambda **options: gx.TimeDependentResNet((2,), 8, 8, 1, cond_shape=(3,), **options),
    "mixer": lambda **options: gx.ShiftMixer((2, 4), 4, 1, patch=2, classes=3, **options),
}
MODELS = {"flow": (gx.ContinuousNormalizingFlow, 1), "map": (gx.FlowMap, 2)}


@pytest.fixture(params=[(model, net) for model in MODELS for net in NETS], ids="-".join)
def case(request, key):
    (kind, times), make = MODELS[request.param[0]], NETS[request.param[1]]
    rng = np.random.default_rng(0)
    net = jax.tree.map(
        lambda a: a + rng.normal(0, 0.1, a.shape).astype(a.dtype), make(times=times, key=key)
    )
    cond = np.arange(3) if net.classes else rng.normal(size=(3, 3))
    return kind(net, net.shape, transform=gx.Standardize(1.0, 2.0)), cond


def test_jit_and_vmap_agree_with_plain_calls(case, key):
    model, cond = case
    if isinstance(model, gx.ContinuousNormalizingFlow):
        model = model.with_solver(rtol=1e-6, atol=1e-6)  # rounding can tip a step's acceptance
    x0 = model.source.sample(key, 3)
    plain = model.from_source(x0, cond=cond)
    traced = jax.jit(jax.vmap(lambda m, x, c: m.from_source(x, cond=c), (None, 0, 0)))(
        model, x0, cond
    )
    np.testing.assert_allclose(traced, plain, atol=2e-4)


def test_gradients_match_differences_in_float64(case, key, x64):
    model, cond = case
    model = jax.tree.map(lambda a: a.astype(jnp.float64), model)
    if isinstance(model, gx.ContinuousNormalizingFlow):
        model = model.with_solver(rtol=1e-9, atol=1e-9)
    weights, rest = eqx.partition(model, gx.trainable(model))

    @jax.jit
    def total(step):
        moved = eqx.combine(jax.tree.map(lambda a: a * (1 + step), weights), rest)
        return moved.sample(key, cond=cond).sum()

    assert model.sample(key, 600, cond=cond[0]).dtype == jnp.float64
    assert jax.grad(total)(0.0) == pytest.approx(float(total(1e-4) - total(-1e-4)) / 2e-4, rel=1e-3)


def test_saving_and_new_arguments_compile_nothing(case, key, tmp_path, compilations):
    model, cond = case
    expected = model.sample(key, 300, cond=cond[0])
    keys = [jax.random.key(seed) for seed in range(10)]
    gx.save(tmp_path / "model.safetensors", model)
    before = len(compilations)
    loaded = gx.load(tmp_path / "model.safetensors")
    for index, other in enumerate(keys):
        loaded.sample(other, 100 + 371 * index, cond=cond[index % 3])
    found = loaded.sample(key, 300, cond=cond[0])
    assert len(compilations) == before
    np.testing.assert_array_equal(found, expected)
