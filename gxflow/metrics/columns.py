"""Samples in any form as one array of named columns."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._core.checks import as_numbers
from .._core.frames import is_frame


def as_columns(x: Any, name: str, axes: int = 1) -> tuple[np.ndarray, list[str]]:
    """An array, a dict or a frame's numeric columns, flattened after the leading `axes`."""
    if is_frame(x):
        x = {c: x[c].to_numpy() for c in x.columns if x[c].to_numpy().dtype.kind in "fiub"}
    entries = x.items() if isinstance(x, Mapping) else [("", x)]
    parts, names = [], []
    for label, entry in entries:
        entry = as_numbers(entry, name).astype(float)
        size = math.prod(entry.shape[axes:])
        parts.append(entry.reshape(*entry.shape[:axes], size))
        names += (
            [f"{label}[{i}]" if label != "" else f"x{i}" for i in range(size)]
            if entry.ndim > axes or label == ""
            else [str(label)]
        )
    return np.concatenate(parts, -1), names


def like(x: Any, names: list[str], name: str, axes: int = 1) -> np.ndarray:
    """The columns of these names, in their order."""
    columns, own = as_columns(x, name, axes)
    if missing := [label for label in names if label not in own]:
        raise ValueError(f"`{name}` has the columns {own}, and lacks {missing[0]!r}. Pass {names}.")
    return columns[..., [own.index(label) for label in names]]
