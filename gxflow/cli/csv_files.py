"""CSV files as people save them."""

import csv
import dataclasses
import io
import itertools
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import pandas as pd

from ..storage.files import FORMULA, PathLike, as_text

_SEPARATORS = "\t;|,"
_SAMPLED_LINES = 200
# Not pandas's list, in which "None" would erase a category.
_EMPTY = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null")
_NUMBER = re.compile(r"[-+]?(?:\d[\d.,]*|[.,]\d+)(?:[eE][-+]?\d+)?")
_MAYBE_CODE = re.compile(r"0(?<![\w.:/-]0)\d+(?![\w.:/-])")
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;]*\n', re.IGNORECASE)
_DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+(?:[eE][-+]?\d+)?")
# From pandas 3.1 on this is the default, and the option is deprecated.
_EXACT_FLOATS: dict[str, Any] = (
    {"float_precision": "round_trip"} if [*map(int, pd.__version__.split(".")[:2])] < [3, 1] else {}
)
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
            f"{path} is not {options.encoding.removesuffix('-sig')} text ({error}). Save it as "
            "plain CSV in UTF-8, not compressed, or name its encoding, as in --encoding cp1252 or "
            "--encoding utf-16."
        ) from None
    text, stated = text.split("\n", options.skip)[-1], None
    if hint := _SEPARATOR_LINE.match(text):
        text, stated = text[hint.end() :], hint[1]
    lines = list(itertools.islice(io.StringIO(text), _SAMPLED_LINES))
    head = [line for line in lines if line.strip()]
    sep = {"tab": "\t", "\\t": "\t", "space": " "}.get(options.sep or "", options.sep) or stated
    sep = sep or max(_SEPARATORS, key=lambda sep: _regularity(_split(head, sep)))
    empty = {*_EMPTY, *options.na}
    if options.header is None and (
        title := _title_lines(
            [_split([line], sep)[0] if line.strip() else [] for line in lines], empty
        )
    ):
        text, head = text.split("\n", title)[-1], [line for line in lines[title:] if line.strip()]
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
    decimal = options.decimal or _decimal_mark(path, rows[has_header:], sep)
    codes = _coded_columns(text, sep)
    forced = {i for i, label in enumerate(labels) if str(label) in options.text}
    if unknown := set(options.text) - set(map(str, labels)):
        raise ValueError(f"{path} has no column {unknown.pop()!r}. It has {labels}.")
    countries = _country_columns(rows[has_header:]) - set(
        range(width) if "NA" in options.na else ()
    )
    empties = [empty - {"NA"} if i in countries else empty for i in range(max(width, len(labels)))]
    blank = itertools.takewhile(lambda line: not line.strip(f'{sep}" \t\n'), io.StringIO(text))
    try:
        frame = pd.read_csv(
            io.StringIO(text),
            sep=r"\s+" if sep == " " else sep,
            header=None,
            names=range(max(width, len(labels))),
            skiprows=len(list(blank)) + has_header,
            decimal=decimal,
            na_values={i: list(words) for i, words in enumerate(empties)},
            keep_default_na=False,
            skipinitialspace=sep != "\t",
            dtype=dict.fromkeys(codes | forced, object),
            low_memory=False,
            **_EXACT_FLOATS,
        )
    except pd.errors.ParserError as error:
        raise ValueError(f"{path}: {str(error).strip()}. Fix that line, or pass --sep.") from None
    _refuse_extra_cells(path, frame, len(labels))
    columns = [_tidy(frame[i], empties[i], i in forced) for i in range(len(labels))]  # pyright: ignore[reportArgumentType]
    frame = pd.concat(columns, axis=1, keys=labels)
    # Spreadsheets leave rows of bare separators. With one column, such a row is an empty cell.
    return frame.dropna(how="all").reset_index(drop=True) if len(labels) > 1 else frame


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


def _title_lines(rows: list[list[str]], empty: set[str]) -> int:
    """The lines above a table whose header is plain to see: full, and text over some numbers."""
    filled = [sum(map(bool, row)) for row in rows]
    first = next((i for i, count in enumerate(filled) if count > 1), 0)
    if not any(filled[:first]) or first > 10 or len(rows) < first + 3:
        return 0
    if any(row[0].startswith("```") for row in rows[:first] if row):
        return 0  # the closing fence would pass for a row
    header, below = rows[first], [row for row in rows[first + 1 :] if any(row)]
    is_full = filled[first] >= max(filled[first:]) - (not header[0])
    names = [cell for cell in header if cell]
    is_text = not any(_NUMBER.fullmatch(cell) or cell in empty for cell in names)
    recurs = any(
        cell and cell == other for row in below for cell, other in zip(header, row, strict=False)
    )
    return first if is_full and is_text and not recurs else 0


def _country_columns(rows: list[list[str]]) -> set[int]:
    """Among other codes of two capitals, NA is Namibia or North America."""
    columns = ({*column} - {"", "NA"} for column in itertools.zip_longest(*rows, fillvalue=""))
    return {
        i
        for i, cells in enumerate(columns)
        if len(cells) > 1
        and all(re.fullmatch("[A-Z]{2,4}", c) for c in cells)
        and any(len(c) == 2 for c in cells)
    }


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


def _decimal_mark(path: PathLike, rows: list[list[str]], sep: str) -> str:
    """Where commas do not separate cells, 1,234 could be either number, and so could 1.234."""
    numbers = [cell for row in rows for cell in row if _NUMBER.fullmatch(cell)]
    commas = [cell for cell in numbers if _DECIMAL_COMMA.fullmatch(cell)]
    if sep != "," and commas and not any("." in cell for cell in numbers):
        if not all(_GROUPED.fullmatch(cell.replace(",", ".")) for cell in commas):
            return ","
        if sep == ";":
            raise ValueError(
                f"{path} has {commas[0]}, whose comma could mark decimals or thousands. "
                "Pass --decimal ',' for the first, or --decimal '.' for the second."
            )
    if sep != ";":
        return "."
    for column in itertools.zip_longest(*rows, fillvalue=""):
        dotted = [cell for cell in column if "." in cell]
        whole = [cell for cell in column if re.fullmatch(r"-?\d{3}", cell)]
        if dotted and whole and all(map(_GROUPED.fullmatch, dotted)):
            raise ValueError(
                f"{path} has {dotted[0]} beside {whole[0]} in one column. If that is a decimal "
                "point, pass --decimal '.'; if it groups thousands, save the file without it."
            )
    return "."


def _refuse_extra_cells(path: PathLike, frame: pd.DataFrame, named: int) -> None:
    extra = frame.iloc[:, named:].notna().to_numpy().any(1)
    if extra.any():
        raise ValueError(
            f"Data row {extra.argmax() + 1} of {path} has more cells than the header's {named}. "
            "Fix the row or the header, or pass --sep and --decimal."
        )
