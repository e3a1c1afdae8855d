"""CSV files as people save them."""

import csv
import dataclasses
import io
import itertools
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import pandas as pd

from ..storage.files import FORMULA, PathLike, as_text

_SEPARATORS = "\t;|,"
_SAMPLED_LINES = 200
# Not pandas's list, in which "None" would erase a category.
_EMPTY = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null")
_NUMBER = re.compile(r"[-+]?(?:\d[\d.,]*|[.,]\d+)(?:[eE][-+]?\d+)?")
_MAYBE_CODE = re.compile(r"0(?<![\w.:/-]0)\d+(?![\w.:/-])")
_GROUPED = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")


@dataclasses.dataclass(frozen=True)
class CsvOptions:
    """What settles an ambiguous file. Each is a flag of the `gxflow` command."""

    sep: str | None = None
    decimal: str | None = None
    encoding: str = "utf-8-sig"
    header: bool | None = None
    skip: int = 0
    na: Sequence[str] = ()
    text: Sequence[str] = ()


def read_csv(path: PathLike, options: CsvOptions, names: Sequence | None = None) -> pd.DataFrame:
    """Read a table. A file with no header takes `names` if they fit, or else `column_1` and on."""
    try:
        text = Path(path).read_text(options.encoding)
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"{path} is not {options.encoding.removesuffix('-sig')} text ({error}). Save it as CSV "
            "in UTF-8, or name its encoding, as in --encoding cp1252 or --encoding utf-16."
        ) from None
    text = text.split("\n", options.skip)[-1]
    head = [line for line in itertools.islice(io.StringIO(text), _SAMPLED_LINES) if line.strip()]
    sep = {"tab": "\t", "\\t": "\t", "space": " "}.get(options.sep or "", options.sep)
    sep = sep or max(_SEPARATORS, key=lambda sep: _regularity(_split(head, sep)))
    empty = {*_EMPTY, *options.na}
    rows = [row for row in _split(head, sep) if any(row)]
    if not rows:
        raise ValueError(f"{path} holds no rows.")
    if options.header is None:
        _refuse_title(path, rows)
    has_header = _has_header(path, rows, empty) if options.header is None else options.header
    width = max(map(len, rows))
    if has_header:
        labels = [_from_text(name) or f"Unnamed: {i}" for i, name in enumerate(rows[0])]
    elif names is not None and len(names) == width:
        labels = list(names)
    else:
        labels = [f"column_{i + 1}" for i in range(width)]
    if options.decimal is None:
        _refuse_ambiguous_marks(path, rows[has_header:], sep)
    codes = _coded_columns(text, sep)
    forced = {i for i, label in enumerate(labels) if str(label) in options.text}
    if unknown := set(options.text) - set(map(str, labels)):
        raise ValueError(f"{path} has no column {unknown.pop()!r}. It has {labels}.")
    blank = itertools.takewhile(lambda line: not line.strip(f'{sep}" \t\n'), io.StringIO(text))
    try:
        frame = pd.read_csv(
            io.StringIO(text),
            sep=r"\s+" if sep == " " else sep,
            header=None,
            names=range(max(width, len(labels))),
            skiprows=len(list(blank)) + has_header,
            decimal=options.decimal or ".",
            na_values=list(empty),
            keep_default_na=False,
            skipinitialspace=sep != "\t",
            dtype=dict.fromkeys(codes | forced, object),
            low_memory=False,
        )
    except pd.errors.ParserError as error:
        raise ValueError(f"{path}: {str(error).strip()}. Fix that line, or pass --sep.") from None
    _refuse_extra_cells(path, frame, len(labels))
    columns = [_tidy(frame[i], empty, i in forced) for i in range(len(labels))]  # pyright: ignore[reportArgumentType]
    return pd.concat(columns, axis=1, keys=labels)


def write_csv(file: IO[bytes], frame: pd.DataFrame) -> None:
    """Write a table, with an apostrophe before any text that a spreadsheet would run."""
    frame = frame.rename(columns=lambda name: as_text(str(name)))
    for name, series in frame.items():
        if not pd.api.types.is_numeric_dtype(series):
            cells = [as_text(v) if isinstance(v, str) else v for v in series.astype(object)]
            frame[name] = pd.Series(cells, series.index, object)
    frame.to_csv(file, index=False)


def _from_text(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and FORMULA.match(cell) else cell


def _tidy(series: pd.Series, empty: set[str], is_text: bool) -> pd.Series:
    if series.dtype.kind in "if":
        # The same type whether or not a cell is empty, so that whole numbers are written as such.
        values = series.dropna()
        whole = ((values == values.round()) & (values.abs() < 2**53)).all()
        return series.astype("Int64") if whole else series
    if series.dtype.kind in "bu":
        return series
    words = {
        v: _from_text(v.strip()) if isinstance(v, str) else v for v in series.dropna().unique()
    }
    series = series.astype(object).map({k: None if v in empty else v for k, v in words.items()})
    return series.astype("category" if is_text else object)


def _split(lines: list[str], sep: str) -> list[list[str]]:
    if sep == " ":
        return [line.split() for line in lines]
    if len(sep) != 1:
        raise ValueError(f"--sep takes one character, 'tab' or 'space', not {sep!r}.")
    rows = csv.reader(lines, delimiter=sep, skipinitialspace=sep != "\t")
    return [[cell.strip() for cell in row] for row in rows]


def _coded_columns(text: str, sep: str) -> set[int]:
    """Leading zeros mark codes, which must reach the model as they were written."""
    lines = filter(_MAYBE_CODE.search, text.splitlines())
    rows = _split(list(lines), sep)
    return {i for row in rows for i, cell in enumerate(row) if re.fullmatch(r"0\d+", cell)}


def _regularity(rows: list[list[str]]) -> tuple[float, bool]:
    """How well a separator cuts the lines into one number of cells, above one."""
    width, count = Counter(map(len, rows)).most_common(1)[0] if rows else (0, 0)
    return (count / len(rows) if width > 1 else 0), width > 1


def _refuse_title(path: PathLike, rows: list[list[str]]) -> None:
    filled = [sum(map(bool, row)) for row in rows]
    usual = sorted(filled)[len(filled) // 2]
    if 2 * filled[0] <= usual and max(filled[1:6], default=0) > filled[0] + (
        usual == 2 and not rows[0][0]
    ):
        raise ValueError(
            f"{path} begins with {' '.join(rows[0]).strip()!r}, with fewer cells than the rows "
            "below. If it is a title, pass --skip with the number of lines above the header; if "
            "the numbers have decimal commas, pass --sep ';' --decimal ','; or else pass --header "
            "or --no-header."
        )


def _has_header(path: PathLike, rows: list[list[str]], empty: set[str]) -> bool:
    first, columns = rows[0], list(itertools.zip_longest(*rows[1:], fillvalue=""))
    named = [cell for cell in first if cell]
    if len(named) > 1 and named == [str(i) for i in range(len(named))]:
        return True  # pandas's default names
    numeric = []
    for cell, below in zip(first, columns, strict=False):
        values = [value for value in below if value not in empty]
        if cell not in empty and 2 * sum(bool(_NUMBER.fullmatch(v)) for v in values) > len(values):
            numeric.append(bool(_NUMBER.fullmatch(cell)))
    if not numeric:
        return not columns or not any(
            c and c in below for c, below in zip(first, columns, strict=False)
        )
    years = len(named) > 1 and all(
        re.fullmatch(r"(19|20)\d\d", c) for c in named if _NUMBER.fullmatch(c)
    )
    if any(numeric) and (years or not all(numeric)):
        raise ValueError(
            f"The first row of {path}, {first}, could be names or data. "
            "Pass --header or --no-header."
        )
    return not numeric[0]


def _refuse_ambiguous_marks(path: PathLike, rows: list[list[str]], sep: str) -> None:
    """Where commas do not separate cells, 1.234 beside 987 may well be a thousand."""
    if sep != ";":
        return
    for column in itertools.zip_longest(*rows, fillvalue=""):
        dotted = [cell for cell in column if "." in cell]
        whole = [cell for cell in column if re.fullmatch(r"-?\d{3}", cell)]
        if dotted and whole and all(map(_GROUPED.fullmatch, dotted)):
            raise ValueError(
                f"{path} has {dotted[0]} beside {whole[0]} in one column. If that is a decimal "
                "point, pass --decimal '.'; if it groups thousands, save the file without it."
            )


def _refuse_extra_cells(path: PathLike, frame: pd.DataFrame, named: int) -> None:
    extra = frame.iloc[:, named:].notna().to_numpy().any(1)
    if extra.any():
        raise ValueError(
            f"Data row {extra.argmax() + 1} of {path} has more cells than the header's {named}. "
            "Fix the row or the header, or pass --sep and --decimal."
        )
