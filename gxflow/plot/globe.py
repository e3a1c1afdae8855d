"""Maps of the sphere, in Mollweide's projection, which keeps areas."""

import matplotlib.pyplot as plt
import numpy as np
from jaxtyping import ArrayLike, Float
from matplotlib.axes import Axes

from ..distributions import ProbabilityDistribution
from ..spaces.manifolds import Sphere


def globe(
    x: Float[ArrayLike, "n 3"] | None = None,
    model: ProbabilityDistribution | None = None,
    *,
    cond: ArrayLike | None = None,
    resolution: int = 90,
    ax: Axes | None = None,
) -> Axes:
    """Unit vectors `x`, a `model`'s log-density, or the one over the other.

    `resolution` is the number of latitudes. An `ax` needs `projection="mollweide"`.
    """
    if (x is None and model is None) or (x is not None and np.shape(x)[1:] != (3,)):
        raise ValueError("Pass unit vectors of shape (n, 3), a model of them, or both.")
    if ax is None:
        ax = plt.figure(figsize=(8, 4.2), layout="constrained").add_subplot(projection="mollweide")
    if model is not None:
        north = np.linspace(-90, 90, resolution + 1)
        east = np.linspace(-180, 180, 2 * resolution + 1)
        centres = Sphere.from_degrees(
            (north[1:] + north[:-1])[:, None] / 2, (east[1:] + east[:-1]) / 2
        )
        log_p = np.asarray(model.log_prob(centres, cond=cond))
        floor = max(np.nanmin(log_p), np.nanmax(log_p) - 10)
        mesh = ax.pcolormesh(
            np.radians(east), np.radians(north), log_p, vmin=floor, rasterized=True
        )
        plt.colorbar(mesh, ax=ax, shrink=0.6, label="log-density per steradian")
    if x is not None:
        north, east = np.radians(Sphere.to_degrees(x))
        size = float(np.clip(5e3 / len(north), 0.5, 12))
        ax.scatter(
            east,
            north,
            size,
            "tab:blue" if model is None else "white",
            linewidths=0,
            rasterized=True,
        )
    ax.set_xticklabels([])
    ax.grid(alpha=0.3)
    return ax
