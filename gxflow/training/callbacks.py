"""Code that runs between training steps."""

import dataclasses
from collections.abc import Callable
from typing import Any

from .._core.checks import check_count
from .results import Result


@dataclasses.dataclass(frozen=True)
class Callback:
    """Calls `function(result)` after exactly each multiple of `every` steps."""

    function: Callable[[Result], Any]
    every: int

    def __post_init__(self) -> None:
        check_count(self.every, "every")


@dataclasses.dataclass(frozen=True)
class Validation:
    """Scores the model at the start, each `every` steps and at the end, and keeps the best.

    Attributes:
        score: `score(model) -> scalar`; lower is better. Jit it, and fix any noise in it.
        every: The steps between scores.
        patience: Stop after this many scores in a row without a new best.
        ties_to_latest: Whether a score equal to the best is a new best.
    """

    score: Callable[[Any], Any]
    every: int
    patience: int | None = None
    ties_to_latest: bool = False

    def __post_init__(self) -> None:
        check_count(self.every, "every")
        if self.patience is not None:
            check_count(self.patience, "patience")


def log_to(writer: Any, every: int = 100) -> Callback:
    """Send metrics to anything with `add_scalar(name, value, step)`, like a TensorBoard writer."""

    def log(result: Result) -> None:
        for name, value in result.metrics.items():
            writer.add_scalar(name, value, result.step)

    return Callback(log, every)
