import numpy as np
import pytest
from scipy import stats

import gxflow as gx

A, B = np.random.default_rng(0).normal(size=(2, 600, 2))


def test_c2st_reaches_the_bayes_accuracy(key):
    assert gx.metrics.c2st(A, B, key=key) == pytest.approx(0.5, abs=0.05)
    assert gx.metrics.c2st(A, B + np.array([2, 0]), key=key) == pytest.approx(
        stats.norm.cdf(1), abs=0.04
    )


def test_wasserstein_of_a_shift(key):
    shifted = A[::-1] + np.array([3, 4])
    assert gx.metrics.w2(A, shifted) == pytest.approx(5)
    assert gx.metrics.sliced_w2(A, shifted, key=key) == pytest.approx(5 / np.sqrt(2), rel=0.08)
    assert gx.metrics.sliced_w2([0.0, 1], [0.0, 0, 3], key=key) == pytest.approx(np.sqrt(1.5))


def test_frechet_of_a_shift_and_a_scale():
    centred = A - A.mean(0)
    assert gx.metrics.frechet_distance(centred, 3 * centred + 1) == pytest.approx(
        2 + 4 * np.trace(np.cov(A.T))
    )


def test_calibration_sees_overconfidence():
    draws = np.random.default_rng(1).normal(size=(300, 600, 2))
    assert gx.metrics.calibration(draws, A).error < 0.06
    narrow = gx.metrics.calibration(draws / 2, A)
    expected = 2 * stats.norm.cdf(stats.norm.ppf(0.5 + narrow.levels / 2) / 2) - 1
    np.testing.assert_allclose(narrow.coverage.mean(1), expected, atol=0.04)


def test_mismatched_sets_are_refused():
    with pytest.raises(ValueError, match="one size"):
        gx.metrics.w2(A, B[:10])
    with pytest.raises(ValueError, match="one shape"):
        gx.metrics.frechet_distance(A, B[:, :1])


def test_calibration_passes_a_perfect_discrete_sampler_and_refuses_nan():
    draws = np.random.default_rng(0).poisson(0.7, (101, 4000))
    assert gx.metrics.calibration(draws[1:], draws[0]).error < 0.03
    with pytest.raises(ValueError, match="`truths` holds nan"):
        gx.metrics.calibration(draws[1:], np.nan * draws[0])


def test_a_missing_mode_costs_recall_and_not_precision():
    precision, recall = gx.metrics.precision_and_recall(np.r_[A, A + 50], B)
    np.testing.assert_allclose([precision, recall], [0.97, 0.485], atol=0.03)
