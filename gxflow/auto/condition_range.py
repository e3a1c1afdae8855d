"""Measuring the range of real conditions, and which of them tell nothing."""

import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np

from ..spaces.base import Space
from ..spaces.product import Product, split
from ..spaces.ranges import SeenRange
from ..spaces.real import Real
from ..spaces.structured import Structured
from ..spaces.transforms import Transform
from .dataset import Dataset

_MARGIN = 0.5  # of the range, on each side, in the net's units
_ROWS, _MOST_COLUMNS = 4096, 64


def seen_range(data: Dataset, space: Space, transform: Transform) -> SeenRange:
    """The range of `cond`. Only plain numbers can count as idle."""
    cond = data.arrays["cond"]
    extremes = np.stack([np.fmin.reduce(cond), np.fmax.reduce(cond)]).astype(float)
    may_idle = np.zeros(extremes.shape, bool)
    is_product = isinstance(space, Product)
    entries = list(space.entries(extremes)) if is_product else [("", space, extremes)]
    flags = split(may_idle, space.shapes) if is_product else [may_idle]
    for (_, part, ends), flag in zip(entries, flags, strict=True):  # both are views
        flag[...] = isinstance(part, Real)
        if not part.manifold.is_flat:
            ends[...] = np.nan
        elif isinstance(part, Structured):  # positions share their range
            ends[0], ends[1] = np.nanmin(ends[0]), np.nanmax(ends[1])
    names = [
        f"{name!r}" + f"[{i}]" * (a[0].size > 1) for name, _, a in entries for i in range(a[0].size)
    ]
    return fit_range(data, cond, extremes, transform, names if is_product else None, may_idle[0])


def fit_range(
    data: Dataset,
    cond: np.ndarray,
    extremes: np.ndarray,
    transform: Transform,
    names: Sequence[str] | None,
    may_idle: np.ndarray | bool,
) -> SeenRange:
    """From each number's lowest and highest values, which are NaN where it has no limits."""
    low, high = np.asarray(_widened(transform, extremes))
    slack, rows = 1e-6 * np.abs(extremes).max(0), data.drawn(min(len(data), _ROWS))
    is_idle = may_idle & _is_idle(cond[rows], data.arrays["x"][rows], min(data.ess, _ROWS))
    return SeenRange(
        np.where(np.isnan(low), -np.inf, low - slack),
        np.where(np.isnan(high), np.inf, high + slack),
        np.nan_to_num(np.median(cond[rows], 0)),
        jax.device_put(is_idle),
        None if names is None else tuple(names),
    )


@eqx.filter_jit
def _widened(transform: Transform, extremes: Any) -> jax.Array:
    z = transform.forward(extremes)
    return transform.inverse(z + _MARGIN * (z - z[::-1]))


def _is_idle(cond: np.ndarray, x: np.ndarray, rows: float) -> np.ndarray:
    """Whether no rank of the samples, nor its distance from the middle, goes with the column's."""
    x = x.reshape(len(x), -1)
    if math.prod(cond.shape[1:]) > _MOST_COLUMNS or not x.size:
        return np.ptp(cond, 0) == 0
    ours = _rank_features(cond.reshape(len(cond), -1))
    theirs = _rank_features(x[:, :: 1 + x.shape[1] // _MOST_COLUMNS])
    scores = (
        np.abs(np.einsum("anc,bnd->cabd", ours, theirs, optimize=True)) / len(x) * math.sqrt(rows)
    )
    threshold = math.sqrt(2 * math.log(2000 * scores[0].size))  # chance passes it once in thousands
    return (scores.max((1, 2, 3)) < threshold).reshape(cond.shape[1:])


def _rank_features(columns: np.ndarray) -> np.ndarray:
    ranks = np.stack([np.searchsorted(np.sort(column), column) for column in columns.T], 1)
    features = np.stack([ranks, np.abs(ranks - ranks.mean(0))])
    return (features - features.mean(1, keepdims=True)) / (features.std(1, keepdims=True) + 1e-9)
