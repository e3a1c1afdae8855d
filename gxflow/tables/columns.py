"""A table's columns as numbers, and back."""

import unicodedata
from typing import Any

import equinox as eqx
import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from ..storage import register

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


@register
class LeftOut(eqx.Module):
    """A column that is not modelled."""

    name: Any
    reason: str

    def describe(self) -> str:
        return f"left out: {self.reason}"


Column = NumberColumn | TextColumn | LeftOut


def spelling(value: Any) -> str:
    """What identifies a category, however a reader typed it: 3, 3.0 and " 3" are one."""
    is_whole = isinstance(value, float | np.floating) and float(value).is_integer()
    return unicodedata.normalize("NFC", str(int(value) if is_whole else value).strip())


def parse_numbers(series: pd.Series) -> tuple[Float[np.ndarray, " n"], np.ndarray]:
    """The cells as numbers, and a mask of those that hold something else."""
    if pd.api.types.is_numeric_dtype(series):
        return series.to_numpy(float, na_value=np.nan), np.zeros(len(series), bool)
    indices, distinct = pd.factorize(series)
    words = pd.Series([spelling(value) for value in distinct], dtype=object)
    numbers = np.asarray(pd.to_numeric(words, errors="coerce"), float)
    other = np.isnan(numbers) & ~words.str.lower().isin(["", "na", "nan", "none", "null"])
    return np.append(numbers, np.nan)[indices], np.append(other, False)[indices]


def as_floats(series: pd.Series) -> Float[np.ndarray, " n"]:
    numbers, other = parse_numbers(series)
    if other.any():
        row = int(other.argmax())
        raise ValueError(
            f"Column {series.name!r} holds numbers, but data row {row + 1} holds "
            f"{series.iloc[row]!r} ({other.sum()} such cells). If that means an empty cell, say so "
            f"with --na {series.iloc[row]!r}; for decimal commas, pass --decimal ','; if the "
            f"column holds categories, pass --text {series.name!r}. In Python, clean the column or "
            "cast it to 'category'."
        )
    return numbers
