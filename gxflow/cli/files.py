"""The command's input and output files."""

import dataclasses
import os
import zipfile
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .._core.frames import is_frame
from ..storage.files import atomic_write, check_replaceable

DATA_NAMES, COND_NAMES = ("x", "x_train"), ("cond", "y", "y_train")


def is_array_file(path: Path) -> bool:
    return path.suffix.lower() in (".npy", ".npz")


def read_array(path: Path, name: str | None, usual: Sequence[str]) -> np.ndarray:
    """An .npy's array; or of an .npz, the one named, the only one, or the first of the `usual`."""
    try:
        content = np.load(path)
        if isinstance(content, np.ndarray):
            if name is None:
                return content
            raise KeyError(f"holds one array and none called {name!r}. Save several in an .npz")
        with content:
            names = list(content)
            choices = [name] if name else names if len(names) == 1 else usual
            if found := next((choice for choice in choices if choice in names), None):
                return content[found]
        raise KeyError(f"holds the arrays {names}. Name the right one with --array or --given")
    except KeyError as error:
        raise ValueError(f"{path} {error.args[0]}.") from None
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise ValueError(
            f"{path} is damaged or does not hold plain numbers. Save it again with numpy.save."
        ) from None


def read_table(path: Path, options: Namespace, names: Sequence | None = None) -> Any:
    from .csv_files import CsvOptions, read_csv

    flags = {field.name: getattr(options, field.name) for field in dataclasses.fields(CsvOptions)}
    return read_csv(path, CsvOptions(**flags), names)


def read_numbers(
    path: Path, options: Namespace, name: str | None, usual: Sequence[str], shape: tuple[int, ...]
) -> np.ndarray:
    """Rows of one `shape` for an array model, from any kind of file."""
    if is_array_file(path):
        array = read_array(path, name, usual)
        return array[None] if array.shape == shape else array
    from ..tables.cells import as_floats

    array = np.stack([as_floats(series) for _, series in read_table(path, options).items()], 1)
    if array.shape[1] != np.prod(shape):
        raise ValueError(
            f"{path} has {array.shape[1]} columns, but the model needs {np.prod(shape, dtype=int)}."
        )
    return array.reshape(len(array), *shape)


def check_output(path: Path, inputs: Sequence[Path | None], suffixes: Sequence[str] = ()) -> None:
    """Refuse a bad destination before the work, not after it."""
    if suffixes and path.suffix.lower() not in suffixes:
        raise ValueError(
            f"The output's name must end in {' or '.join(suffixes)}, not {path.name!r}."
        )
    check_replaceable(path)
    if path.exists() and any(p and p.exists() and path.samefile(p) for p in inputs):
        raise ValueError(f"Writing to {path} would destroy an input. Choose another name.")
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise ValueError(f"Cannot write in {folder}. Choose another folder.")


def write_rows(path: Path, rows: Any, name: str = "x") -> None:
    """Write a frame or an array, in the format that the path's ending names."""
    suffix = path.suffix.lower()
    with atomic_write(path) as file:
        if suffix == ".png":
            from PIL import Image

            from ..plot import tile

            Image.fromarray(tile(rows, 10 if len(rows) == 100 else None)).save(file, "PNG")
        elif suffix == ".npy":
            if is_frame(rows) and rows.select_dtypes(["number", "bool"]).shape != rows.shape:
                raise ValueError("An .npy cannot hold this table's text. Write a .csv.")
            np.save(file, rows.to_numpy(float, na_value=np.nan) if is_frame(rows) else rows)
        elif is_frame(rows):
            from .csv_files import write_csv

            write_csv(file, rows)
        else:
            flat = np.asarray(rows).reshape(len(rows), -1)
            names = [name] if rows.ndim == 1 else [f"{name}{i}" for i in range(flat.shape[1])]
            np.savetxt(file, flat, "%.9g", ",", header=",".join(names), comments="")
