"""What a run gives back: as it goes, at its end, or when it is stopped."""

import dataclasses
from typing import Any

import numpy as np

from .learner import TrainState


@dataclasses.dataclass(frozen=True)
class Result:
    """A run at one step.

    Attributes:
        model: The averaged model if weights are averaged, or else the current one. At the end
            of a run with validation, the best model.
        history: Arrays by name: `step`, `loss` and the objective's metrics, then
            `validation_step` and `validation`. Long runs keep evenly spaced steps.
        step: The steps taken.
        metrics: The latest value of each metric.
        state: The whole `TrainState`.
    """

    model: Any = dataclasses.field(repr=False)
    history: dict[str, np.ndarray] = dataclasses.field(repr=False)
    step: int
    metrics: dict[str, float]
    state: TrainState = dataclasses.field(repr=False)


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped training. In a notebook, `sys.last_value.result.model` is the model so far."""

    def __init__(self, message: str, result: Result) -> None:
        super().__init__(message)
        self.result = result


class NonFiniteError(FloatingPointError):
    """The loss or gradient stayed NaN or infinite. `result` holds the last good weights."""

    def __init__(self, message: str, result: Result) -> None:
        super().__init__(message)
        self.result = result
