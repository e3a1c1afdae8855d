import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gxflow as gx


def minimum_of(loss):
    return (
        gx.Trainer(progress=False)
        .train(
            jnp.zeros(()),
            lambda w, _, __: loss(w),
            None,
            optax.sgd(0.5),
            steps=2,
            key=jax.random.key(0),
        )
        .model
    )


def test_another_seed_and_other_data_compile_nothing(compilations):
    def train(seed):
        x = np.random.default_rng(seed).normal(size=(4000, 2))
        return gx.train(x, key=jax.random.key(seed), steps=20, progress=False).field.net.last.weight

    first = train(0)
    compilations.clear()
    assert not np.array_equal(train(1), first)
    np.testing.assert_array_equal(train(0), first)
    assert not compilations


@pytest.mark.parametrize(
    "read",
    [
        lambda value: value,
        lambda value: jnp.asarray(np.full(5000, value)).mean(),
        lambda value: jax.pure_callback(lambda: np.float32(value), jax.ShapeDtypeStruct((), "f4")),
    ],
    ids=["number", "array", "callback"],
)
def test_an_objective_sees_what_has_changed_since_the_last_run(read):
    target = 1.0

    def loss(w):
        return (w - read(target)) ** 2

    assert minimum_of(loss) == pytest.approx(1)
    target = 2.0
    assert minimum_of(loss) == pytest.approx(2)


def test_disabling_jit_runs_each_step_in_python():
    calls = []
    with jax.disable_jit():
        assert minimum_of(lambda w: calls.append(w) or (w - 1) ** 2) == 1
    assert len(calls) >= 2
