"""Fitting transforms to data, on the host and in float64."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from .._core.checks import float_dtype
from .transforms import Asinh, Bounded, Chain, ConstantColumns, Standardize, Transform

Bounds = tuple[Any, Any]

_SAMPLE_NUMBERS = 2**21
_SLIVER = 0.02
_TAIL_POINTS, _BODY_POINTS = 16, 256
_NEARLY_LINEAR = 20.0  # in spreads: only values far outside the data are compressed


def sample_rows(x: np.ndarray) -> np.ndarray:
    """Enough random rows to fit a transform to."""
    most = max(_SAMPLE_NUMBERS // max(math.prod(x.shape[1:]), 1), 2048)
    if len(x) <= most:
        return x.astype(float)
    return x[np.sort(np.random.default_rng(0).integers(len(x), size=most))].astype(float)


def fit_shared_scale(*sets: np.ndarray) -> Standardize:
    """One shift and one scalar scale for all sets, which keeps distances in proportion."""
    rows = [sample_rows(x) for x in sets]
    shift = np.mean([x.mean(0) for x in rows], 0)
    spread = math.sqrt(np.mean([np.mean((x - shift) ** 2) for x in rows]))
    return Standardize(shift, spread or 1.0)


def fit_image_scale(images: np.ndarray) -> Standardize:
    """A shift and a scale for each channel, or for each entry if the entries have their own units.

    Pixels share one range. A row or column that fills only a sliver of it is something else.
    """
    rows = sample_rows(images)
    whole = np.ptp(rows, (0, 1, 2))
    spans = (np.ptp(rows, (0, axis)) for axis in (1, 2))
    own_units = any(np.any((span > 0) & (span < _SLIVER * whole)) for span in spans)
    # A picture's dark border is also a sliver, but it rests on the background's one value.
    has_background = np.mean(rows == rows.min((0, 1, 2))) > 0.25
    axes = 0 if own_units and not has_background and images.dtype != np.uint8 else (0, 1, 2)
    spread = rows.std(axes)
    return Standardize(rows.mean(axes), np.where(spread > 0, spread, 1))


def fit_columns(
    x: np.ndarray,
    *,
    bounds: Bounds | None = None,
    shared_scale: bool = False,
    names: Sequence[str] | None = None,
) -> Transform:
    """Take each column to the real line, tame its tails, and standardise it. NaN is ignored."""
    lowest, highest = np.nanmin(x, 0).astype(float), np.nanmax(x, 0).astype(float)
    constant = lowest.astype(float_dtype()) == highest.astype(float_dtype())
    rows = sample_rows(x)
    _check_resolution(rows, lowest, highest, names)
    if len(rows) < len(x):
        rows = np.concatenate([rows, [lowest, highest]])  # one outlier is enough to matter
    parts: list[Transform] = []
    if bounds is not None:
        parts.append(_fit_bounds(rows, bounds, lowest, highest, names))
        rows = np.where(np.isnan(rows), np.nan, jax.jit(Bounded.forward)(parts[0], rows)).astype(
            float
        )
    if shared_scale:
        parts.append(fit_shared_scale(np.where(np.isnan(rows), np.nanmean(rows, 0), rows)))
    else:
        fits = [_fit_asinh(column) for column in rows.reshape(len(rows), -1).T]
        center, width = np.array(fits, float_dtype()).T.reshape(2, *x.shape[1:])
        rows = np.arcsinh((rows - center) / width)
        spread = np.nanstd(rows, 0)
        parts += [
            Asinh(center, width),
            Standardize(np.nanmean(rows, 0), np.where(spread > 0, spread, 1)),
        ]
    return ConstantColumns(Chain(parts), constant, lowest) if constant.any() else Chain(parts)


def fit_conditions(cond: np.ndarray) -> Transform:
    """Like `fit_columns`, but a column that never varied in training may take any value later."""
    transform = fit_columns(cond)
    return transform.inner if isinstance(transform, ConstantColumns) else transform


def _column(mask: np.ndarray, names: Sequence[str] | None) -> tuple[tuple[int, ...], str]:
    index = tuple(int(i) for i in np.unravel_index(np.argmax(mask), np.shape(mask)))
    return index, repr(names[index[0]]) if names else ", ".join(map(str, index or (0,)))


def _check_resolution(
    rows: np.ndarray, lowest: np.ndarray, highest: np.ndarray, names: Sequence[str] | None
) -> None:
    info = np.finfo(float_dtype())
    size = np.maximum(np.abs(lowest), np.abs(highest))
    spread = np.maximum(np.nanstd(rows, 0), (highest - lowest) / 1000)
    lost = (highest > lowest) & (spread < 4 * np.maximum(info.eps * size, info.tiny * 1e4))
    lost |= size > info.max / 1e4
    if lost.any():
        index, name = _column(lost, names)
        raise ValueError(
            f"Column {name} varies by {spread[index]:.3g} around {size[index]:.3g}, which "
            f"{info.dtype} cannot resolve. Subtract its mean and rescale it, or enable float64 "
            "with jax.config.update('jax_enable_x64', True)."
        )


def _fit_bounds(
    rows: np.ndarray, bounds: Bounds, lowest: np.ndarray, highest: np.ndarray, names: Any
) -> Bounded:
    try:
        low, high = (
            np.broadcast_to(np.where(np.equal(side, None), far, side).astype(float), lowest.shape)  # pyright: ignore[reportArgumentType, reportCallIssue]
            for side, far in zip(bounds, (-np.inf, np.inf), strict=True)
        )
    except (TypeError, ValueError):
        raise ValueError(
            f"`bounds` must be (low, high), each None, a number or of shape {lowest.shape}, "
            f"with None for an open side. Got {bounds!r}."
        ) from None
    # Compared as the model will hold them, so that a float32 0.1 is not outside 0.1.
    low, high, lowest, highest, rows = (
        a.astype(float_dtype()).astype(float) for a in (low, high, lowest, highest, rows)
    )
    wrong = ~(low < high) | (lowest < low) | (highest > high)
    if wrong.any():
        index, name = _column(wrong, names)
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
