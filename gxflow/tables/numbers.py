"""Finding a numeric column's spacing, atoms and limits."""

from typing import Any

import numpy as np

from .columns import Numbers
from .notations import Floats, Notation

_MOST_DECIMALS = 6
_MOST_ATOMS, _MOST_CODES = 128, 4096


def fit_numbers(
    name: Any,
    notation: Notation,
    cells: Floats,
    dtype: Any,
    is_given: bool,
    bounds: tuple[float, float],
) -> Numbers:
    values = cells[~np.isnan(cells)]
    distinct, counts = np.unique(values, return_counts=True)
    step, distinct = _spacing(distinct, dtype)
    is_atom = np.zeros(len(distinct), bool) if is_given else _atoms(distinct, counts, step)
    if len(distinct) == 1 or np.sum(~is_atom) == 1:
        is_atom[:] = True
    free = distinct[~is_atom]
    typical = distinct[np.searchsorted(np.cumsum(counts), len(values) / 2)]
    origin = free[len(free) // 2] if len(free) else typical
    if not step and abs(origin) < 100 * np.std(values):
        origin = 0.0
    low, high = max(bounds[0], 0 if distinct[0] >= 0 and not notation.noun else -np.inf), bounds[1]
    if dtype.kind in "iu":
        limits = np.iinfo(getattr(dtype, "numpy_dtype", dtype))
        low, high = max(low, limits.min, -(2.0**53)), min(high, limits.max, 2.0**53)
    if step:  # to the edges of the outermost cells
        low = origin + step * (np.ceil((low - origin) / step - 1e-6) - 0.5)
        high = origin + step * (np.floor((high - origin) / step + 1e-6) + 0.5)
    # Values pile up at an end because nothing lies beyond it.
    low = distinct[0] + step / 2 if is_atom[0] else low
    high = distinct[-1] - step / 2 if is_atom[-1] else high
    seen = float(distinct[0] - np.ptp(distinct) / 2), float(distinct[-1] + np.ptp(distinct) / 2)
    atoms, has_empty = tuple(distinct[is_atom].tolist()), len(values) < len(cells)
    return Numbers(
        name,
        notation,
        atoms,
        bool(len(free)),
        has_empty,
        step,
        float(origin),
        float(low),
        float(high),
        bounds,
        seen,
    )


def _spacing(distinct: Floats, dtype: Any) -> tuple[float, Floats]:
    """The step of the decimal lattice that holds the values, or 0, and the values on it."""
    held = np.float32 if str(dtype).lower().startswith("float32") else float
    for decimals in range(_MOST_DECIMALS + 1):
        rounded = np.round(distinct, decimals)
        # With too many digits for the type, every value would seem to lie on the lattice.
        if decimals and np.abs(distinct).max() * 10**decimals * np.finfo(held).eps > 0.05:
            break
        if np.allclose(rounded.astype(held), distinct, rtol=4 * np.finfo(float).eps, atol=0):
            gaps = np.round(np.diff(rounded) * 10**decimals)
            is_shown = len(gaps) >= 4 and gaps.max() < 2**53
            return float(
                np.gcd.reduce(gaps.astype(np.int64)) or 1 if is_shown else 1
            ) / 10**decimals, rounded
    return 0.0, distinct


def _atoms(distinct: Floats, counts: np.ndarray, step: float) -> np.ndarray:
    """All values if new ones are unlikely, as for codes, or those far above their neighbours."""
    rows, size = counts.sum(), len(distinct)
    is_closed = np.sum(counts == 1) <= 0.01 * rows  # by Good and Turing's estimate
    is_scattered = step % 1 == 0 and np.median(np.diff(distinct) if size > 1 else 0) > 4 * step
    per_value = 5 if size <= 12 or is_scattered else 40
    if (
        is_closed
        and rows >= per_value * size
        and size <= (_MOST_CODES if is_scattered else _MOST_ATOMS)
    ):
        return np.ones(size, bool)
    usual = np.ones(size)
    if step:
        totals = np.r_[0, np.cumsum(counts)]
        first, last = (np.searchsorted(distinct, distinct + side * 4.5 * step) for side in (-1, 1))
        cells = np.minimum(np.round((distinct - distinct[0]) / step), 4) + np.minimum(
            np.round((distinct[-1] - distinct) / step), 4
        )
        usual = np.maximum((totals[last] - totals[first] - counts) / np.maximum(cells, 1), 1)
    is_common = (counts >= max(5, 0.003 * rows)) & (counts > 2.5 * usual + 5 * np.sqrt(usual))
    return is_common & (counts >= np.sort(counts)[-min(size, _MOST_ATOMS)])
