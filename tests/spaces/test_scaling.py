import numpy as np
import pytest

import gxflow as gx
from gxflow.spaces.pixels import fit_image_scale

NOISE = np.random.default_rng(0).normal(size=(500, 16, 8))


@pytest.mark.parametrize("turned", [False, True])
def test_features_with_their_own_units_are_each_standardised(turned):
    series = 10.0 ** np.arange(-4, 4) * NOISE
    series = series.swapaxes(1, 2) if turned else series
    np.testing.assert_allclose(fit_image_scale(series).forward(series).std(0), 1, rtol=1e-3)


def test_pictures_with_a_nearly_blank_border_share_one_scale():
    digits = np.pad(gx.datasets.digits()[0] / 255, ((0, 0), (1, 1), (1, 1)))
    digits[0, 0, 0] = 0.004
    assert fit_image_scale(digits).scale == pytest.approx(digits.std())
    assert fit_image_scale(NOISE).scale == pytest.approx(NOISE.std())
