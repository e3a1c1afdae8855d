import numpy as np
import pytest

import gxflow as gx
from gxflow.spaces.inference import guess_condition

RNG = np.random.default_rng(0)
MASK = np.arange(20) < RNG.integers(3, 21, (500, 1))
VALUES = RNG.normal(50, 4, (500, 20))


@pytest.mark.parametrize("fill", [0, -999, np.nan])
def test_padding_reaches_no_statistic_and_a_mask_stays_one(fill):
    x = np.stack([np.where(MASK, VALUES, fill), np.where(MASK, 1, 0 * fill)], -1)
    space = gx.Set() if np.isnan(fill) else guess_condition(x, shortest=0)
    z = np.asarray(space.fit_condition(gx.Observations(x)).forward(x))
    np.testing.assert_array_equal(z[..., 1], x[..., 1])
    np.testing.assert_allclose(z[MASK, 0], (VALUES[MASK] - 50) / 4, atol=0.08)


def test_scaling_can_be_turned_off():
    transform = gx.Series(gx.Euclidean()).fit_condition(gx.Observations(VALUES))
    np.testing.assert_array_equal(transform.forward(VALUES), VALUES)


def test_columns_in_their_own_units_are_no_series():
    x = RNG.normal(size=(500, 40))
    assert (guess_condition(x), guess_condition(x * RNG.lognormal(0, 3, 40))) == (
        gx.Series(),
        gx.Real(),
    )


def test_a_point_that_is_partly_nan_is_named():
    x = RNG.normal(size=(5, 4, 2))
    x[0, 3] = np.nan
    space = gx.Series().as_in(x)
    x[3, 1, 0] = np.nan
    with pytest.raises(ValueError, match="Point 1 in row 3 of `cond` is only partly NaN"):
        space.pack(x, "cond")
