import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gxflow as gx
from gxflow.nn.embeddings import fourier_features
from gxflow.nn.unet import Convolution


def test_half_precision_nets_keep_times_and_weights_in_float32(key):
    net = gx.TimeDependentResNet(2, compute_dtype=jnp.bfloat16, key=key)
    early, late = (fourier_features(t, 4).astype(jnp.bfloat16) for t in (0.9985, 0.999))
    assert not np.array_equal(early, late)
    assert not np.array_equal(net.context(0.9985, None), net.context(0.999, None))
    assert {leaf.dtype for leaf in [*jax.tree.leaves(net), net(0.5, jnp.ones(2))]} == {
        np.dtype("float32")
    }


@pytest.mark.parametrize("shape", [(8, 8), (28, 28), (13, 21, 3), (32, 32, 3)])
def test_patches_go_back_where_they_came_from(key, shape):
    net = gx.ShiftMixer(shape, 2, 1, key=key)
    net = jax.tree.map_with_path(lambda p, a: a + (jax.tree_util.keystr(p) == ".gain.bias"), net)
    x = jax.random.normal(key, shape)
    np.testing.assert_allclose(net(0.5, x), x)


def test_initial_weights_are_the_same_under_jit(key):
    plain, traced = (
        wrap(lambda k: gx.TimeDependentResNet(3, key=k))(key) for wrap in (lambda f: f, jax.jit)
    )
    np.testing.assert_allclose(plain.first.weight, traced.first.weight, atol=1e-6)


def test_channels_first_images_are_named(key):
    with pytest.raises(ValueError, match="move them last"):
        gx.PatchMixer((3, 32, 32), key=key)


def count(make):
    return sum(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(make, jax.random.key(0))))


def test_presets_have_their_published_sizes():
    assert count(lambda key: gx.UNet((32, 32, 3), key=key)) == pytest.approx(55.7e6, rel=2e-3)
    for size, millions in (("S", 33), ("B", 130), ("XL", 675)):
        found = count(lambda key, s=size: gx.Transformer.dit(s, (32, 32, 4), classes=1000, key=key))
        assert found == pytest.approx(1e6 * millions, rel=5e-3)


def shaken(net):
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda a: a + rng.normal(0, 0.1, a.shape).astype(a.dtype), net)


def small_unet(**options):
    return gx.UNet((5, 7), 4, 1, multipliers=(1, 1), attention=0, **options)


def small_dit(**options):
    return gx.Transformer((5, 7), 8, 1, patch=2, **options)


@pytest.mark.parametrize("make", [small_unet, small_dit])
def test_padded_tokens_dropout_and_remat_under_a_jvp(make, key):
    options = {"cond_shape": (3, 2), "cond_space": gx.Set(), "times": 2, "dropout": 0.5, "key": key}
    plain, again = (shaken(make(**options, remat=remat)) for remat in (False, True))
    x, tokens = jnp.ones((5, 7)), np.array([[1, 2], [3, 4], [np.nan, np.nan]], "f4")

    @jax.jit
    def results(net):
        def output(t, cond, key=None):
            return net(t, x, cond, 1.0, key=key)

        outputs = jax.vmap(output)(
            np.float32([0.5, 0.5, 0.5, 0.501]), np.stack([tokens, tokens[::-1], 2 * tokens, tokens])
        )
        return (
            *outputs,
            output(0.5, tokens, key),
            jax.jvp(lambda t: output(t, tokens), (0.5005,), (1.0,))[1],
        )

    first, reordered, other, later, dropped, slope = results(again)
    np.testing.assert_allclose(
        first, jax.jit(lambda net: net(0.5, x, tokens, 1.0))(plain), atol=1e-5
    )
    np.testing.assert_allclose(first, reordered, atol=1e-5)
    np.testing.assert_allclose((later - first) / 0.001, slope, atol=0.01)
    assert min(np.abs(first - other).max(), np.abs(first - dropped).max()) > 1e-4
    with pytest.raises(ValueError, match=r"condition of shape \(3, 2\), not \(2, 2\)"):
        plain(0.5, x, tokens[:2], 1.0)


def test_a_shift_block_reads_the_four_neighbouring_patches_alone(key):
    block = gx.ShiftMixer((6, 8), 16, 1, patch=2, key=key).blocks[0]
    slopes = jax.jit(jax.grad(lambda h: block.hidden(h, (3, 4))[5].sum()))(jnp.ones((12, 16)))
    assert np.flatnonzero(np.abs(slopes).sum(1)).tolist() == [1, 4, 5, 6, 9]


def test_a_convolution_is_the_same_on_a_cpu_and_a_gpu(key, as_if_on_a_gpu):
    layer, x = Convolution(3, 4, key=key), jax.random.normal(key, (5, 6, 3))
    with jax.default_matmul_precision("highest"):
        plain = layer(x)
        with as_if_on_a_gpu():
            np.testing.assert_allclose(layer(x), plain, atol=1e-5)
