"""Telling whether a checkpoint belongs to the run that is starting.

Nothing here is computed on a device, and arrays are compared to a tolerance, so rounding
cannot make a run look different.
"""

import importlib.metadata
import json
import math
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.extend.core
import numpy as np
from jaxtyping import PyTree

from .._core.checks import is_key
from .._core.hardware import platform
from ..storage.files import checksum
from ..storage.trees import arrays_of

_ROUNDING = 1e-3  # relative to an array's spread; TF32 and adaptive solves stay within it
_MOST_COLUMNS, _MOST_NUMBERS = 16, 2**22

Description = dict[str, Any]


class CheckpointMismatchError(ValueError):
    """A folder holds the checkpoints of a different run."""


def fingerprint(tree: PyTree) -> Description:
    """A summary of arrays that survives rounding: a few projections, each with its tolerance."""
    arrays = arrays_of(tree)
    floats = {k: a for k, a in arrays.items() if jax.numpy.issubdtype(a.dtype, np.inexact)}
    return {
        "checksum": checksum("", arrays),
        "integers": checksum("", {k: a for k, a in arrays.items() if k not in floats}),
        "projections": [pair for array in floats.values() for pair in _projections(array)],
    }


def _projections(array: np.ndarray) -> list[list[float]]:
    width = math.prod(array.shape[1:])
    columns = array.reshape(-1, width if 0 < width <= _MOST_COLUMNS else 1)
    columns = np.real(columns[:: 1 + array.size // _MOST_NUMBERS]).astype(float)
    if not columns.size:
        return []
    columns = np.nan_to_num(columns, posinf=0, neginf=0)
    # NumPy promises that the legacy generator's numbers never change.
    directions = np.random.RandomState(0).normal(size=(2, len(columns))) / len(columns) ** 0.5
    mean, spread, size = columns.mean(0), columns.std(0), np.abs(columns).max(0)
    values = np.vstack([mean, directions @ (columns - mean)])
    tolerances = _ROUNDING * spread + np.outer([1e-5, 5e-7, 5e-7], size)
    return np.stack([values, tolerances], -1).reshape(-1, 2).tolist()


def _same_arrays(saved: Description, now: Description) -> bool:
    if saved["checksum"] == now["checksum"]:
        return True
    old, new = (np.reshape(side.get("projections", []), (-1, 2)) for side in (saved, now))
    if saved.get("integers") != now["integers"] or old.shape != new.shape:
        return False
    return bool(np.all(np.abs(old[:, 0] - new[:, 0]) <= old[:, 1]))


def trace(function: Callable, *arguments: PyTree) -> Description:
    """What a function computes: its operations, its constants, and the arrays that it encloses."""
    program = eqx.filter_make_jaxpr(function)(*arguments)[0]
    operations, constants, arrays = [], [], []
    for part in _walk(program):
        if isinstance(part, str):
            operations.append(part)
        elif np.ndim(part) or not eqx.is_array_like(part) or np.iscomplexobj(part):
            arrays.append(part)
        else:
            constants.append(float(part))
    libraries = [importlib.metadata.version(name) for name in ("gxflow", "equinox", "optax")]
    return {
        "environment": [platform(), jax.__version__, jax.device_count(), *libraries],
        "operations": zlib.crc32(" ".join(operations).encode()),
        "constants": constants,
        "arrays": fingerprint(arrays),
    }


def _walk(node: Any) -> Iterator[Any]:
    """The name and the shapes of each operation, and the value of each constant."""
    if isinstance(node, tuple | list):
        for item in node:
            yield from _walk(item)
    elif hasattr(node, "eqns"):
        consts = getattr(node, "consts", ())
        yield from (jax.random.key_data(c) if is_key(c) else c for c in consts)
        for equation in node.eqns:
            yield f"{equation.primitive.name} {[v.aval.str_short() for v in equation.outvars]}"
            yield from (v.val for v in equation.invars if isinstance(v, jax.extend.core.Literal))
            if equation.primitive.name == "integer_pow":
                yield equation.params["y"]
            yield from _walk(list(equation.params.values()))


def _program_difference(saved: Description, now: Description) -> str | None:
    old, new = np.array(saved["constants"]), np.array(now["constants"])
    if saved["environment"] != now["environment"]:
        # Other libraries trace other operations, but the settings that people type stay put.
        before, after = _typed(old), _typed(new)
        gone, come = sorted(before - after), sorted(after.keys() - before.keys())
        return f"has {come[0]:g} where it had {gone[0]:g}" if gone and come else None
    if saved["operations"] != now["operations"] or old.shape != new.shape:
        return "computes something else"
    if (differs := ~np.isclose(old, new, rtol=1e-4, atol=0, equal_nan=True)).any():
        return f"has {new[differs][0]:g} where it had {old[differs][0]:g}"
    return None if _same_arrays(saved["arrays"], now["arrays"]) else "encloses other arrays"


def _typed(constants: np.ndarray) -> Counter[float]:
    """The sizes of the fractions with at most three digits, less the powers of two."""
    pairs = (
        (abs(value), float(f"{abs(value):.3g}")) for value in constants if 0 < abs(value) < 1e6
    )
    short = [rounded for value, rounded in pairs if math.isclose(value, rounded, rel_tol=2e-7)]
    return Counter(value for value in short if value % 1 and math.log2(value) % 1)


def first_difference(saved: Description, now: Description) -> str | None:
    """Where a run's identity first differs from the saved one, in what that one records."""
    now = json.loads(json.dumps(now))
    return next(filter(None, (_difference(saved[k], now.get(k), k) for k in saved)), None)


def _difference(saved: Any, now: Any, place: str) -> str | None:
    if isinstance(saved, list) and isinstance(now, list) and any(isinstance(v, dict) for v in now):
        saved, now = dict(enumerate(saved)), dict(enumerate(now))
    if not (isinstance(saved, dict) and isinstance(now, dict)):
        if json.dumps(saved) == json.dumps(now):
            return None
        return f"{place} was {saved!s:.70} and is now {now!s:.70}"
    if "checksum" in saved and "projections" in now:
        return None if _same_arrays(saved, now) else f"the {place} differ"
    if "operations" in saved and "operations" in now:
        return (change := _program_difference(saved, now)) and f"the {place} {change}"
    if "class" in saved and saved["class"] == now.get("class"):
        # A field that the class has gained since is not a change of the run.
        now = now | {"fields": {name: now["fields"].get(name) for name in saved["fields"]}}
    for key in {**saved, **now}:
        inner = place if key in ("fields", "tuple") else f"{place}.{key}"
        if key != "origin" and (difference := _difference(saved.get(key), now.get(key), inner)):
            return difference
    return None


def opening_difference(saved: PyTree, now: PyTree) -> str | None:
    """Whether two first batches are too far apart to be shuffles of the same data."""
    for old, new in zip(jax.tree.leaves(saved), jax.tree.leaves(now), strict=True):
        if old.ndim and min(len(old), len(new)) >= 16:
            rows = [np.asarray(a, float).reshape(len(a), -1) for a in (old, new)]
            for summary in (np.positive, np.abs):
                a, b = (summary(r).mean(1) for r in rows)
                error = np.sqrt(a.var() / len(a) + b.var() / len(b))
                if error and abs(a.mean() - b.mean()) > 10 * error:
                    return f"the data's first batch averaged {a.mean():.4g} and now {b.mean():.4g}"
    return None
