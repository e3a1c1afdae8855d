"""Pictures. Each function returns the Matplotlib figure or axes that it drew."""

from .figures import density, loss, path, samples, snapshots
from .globe import globe
from .images import Animation, grid, tile
from .posteriors import corner, coverage, hypothesis_test

__all__ = [
    "Animation",
    "corner",
    "coverage",
    "density",
    "globe",
    "grid",
    "hypothesis_test",
    "loss",
    "path",
    "samples",
    "snapshots",
    "tile",
]
