"""Comparing samples with data. These run on the host, in NumPy, and cannot be traced."""

from .coverage import Calibration, calibration, tarp
from .local import HypothesisTest, local_c2st, misspecification
from .two_sample import c2st, frechet_distance, precision_and_recall, sliced_w2, w2

__all__ = [
    "Calibration",
    "HypothesisTest",
    "c2st",
    "calibration",
    "frechet_distance",
    "local_c2st",
    "misspecification",
    "precision_and_recall",
    "sliced_w2",
    "tarp",
    "w2",
]
