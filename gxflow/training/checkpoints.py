"""A run's folder: its lock, its checkpoints and its metrics."""

import contextlib
import shutil
import time
import uuid
import warnings
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import PyTree

from ..storage import files, trees
from ..storage.files import PathLike, atomic_write
from .history import to_csv
from .lock import exclusive

_PATTERN = "step-*.safetensors"
_BEST, _METRICS = "best.safetensors", "metrics.csv"
_SHORTEST_INTERVAL = 1.0
_INTERVAL_IN_WRITES = 50  # keeps writing to 2% of the time


class Checkpoint(NamedTuple):
    """The contents of one checkpoint file."""

    header: dict[str, Any]
    arrays: dict[str, np.ndarray]

    def part(self, name: str) -> dict[str, np.ndarray]:
        prefix = f"{name}/"
        return {k.removeprefix(prefix): v for k, v in self.arrays.items() if k.startswith(prefix)}

    def take(self, name: str) -> dict[str, np.ndarray]:
        """A part, which the checkpoint lets go of so that its memory can be reused."""
        return {key: self.arrays.pop(f"{name}/{key}") for key in self.part(name)}


def read_newest(folder: PathLike) -> tuple[Checkpoint | None, dict[Path, Exception]]:
    """The newest whole checkpoint, and what is wrong with each newer one."""
    damaged: dict[Path, Exception] = {}
    for path in sorted(Path(folder).glob(_PATTERN), reverse=True):
        try:
            return Checkpoint(*files.read(path)), damaged
        except files.DamagedFileError as error:
            damaged[path] = error
    return None, damaged


class RunFolder:
    """The sole writer of a folder. On all hosts but the first, it only reads."""

    def __init__(self, path: PathLike, *, keep: int, writes: bool) -> None:
        self.path = Path(path)
        self.keep = keep
        self.writes = writes
        self._lock = contextlib.ExitStack()
        self._writer = ThreadPoolExecutor(1, "gxflow-checkpoint")
        self._pending: Future | None = None
        self._due = 0.0
        self._best_written: Any = None
        self._damaged: dict[Path, Exception] = {}

    def __enter__(self) -> "RunFolder":
        if self.writes:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.enter_context(exclusive(self.path))
            for leftover in self.path.glob(f".*{files.PARTIAL_SUFFIX}"):
                shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
        return self

    def __exit__(self, *exception: object) -> None:
        self._writer.shutdown()
        self._lock.close()

    def set_aside(self) -> None:
        """Move the run so far into a subfolder, so that starting afresh destroys nothing."""
        old = [*self.path.glob(_BEST), *self.path.glob(_METRICS), *sorted(self.path.glob("step-*"))]
        if self.writes and old:
            name = f"previous-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
            (self.path / name).mkdir()
            for path in old:
                path.rename(self.path / name / path.name)

    def newest(self) -> Checkpoint | None:
        checkpoint, self._damaged = read_newest(self.path)
        for error in self._damaged.values():
            if checkpoint is None:
                raise files.DamagedFileError(
                    f"No checkpoint in {self.path} is whole. {error} "
                    "To start afresh, pass restart=True."
                )
            step = checkpoint.header["step"]
            warnings.warn(f"{error} Falling back to step {step}.", RuntimeWarning, stacklevel=2)
        return checkpoint

    def is_due(self) -> bool:
        idle = self._pending is None or self._pending.done()
        return idle and time.monotonic() >= self._due

    def save(self, header: dict[str, Any], parts: dict[str, PyTree], history: dict) -> None:
        """Start writing in the background. An earlier write's error is raised here."""
        self.wait()
        if self.writes:
            self._pending = self._writer.submit(self._write, header, parts, history)

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def _write(self, header: dict[str, Any], parts: dict[str, PyTree], history: dict) -> None:
        started = time.monotonic()
        arrays = {f"history/{name}": values for name, values in history.items()}
        for part, tree in parts.items():
            arrays |= {f"{part}/{name}": array for name, array in trees.arrays_of(tree).items()}
        # What `gx.load` gives for this file.
        result = next(part for part in ("best", "average", "model") if parts[part] is not None)
        model = {"kind": "model", "model": trees.describe(parts[result])}
        header = {**header, **model, "kind": "checkpoint", "model_prefix": f"{result}/"}
        try:
            while self._damaged:
                path, _ = self._damaged.popitem()
                path.replace(path.with_suffix(".damaged"))
            files.write(self.path / f"step-{header['step']:010d}.safetensors", header, arrays)
            # Windows cannot replace a file that is open. The checkpoint holds all of both.
            if parts["best"] is not self._best_written:
                with contextlib.suppress(PermissionError):
                    files.write(self.path / _BEST, model, trees.arrays_of(parts["best"]))
                    self._best_written = parts["best"]
            with contextlib.suppress(PermissionError), atomic_write(self.path / _METRICS) as file:
                file.write(to_csv(history))
        except OSError as error:
            raise OSError(
                error.errno,
                f"Could not write a checkpoint in {self.path}: {error.strerror or error}. Earlier "
                "ones are whole: free some space or fix the permissions, then run again to resume.",
            ) from error
        for old in sorted(self.path.glob(_PATTERN))[: -self.keep]:
            with contextlib.suppress(PermissionError):
                old.unlink()
        cost = time.monotonic() - started
        self._due = started + max(_SHORTEST_INTERVAL, _INTERVAL_IN_WRITES * cost)
