"""How a table's cells are arranged for the frequencies and the flow."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Bool, Float, Int

from ..._core.checks import float_dtype
from ...spaces.transforms import Transform
from ...storage import register
from ..cells import check_names
from .columns import Column, NumberColumn, TextColumn
from .frequencies import Regions

_ONE_HOT_LIMIT = 16


class Cells(NamedTuple):
    """The given or the modelled columns of some rows."""

    codes: Int[np.ndarray, "n text"]
    numbers: Float[np.ndarray, "n numeric"]  # with typical values in the empty cells
    empty: Bool[np.ndarray, "n numeric"]


@register
class Layout(eqx.Module):
    """A table's columns, and which of them are given."""

    columns: tuple[Column, ...]
    given: tuple

    def pick[C: (NumberColumn, TextColumn)](self, kind: type[C], *, given: bool) -> list[C]:
        return [c for c in self.columns if isinstance(c, kind) and (c.name in self.given) == given]

    def encode(self, frame: pd.DataFrame, *, given: bool) -> Cells:
        text, numeric = self.pick(TextColumn, given=given), self.pick(NumberColumn, given=given)
        check_names(frame, [column.name for column in (*text, *numeric)])
        numbers = _stack(numeric, frame, float)
        empty = np.isnan(numbers)
        typical = np.array([column.typical - column.offset for column in numeric])
        return Cells(_stack(text, frame, np.int32), np.where(empty, typical, numbers), empty)

    def sparse(self, *, given: bool) -> Bool[np.ndarray, " numeric"]:
        return np.array([c.sparse for c in self.pick(NumberColumn, given=given)], bool)

    def categories(self, cells: Cells, *, given: bool) -> Int[np.ndarray, "n k"]:
        """The text codes, then a flag for each column that had empty cells in training."""
        return np.hstack([cells.codes.clip(0), cells.empty[:, self.sparse(given=given)]])

    def strata(self, given: Cells, regions: Regions | None) -> Int[np.ndarray, "n k"]:
        """What the modelled categories' frequencies depend on."""
        leaves = np.zeros(len(given.numbers), int) if regions is None else regions(given.numbers)
        return np.hstack([leaves[:, None], self.categories(given, given=True)])

    def condition(self, given: Cells, modelled: Cells) -> Float[np.ndarray, "n c"]:
        """The flow's condition: the empty flags, every category, then the given numbers."""
        categories = self.categories(given, given=True), self.categories(modelled, given=False)
        return np.hstack([modelled.empty, *categories, given.numbers], dtype=float_dtype())


def _stack(columns: Sequence[Any], frame: pd.DataFrame, dtype: Any) -> np.ndarray:
    cells = [column.encode(frame[column.name]) for column in columns]
    return np.array(cells, dtype).reshape(len(columns), len(frame)).T


@register
class RowEncoder(eqx.Module):
    """From `Layout.condition` to the net's input: one-hot or learnt categories, scaled numbers."""

    embeddings: tuple[Float[Array, "size features"] | None, ...]
    scaling: Transform | None
    sizes: tuple[int, ...] = eqx.field(static=True)
    start: int = eqx.field(static=True)

    def __call__(self, cond: Float[Array, " c"]) -> Array | None:
        stop = self.start + len(self.sizes)
        codes = cond[self.start : stop].astype(int)
        small = [(i, size) for i, size in enumerate(self.sizes) if size <= _ONE_HOT_LIMIT]
        # Code 0 lights nothing, so an empty cell that training never saw stays neutral.
        pairs = np.array([(i, code) for i, size in small for code in range(1, size)], int)
        parts = [(codes[pairs[:, 0]] == pairs[:, 1]).astype(cond.dtype)] if len(pairs) else []
        parts += [table[codes[i]] for i, table in enumerate(self.embeddings) if table is not None]
        if self.scaling is not None:
            parts.append(self.scaling.forward(cond[stop:]))
        return jnp.concatenate(parts) if parts else None


@register
class FilledCells(eqx.Module):
    """From `Layout.condition`, the numbers that the flow models: those present and not constant."""

    varies: Bool[Array, " numeric"]

    def __call__(self, cond: Float[Array, " c"]) -> Bool[Array, " numeric"]:
        return self.varies & (cond[: len(self.varies)] == 0)
