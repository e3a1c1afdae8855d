"""Plots of points, densities and losses."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np
from jaxtyping import ArrayLike
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..paths import Path

DATA_COLOR, _MODEL = "0.55", "tab:blue"


def axes_or_new(ax: Axes | None, size: tuple[float, float] = (4, 4)) -> Axes:
    return plt.subplots(figsize=size, layout="constrained")[1] if ax is None else ax


def _points(x: ArrayLike) -> np.ndarray:
    x = np.asarray(x)
    if x.ndim != 2 or x.shape[1] != 2:
        raise ValueError(
            f"Pass points of shape (n, 2), not {x.shape}. For more columns, use `corner`."
        )
    return x


def extent(values: np.ndarray) -> tuple[float, float]:
    """A range that a few outliers cannot stretch."""
    low, high = np.nanquantile(values, [0.002, 0.998])
    margin = 0.1 * (high - low) or 0.5
    return low - margin, high + margin


def samples(x: ArrayLike, color: ArrayLike | None = None, *, ax: Axes | None = None) -> Axes:
    """A scatter plot of 2-D points, coloured by a value such as their density."""
    x, ax = _points(x), axes_or_new(ax)
    size = float(np.clip(1e4 / len(x), 0.5, 12))
    ax.scatter(
        *x.T, c=None if color is None else np.asarray(color), s=size, linewidths=0, rasterized=True
    )
    ax.set(xlim=extent(x[:, 0]), ylim=extent(x[:, 1]))
    return ax


def density(
    model: Any,
    around: ArrayLike | None = None,
    *,
    cond: ArrayLike | None = None,
    resolution: int = 150,
    ax: Axes | None = None,
) -> Axes:
    """A 2-D model's density, over the range of the points `around` or of its own samples."""
    around = model.sample(jax.random.key(0), 2000, cond=cond) if around is None else around
    ranges = [extent(column) for column in _points(around).T]  # pyright: ignore[reportArgumentType]
    grid = np.stack(np.meshgrid(*(np.linspace(*ends, resolution) for ends in ranges)), -1)
    ax = axes_or_new(ax)
    values = np.exp(model.log_prob(grid, cond=cond))
    ax.imshow(values, origin="lower", extent=(*ranges[0], *ranges[1]), aspect="auto")
    return ax


def snapshots(xs: ArrayLike, ts: Sequence[float] | Any, log_ps: ArrayLike | None = None) -> Figure:
    """One panel for each time, from states `(n, times, 2)` as `trajectory` gives them."""
    xs = np.asarray(xs)
    if xs.ndim != 3 or xs.shape[1] != len(ts):
        raise ValueError(f"Pass states of shape (n, {len(ts)}, 2), not {xs.shape}.")
    figure = plt.figure(figsize=(2.4 * len(ts), 2.6), layout="constrained")
    for index, ax in enumerate(figure.subplots(1, len(ts), sharey=True, squeeze=False)[0]):
        samples(
            xs[:, index], None if log_ps is None else np.exp(np.asarray(log_ps)[:, index]), ax=ax
        )
        ax.set(title=f"t = {ts[index]:.2g}", xlim=extent(xs[..., 0]), ylim=extent(xs[..., 1]))
    return figure


def path(path: Path, x0: Any, x1: Any, ts: Sequence[float] | Any, noise: Any = None) -> Figure:
    """Snapshots of a probability path between paired source and data points."""
    return snapshots(np.stack([path.sample(t, x0, x1, noise) for t in ts], 1), ts)


def loss(history: Mapping[str, np.ndarray], *, ax: Axes | None = None) -> Axes:
    """The training loss with its running mean, and any validation scores on a second axis."""
    ax, steps, values = axes_or_new(ax, (6, 3)), history["step"], history["loss"]
    window = max(len(values) // 100, 1)
    ax.plot(steps, values, color=_MODEL, alpha=0.2, linewidth=0.5)
    ax.plot(
        steps[window - 1 :], np.convolve(values, np.ones(window) / window, "valid"), color=_MODEL
    )
    ax.set(xlabel="step", ylabel="loss")
    if "validation" in history:
        second = ax.twinx()
        second.plot(history["validation_step"], history["validation"], "o-", color="tab:orange")
        second.set_ylabel("validation", color="tab:orange")
    return ax
