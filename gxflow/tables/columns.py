"""A table's columns as a category, a number or both, and back."""

import warnings
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np
import pandas as pd

from ..storage import register
from .cells import spelling
from .notations import Floats, Notation


class Encoded(NamedTuple):
    """A column's cells. NaN stands for what is not known or does not exist."""

    codes: Floats
    numbers: Floats
    is_empty: np.ndarray
    is_new: np.ndarray  # a value that the model has no place for


@register
class Categories(eqx.Module):
    """Text, true or false, or anything in a categorical. An empty cell is the last category."""

    name: Any
    dtype: str
    values: tuple
    ordered: bool
    has_empty: bool
    has_number = False

    @property
    def size(self) -> int:
        return len(self.values) + self.has_empty

    def describe(self) -> str:
        noun = "category" if len(self.values) == 1 else "categories"
        return f"{len(self.values)} {noun}" + ", some empty" * self.has_empty

    def encode(self, series: pd.Series) -> Encoded:
        empty = len(self.values)
        known = {spelling(value): code for code, value in enumerate(self.values)} | {"": empty}
        indices, distinct = pd.factorize(series)
        distinct_codes = [known.get(spelling(value), np.nan) for value in distinct]
        codes = np.array([*distinct_codes, empty], float)[indices]
        nothing = np.full(len(codes), np.nan)
        return Encoded(
            np.where(codes < self.size, codes, np.nan), nothing, codes == empty, np.isnan(codes)
        )

    def decode(self, codes: Floats, numbers: Floats) -> pd.Series:
        codes = np.where((codes >= 0) & (codes < len(self.values)), codes, -1).astype(int)
        values = pd.Index(self.values, dtype=object if self.dtype != "category" else None)
        series = pd.Series(pd.Categorical.from_codes(codes, values, self.ordered))  # pyright: ignore[reportArgumentType]
        if self.dtype == "category":
            return series
        # A plain bool or integer has no empty value, and before pandas 3 neither has "str".
        series = series.astype(object)
        if (
            series.hasnans
            and self.dtype.startswith(("bool", "int", "uint"))
            and self.dtype != "boolean"
        ):
            return series
        typed = series.astype(self.dtype)
        return typed if typed.hasnans == series.hasnans else series


@register
class Numbers(eqx.Module):
    """Numbers, of which some values may be atoms, with probabilities of their own.

    A code says whether a cell is a free number, one of the atoms, or empty.

    Attributes:
        has_number: Whether there are free numbers. If so, they have the code 0.
        step: The spacing of the values that free numbers take, or 0 if they take any.
        origin: One of those values. The model sees numbers less it, so that float32 resolves them.
        low: Free numbers are reflected back above this.
        high: And below this.
        bounds: The user's limits, outside which a value is impossible.
        seen: Limits well outside the training values.
    """

    name: Any
    notation: Notation
    atoms: tuple[float, ...]
    has_number: bool
    has_empty: bool
    step: float
    origin: float
    low: float
    high: float
    bounds: tuple[float, float]
    seen: tuple[float, float]

    @property
    def size(self) -> int:
        """The number of codes, or 0 if every cell is a free number."""
        size = self.has_number + len(self.atoms) + self.has_empty
        return 0 if size == self.has_number else size

    @property
    def ordered(self) -> bool:
        return not self.has_number

    @property
    def is_whole(self) -> bool:
        return self.step >= 1 and self.step % 1 == 0 and self.origin % 1 == 0

    def describe(self) -> str:
        words = self.notation.noun or ("whole numbers" if self.is_whole else "real numbers")
        if not self.has_number:
            words += f", {len(self.atoms)} distinct"
        elif self.atoms:
            words += f", {len(self.atoms)} of them common"
        if self.has_number and self.step not in (0, 1) and not self.notation.noun:
            words += f", in steps of {self.step:g}"
        return words + ", some empty" * self.has_empty

    def encode(self, series: pd.Series) -> Encoded:
        values = self.notation.read(series)
        if np.isinf(values).any():
            raise ValueError(
                f"Column {self.name!r} holds infinity in data row {np.isinf(values).argmax() + 1}. "
                "Empty that cell or drop the row."
            )
        is_empty, atoms = np.isnan(values), np.array(self.atoms or [np.nan])
        nearest = np.searchsorted((atoms[1:] + atoms[:-1]) / 2, np.nan_to_num(values))
        tolerance = self.step / 100 or 1e-7 * np.abs(atoms[nearest] - self.origin)
        is_atom = np.abs(values - atoms[nearest]) <= tolerance
        is_free = ~is_atom & ~is_empty
        # With no free numbers, a new value stands as its nearest atom.
        codes = np.where(is_free & self.has_number, 0, nearest + self.has_number)
        codes = np.where(is_empty, self.size - 1 if self.has_empty else np.nan, codes)
        numbers = np.where(is_free, values - self.origin, np.nan)
        return Encoded(codes, numbers, is_empty, is_free & (not self.has_number))

    def decode(self, codes: Floats, numbers: Floats) -> pd.Series:
        return self.notation.write(self.values(codes, numbers))

    def values(self, codes: Floats, numbers: Floats) -> Floats:
        low, high = self.low - self.origin, self.high - self.origin
        numbers = np.where(
            numbers < low, 2 * low - numbers, np.where(numbers > high, 2 * high - numbers, numbers)
        )
        numbers = numbers.clip(low + self.step / 100, high - self.step / 100)
        if not self.step:  # digits past float32's would be noise in a file
            scale = 10.0 ** (6 - np.floor(np.log10(np.abs(numbers).clip(1e-30))))
            numbers = np.round(numbers * scale) / scale
        free = self.rounded(numbers + self.origin).clip(self.low, self.high)
        if not self.size:
            return free
        table = np.array([*[np.nan] * self.has_number, *self.atoms, np.nan, np.nan])
        return np.where(
            (codes == 0) & self.has_number, free, table[np.nan_to_num(codes, nan=-1).astype(int)]
        )

    def rounded(self, values: Floats) -> Floats:
        if not self.step:
            return values
        return np.round(
            self.origin + self.step * np.round((values - self.origin) / self.step),
            0 if self.is_whole else 6,
        )

    def warn_if_far(self, series: pd.Series) -> None:
        values = self.notation.read(series)
        if (is_far := (values < self.seen[0]) | (values > self.seen[1])).any():
            warnings.warn(
                f"Column {self.name!r} is {series.iloc[is_far.argmax()]}, far outside what "
                "training saw, "
                f"so the result is a guess ({is_far.sum()} such rows).",
                RuntimeWarning,
                stacklevel=5,
            )

    def log_cell(self, cells: Encoded) -> Floats:
        """What makes every score of whole numbers a probability, and of decimals a density."""
        is_free = ~np.isnan(cells.numbers) & self.has_number
        if not self.step or not self.has_number:
            return np.zeros(len(is_free))
        return np.log(self.step) * (
            is_free if self.is_whole else -1.0 * (~is_free & ~cells.is_empty)
        )


@register
class LeftOut(eqx.Module):
    """A column that is not modelled."""

    name: Any
    reason: str

    def describe(self) -> str:
        return f"left out: {self.reason}"


Column = Categories | Numbers | LeftOut
