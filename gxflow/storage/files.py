"""The container of models and checkpoints: safetensors with a checked, versioned header."""

import contextlib
import errno
import hashlib
import json
import os
import re
import shutil
import stat
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors
import safetensors.numpy

from .migrations import FORMAT_VERSION, upgrade

PARTIAL_SUFFIX = ".partial"
# Leading apostrophes count too, so that adding one can always be undone. A lone sign is harmless.
FORMULA = re.compile(r"'*(?:[=@\t\r]|[+-].)", re.DOTALL)
_STORABLE = re.compile(r"bool|u?int(8|16|32|64)|b?float16|float(32|64)|complex64")

# What file systems answer when they cannot sync a folder, as opposed to failing to.
_CANNOT_SYNC = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EACCES, errno.EPERM, errno.EBADF}

PathLike = str | os.PathLike[str]


class DamagedFileError(ValueError):
    """A file is truncated, corrupted, or was not written by gxflow."""


def check_replaceable(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise OSError(f"{path} is a folder or a device. Name an ordinary file.")


@contextlib.contextmanager
def atomic_write(path: PathLike) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is whole and on the disk, or not at all."""
    with _replacing(path) as partial, partial.open("wb") as file:
        yield file


@contextlib.contextmanager
def _replacing(path: PathLike) -> Iterator[Path]:
    """A name to write under. The file then replaces `path`, and keeps its permissions."""
    path = Path(path).resolve()
    check_replaceable(path)
    # A folder of its own hides the file from other users, and holds a writer's temporary files.
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")
    scratch.mkdir(0o700, parents=True)
    partial = scratch / path.name
    try:
        partial.touch()
        mode = stat.S_IMODE((path if path.exists() else partial).stat().st_mode)
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        with contextlib.suppress(OSError):  # some file systems have no permissions
            partial.chmod(mode)
        partial.replace(path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    _sync_folder(path.parent)


def _sync_folder(path: Path) -> None:
    try:
        folder = os.open(path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise


def write(path: PathLike, header: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
    arrays = {name: _storable(name, array) for name, array in arrays.items()}
    text = json.dumps(header)
    metadata = {
        "gxflow_format": str(FORMAT_VERSION),
        "header": text,
        "sha256": checksum(text, arrays),
    }
    with _replacing(path) as partial:
        try:
            safetensors.numpy.save_file(arrays, partial, metadata)  # makes no copy in memory
        except safetensors.SafetensorError as error:
            raise OSError(f"Could not write {path}: {error}") from None


def _storable(name: str, array: np.ndarray) -> np.ndarray:
    if not _STORABLE.fullmatch(array.dtype.name):
        raise TypeError(f"`{name}` is {array.dtype}, which a model file cannot hold. Cast it.")
    # safetensors scrambles a transposed array, and would swap bytes after the checksum is taken.
    return np.asarray(array, array.dtype.newbyteorder("="), order="C")


def read(path: PathLike) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    Path(path).open("rb").close()  # Python's errors name the file and the cause
    try:
        with safetensors.safe_open(path, "numpy", backend="pread") as file:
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
    return upgrade(int(metadata["gxflow_format"]), json.loads(text), arrays)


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
