"""Reading a frame's cells, whatever holds them."""

import unicodedata
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float


def as_frame(rows: Any, name: str) -> pd.DataFrame:
    """A pandas frame, from one, from a polars frame, or from a dict of values or of columns."""
    if is_polars(rows):
        return pd.DataFrame({column.name: _from_polars(column) for column in rows.get_columns()})
    if isinstance(rows, Mapping):
        is_one_row = not any(map(np.ndim, rows.values()))
        return pd.DataFrame({k: np.ravel(v) for k, v in rows.items()} if is_one_row else rows)
    if not isinstance(rows, pd.DataFrame):
        raise TypeError(
            f"This model was trained on a data frame, so `{name}` must be one, or a dict."
        )
    return rows


def is_polars(rows: Any) -> bool:
    return type(rows).__module__.startswith("polars.")


def _from_polars(column: Any) -> pd.Series:
    if column.dtype.is_integer() and column.null_count():
        return pd.Series(column.to_list(), dtype=str(column.dtype))
    is_plain = column.dtype.is_integer() or column.dtype.is_float()
    return pd.Series(column.to_numpy() if is_plain else column.to_list())


def to_polars(frame: pd.DataFrame) -> Any:
    import polars  # pyright: ignore[reportMissingImports]

    cells = {
        str(name): c.astype(object).where(c.notna(), None).tolist() for name, c in frame.items()
    }
    return polars.DataFrame(cells, strict=False)


def check_names(frame: pd.DataFrame, names: Collection) -> None:
    if frame.columns.has_duplicates:
        repeated = list(frame.columns[frame.columns.duplicated()])  # pyright: ignore[reportArgumentType]
        raise ValueError(f"More than one column is called {repeated[0]!r}. Rename them.")
    if missing := [name for name in names if name not in frame.columns]:
        raise ValueError(
            f"These rows have no column {missing[0]!r}, only {list(frame.columns)}. "
            "Add it, or correct the name."
        )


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
    # `to_numeric` tells what is a number, but can be off in the last digit.
    numbers = (
        words.where(pd.notna(pd.to_numeric(words, errors="coerce")), "nan").to_numpy().astype(float)
    )
    other = np.isnan(numbers) & ~words.str.lower().isin(["", "na", "nan", "none", "null"])
    return np.append(numbers, np.nan)[indices], np.append(other, False)[indices]


def as_floats(series: pd.Series) -> Float[np.ndarray, " n"]:
    return refusing_others(series, *parse_numbers(series))


def refusing_others(
    series: pd.Series, numbers: np.ndarray, other: np.ndarray
) -> Float[np.ndarray, " n"]:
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
