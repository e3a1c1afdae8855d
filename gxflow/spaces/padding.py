"""Sets and series of different lengths in one array. A point that is all NaN is padding."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from .._core.checks import Shape, as_numbers, float_dtype


def is_ragged(value: Any) -> bool:
    is_list = isinstance(value, list | tuple) or getattr(value, "dtype", None) == np.dtype(object)
    return is_list and len({np.shape(item)[:1] for item in value}) > 1


def stacked(items: Any, name: str) -> np.ndarray:
    """Arrays of different lengths, padded to the longest."""
    items = [np.atleast_1d(as_numbers(item, name)) for item in items]
    points = {item.shape[1:] for item in items if len(item)}
    if len(points) > 1:
        raise ValueError(f"The points of `{name}` have the shapes {points}. Give them one shape.")
    result = np.full((len(items), max(map(len, items)), *points.pop()), np.nan, float_dtype())
    for row, item in zip(result, items, strict=True):
        row[: len(item)] = item.reshape(len(item), *row.shape[1:])
    return result


def to_length(x: Any, shape: Shape, fewest: int, name: str) -> Any:
    """Items that end in this shape, from shorter ones or from ones with more padding."""
    axis = x.ndim - len(shape)
    if axis < 0 or x.shape[axis + 1 :] != shape[1:] or x.shape[axis] == shape[0]:
        return x
    if x.shape[axis] < fewest:
        fault = (
            f"has {x.shape[axis]} points, fewer than any in training"
            if x.shape[axis]
            else "is empty"
        )
        raise ValueError(
            f"`{name}` {fault}. Pass from {fewest} to {shape[0]} points, or train on fewer."
        )
    if x.shape[axis] < shape[0]:
        widths = [(0, (shape[0] - x.shape[axis]) * (i == axis)) for i in range(x.ndim)]
        xp: Any = np if isinstance(x, np.ndarray) else jnp
        return xp.pad(x.astype(float_dtype()), widths, constant_values=np.nan)
    if not isinstance(x, np.ndarray) or not np.isnan(np.split(x, [shape[0]], axis)[1]).all():
        raise ValueError(
            f"`{name}` has {x.shape[axis]} points, but the longest in training had {shape[0]}. "
            "Train on observations as long as yours."
        )
    return np.split(x, [shape[0]], axis)[0]


def is_padding(x: Any, point_axes: int) -> Any:
    """For each point, whose numbers are along the last `point_axes`."""
    xp: Any = np if isinstance(x, np.ndarray) else jnp
    return xp.isnan(x).all(tuple(range(x.ndim - point_axes, x.ndim)))


def with_fill_as_padding(x: np.ndarray) -> np.ndarray:
    """For fitting scales: NaN in place of a point, such as 0, on which many rows end."""
    points = x.reshape(*x.shape[:2], -1)
    ends, counts = np.unique(points[:4096, -1], axis=0, return_counts=True)
    if counts.max() < max(2, counts.sum() / 10):
        return x
    is_fill = np.logical_and.accumulate((points == ends[counts.argmax()]).all(-1)[:, ::-1], 1)
    is_fill = is_fill[:, ::-1] & ~is_fill.all()
    return np.where(is_fill[..., None], np.nan, points).reshape(x.shape)
