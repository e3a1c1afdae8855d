"""Corner plots, and the checks of a posterior."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.ndimage import gaussian_filter

from .._core.checks import as_weights
from ..metrics import Calibration, HypothesisTest
from ..metrics.columns import as_columns, like
from .figures import DATA_COLOR, axes_or_new, extent

_BINS, _MOST_POINTS = 50, 2000
#: The shares of the probability that contours enclose.
_CONTOURS = (0.95, 0.68)


class _Cloud(NamedTuple):
    x: np.ndarray
    weights: np.ndarray
    label: str
    color: str


def corner(
    samples: Any,
    data: Any = None,
    names: Sequence[str] | None = None,
    *,
    truth: Any = None,
    weights: Any = None,
    labels: Sequence[str] | None = None,
) -> Figure:
    """Every marginal, and every pair of columns with its 68% and 95% contours.

    Args:
        samples: An array, a dict or a frame; or a list of them, for several posteriors.
        data: More of the same, drawn behind in grey.
        names: An array's column names, or the columns of a dict or a frame to show.
        truth: One point to mark.
        weights: One for each sample; for several posteriors, a list of such arrays or of None.
        labels: The names of several posteriors.
    """
    is_several = isinstance(samples, list | tuple) and (
        isinstance(samples[0], Mapping) or np.ndim(samples[0]) > 1
    )
    sets = list(samples) if is_several else [samples]
    weights = [None] * len(sets) if weights is None else weights if is_several else [weights]
    labels = labels or [f"samples {i + 1}" if is_several else "samples" for i in range(len(sets))]
    own = as_columns(sets[0], "samples")[1]
    columns = list(map(str, names)) if names and set(map(str, names)) <= set(own) else own

    def cloud(x: Any, weights: Any, label: str, color: str) -> _Cloud:
        x = like(x, columns, label)
        return _Cloud(
            x, np.ones(len(x)) if weights is None else as_weights(weights, len(x)), label, color
        )

    clouds = [] if data is None else [cloud(data, None, "data", DATA_COLOR)]
    clouds += [
        cloud(*one, f"C{i}") for i, one in enumerate(zip(sets, weights, labels, strict=True))
    ]
    mark = None if truth is None else like(truth, columns, "truth", 0)
    shown = np.vstack([_resampled(c) for c in clouds])
    ranges = [extent(column) for column in shown.T]
    if mark is not None:
        ranges = [
            (min(a, m - (b - a) / 20), max(b, m + (b - a) / 20))
            for (a, b), m in zip(ranges, mark, strict=True)
        ]

    size, titles = len(ranges), names or columns
    figure = plt.figure(figsize=(max(1.8 * size, 4.5),) * 2, layout="constrained")
    axes = figure.subplots(size, size, sharex="col", squeeze=False)
    for (row, column), ax in np.ndenumerate(axes):
        ax.set_visible(column <= row)
        if column > row:
            continue
        for each in clouds:
            if row == column:
                style = {"color": each.color, "alpha": 0.55, "label": each.label}
                ax.hist(
                    each.x[:, row],
                    _BINS,
                    range=ranges[row],
                    weights=each.weights,
                    density=True,
                    **style,
                )
            else:
                _draw_pair(
                    ax, each._replace(x=each.x[:, [column, row]]), [ranges[column], ranges[row]]
                )
        if mark is not None:
            ax.axvline(mark[column], color="k", linewidth=0.8, label="truth")
            if column < row:
                ax.axhline(mark[row], color="k", linewidth=0.8)
        ax.set(
            xlim=ranges[column],
            xlabel=titles[column] if row == size - 1 else "",
            ylabel=titles[row] if row and not column else "",
        )
        ax.tick_params(left=column < row, labelleft=column == 0 < row)
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="upper right")
    return figure


def _resampled(cloud: _Cloud) -> np.ndarray:
    places = (np.arange(_MOST_POINTS) + 0.5) / _MOST_POINTS * cloud.weights.sum()
    return cloud.x[np.searchsorted(np.cumsum(cloud.weights), places)]


def _draw_pair(ax: Axes, cloud: _Cloud, ranges: list[tuple[float, float]]) -> None:
    points = np.unique(_resampled(cloud), axis=0)
    ax.scatter(*points.T, s=3, color=cloud.color, alpha=0.25, linewidths=0, rasterized=True)
    counts, *edges = np.histogram2d(
        cloud.x[:, 0], cloud.x[:, 1], _BINS, ranges, weights=cloud.weights
    )
    density = gaussian_filter(counts, 1.2)
    ordered = np.sort(density, None)[::-1]
    levels = np.unique(
        ordered[np.searchsorted(np.cumsum(ordered), np.multiply(_CONTOURS, ordered.sum()))]
    )
    centres = [(side[1:] + side[:-1]) / 2 for side in edges]
    if ordered[0] > 0:
        ax.contour(*centres, density.T, levels, colors=cloud.color, linewidths=1)
    ax.set_ylim(ranges[1])


def coverage(result: Calibration, *, ax: Axes | None = None) -> Axes:
    """Coverage against its nominal level, with the band that a perfect posterior stays in.

    For `metrics.calibration`, a curve under the diagonal marks overconfidence.
    """
    ax, ends = axes_or_new(ax), np.array([0.0, 1])
    ax.fill_between(ends, ends - result.band, ends + result.band, color="0.88", label="95% band")
    ax.plot(
        result.levels,
        result.coverage,
        label=result.names if len(result.names) > 1 else result.names[0],
    )
    ax.set(xlim=(0, 1), ylim=(0, 1), xlabel="credible level", ylabel="coverage")
    ax.legend(loc="upper left")
    return ax


def hypothesis_test(result: HypothesisTest, *, ax: Axes | None = None) -> Axes:
    """A test's statistic beside its null distribution, and the band that holds 95% of that."""
    ax = axes_or_new(ax)
    ax.axvspan(result.null.min(), result.band, color="0.88", label="95% band")
    ax.hist(result.null, 30, density=True, color=DATA_COLOR, label="if all is well")
    ax.axvline(result.statistic, color="C3", label=f"observed, p = {result.p_value:.2g}")
    ax.set(xlabel="statistic", yticks=[])
    ax.legend(loc="upper right")
    return ax
