"""Training rows as evidence: copies merged, weights kept, and neighbours in a chain noticed."""

import dataclasses
import functools
from typing import Any

import numpy as np

from .._core.checks import as_weights

Arrays = dict[str, np.ndarray]

_LARGEST_LOADED = 2**28  # bytes; a larger memory map stays on the disk, as it is
_NEGLIGIBLE = 1e-6  # the share of the weight that the lightest rows may lose
_PROBES, _MOST_COLUMNS = 64, 64
_MOST_WALKERS = 256


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Arrays that share their rows.

    Attributes:
        arrays: `x`, and perhaps `cond` and `x0`.
        weights: They sum to 1. None stands for equal ones.
        span: The steps of a chain that hold as much as one independent row.
        walkers: The number of chains whose rows are interleaved.
        kept: The rows' indices in the `given` arrays.
        given: The arrays before any row was merged or dropped.
    """

    arrays: Arrays
    weights: np.ndarray | None = None
    span: int = 1
    walkers: int = 1
    kept: Any = dataclasses.field(default_factory=lambda: slice(None))
    given: Arrays | None = None

    @staticmethod
    def of(arrays: Arrays, weights: Any = None) -> "Dataset":
        """The distinct rows that have any weight, in their order."""
        rows = len(arrays["x"])
        weights = np.ones(rows) if weights is None else as_weights(weights, rows)
        if any(isinstance(a, np.memmap) and a.nbytes > _LARGEST_LOADED for a in arrays.values()):
            return Dataset(arrays, _normalised(weights), given=arrays)
        given, arrays = arrays, {name: np.asarray(array) for name, array in arrays.items()}
        weights = np.bincount(_originals(arrays), weights, rows)
        ordered = np.sort(weights)
        lightest = ordered[
            np.searchsorted(np.cumsum(ordered), _NEGLIGIBLE * weights.sum(), "right")
        ]
        kept = np.flatnonzero(weights >= min(lightest, 1e-3 * weights.mean()))
        if len(kept) < 2:
            raise ValueError("Only one row has any weight. Give at least two a positive weight.")
        if len(kept) < rows:
            arrays = {name: array[kept] for name, array in arrays.items()}
        return Dataset(
            arrays, _normalised(weights[kept]), *_chain_structure(arrays["x"]), kept, given
        )

    def __len__(self) -> int:
        return len(self.arrays["x"])

    def __getitem__(self, rows: Any) -> "Dataset":
        weights = None if self.weights is None else _normalised(self.weights[rows])
        return Dataset(
            {name: a[rows] for name, a in self.arrays.items()}, weights, self.span, self.walkers
        )

    @property
    def shares(self) -> np.ndarray:
        """The weights, equal ones included."""
        return np.full(len(self), 1 / len(self)) if self.weights is None else self.weights

    @functools.cached_property
    def ess(self) -> float:
        """The effective sample size: that of Kish, less what neighbours share."""
        return max(
            (len(self) if self.weights is None else 1 / np.sum(self.weights**2)) / self.span, 1
        )

    def drawn(self, count: int | None = None) -> np.ndarray | None:
        """Indices by systematic resampling, or None if the weights are equal."""
        if self.weights is None and count is None:
            return None
        count = count or max(round(self.ess * self.span), min(len(self), 32))
        places = (np.arange(count) + 0.5) / count
        return np.searchsorted(np.cumsum(self.shares), places).clip(max=len(self) - 1)

    def held_out(self, share: float, rng: np.random.Generator) -> np.ndarray:
        """A mask of about this share of the rows. A chain gives whole stretches."""
        length = 1 if self.span == 1 else min(4 * self.span * self.walkers, len(self) // 25)
        stretches = -(-len(self) // length)
        is_held = rng.permutation(stretches) < max(round(share * stretches), 1)
        return np.repeat(is_held, length)[: len(self)]

    def at_most(self, count: int) -> "Dataset":
        """Rows that stand for all of them."""
        if len(self) <= count:
            return self
        rows, copies = np.unique(self.drawn(count), return_counts=True)  # pyright: ignore[reportArgumentType, reportCallIssue]
        span = max(round(self.span * count / len(self)), 1)
        return Dataset(self[rows].arrays, _normalised(copies.astype(float)), span)


def _normalised(weights: np.ndarray) -> np.ndarray | None:
    return None if weights.min() == weights.max() else weights / weights.sum()


def _originals(arrays: Arrays) -> np.ndarray:
    """For each row, the first of which it is a copy.

    Copies, as from a bootstrap or a rejected move, are one draw, and on both sides of a
    validation split they would reward memorising. Rows that tie because their values are
    discrete, or sit on an atom such as 0, are separate draws.
    """
    own = np.arange(len(arrays["x"]))
    _, first, group, counts = np.unique(
        sum(map(_hashes, arrays.values(), range(len(arrays)))), True, True, True
    )
    if len(first) == len(own) or (2 * len(first) <= len(own) and _fill_a_lattice(arrays, first)):
        return own
    is_atom = counts > max(20 * np.median(counts), 0.01 * len(own))
    return np.where(is_atom[group], own, first[group])


def _hashes(array: np.ndarray, seed: int) -> np.ndarray:
    flat = np.ascontiguousarray(array).reshape(len(array), -1).view(np.uint8)
    words = flat.view(next(t for t in ("u8", "u4", "u2", "u1") if flat.shape[1] % int(t[1]) == 0))
    salts = np.random.default_rng(seed).integers(2**63, size=words.shape[1], dtype=np.uint64)

    def mix(part: np.ndarray) -> np.ndarray:
        part = part + salts
        for _ in range(2):
            part = (part ^ (part >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
        return part.sum(1)

    return np.concatenate([mix(part) for part in np.array_split(words, 1 + words.size // 2**18)])


def _fill_a_lattice(arrays: Arrays, distinct: np.ndarray) -> bool:
    """Whether distinct rows often lie one smallest step apart, so that others tie by chance."""
    rows = np.hstack([_some_columns(a)[distinct[: 2**16]] for a in arrays.values()], dtype=float)
    rows = np.nan_to_num(rows)
    gaps = np.diff(np.sort(rows, 0), axis=0)
    steps = np.min(gaps, 0, where=gaps > 0, initial=np.inf)
    probes = rows[:: max(len(rows) // _PROBES, 1)]
    neighbours = [np.all(np.abs(rows - probe) <= 1.5 * steps, 1).sum() - 1 for probe in probes]
    return len(rows) < 4 or bool(np.mean(np.array(neighbours) > 0) > 0.3)


def _some_columns(array: np.ndarray) -> np.ndarray:
    flat = array.reshape(len(array), -1)
    return flat[:, :: 1 + (flat.shape[1] - 1) // _MOST_COLUMNS] if flat.size else flat


def _chain_structure(x: np.ndarray) -> tuple[int, int]:
    """The steps after which rows stop drifting apart, as in MCMC, and the number of walkers.

    Sorted or grouped rows are also close to their neighbours, but get no further with the lag.
    """
    x = _some_columns(x)[: 2**17].astype(float)
    steps = np.diff(x, axis=0)
    is_unsorted = (steps > 0).any(0) & (steps < 0).any(0)
    x = x[:, is_unsorted & np.isfinite(x).all(0)]
    longest = len(x) // 50
    if longest < 4 or not x.size:
        return 1, 1
    x /= x.std(0)
    starts = np.linspace(0, len(x) - 4 * longest - 1, 512).astype(int)

    def distance(lag: int) -> float:
        return float(np.median(np.sum((x[starts + lag] - x[starts]) ** 2, 1)))

    # An ensemble's walkers are interleaved, so each one's next row comes a whole stride later.
    distances = np.array([distance(lag) for lag in range(1, min(_MOST_WALKERS, longest) + 1)])
    stride = 1 + int(np.argmax(distances <= 1.25 * distances.min()))
    if distance(stride) >= 0.6 * distance(4 * stride):
        return 1, 1
    lag = stride
    while lag < longest and distance(lag) < 0.8 * distance(4 * lag):
        lag *= 2
    return max(min(lag, longest) // stride, 2), stride
