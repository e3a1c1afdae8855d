"""The ResNet's shortcut to its divergence, against the trace of the whole Jacobian."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gxflow as gx
from gxflow.models.fields import FunctionField
from gxflow.models.mixture import MixtureField

RNG = np.random.default_rng(0)


def random_net(*arguments, kind=gx.TimeDependentResNet, **options):
    net = kind(*arguments, key=jax.random.key(0), **options)
    return jax.tree.map(lambda a: a + RNG.normal(0, 0.1, a.shape).astype(a.dtype), net)


def assert_exact(field, shape, cond=None):
    @jax.jit
    def both(t, x):
        whole = field if isinstance(field, gx.NetField) else FunctionField(field, gx.Euclidean())
        jacobian = jax.jacrev(lambda x: field(t, x, cond))(x).reshape(x.size, x.size)
        found = whole.velocity_and_divergence(t, x, whole.encode(cond))
        return found, (field(t, x, cond), jnp.trace(jacobian))

    for found, expected in zip(*both(0.7, RNG.normal(size=shape)), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("shape", "width", "blocks"), [((), 4, 1), ((3,), 8, 3), ((3, 4), 5, 2), ((70,), 67, 2)]
)
def test_samples_narrower_and_wider_than_the_stream(shape, width, blocks):
    assert_exact(random_net(shape, width, 6, blocks), shape)


@pytest.mark.parametrize("width", [3, 8])
@pytest.mark.parametrize("has_base", [False, True])
def test_a_whole_field_with_masks_conditions_and_two_times(width, has_base):
    active = np.arange(5) != 1
    factors = RNG.normal(size=(3, 5, 5)) * active[:, None]
    spectra = np.linalg.eigh(factors @ factors.swapaxes(1, 2) + np.diag(~active))
    means, slopes = (RNG.normal(size=(n, 5)) * active for n in (3, 2))
    base = MixtureField(np.log([0.2, 0.3, 0.5]), means, *spectra, slopes)
    field = gx.NetField(
        random_net(5, width, 6, 2, cond_shape=2, times=2),
        gx.CosinePath(),
        gx.EDMParameterization(),
        times=2,
        active=lambda cond: active,
        base=base if has_base else None,
    )
    assert_exact(field, (5,), jnp.array([0.3, -1.0]))


def test_a_subclass_that_changes_the_output_gets_its_own_divergence():
    class Squashed(gx.TimeDependentResNet):
        def __call__(self, t, x, cond=None):
            return jnp.tanh(super().__call__(t, x, cond) + x)

    assert_exact(random_net(3, 4, 4, 1, kind=Squashed), (3,))
