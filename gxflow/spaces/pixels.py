"""Fitting the scale, the range and the levels of images."""

import math

import numpy as np

from .scaling import Observations, sample_rows
from .transforms import Chain, Levels, Pixels, Standardize, Transform

_FEWEST_PIXELS = 16
_NARROW = 0.02
_SATURATED = 1e-3  # the share of values at an extreme that marks it as a limit
_USUAL_RANGES = ((0, 1), (-1, 1), (0, 255))


def is_pixels(x: np.ndarray) -> bool:
    return x.dtype == np.uint8 and math.prod(x.shape[1:]) >= _FEWEST_PIXELS


def fit_pixels(data: Observations, scale: Transform) -> Transform:
    """`scale`, with what keeps samples to the values that such images can have."""
    if is_pixels(data.x) and data.source is not None:
        raise ValueError("With a `source`, pass images as floats: images.astype('float32').")
    rows, low, high = data.typical(), float(np.nanmin(data.x)), float(np.nanmax(data.x))
    at_low, at_high = np.mean(rows == low), np.mean(rows == high)
    cells = [Pixels()] if is_pixels(data.x) else []
    if low < high and at_low + at_high > 1 - 1e-9:
        return Chain([*cells, Levels(low, high, is_binary=True), scale])
    if cells:
        return Chain([*cells, scale])
    usual = (ends for ends in _USUAL_RANGES if ends[0] <= low and high <= ends[1] <= 4 * high)
    floor, ceiling = next(usual, (-np.inf, np.inf))
    # One pixel of a few images is not a pile-up.
    piled = max(_SATURATED, 1.5 / rows.size)
    floor, ceiling = low if at_low > piled else floor, high if at_high > piled else ceiling
    return scale if np.isinf([floor, ceiling]).all() else Chain([Levels(floor, ceiling), scale])


def fit_image_scale(images: np.ndarray) -> Standardize:
    """A shift and a scale for each channel, or for each entry if the entries have their own units.

    Pixels share one range, so a row or column that spans under 2% of it has other units.
    """
    rows = sample_rows(images).astype(float)
    rows = np.where(np.isnan(rows), np.nanmean(rows, 0), rows)
    whole = np.ptp(rows, (0, 1, 2))
    spans = (np.ptp(rows, (0, axis)) for axis in (1, 2))
    own_units = any(np.any((span > 0) & (span < _NARROW * whole)) for span in spans)
    # Image borders have almost no variance either, but they rest on one background value.
    has_background = np.mean(rows == rows.min((0, 1, 2))) > 0.25
    axes = 0 if own_units and not has_background and images.dtype != np.uint8 else (0, 1, 2)
    spread = rows.std(axes)
    return Standardize(rows.mean(axes), np.where(spread > 0, spread, 1))
