import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gxflow as gx
from gxflow.nn.embeddings import fourier_features


def test_half_precision_nets_keep_times_and_weights_in_float32(key):
    net = gx.TimeDependentResNet(2, compute_dtype=jnp.bfloat16, key=key)
    early, late = (fourier_features(t, 4).astype(jnp.bfloat16) for t in (0.9985, 0.999))
    assert not np.array_equal(early, late)
    assert not np.array_equal(net.context(0.9985, None), net.context(0.999, None))
    assert {leaf.dtype for leaf in [*jax.tree.leaves(net), net(0.5, jnp.ones(2))]} == {
        np.dtype("float32")
    }


@pytest.mark.parametrize("shape", [(8, 8), (28, 28), (12, 20, 3), (32, 32, 3)])
def test_patches_go_back_where_they_came_from(key, shape):
    net = gx.PatchMixer(shape, 8, 1, key=key)
    net = jax.tree.map_with_path(lambda p, a: a + (jax.tree_util.keystr(p) == ".gain.bias"), net)
    x = jax.random.normal(key, shape)
    np.testing.assert_allclose(net(0.5, x), x)


def test_initial_weights_are_the_same_under_jit(key):
    plain, traced = (
        wrap(lambda k: gx.TimeDependentResNet(3, key=k))(key) for wrap in (lambda f: f, jax.jit)
    )
    np.testing.assert_allclose(plain.first.weight, traced.first.weight, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape": (3, 32, 32)}, "move them last"),
        ({"shape": (31, 31)}, "Pad or crop"),
        ({"shape": (28, 28), "patch": 5}, "patches of 5"),
    ],
)
def test_images_that_the_net_cannot_take(key, options, message):
    with pytest.raises(ValueError, match=message):
        gx.PatchMixer(**options, key=key)
