"""The record of a run's metrics."""

import csv
import io
from collections.abc import Mapping

import numpy as np

from ..storage.files import as_text

# Past this many rows every other one is dropped, so memory and checkpoints stay small.
_MAX_ROWS = 2**15


class History:
    """Training metrics by step, and validation scores. Arrays are replaced, never changed."""

    def __init__(self, arrays: Mapping[str, np.ndarray] | None = None, stride: int = 1) -> None:
        self.arrays = dict(arrays or {})
        self.stride = stride

    def record(self, steps: np.ndarray, metrics: Mapping[str, np.ndarray]) -> None:
        self._extend({"step": steps, **metrics}, steps % self.stride == 0)
        while len(self.arrays["step"]) > _MAX_ROWS:
            self.stride *= 2
            keep = self.arrays["step"] % self.stride == 0
            self.arrays |= {name: self.arrays[name][keep] for name in ("step", *metrics)}

    def record_validation(self, step: int, score: float) -> None:
        self._extend({"validation_step": np.array([step]), "validation": np.array([score])}, ...)

    def _extend(self, rows: Mapping[str, np.ndarray], keep: object) -> None:
        for name, values in rows.items():
            before = self.arrays.get(name, values[:0])
            self.arrays[name] = np.concatenate([before, values[keep]])  # pyright: ignore[reportArgumentType, reportCallIssue]

    def validated_at(self, step: int) -> bool:
        return step in self.arrays.get("validation_step", ())

    def best_validation(self, ties_to_latest: bool) -> tuple[int, int] | None:
        """The step with the lowest finite score, and how many validations have come since."""
        scores = self.arrays.get("validation", np.zeros(0))
        if not np.isfinite(scores).any():
            return None
        best = int(np.flatnonzero(scores == scores[np.isfinite(scores)].min())[-ties_to_latest])
        return int(self.arrays["validation_step"][best]), len(scores) - 1 - best


def to_csv(arrays: Mapping[str, np.ndarray]) -> bytes:
    """One row for each recorded step, with its validation score if it has one."""
    steps = np.union1d(arrays.get("step", []), arrays.get("validation_step", [])).astype(int)
    columns = {"step": steps.tolist()}
    for name in sorted(arrays.keys() - {"step", "validation_step"}):
        at = arrays["validation_step" if name == "validation" else "step"]
        cells = np.full(len(steps), "", object)
        cells[np.searchsorted(steps, at)] = [f"{value:.7g}" for value in arrays[name].tolist()]
        columns[as_text(name)] = cells.tolist()
    text = io.StringIO()
    csv.writer(text).writerows([list(columns), *zip(*columns.values(), strict=True)])
    return text.getvalue().encode()
