"""The joint distribution of a table's categories."""

import equinox as eqx
import numpy as np
from jaxtyping import Float, Int

from ...storage import register

Codes = Int[np.ndarray, "n columns"]

# What a value that is known but never occurred, such as an empty cell, counts for when scored.
UNSEEN_COUNT = 0.5


def _keys(codes: Codes) -> np.ndarray:
    """Rows as byte strings, which sort as the rows do."""
    return np.ascontiguousarray(codes, ">u4").view(f"S{4 * codes.shape[1]}")[:, 0]


@register
class Frequencies(eqx.Module):
    """Joint frequencies, smoothed towards the product `q` of the marginal ones.

    `p(row | cell) = (count(cell, row) + strength * q(row)) / (count(cell) + strength)`

    A cell is a combination of given values. `strength` maximises the leave-one-out likelihood.
    """

    rows: Codes  # distinct and sorted; a cell's columns come first
    counts: Float[np.ndarray, " n"]
    marginals: tuple[Float[np.ndarray, " size"], ...]
    strength: float

    def log_prob(self, cells: Codes, codes: Codes) -> Float[np.ndarray, " n"]:
        (first, last), (start, stop) = self._span(np.hstack([cells, codes])), self._span(cells)
        return _smoothed(last - first, stop - start, self._log_independent(codes), self.strength)

    def sample(self, cells: Codes, rng: np.random.Generator) -> Codes:
        start, stop = self._span(cells)
        position = start + rng.random(len(cells)) * (stop - start + self.strength)
        row = np.searchsorted(np.cumsum(self.counts), position, "right").clip(
            max=len(self.rows) - 1
        )
        codes, novel = self.rows[row, cells.shape[1] :], position >= stop
        for column, counts in zip(codes.T, self.marginals, strict=True):
            column[novel] = rng.choice(len(counts), novel.sum(), p=counts / counts.sum())
        return codes

    def _span(self, prefixes: Codes) -> tuple[np.ndarray, np.ndarray]:
        """Where the training rows that begin with each prefix start and stop, in sorted order."""
        known, wanted = _keys(self.rows[:, : prefixes.shape[1]]), _keys(prefixes)
        before = np.r_[0, np.cumsum(self.counts)]
        return before[known.searchsorted(wanted)], before[known.searchsorted(wanted, "right")]

    def _log_independent(self, codes: Codes) -> Float[np.ndarray, " n"]:
        total = np.zeros(len(codes))
        for column, counts in zip(codes.T, self.marginals, strict=True):
            total += np.log(np.where(counts > 0, counts, UNSEEN_COUNT) / counts.sum())[column]
        return total


def _smoothed(
    count: np.ndarray, total: np.ndarray, log_independent: np.ndarray, strength: float
) -> np.ndarray:
    with np.errstate(divide="ignore"):
        top = np.logaddexp(np.log(count), np.log(strength) + log_independent)
    return top - np.log(total + strength)


@register
class Regions(eqx.Module):
    """A decision tree over given numbers, whose leaves differ in their categories' frequencies."""

    feature: Int[np.ndarray, " nodes"]
    threshold: Float[np.ndarray, " nodes"]
    children: Int[np.ndarray, "nodes 2"]

    def __call__(self, numbers: Float[np.ndarray, "n given"]) -> Int[np.ndarray, " n"]:
        node = np.zeros(len(numbers), int)
        while (rows := np.flatnonzero(self.feature[node] >= 0)).size:
            at = node[rows]
            above = numbers[rows, self.feature[at]].astype(np.float32) > self.threshold[at]
            node[rows] = self.children[at, above.astype(int)]
        return node
