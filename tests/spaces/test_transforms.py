import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import gxflow as gx
from gxflow.spaces.scaling import Observations, fit_columns
from gxflow.spaces.transforms import Asinh

INF = np.inf
BOUNDED = gx.Bounded([0, 2, -INF, -INF], [1, INF, -3, INF], unit=2.0)


@pytest.mark.parametrize(
    "transform",
    [gx.Standardize(3.0, 0.2), Asinh(1.0, 0.5), BOUNDED, gx.Chain([BOUNDED, Asinh(1.0, 2.0)])],
)
def test_inverse_and_slope_agree_with_differentiation(key, transform):
    z = jax.random.uniform(key, (50, 4), minval=-1.2, maxval=1.2)
    x, slope = jax.jvp(transform.inverse, (z,), (jnp.ones_like(z),))
    np.testing.assert_allclose(transform.forward(x), z, atol=1e-4)
    np.testing.assert_allclose(transform.log_slope(z), np.log(slope), atol=1e-4)


def test_extreme_values_stay_inside_bounds():
    x = gx.Bounded(0.7, 0.9).inverse(jnp.array([-200.0, 200.0]))
    assert np.asarray(x, float)[0] >= 0.7
    assert np.asarray(x, float)[1] <= 0.9


def test_fitting_tames_skew_tails_and_outliers_and_leaves_modes_alone():
    rng = np.random.default_rng(0)
    normal = rng.normal(size=5000)
    modes = 0.3 * normal + 8 * (rng.random(5000) < 0.25)
    x = np.stack(
        [np.exp(2 * normal), rng.standard_cauchy(5000), np.r_[normal[1:], 1e7], normal, modes], 1
    )
    z = np.asarray(fit_columns(Observations(x)).forward(x))
    assert np.abs(z).max() < 25
    assert abs(stats.skew(z[:, 0])) < 0.3
    assert np.all(stats.iqr(z[:, :4], axis=0) > 0.3)
    np.testing.assert_allclose(z[:, 3], normal, atol=0.1)
    np.testing.assert_allclose(z[:, 4], stats.zscore(modes), atol=0.01)


def test_a_column_that_float32_cannot_resolve_is_refused():
    with pytest.raises(ValueError, match=r"Column 1 .* Subtract its mean"):
        fit_columns(Observations(np.random.default_rng(0).normal([0, 1e10], size=(100, 2))))
