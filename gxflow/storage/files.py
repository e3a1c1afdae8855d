"""The container of models and checkpoints: safetensors with a checked, versioned header."""

import contextlib
import hashlib
import json
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors
import safetensors.numpy

FORMAT_VERSION = 1
PARTIAL_SUFFIX = ".partial"
# Leading apostrophes count too, so that adding one can always be undone. A lone sign is harmless.
FORMULA = re.compile(r"'*(?:[=@\t\r]|[+-].)", re.DOTALL)
_STORABLE = re.compile(r"bool|u?int(8|16|32|64)|b?float16|float(32|64)|complex64")

PathLike = str | os.PathLike[str]


class DamagedFileError(ValueError):
    """A file is truncated, corrupted, or was not written by gxflow."""


def check_replaceable(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise OSError(f"{path} is a folder or a device. Name an ordinary file.")


@contextlib.contextmanager
def atomic_write(path: PathLike) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is whole and on the disk, or not at all."""
    path = Path(path).resolve()
    check_replaceable(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    if os.name == "posix":
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def write(path: PathLike, header: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
    arrays = {name: _storable(name, array) for name, array in arrays.items()}
    text = json.dumps(header)
    metadata = {
        "gxflow_format": str(FORMAT_VERSION),
        "header": text,
        "sha256": checksum(text, arrays),
    }
    with atomic_write(path) as file:
        file.write(safetensors.numpy.save(arrays, metadata))


def _storable(name: str, array: np.ndarray) -> np.ndarray:
    if not _STORABLE.fullmatch(array.dtype.name):
        raise TypeError(f"`{name}` is {array.dtype}, which a model file cannot hold. Cast it.")
    # safetensors scrambles a transposed array, and would swap bytes after the checksum is taken.
    return np.asarray(array, array.dtype.newbyteorder("="), order="C")


def read(path: PathLike) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    Path(path).open("rb").close()  # Python's errors name the file and the cause
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            _check_version(path, metadata.get("gxflow_format", ""))
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise DamagedFileError(
            f"{path} is truncated or is not a safetensors file ({error}). "
            "Copy it again, or use a file written by gxflow."
        ) from None
    text = metadata.get("header", "")
    if checksum(text, arrays) != metadata.get("sha256"):
        raise DamagedFileError(f"{path} is damaged: its checksum is wrong. Restore it from a copy.")
    return json.loads(text), arrays


def checksum(text: str, arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.name} {list(array.shape)}".encode())
        digest.update(np.ravel(array).view(np.uint8).data)
    return digest.hexdigest()


def _check_version(path: PathLike, version: str) -> None:
    if not version.isdecimal():
        raise DamagedFileError(
            f"{path} is a safetensors file, but not one written by gxflow. Save it with `gx.save`."
        )
    if int(version) > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, but this gxflow reads up to version "
            f"{FORMAT_VERSION}. Upgrade gxflow."
        )


def as_text(cell: str) -> str:
    """A CSV cell that a spreadsheet shows as it is, where it would have run it as a formula."""
    return f"'{cell}" if FORMULA.match(cell) else cell
