"""Pictures. Each function returns the Matplotlib figure or axes that it drew."""

from .figures import corner, density, loss, path, samples, snapshots
from .globe import globe
from .images import Animation, grid, tile

__all__ = [
    "Animation",
    "corner",
    "density",
    "globe",
    "grid",
    "loss",
    "path",
    "samples",
    "snapshots",
    "tile",
]
