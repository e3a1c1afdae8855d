"""Telling whether a checkpoint belongs to the run that is starting."""

import dataclasses
import json
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jaxlib.version
import numpy as np
from jaxtyping import PyTree

from .learner import TrainState

# Other hardware rounds differently, most of all where a net computes in bfloat16.
_SAME_PLATFORM_TOLERANCE, _OTHER_PLATFORM_TOLERANCE = 1e-4, 3e-2
_MEASURES = ("loss", "second loss", "update", "update", "optimiser state")


class CheckpointMismatchError(ValueError):
    """A folder holds the checkpoints of a different run."""


def first_difference(saved: Any, now: Any, place: str = "") -> str | None:
    """A description of where two JSON values first differ, or None."""
    now = json.loads(json.dumps(now)) if not place else now
    if isinstance(saved, list) and isinstance(now, list) and any(isinstance(v, dict) for v in now):
        saved, now = dict(enumerate(saved)), dict(enumerate(now))
    if not (isinstance(saved, dict) and isinstance(now, dict)):
        if json.dumps(saved) == json.dumps(now):
            return None
        return f"{place} was {saved!s:.70} and is now {now!s:.70}"
    for key in {**saved, **now}:
        inner = place if key in ("fields", "tuple") else f"{place}.{key}".lstrip(".")
        if difference := first_difference(saved.get(key), now.get(key), inner):
            return difference
    return None


def probe_counts(steps: int) -> list[int]:
    """The points of the optimiser's schedule at which to probe."""
    return sorted({0, min(10, steps // 2), steps // 10, steps // 3, 2 * steps // 3, steps - 1})


def probe(
    state: TrainState, counts: list[int], step: Callable[[TrainState], tuple[TrainState, float]]
) -> list[list[float]]:
    """Measure two steps from the initial state, with the optimiser's clock at each count.

    Functions cannot be compared, but an edited loss or optimiser changes what they do. The
    second step sees past layers that start at zero, and the counts see past a warm-up.
    """
    before = _floats(state.model)
    measures = []
    for count in counts:

        def set_clock(path: tuple, leaf: Any, count: int = count) -> Any:
            is_clock = jax.tree_util.keystr(path).endswith("count") and leaf.dtype.kind == "i"
            return np.full(leaf.shape, count, leaf.dtype) if is_clock else leaf

        optimizer = jax.tree.map_with_path(set_clock, state.optimizer)
        moved, first_loss = step(dataclasses.replace(state, optimizer=optimizer))
        moved, loss = step(dataclasses.replace(moved, step=state.step))
        updates = [new - old for new, old in zip(_floats(moved.model), before, strict=True)]
        # Weight decay hardly changes an update's length, but it does shrink the weights.
        shrinkage = sum(np.vdot(u, w) for u, w in zip(updates, before, strict=True))
        length = _norm(updates)
        along = length + shrinkage / max(_norm(before), 1e-30)
        measures.append([first_loss, loss, length, float(along), _norm(_floats(moved.optimizer))])
    return measures


def probe_difference(saved: dict[str, Any], now: dict[str, Any]) -> str | None:
    same_platform = saved["platform"] == now["platform"]
    tolerance = _SAME_PLATFORM_TOLERANCE if same_platform else _OTHER_PLATFORM_TOLERANCE
    old, new = np.array(saved["measures"]), np.array(now["measures"])
    floor = 1e-2 * tolerance * np.nan_to_num(np.abs(old), posinf=0).max(0)
    differs = ~np.isclose(old, new, rtol=tolerance, atol=floor, equal_nan=True)
    if not differs.any():
        return None
    row, column = np.argwhere(differs)[0]
    causes = "objective or initial weights" if differs[0, 0] else "optimiser, schedule or objective"
    return (
        f"the {_MEASURES[column]} of a probe step was {old[row, column]:.6g} and is now "
        f"{new[row, column]:.6g}, so the {causes} changed"
    )


def platform(devices: int) -> str:
    kind = jax.local_devices()[0].device_kind
    return f"{devices} x {kind}, jaxlib {jaxlib.version.__version__}"


def opening_difference(saved: PyTree, now: PyTree) -> str | None:
    """Whether two first batches are too far apart to be shuffles of the same data."""
    for old, new in zip(jax.tree.leaves(saved), jax.tree.leaves(now), strict=True):
        if old.ndim and min(len(old), len(new)) >= 16:
            rows = [a.reshape(len(a), -1).astype(float) for a in (old, new)]
            for summary in (np.positive, np.abs):
                a, b = (summary(r).mean(1) for r in rows)
                error = np.sqrt(a.var() / len(a) + b.var() / len(b))
                if error and abs(a.mean() - b.mean()) > 10 * error:
                    return f"the data's first batch averaged {a.mean():.4g} and now {b.mean():.4g}"
    return None


def _floats(tree: PyTree) -> list[np.ndarray]:
    leaves = filter(eqx.is_inexact_array, jax.tree.leaves(tree))
    # Infinite constants, such as open bounds, would hide everything else.
    return [
        np.nan_to_num(np.real(np.asarray(leaf)).astype(float), posinf=0, neginf=0)
        for leaf in leaves
    ]


def _norm(arrays: list[np.ndarray]) -> float:
    return float(np.sqrt(sum(np.vdot(array, array) for array in arrays)))
