"""A table's columns as numbers, and back."""

from typing import Any

import equinox as eqx
import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from ...storage import register
from ..cells import as_floats, spelling
from ..columns import LeftOut

#: The code of a value that training never saw. An empty cell has the code 0.
UNKNOWN = -1


@register
class NumberColumn(eqx.Module):
    """Real or whole numbers. The flow sees them less `offset`, so that float32 resolves them."""

    name: Any
    dtype: str
    whole: bool
    sparse: bool  # whether training saw empty cells
    offset: float
    typical: float
    low: float
    high: float

    def describe(self) -> str:
        kind = "whole numbers" if self.whole else "real numbers"
        return kind + (", some empty" if self.sparse else "")

    def encode(self, series: pd.Series) -> Float[np.ndarray, " n"]:
        """Empty cells are NaN."""
        return as_floats(series) - self.offset

    def decode(self, values: Float[np.ndarray, " n"]) -> pd.Series:
        if self.whole:
            values = np.round(values + self.offset) + 0.0  # no negative zero
        else:
            # Digits past float32's would be noise in a file.
            scale = 10.0 ** (6 - np.floor(np.log10(np.abs(values).clip(1e-30))))
            values = np.round(values * scale) / scale + self.offset
        series = pd.Series(values.clip(self.low, self.high))
        needs_gaps = self.dtype.startswith(("int", "uint")) and series.hasnans
        return series if needs_gaps else series.astype(self.dtype)


@register
class TextColumn(eqx.Module):
    """Categories: text, true or false, or anything in a pandas categorical."""

    name: Any
    dtype: str
    values: tuple
    ordered: bool = False

    def describe(self) -> str:
        return f"{len(self.values)} " + ("category" if len(self.values) == 1 else "categories")

    def encode(self, series: pd.Series) -> Int[np.ndarray, " n"]:
        known = {spelling(value): code for code, value in enumerate(self.values, 1)}
        indices, distinct = pd.factorize(series)
        codes = [known.get(spelling(v), UNKNOWN) if spelling(v) else 0 for v in distinct]
        return np.array([*codes, 0], np.int32)[indices]

    def decode(self, codes: Int[np.ndarray, " n"]) -> pd.Series:
        series = pd.Series(pd.Categorical.from_codes(codes - 1, self.values, self.ordered))  # pyright: ignore[reportArgumentType]
        if self.dtype == "category":
            return series
        # A plain bool has no empty value, and before pandas 3 neither has "str".
        typed = series.astype(object).astype(self.dtype)
        return typed if typed.hasnans == series.hasnans else series.astype(object)


Column = NumberColumn | TextColumn | LeftOut
