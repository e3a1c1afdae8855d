import jax
import numpy as np
from scipy import stats

from gxflow.spaces.quantiles import fit_quantiles

RNG = np.random.default_rng(0)
SMOOTH = np.c_[RNG.normal(size=20_000), RNG.normal(RNG.choice([-1, 1], 20_000), 0.1)]


def test_smooth_columns_are_left_alone():
    assert fit_quantiles(SMOOTH, len(SMOOTH)) is None


def test_a_column_with_ripples_becomes_normal():
    x = np.c_[SMOOTH[:, 0], SMOOTH[:, 0] + 0.025 * np.sin(30 * SMOOTH[:, 0])]
    warp = fit_quantiles(x, len(x))
    z = warp.forward(x)
    np.testing.assert_allclose(z[:, 0], x[:, 0], atol=1e-5)
    assert stats.kstest(z[:, 1], "norm").statistic < 0.003
    np.testing.assert_allclose(warp.inverse(z), x, atol=1e-5)
    slopes = jax.grad(lambda z: warp.inverse(z).sum())(z)
    np.testing.assert_allclose(warp.log_slope(z), np.log(slopes), atol=1e-5)
