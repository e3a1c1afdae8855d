"""Fitting transforms to data, on the host and in float64."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from .._core.checks import float_dtype
from .transforms import Asinh, Bounded, Chain, ConstantColumns, Flags, Standardize, Transform

Bounds = tuple[Any, Any]

_SAMPLE_NUMBERS = 2**21
_TAIL_POINTS, _BODY_POINTS = 16, 256
_NEARLY_LINEAR = 20.0  # in spreads: only values far outside the data are compressed


class Observations(NamedTuple):
    """The training data that a space fits its transform to.

    Attributes:
        x: Every row.
        drawn: For weighted data, the indices of rows drawn in proportion to the weights.
        source: Rows of a given source, which must share the transform.
        shared_scale: Whether distances matter, so that all columns must share one scale.
        names: The columns' names, for messages.
        entry: The data's name in a dict, for messages.
        is_pooled: Whether the rows are the points of sets or series.
    """

    x: np.ndarray
    drawn: np.ndarray | None = None
    source: np.ndarray | None = None
    shared_scale: bool = False
    names: Sequence[Any] | None = None
    entry: str | None = None
    is_pooled: bool = False

    def typical(self) -> np.ndarray:
        """Enough rows to fit to, which count equally."""
        return sample_rows(self.x, self.drawn)

    def pooled(self) -> "Observations":
        """With each sample's first axis merged into the rows."""

        def merge(x: np.ndarray) -> np.ndarray:
            return x.reshape(-1, *x.shape[2:])

        length, drawn, x = self.x.shape[1], self.drawn, merge(self.x)
        if drawn is not None:
            drawn = (drawn[:, None] * length + np.arange(length)).ravel()
        source = None if self.source is None else merge(self.source)
        return self._replace(x=x, drawn=drawn, source=source, is_pooled=True)

    def column(self, mask: np.ndarray) -> tuple[tuple[int, ...], str]:
        """The index and the name of the first marked column."""
        index = tuple(int(i) for i in np.unravel_index(np.argmax(mask), np.shape(mask)))
        name = repr(self.names[index[0]]) if self.names else ", ".join(map(str, index or (0,)))
        return index, name if self.entry is None else f"{name} of {self.entry!r}"


def sample_rows(x: np.ndarray, drawn: np.ndarray | None = None) -> np.ndarray:
    """Enough random rows to fit a transform to."""
    most = max(_SAMPLE_NUMBERS // max(math.prod(x.shape[1:]), 1), 2048)
    count = len(x if drawn is None else drawn)
    chosen: Any = slice(None)
    if count > most:
        chosen = np.sort(np.random.default_rng(0).integers(count, size=most))
    return x[chosen if drawn is None else drawn[chosen]]


def fit_shared_scale(*sets: np.ndarray) -> Standardize:
    """One shift and one scalar scale for all sets, which keeps distances in proportion."""
    rows = [sample_rows(x).astype(float) for x in sets]
    shift = np.mean([np.nanmean(x, 0) for x in rows], 0)
    spread = math.sqrt(np.mean([np.nanmean((x - shift) ** 2) for x in rows]))
    return Standardize(shift, spread or 1.0)


def fit_columns(
    data: Observations, bounds: Bounds | None = None, fit_tails: Callable | None = None
) -> Transform:
    """Take each column to the real line, tame its tails, and standardise it. NaN is ignored."""
    x, rows, fit_tails = data.x, data.typical().astype(float), fit_tails or _fit_asinh
    lowest, highest = np.nanmin(x, 0).astype(float), np.nanmax(x, 0).astype(float)
    constant = lowest.astype(float_dtype()) == highest.astype(float_dtype())
    # One outlier is enough to matter, and a column may be rarely filled or rarely vary.
    is_flat = ~(np.fmax.reduce(rows) > np.fmin.reduce(rows))
    if (
        (data.drawn is None and len(rows) < len(x))
        or np.any(is_flat & ~constant)
        or np.isnan(rows).all(0).any()
    ):
        rows = np.concatenate([rows, [lowest, highest]])
    _check_resolution(rows, lowest, highest, data)
    parts: list[Transform] = []
    if bounds is not None:
        parts.append(_fit_bounds(rows, bounds, lowest, highest, data))
        unbounded = np.asarray(jax.jit(Bounded.forward)(parts[0], rows), float)
        rows = np.where(np.isnan(rows), np.nan, unbounded)
    if data.shared_scale:
        parts.append(fit_shared_scale(rows))
    else:
        fits = [fit_tails(column) for column in rows.reshape(len(rows), -1).T]
        center, width = np.array(fits, float_dtype()).T.reshape(2, *x.shape[1:])
        rows = np.arcsinh((rows - center) / width)
        spread = np.nanstd(rows, 0)
        spread = _pooled_spreads(np.where(spread > 0, spread, 1) * width, len(rows)) / width
        parts += [Asinh(center, width), Standardize(np.nanmean(rows, 0), spread)]
    return ConstantColumns(Chain(parts), constant, lowest) if constant.any() else Chain(parts)


def _pooled_spreads(spreads: np.ndarray, rows: int) -> np.ndarray:
    """James-Stein shrinkage of the log spreads, which matters for a few rows of like columns."""
    logs = np.log(spreads)
    deviations = logs - logs.mean()
    noise = max(logs.size - 1.5, 0) / (2 * (rows - 1)) if logs.size > 2 else 0
    return np.exp(logs - min(noise / (np.sum(deviations**2) + 1e-12), 1) * deviations)


def fit_conditions(data: Observations) -> Transform:
    """Like `fit_columns`, but masks stay as they are, and a constant may take any value later."""
    transform = fit_columns(data, None, _fit_wild_tails if data.is_pooled else None)
    transform = transform.inner if isinstance(transform, ConstantColumns) else transform
    is_flag = np.all((data.x == 0) | (data.x == 1) | np.isnan(data.x), 0)
    return Flags(transform, is_flag) if is_flag.any() else transform


def _fit_wild_tails(column: np.ndarray) -> tuple[float, float]:
    """Pooling sets of many spreads gives heavy tails too, but bending them would spoil moments."""
    spread, typical = np.nanstd(column), np.ptp(np.nanquantile(column, [0.1, 0.9])) / 2.56
    is_tame = 0 < spread <= 3 * typical
    return (
        (float(np.nanmean(column)), float(_NEARLY_LINEAR * spread))
        if is_tame
        else _fit_asinh(column)
    )


def _check_resolution(
    rows: np.ndarray, lowest: np.ndarray, highest: np.ndarray, data: Observations
) -> None:
    info = np.finfo(float_dtype())
    size = np.maximum(np.abs(lowest), np.abs(highest))
    spread = np.maximum(np.nanstd(rows, 0), (highest - lowest) / 1000)
    lost = (highest > lowest) & (spread < 4 * np.maximum(info.eps * size, info.tiny * 1e4))
    lost |= size > info.max / 1e4
    if lost.any():
        index, name = data.column(lost)
        raise ValueError(
            f"Column {name} varies by {spread[index]:.3g} around {size[index]:.3g}, which "
            f"{info.dtype} cannot resolve. Subtract its mean and rescale it, or enable float64 "
            "with jax.config.update('jax_enable_x64', True)."
        )


def bounds_as_arrays(bounds: Bounds, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """With infinity for an open side."""
    try:
        low, high = (
            np.broadcast_to(np.where(np.equal(side, None), far, side).astype(float), shape)  # pyright: ignore[reportArgumentType, reportCallIssue]
            for side, far in zip(bounds, (-np.inf, np.inf), strict=True)
        )
    except (TypeError, ValueError):
        raise ValueError(
            f"`bounds` must be (low, high), each None, a number or of shape {shape}, "
            f"with None for an open side. Got {bounds!r}."
        ) from None
    return low, high


def _fit_bounds(
    rows: np.ndarray, bounds: Bounds, lowest: np.ndarray, highest: np.ndarray, data: Observations
) -> Bounded:
    low, high = bounds_as_arrays(bounds, lowest.shape)
    # Compared as the model will hold them, so that a float32 0.1 is not outside 0.1.
    low, high, lowest, highest, rows = (
        a.astype(float_dtype()).astype(float) for a in (low, high, lowest, highest, rows)
    )
    wrong = ~(low < high) | (lowest < low) | (highest > high)
    if wrong.any():
        index, name = data.column(wrong)
        raise ValueError(
            f"Column {name} runs from {lowest[index]:g} to {highest[index]:g}, but its bounds are "
            f"{low[index]:g} and {high[index]:g}. Give a low below the high that hold all the data."
        )
    above, below = rows - low, high - rows
    gaps = np.minimum(above, below)
    closest = np.min(gaps, 0, where=gaps > 0, initial=np.inf)
    margin = np.minimum(closest / 2, 1e-3 * np.where(highest > lowest, highest - lowest, 1))
    above, below = (np.maximum(np.where(np.isinf(d), 1, d), margin) for d in (above, below))
    return Bounded(low, high, margin, np.nanmedian(above / below, 0))


def _fit_asinh(column: np.ndarray) -> tuple[float, float]:
    """The centre and width that make a column most nearly normal (a Johnson SU fit).

    Likelihood alone would squeeze a small, distant mode into a spike that is hard to learn,
    so a candidate also pays for how far its sharpest peak stands above its usual density.
    """
    values = np.sort(column[~np.isnan(column)])
    size, spread = len(values), values.std()
    if values[0] == values[-1]:
        return values[0], 1.0
    # Tails no heavier than a normal's need no taming, and several modes often look like that.
    if size < 2 * _TAIL_POINTS or np.mean(((values - values.mean()) / spread) ** 4) < 3:
        return values.mean(), _NEARLY_LINEAR * spread
    # Every extreme value and a summary of the rest, each weighted by the rows it stands for.
    body = np.linspace(_TAIL_POINTS, size - _TAIL_POINTS, _BODY_POINTS).astype(int)
    edges = np.unique(np.r_[:_TAIL_POINTS, body, size - _TAIL_POINTS : size + 1])
    points, weights = values[(edges[:-1] + edges[1:] - 1) // 2], np.diff(edges) / size
    levels = np.linspace(0.005, 0.995, np.clip(size // 25, 5, 100))
    quantiles, first = np.unique(np.quantile(values, levels, method="nearest"), return_index=True)

    typical = np.ptp(np.quantile(values, [0.1, 0.9])) / 2.56 or spread
    outside = typical * np.array([0.1, 0.3, 1, 3])
    inside = np.quantile(values, [0, 0.02, 0.1, 0.25, 0.4, 0.5, 0.6, 0.75, 0.9, 0.98, 1])
    centers = np.r_[values[0] - outside, inside, values[-1] + outside]
    center, width = (
        a.reshape(-1, 1) for a in np.meshgrid(centers, typical * 2.0 ** np.arange(-14, 5))
    )
    # Narrower than the gaps between nearby values, a candidate would fit rounding or an atom.
    distinct = np.unique(points)
    resolved = width[:, 0] >= np.sort(np.abs(distinct - center), 1)[:, min(2, len(distinct) - 1)]
    center = np.r_[[[values.mean()]], center[resolved]]
    width = np.r_[[[_NEARLY_LINEAR * spread]], width[resolved]]

    z = np.arcsinh((points - center) / width)
    log_spread = np.log((z - (z @ weights)[:, None]) ** 2 @ weights) / 2
    likelihood = -log_spread - np.log(np.hypot(points - center, width)) @ weights
    steps = np.diff(np.arcsinh((quantiles - center) / width))
    density = np.log(np.diff(levels[first]) / steps) if steps.size else np.zeros_like(width)
    peak = density.max(1) - np.median(density, 1)
    worthwhile = likelihood > likelihood[0] + 0.02 + 3 / size
    worthwhile[0] = True
    best = np.where(worthwhile, likelihood - peak, -np.inf).argmax()
    return center[best, 0], width[best, 0]
