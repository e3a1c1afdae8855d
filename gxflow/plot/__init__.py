"""Pictures. Each function returns the Matplotlib figure or axes that it drew."""

from .figures import corner, density, loss, path, samples, snapshots
from .images import Animation, grid, tile

__all__ = ["Animation", "corner", "density", "grid", "loss", "path", "samples", "snapshots", "tile"]
