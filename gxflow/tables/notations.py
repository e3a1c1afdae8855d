"""The ways that people write numbers and times, so that samples are written in the same way."""

import abc
import re
import warnings

import equinox as eqx
import numpy as np
import pandas as pd
from jaxtyping import Float
from pandas.tseries.api import guess_datetime_format

from ..storage import register
from .cells import as_floats, parse_numbers, refusing_others, spelling

Floats = Float[np.ndarray, " n"]

_DRESSED = re.compile(
    r"(?P<sign>[-+\u2212]?)(?P<prefix>[$€£¥] ?)?(?P<inner>-?)"
    r"(?P<digits>(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.(?P<decimals>\d+))?)"
    r"(?P<suffix> ?[%$€£¥]| [a-zA-Z°/]{1,3})?"
)
_CLOCKS = ("%H:%M", "%H:%M:%S", "%I:%M %p")


class Notation(eqx.Module):
    """Between a column's cells and floats, in which empty cells are NaN."""

    #: What the report calls such values, if they are not plain numbers.
    noun = None

    @abc.abstractmethod
    def read(self, series: pd.Series) -> Floats: ...

    @abc.abstractmethod
    def write(self, values: Floats) -> pd.Series: ...


@register
class Plain(Notation):
    """Numbers of one type."""

    dtype: str

    def read(self, series: pd.Series) -> Floats:
        return as_floats(series)

    def write(self, values: Floats) -> pd.Series:
        series = pd.Series(values + 0.0)  # no negative zero
        needs_gaps = self.dtype.startswith(("int", "uint")) and series.hasnans
        return series if needs_gaps else series.astype(self.dtype)


@register
class Dressed(Notation):
    """Text such as `$1,063.70` or `26.2%`."""

    prefix: str
    suffix: str
    grouped: bool
    decimals: int

    @staticmethod
    def of(words: pd.Series) -> "Dressed | None":
        """The one way in which these distinct cells are dressed, if there is one."""
        parts = words.str.extract(f"^{_DRESSED.pattern}$").dropna(subset="digits")
        prefixes, suffixes = (set(parts[name].dropna()) for name in ("prefix", "suffix"))
        grouped = bool(parts["digits"].str.contains(",").any())
        if max(len(prefixes), len(suffixes)) > 1 or not (prefixes or suffixes or grouped):
            return None
        decimals = int(parts["decimals"].fillna("").str.len().max())
        return Dressed("".join(prefixes), "".join(suffixes), grouped, decimals)

    def read(self, series: pd.Series) -> Floats:
        def undressed(cell: object) -> object:
            match = _DRESSED.fullmatch(spelling(cell))
            if (
                not match
                or match["prefix"] not in (None, self.prefix)
                or match["suffix"] not in (None, self.suffix)
            ):
                return cell
            is_negative = match["sign"] + match["inner"] not in ("", "+")
            return "-" * is_negative + match["digits"].replace(",", "")

        return refusing_others(
            series, *parse_numbers(series.astype(object).map(undressed, na_action="ignore"))
        )

    def write(self, values: Floats) -> pd.Series:
        def dressed(value: float) -> str:
            digits = f"{abs(value):{',' * self.grouped}.{self.decimals}f}"
            return f"{'-' * (value < 0)}{self.prefix}{digits}{self.suffix}"

        return pd.Series(values).map(dressed, na_action="ignore")


@register
class Moments(Notation):
    """Dates and times, as seconds. They are text in a `format`, or else have a pandas type."""

    dtype: str
    format: str | None = None
    noun = "dates or times"

    @staticmethod
    def readings(words: pd.Series) -> list["Moments"]:
        """The formats that read all these cells, one for each meaning."""
        with warnings.catch_warnings(action="ignore"):  # that a date is not day-first
            formats = [
                guess_datetime_format(w, dayfirst=first)
                for w in words[:20]
                for first in (False, True)
            ]
        meanings = {}
        for format in dict.fromkeys([*filter(None, formats), *_CLOCKS, "%d/%m/%y", "%m/%d/%y"]):
            times = pd.to_datetime(words, format=format, errors="coerce", utc=True)
            if not times.hasnans and not format.startswith("%Y-%d"):
                meanings.setdefault(tuple(times), Moments("object", format))
        return list(meanings.values())

    def read(self, series: pd.Series) -> Floats:
        is_text = self.format is not None and series.dtype.kind != "M"
        cells = (
            series.astype(object).map(spelling, na_action="ignore").replace("", None)
            if is_text
            else series
        )
        times = pd.to_datetime(
            cells, format=self.format if is_text else None, errors="coerce", utc=True
        )
        if (other := (times.isna() & cells.notna()).to_numpy()).any():
            raise ValueError(
                f"Column {series.name!r} holds dates or times, but data row "
                f"{other.argmax() + 1} holds "
                f"{series.iloc[other.argmax()]!r}. Write it as the others are, or empty it."
            )
        return (
            (times.dt.as_unit("us") - pd.Timestamp(0, tz="UTC").as_unit("us"))
            .dt.total_seconds()
            .to_numpy(float)
        )

    def write(self, values: Floats) -> pd.Series:
        times = pd.Series(np.round(values * 1e6).astype("datetime64[us]")).dt.tz_localize("UTC")
        if self.format is not None:
            return times.dt.strftime(self.format)
        return (times if "," in self.dtype else times.dt.tz_localize(None)).astype(self.dtype)


@register
class Durations(Notation):
    """Spans of time, as seconds."""

    dtype: str
    noun = "durations"

    def read(self, series: pd.Series) -> Floats:
        return pd.Series(pd.to_timedelta(series)).dt.total_seconds().to_numpy(float)

    def write(self, values: Floats) -> pd.Series:
        return pd.Series(np.round(values * 1e6).astype("timedelta64[us]")).astype(self.dtype)
