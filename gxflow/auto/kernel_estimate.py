"""A density estimate from kernels of many widths, stacked by their held-out likelihood."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from .gaussians import Weighted

_TEST_ROWS, _TEST_NATS = 8000, 0.15
_NEIGHBOURS, _WIDENINGS = (4, 16, 64, 512), (1.0, 1.6, 2.5)
_OVERLAP = 4  # the neighbourhoods that a row lies in, on average
_MOST_NEIGHBOURHOODS, _MOST_CLUMPS = 2048, 3072
_CLUMP_WIDTHS = (1e-4, 3e-4, 1e-3, 3e-3)
_FINEST_VARIANCE = 1e-8


class Kernels(NamedTuple):
    """Gaussians, each with one variance along a direction and another across it."""

    weights: Float[np.ndarray, " k"]
    centres: Float[np.ndarray, "k d"]
    directions: Float[np.ndarray, "k d"]
    along: Float[np.ndarray, " k"]
    across: Float[np.ndarray, " k"]

    def density(self, y: Float[np.ndarray, "n d"], rank: int) -> Float[np.ndarray, " n"]:
        """Per unit of the surface of dimension `rank` that the rows lie on."""
        squares = np.sum(y**2, 1)[:, None] + np.sum(self.centres**2, 1) - 2 * y @ self.centres.T
        lengthwise = y @ self.directions.T - np.sum(self.centres * self.directions, 1)
        exponents = squares / self.across + lengthwise**2 * (1 / self.along - 1 / self.across)
        heights = self.weights / np.sqrt(math.tau**rank * self.along * self.across ** (rank - 1))
        return np.exp(np.maximum(exponents / -2, -80), dtype=np.float32) @ heights


@dataclasses.dataclass(frozen=True)
class Neighbourhoods:
    """A kernel with the shape of each of many groups of `size` nearest rows."""

    size: int
    widening: float

    def fit(self, rows: Weighted, rank: int) -> Kernels:
        from scipy.spatial import KDTree

        z, shares, _ = rows
        size = min(self.size, len(z))
        count = 1 if size == len(z) else min(_OVERLAP * len(z) // size, _MOST_NEIGHBOURHOODS)
        seeds = np.random.default_rng(size).choice(len(z), count, replace=False, p=shares)
        members = KDTree(z).query(z[seeds], size)[1]
        own = shares[members] / shares[members].sum(1, keepdims=True)
        centres = np.einsum("km,kmd->kd", own, z[members])
        offsets = z[members] - centres[:, None]
        values, axes = np.linalg.eigh((own[..., None] * offsets).swapaxes(1, 2) @ offsets)
        along, total = values[:, -1], values.sum(1)
        across = (total - along) / (rank - 1) if rank > 1 else along
        # One row's worth of each kernel is round, so that a chance alignment is not a line.
        along, across = ((size * v + total / rank) / size for v in (along, across))
        # Half of a row's weight goes to its nearest kernel, and half to those that it shaped.
        weights = np.bincount(KDTree(centres).query(z)[1], shares, count)
        weights += np.sum(shares[members] / np.bincount(members.ravel())[members], 1)
        variances = (self.widening * v + _FINEST_VARIANCE for v in (along, across))
        return Kernels(weights / weights.sum(), centres, axes[..., -1], *variances)


@dataclasses.dataclass(frozen=True)
class Clumps:
    """Round kernels of one `width` on the heaviest clumps, for data that returns to its places."""

    width: float

    def fit(self, rows: Weighted, rank: int) -> Kernels:
        z, shares, _ = rows
        cell = np.unique(np.floor(z / (4 * self.width)), axis=0, return_inverse=True)[1].ravel()
        weights = np.bincount(cell, shares)
        centres = np.stack([np.bincount(cell, shares * column) / weights for column in z.T], 1)
        spreads = np.bincount(cell, shares * np.sum((z - centres[cell]) ** 2, 1)) / weights
        order = np.random.default_rng(0).permutation(len(weights))  # equal ones, from everywhere
        kept = order[np.argsort(-weights[order], kind="stable")[:_MOST_CLUMPS]]
        variances = spreads[kept] / rank + self.width**2
        return Kernels(
            weights[kept] / weights[kept].sum(),
            centres[kept],
            0 * centres[kept],
            variances,
            variances,
        )


Levels = dict[Neighbourhoods | Clumps, float]


def has_fine_detail(z: Float[np.ndarray, "n d"], rank: int) -> bool:
    """Whether the entropy by near neighbours is well below that by the far ones a net resolves."""
    from scipy.spatial import KDTree

    z = np.unique(z[:: 1 + len(z) // _TEST_ROWS], axis=0)
    near, far = 3, max(len(z) // 200, 24)
    if len(z) < 10 * far:
        return False
    distances = np.take(KDTree(z).query(z[:: 1 + len(z) // 1000], far + 1)[0], [near, far], 1)
    gap = rank * np.diff(np.log(distances)).mean() - np.sum(1 / np.arange(near, far))
    return bool(gap > _TEST_NATS * max(rank / 2, 1))


def choose_levels(known: Weighted, new: Weighted, rank: int) -> Levels:
    """The kinds of kernel, and their shares, under which `new` rows are likeliest."""
    densities = {}

    def stacked(kinds: list) -> tuple[float, Levels]:
        for kind in kinds:
            if kind not in densities:
                densities[kind] = kind.fit(known, rank).density(new.z, rank) + 1e-30
        table = np.stack([densities[k] for k in kinds], 1)
        shares = np.full(len(kinds), 1 / len(kinds))
        for _ in range(200):  # EM
            shares *= new.shares @ (table / (table @ shares)[:, None])
        return float(new.shares @ np.log(table @ shares)), dict(zip(kinds, shares, strict=True))

    everywhere = Neighbourhoods(2**31, 1.5)
    sizes = [size for size in _NEIGHBOURS if size < len(known.z)]
    choices = (stacked([everywhere, *(Neighbourhoods(n, w) for n in sizes)]) for w in _WIDENINGS)
    score, levels = max(choices, key=lambda choice: choice[0])
    clumped = max(
        (stacked([*levels, Clumps(w)]) for w in _CLUMP_WIDTHS), key=lambda choice: choice[0]
    )
    levels = clumped[1] if clumped[0] > score + 0.03 else levels
    levels[everywhere] += 2 / new.ess  # new rows may fall where none has yet
    return {kind: share for kind, share in levels.items() if share > 0.02 or kind == everywhere}


def fit(rows: Weighted, rank: int, levels: Levels) -> Kernels:
    fits = ((kind.fit(rows, rank), share) for kind, share in levels.items())
    scaled = (kernels._replace(weights=share * kernels.weights) for kernels, share in fits)
    return Kernels(*map(np.concatenate, zip(*scaled, strict=True)))
