"""Exact linear relations between columns, such as age = death - birth."""

from typing import Any

import equinox as eqx
import numpy as np

from ..storage import register
from .notations import Floats

_MOST_COLUMNS, _MOST_ROWS = 64, 5000


@register
class Relation(eqx.Module):
    """`sum(weight * column) = total` in every row. The first column follows from the others."""

    names: tuple[Any, ...]
    weights: tuple[float, ...]
    total: float

    def gaps(self, values: dict[Any, Floats]) -> Floats:
        """How far each row is from it, with rounding counted as 0."""
        terms = np.stack(
            [w * values[name] for name, w in zip(self.names, self.weights, strict=True)]
        )
        gaps = terms.sum(0) - self.total
        return np.where(np.abs(gaps) <= 1e-9 * np.abs(terms).sum(0), 0, gaps)

    def enforce(self, values: dict[Any, Floats], is_drawn: dict[Any, np.ndarray]) -> None:
        """Recompute each row's first column that was drawn and not given."""
        gaps = np.nan_to_num(self.gaps(values))
        for name, weight in zip(self.names, self.weights, strict=True):
            values[name] = values[name] - is_drawn[name] * gaps / weight
            gaps = gaps * ~is_drawn[name]


def find_relations(values: dict[Any, Floats]) -> tuple[Relation, ...]:
    """Each gives its widest column from narrower ones, whose limits then hold."""
    spreads = {name: np.nanstd(column) for name, column in values.items()}
    varying = (name for name in values if spreads[name] > 0)
    names = sorted(varying, key=spreads.__getitem__)[:_MOST_COLUMNS]
    if len(names) < 2:
        return ()
    table = np.stack([values[name] for name in names], 1)
    table = table[~np.isnan(table).any(1)]
    table = np.unique(table[:: 1 + len(table) // _MOST_ROWS], axis=0)
    if len(table) < 2 * len(names) + 10:
        return ()
    scales = np.array([spreads[name] for name in names])
    z, basis, relations = (table - table.mean(0)) / scales, [], []
    for index in np.flatnonzero(z.any(0)):
        slopes = np.linalg.lstsq(z[:, basis], z[:, index])[0]
        used = np.flatnonzero(np.abs(slopes) > 1e-7)[::-1]
        others = np.array(basis, int)[used]
        weights = np.r_[
            1, [float(f"{w:.10g}") for w in -slopes[used] * scales[index] / scales[others]]
        ]
        total = float(np.median(table[:, [index, *others]] @ weights))
        relation = Relation(
            tuple(names[i] for i in (index, *others)), tuple(weights.tolist()), total
        )
        if len(used) and not np.nan_to_num(relation.gaps(values)).any():
            relations.append(relation)
        else:
            basis.append(index)
    return tuple(relations)
