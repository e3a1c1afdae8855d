"""Deciding once what the data is."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .._core.checks import Shape, as_numbers
from .base import Space
from .padding import with_fill_as_padding
from .product import Product
from .real import Real
from .scaling import sample_rows
from .structured import Image, Series

SpaceLike = Space | Mapping[str, Space] | None
Guess = Callable[[np.ndarray], Space]

#: The numbers from which a condition gets a summary net.
LONG_VECTOR = 32
_SMALLEST_SIDE = 8


def resolve(
    x: Any, space: SpaceLike, name: str, guess_space: Guess | None = None
) -> tuple[np.ndarray, Space]:
    """Training data as one array, and its space: the stated one, or else a guess.

    Without `guess_space`, an array is guessed as a sample is, and a dict's entries are `Real`.
    """
    argument = "cond_space" if name == "cond" else "space"
    stated = list(space.values()) if isinstance(space, Mapping) else [space] * (space is not None)
    if not all(isinstance(part, Space) for part in stated):
        raise TypeError(f"`{argument}` takes objects such as gx.Sphere(), not {space!r}.")
    if isinstance(x, Mapping):
        known = (
            dict(zip(space.names, space.spaces, strict=True))
            if isinstance(space, Product)
            else space
        )
        known = known if isinstance(known, Mapping) else {}
        entries = {k: as_rows(value, f"{name}[{k!r}]", known.get(k)) for k, value in x.items()}
        if not isinstance(space, Product):
            space = _product(entries, space, name, argument, guess_space or (lambda x: Real()))
        if len({len(array) for array in entries.values()}) > 1:
            raise ValueError(
                f"The entries of `{name}` have { ({k: len(a) for k, a in entries.items()}) } rows. "
                "Give each the same number."
            )
        return space.pack(entries, name), space
    if isinstance(space, Mapping):
        raise ValueError(f"`{argument}` is a dict, so `{name}` must be a dict of arrays too.")
    x = as_rows(x, name, space)
    return x, (guess_space or guess)(x) if space is None else space


def as_rows(value: Any, name: str, space: Space | None = None) -> np.ndarray:
    value = value if space is None else space.stack(value, name)
    array = value if isinstance(value, np.memmap) else as_numbers(value, name)
    if array.ndim == 0 or array.size == 0 or len(array) < 2:
        raise ValueError(
            f"`{name}` has shape {array.shape}, which is empty or a single row. "
            "Pass at least two rows, with the shape (n, *shape)."
        )
    return array


def _product(
    entries: dict[str, np.ndarray], spaces: SpaceLike, name: str, argument: str, guess_space: Guess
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
    return Product({k: (spaces or {}).get(k) or guess_space(a) for k, a in entries.items()}, shapes)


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


def guess_condition(x: np.ndarray, shortest: int = LONG_VECTOR) -> Space:
    """A series, if neighbours along the first axis have like values. NaN must be declared."""
    space = guess(x)
    if x.ndim not in (2, 3) or x.shape[1] < _SMALLEST_SIDE or x[0].size < shortest:
        return space
    rows = sample_rows(x)[:2048].astype(float)
    if not np.isfinite(rows).all():
        return Real()
    rows = np.ma.masked_invalid(with_fill_as_padding(rows))
    means, spreads = rows.mean(0), rows.std(0)
    wider, narrower = np.maximum(spreads[1:], spreads[:-1]), np.minimum(spreads[1:], spreads[:-1])
    is_alike = (wider <= 2 * narrower) & (np.abs(np.diff(means, axis=0)) <= wider)
    return Series() if space == Real() and np.ma.filled(is_alike, True).mean() > 0.9 else space


def _locality(rows: np.ndarray, axis: int) -> float:
    """How much more an entry is correlated with its neighbour than with one far along the axis."""
    rows = np.moveaxis(rows, axis, 0)
    if len(rows) < 4:
        return 0.0
    near, far = (np.mean(rows[lag:] * rows[:-lag]) for lag in (1, len(rows) // 2))
    return float(abs(near) - abs(far))
