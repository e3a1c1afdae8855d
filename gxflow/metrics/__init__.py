"""Comparing samples with data. These run on the host, in NumPy, and cannot be traced."""

from .sbc import Calibration, calibration
from .two_sample import c2st, frechet_distance, sliced_w2, w2

__all__ = ["Calibration", "c2st", "calibration", "frechet_distance", "sliced_w2", "w2"]
