"""Deciding once what the data is."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._core.checks import Shape, as_numbers
from .base import Space
from .product import Product
from .real import Real
from .scaling import sample_rows
from .structured import Image, Series

SpaceLike = Space | Mapping[str, Space] | None

_SMALLEST_SIDE = 8


def resolve(x: Any, space: SpaceLike, name: str) -> tuple[np.ndarray, Space]:
    """Training data as one array, and its space: the stated one, or else a guess."""
    argument = "cond_space" if name == "cond" else "space"
    stated = list(space.values()) if isinstance(space, Mapping) else [space] * (space is not None)
    if not all(isinstance(part, Space) for part in stated):
        raise TypeError(f"`{argument}` takes objects such as gx.Sphere(), not {space!r}.")
    if isinstance(x, Mapping):
        entries = {key: as_rows(value, f"{name}[{key!r}]") for key, value in x.items()}
        space = space if isinstance(space, Product) else _product(entries, space, name, argument)
        if len({len(array) for array in entries.values()}) > 1:
            raise ValueError(
                f"The entries of `{name}` have { ({k: len(a) for k, a in entries.items()}) } rows. "
                "Give each the same number."
            )
        return space.pack(entries, name), space
    if isinstance(space, Mapping):
        raise ValueError(f"`{argument}` is a dict, so `{name}` must be a dict of arrays too.")
    x = as_rows(x, name)
    return x, guess(x) if space is None else space


def as_rows(value: Any, name: str) -> np.ndarray:
    array = value if isinstance(value, np.memmap) else as_numbers(value, name)
    if array.ndim == 0 or array.size == 0 or len(array) < 2:
        raise ValueError(
            f"`{name}` has shape {array.shape}, which is empty or a single row. "
            "Pass at least two rows, with the shape (n, *shape)."
        )
    return array


def _product(
    entries: dict[str, np.ndarray], spaces: SpaceLike, name: str, argument: str
) -> Product:
    if isinstance(spaces, Space) or not entries:
        raise ValueError(
            f"`{name}` is a dict, so it needs entries, and `{argument}` must be a dict of theirs."
        )
    if extra := [key for key in spaces or {} if key not in entries]:
        raise ValueError(
            f"`{argument}` names {extra[0]!r}, but `{name}` has only {list(entries)}. "
            "Add that entry, or correct the name."
        )
    shapes = {key: array.shape[1:] for key, array in entries.items()}
    return Product({key: (spaces or {}).get(key, Real()) for key in entries}, shapes)


def guess_from_shape(shape: Shape) -> Space:
    """An image, if the shape is that of one. Channels-first counts, so that a net can say so."""
    if len(shape) == 2:
        is_image = min(shape) >= max(_SMALLEST_SIDE, max(shape) / 3)
    else:
        sides = shape[1:] if is_channels_first(shape) else shape[:2]
        is_image = len(shape) == 3 and min(sides) >= _SMALLEST_SIDE
    return Image() if is_image else Real()


def is_channels_first(shape: Shape) -> bool:
    return len(shape) == 3 and shape[0] <= 4 < min(shape[1:])


def guess(x: np.ndarray) -> Space:
    """In an image, neighbours are alike along both axes. In a series, only along the first."""
    shape, by_shape = x.shape[1:], guess_from_shape(x.shape[1:])
    if len(shape) != 2 or shape[0] < _SMALLEST_SIDE or x.dtype.kind != "f":
        return by_shape
    rows = np.nan_to_num(sample_rows(x)[: max(2**18 // math.prod(shape), 64)], posinf=0, neginf=0)
    rows = rows - rows.mean(0, float)
    rows /= np.where(rows.any(0), rows.std(0), 1)
    down, across = _locality(rows, 1), _locality(rows, 2)
    return Series() if down > 0.1 and across < down / 4 else by_shape


def _locality(rows: np.ndarray, axis: int) -> float:
    """How much more an entry is correlated with its neighbour than with one far along the axis."""
    rows = np.moveaxis(rows, axis, 0)
    if len(rows) < 4:
        return 0.0
    near, far = (np.mean(rows[lag:] * rows[:-lag]) for lag in (1, len(rows) // 2))
    return float(abs(near) - abs(far))
