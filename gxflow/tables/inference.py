"""Deciding how to treat each column of a data frame."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd

from .columns import Column, LeftOut, NumberColumn, TextColumn, as_floats, parse_numbers, spelling

MAX_COLUMNS = 2_000
MAX_CATEGORIES = 50_000

_SAMPLED_VALUES = 2_000
_FEW_WHOLE_VALUES = 32  # such a column is a scale or a code, and samples stay on it
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    rf"(?:\d{{4}}[-/](?:0[1-9]|1[0-2])|\d{{1,4}}([-/.])\d{{1,2}}\1\d{{1,4}}|\d{{1,2}}:\d\d\S*"
    rf"|\d{{1,2}}[- ]{_MONTH}[- ,]+\d{{2,4}}|{_MONTH}[- ](?:\d{{1,2}},? )?\d{{4}})(?:[ T].*)?",
    re.IGNORECASE,
)
# Numbers with separators, signs of currency or short units, which must not pass for text.
_DRESSED_NUMBER = re.compile(
    r"[(\-+\u2212$€£¥ ]*\d[\d.,'\s]*(?:[eE][-+]?\d+)?(?:\s?[%$€£¥)\-]|\s[a-zA-Z°/]{1,3})?"
)
_ID_NAME = re.compile(r"(?i:(?:^|[\W_])(?:id|index|key|row|rownames|unnamed: \d+))$|[a-z]I[Dd]$")


def infer_columns(
    frame: pd.DataFrame, given: Collection, drop: Collection, bounds: Mapping[Any, tuple]
) -> tuple[Column, ...]:
    if frame.shape[1] - len(drop) > MAX_COLUMNS:
        raise ValueError(
            f"The table has {frame.shape[1]} columns, over the limit of {MAX_COLUMNS}. "
            "Drop some, or train on an array."
        )
    check_names(frame, [*given, *drop, *bounds])
    columns = tuple(
        LeftOut(plain_name(name), "dropped")
        if name in drop
        else _infer(series.rename(plain_name(name)), name in given, bounds.get(name))
        for name, series in frame.items()
    )
    for column in columns:
        if column.name in given and isinstance(column, LeftOut):
            raise ValueError(f"Column {column.name!r} cannot be given; it is {column.describe()}.")
        if column.name in bounds and not isinstance(column, NumberColumn):
            raise ValueError(f"Column {column.name!r} takes no bounds; it is {column.describe()}.")
    if all(isinstance(column, LeftOut) or column.name in given for column in columns):
        treated = "; ".join(
            f"{c.name!r}: {'given' if c.name in given else c.describe()}" for c in columns
        )
        raise ValueError(f"No column is left to model ({treated}). Check the file and its --sep.")
    return columns


def plain_name(name: Any) -> Any:
    """A column's name in Python's own types, which a model file can hold."""
    if isinstance(name, tuple):
        return tuple(map(plain_name, name))
    name = name.item() if isinstance(name, np.number | np.str_ | np.bool_) else name
    if not isinstance(name, str | int | float):
        raise ValueError(
            f"The column name {name!r} is neither text nor a number. "
            "Convert the names with `frame.rename(columns=str)`."
        )
    return name


def check_names(frame: pd.DataFrame, names: Collection) -> None:
    if frame.columns.has_duplicates:
        repeated = list(frame.columns[frame.columns.duplicated()])  # pyright: ignore[reportArgumentType]
        raise ValueError(f"More than one column is called {repeated[0]!r}. Rename them.")
    if missing := [name for name in names if name not in frame.columns]:
        raise ValueError(
            f"These rows have no column {missing[0]!r}, only {list(frame.columns)}. "
            "Add it, or correct the name."
        )


def _infer(series: pd.Series, is_given: bool, bounds: tuple | None) -> Column:
    name, dtype = series.name, series.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        return _text_column(series, list(dtype.categories), bool(dtype.ordered))
    if dtype.kind in "mM" or isinstance(dtype, pd.PeriodDtype):
        return LeftOut(name, "dates or times")
    if dtype.kind == "c":
        return LeftOut(name, "complex numbers")
    if dtype.kind in "iuf":
        return _number_column(series, str(dtype), is_given, bounds)
    if pd.api.types.is_object_dtype(dtype) and not all(map(pd.api.types.is_hashable, series)):
        return LeftOut(name, "lists or other containers")
    counts = series.value_counts(sort=False)
    counts = counts[[bool(spelling(value)) for value in counts.index]]
    words = pd.Series([spelling(value) for value in counts.index[:_SAMPLED_VALUES]], dtype=object)
    if words.empty:
        return LeftOut(name, "empty")
    weights = np.asarray(counts)[:_SAMPLED_VALUES]

    def mostly(matches: Any) -> bool:
        # A common marker such as "?" must not outvote many distinct numbers.
        return np.average(matches, weights=weights) > 0.5 or (
            len(words) > 4 and np.mean(matches) > 0.7
        )

    if mostly([bool(_DATE.fullmatch(word)) for word in words]):
        return LeftOut(name, "dates or times")
    is_code = words.str.fullmatch(r"0\d+").any() and words.str.fullmatch(r"\d+").all()
    numeric = np.isfinite(parse_numbers(words)[0]) | [
        bool(_DRESSED_NUMBER.fullmatch(w)) for w in words
    ]
    if mostly(numeric) and not is_code:
        return _number_column(series, "float64", is_given, bounds)
    if len(counts) > max(10, counts.sum() / 2):
        return LeftOut(name, "identifiers or free text")
    return _text_column(series, sorted(counts.index, key=spelling))


def _text_column(series: pd.Series, values: list, ordered: bool = False) -> TextColumn:
    plain = [value.item() if isinstance(value, np.generic) else value for value in values]
    plain = [v if isinstance(v, bool | int | float) else spelling(v) for v in plain]
    distinct = tuple({spelling(value): value for value in plain if spelling(value)}.values())
    if len(distinct) > MAX_CATEGORIES:
        raise ValueError(
            f"Column {series.name!r} has {len(distinct)} categories, over the limit of "
            f"{MAX_CATEGORIES}. Merge the rare ones, or drop it."
        )
    return TextColumn(series.name, str(series.dtype), distinct, ordered)


def _number_column(series: pd.Series, dtype: str, is_given: bool, bounds: tuple | None) -> Column:
    numbers = as_floats(series)
    if np.isinf(numbers).any():
        raise ValueError(
            f"Column {series.name!r} holds infinity in data row {np.isinf(numbers).argmax() + 1}. "
            "Empty that cell or drop the row."
        )
    values = numbers[~np.isnan(numbers)]
    if not len(values):
        return LeftOut(series.name, "empty")
    whole = bool(np.all(values == np.round(values)))
    low, high = (
        far if side is None else float(side)
        for side, far in zip(bounds or (None, None), (-np.inf, np.inf), strict=True)
    )
    if not low <= values.min() <= values.max() <= high:
        raise ValueError(
            f"Column {series.name!r} runs from {values.min():g} to {values.max():g}, outside its "
            f"bounds {bounds}. Give bounds that hold all the data."
        )
    if whole:
        distinct = np.unique(values)
        if not is_given and (reason := _names_rows(series.name, values, distinct)):
            return LeftOut(series.name, reason)
        low, high = np.ceil(max(low, 0 if distinct[0] >= 0 else low)), np.floor(high)
        if len(distinct) <= _FEW_WHOLE_VALUES and np.ptp(distinct) < 2 * len(distinct):
            low, high = distinct[0], distinct[-1]
        if dtype.lower().startswith(("int", "uint")):
            limits = np.iinfo(dtype.lower().partition("[")[0])
            # The largest 64-bit integers round up as floats, and would wrap around.
            low, high = max(low, limits.min), min(high, np.floor(np.nextafter(limits.max + 1.0, 0)))
    typical = float(np.quantile(values, 0.5, method="nearest"))
    offset = typical if abs(typical) > 100 * values.std() else 0.0
    sparse = len(values) < len(numbers)
    return NumberColumn(series.name, dtype, whole, sparse, offset, typical, float(low), float(high))


def _names_rows(name: Any, values: np.ndarray, distinct: np.ndarray) -> str | None:
    if len(values) < 10:
        return None
    if len(distinct) == len(values) and np.ptp(distinct) < 2 * len(values) and len(values) >= 20:
        return "row numbers"
    if _ID_NAME.search(str(name)) and len(distinct) > 0.9 * len(values):
        return "identifiers"
    return None
