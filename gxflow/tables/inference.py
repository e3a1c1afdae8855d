"""Deciding how to treat each column of a data frame."""

import dataclasses
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd

from .cells import check_names, parse_numbers, spelling
from .columns import Categories, Column, LeftOut, Numbers
from .notations import Dressed, Durations, Moments, Notation, Plain
from .numbers import fit_numbers

MAX_COLUMNS = 2_000
MAX_CATEGORIES = 50_000

_SAMPLED_VALUES = 2_000
_FEW_MOMENTS = 128  # such a column holds slots, and samples stay on them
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
        if column.name in bounds and not isinstance(column, Numbers):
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


def _infer(series: pd.Series, is_given: bool, bounds: tuple | None) -> Column:
    series = _in_plain_types(series)
    name, dtype = series.name, series.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        return _categories(series, list(dtype.categories), bool(dtype.ordered))
    if isinstance(dtype, pd.PeriodDtype | pd.IntervalDtype):
        return LeftOut(name, "periods or intervals; cast them to 'category' to model them")
    if dtype.kind == "c":
        return LeftOut(name, "complex numbers")
    if dtype.kind in "mM":
        return _numbers(
            series, (Moments if dtype.kind == "M" else Durations)(str(dtype)), is_given, bounds
        )
    if (
        dtype.kind in "iu"
        and series.notna().any()
        and max(-int(series.min()), int(series.max())) > 2**53
    ):
        return _as_text(series, "integers above 2^53, which floats would round")
    if dtype.kind in "iuf":
        return _numbers(series, Plain(str(dtype)), is_given, bounds)
    if pd.api.types.is_object_dtype(dtype) and not all(map(pd.api.types.is_hashable, series)):
        return LeftOut(name, "lists or other containers")
    return _infer_from_text(series, is_given, bounds)


def _in_plain_types(series: pd.Series) -> pd.Series:
    dtype = series.dtype
    if isinstance(dtype, pd.SparseDtype):
        return series.sparse.to_dense()
    if str(dtype).startswith("dictionary<"):
        return series.astype(object).astype("category")
    if isinstance(dtype, pd.ArrowDtype) and dtype.kind not in "iufbU":
        return pd.Series(
            series.astype(object).where(series.notna(), None).tolist(),
            series.index,
            name=series.name,
        )
    return series


def _infer_from_text(series: pd.Series, is_given: bool, bounds: tuple | None) -> Column:
    counts = series.value_counts(sort=False)
    counts = counts.loc[[bool(spelling(value)) for value in counts.index]]
    if counts.empty:
        return LeftOut(series.name, "empty")
    every = pd.Series([spelling(value) for value in counts.index], dtype=object)
    words, weights = every.head(_SAMPLED_VALUES), np.asarray(counts)[:_SAMPLED_VALUES]

    def mostly(matches: Any) -> bool:
        # A common marker such as "?" must not outvote many distinct numbers.
        return np.average(matches, weights=weights) > 0.5 or (
            len(words) > 4 and np.mean(matches) > 0.7
        )

    if mostly([bool(_DATE.fullmatch(word)) for word in words]):
        readings = Moments.readings(every)
        is_slots = len(every) <= min(_FEW_MOMENTS, counts.sum() / 5) and not is_given
        if len(readings) == 1 and not is_slots:
            return _numbers(series, readings[0], is_given, bounds)
        fault = "whose days could be months" if readings else "in several formats"
        return _as_text(series, f"dates or times {fault}; convert them with pd.to_datetime")
    is_code = words.str.fullmatch(r"0\d+").any() and words.str.fullmatch(r"\d+").all()
    is_dressed = [bool(_DRESSED_NUMBER.fullmatch(word)) for word in words]
    if is_code or not mostly(np.isfinite(parse_numbers(words)[0]) | is_dressed):
        return _as_text(series, "identifiers or free text")
    if words.str.fullmatch(r"-?\d{16,}").any():
        return _as_text(series, "integers above 2^53, which floats would round")
    return _numbers(series, Dressed.of(every) or Plain("float64"), is_given, bounds)


def _as_text(series: pd.Series, reason: str) -> Column:
    """Categories if values recur, or else left out for this reason."""
    distinct = series.dropna().unique()
    if len(distinct) > max(10, series.count() / 2):
        return LeftOut(series.name, reason)
    return _categories(series, sorted(distinct, key=spelling))


def _categories(series: pd.Series, values: list, ordered: bool = False) -> Column:
    plain = [value.item() if isinstance(value, np.generic) else value for value in values]
    plain = [v if isinstance(v, bool | int | float) else spelling(v) for v in plain]
    distinct = tuple({spelling(value): value for value in plain if spelling(value)}.values())
    if len(distinct) > MAX_CATEGORIES:
        raise ValueError(
            f"Column {series.name!r} has {len(distinct)} categories, over the limit of "
            f"{MAX_CATEGORIES}. Merge the rare ones, or drop it."
        )
    column = Categories(series.name, str(series.dtype), distinct, ordered, False)
    is_empty = column.encode(series).is_empty
    return (
        LeftOut(series.name, "empty")
        if is_empty.all()
        else dataclasses.replace(column, has_empty=bool(is_empty.any()))
    )


def _numbers(series: pd.Series, notation: Notation, is_given: bool, bounds: tuple | None) -> Column:
    cells = notation.read(series)
    values = cells[np.isfinite(cells)]  # `encode` refuses infinity
    if not len(values):
        return LeftOut(series.name, "empty")
    low, high = (
        far if side is None else float(side)
        for side, far in zip(bounds or (None, None), (-np.inf, np.inf), strict=True)
    )
    if not low <= values.min() <= values.max() <= high:
        raise ValueError(
            f"Column {series.name!r} runs from {values.min():g} to {values.max():g}, outside its "
            f"bounds {bounds}. Give bounds that hold all the data."
        )
    is_whole = isinstance(notation, Plain) and np.all(values == np.round(values))
    if (
        is_whole
        and not is_given
        and (reason := _names_rows(series.name, values, np.unique(values)))
    ):
        return LeftOut(series.name, reason)
    return fit_numbers(
        series.name,
        notation,
        np.where(np.isinf(cells), np.nan, cells),
        series.dtype,
        is_given,
        (low, high),
    )


def _names_rows(name: Any, values: np.ndarray, distinct: np.ndarray) -> str | None:
    is_years = distinct[0] >= 1500 and distinct[-1] <= 2200 and not _ID_NAME.search(str(name))
    if len(values) < 10 or is_years:
        return None
    if len(distinct) == len(values) and np.ptp(distinct) < 2 * len(values) and len(values) >= 20:
        return "row numbers"
    if _ID_NAME.search(str(name)) and len(distinct) > 0.9 * len(values):
        return "identifiers"
    return None
