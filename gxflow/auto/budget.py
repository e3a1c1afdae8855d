"""Turning a time budget into a number of steps."""

import contextlib
import time
from typing import Any

import jax
import numpy as np
import optax
from jaxtyping import PyTree

from .._core.hardware import is_accelerated
from ..training.callbacks import Callback
from ..training.learner import Objective
from ..training.trainer import Trainer

_PROBE_SHARE, _PROBE_STEPS, _MARGIN = 0.02, 4, 0.9


class _Timed(Exception):
    """Ends the trial run."""


def affordable_steps(
    trainer: Trainer,
    model: PyTree,
    objective: Objective,
    data: Any,
    optimizer: optax.GradientTransformation,
    deadline: float,
    **options: Any,
) -> int:
    """How many fit before the `deadline`, judging by a few that are thrown away."""
    started, times = time.monotonic(), []

    def note(result: Any) -> None:
        times.append(time.monotonic())
        if len(times) >= 3 and times[-1] - times[0] >= _PROBE_SHARE * (deadline - started):
            raise _Timed

    every = _PROBE_STEPS * (8 if is_accelerated() else 1)
    probe = Trainer(devices=trainer.devices, mesh=trainer.mesh, progress=False)
    options |= {"average": 0.9}
    with contextlib.suppress(_Timed):
        options |= {"steps": 10**6, "key": jax.random.key(0), "callbacks": [Callback(note, every)]}
        probe.train(model, objective, data, optimizer, **options)
    compiling, each = times[0] - started, np.median(np.diff(times)) / every
    return max(int(_MARGIN * (deadline - time.monotonic() - 2 * compiling) / each), 1)
