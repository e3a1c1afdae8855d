"""Simulations as training data: dropping those that failed, and drawing fresh ones at each step."""

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from ..models.base import GenerativeModel
from ..objectives.method import Loss
from ..spaces import padding
from ..spaces.inference import SpaceLike, as_rows
from ..spaces.structured import Sequential
from ..training.learner import Objective

#: `simulate(key) -> (parameters, observation)` for one draw. Each is an array or a dict of them.
Simulator = Callable[[PRNGKeyArray], tuple[Any, Any]]

_PILOT_ROWS, _PILOT_NUMBERS = 20_000, 2**24


def pilot(simulate: Simulator, key: PRNGKeyArray, *, is_declared: bool) -> tuple[Any, Any]:
    """The draws to fit scales to and to validate on."""
    one = jax.eval_shape(simulate, key)
    if not isinstance(one, tuple) or len(one) != 2 or not all(map(_is_value, one)):
        raise TypeError(
            "A simulator takes one key and returns `(parameters, observation)` for one draw, each "
            f"an array or a dict of arrays. This one returns {jax.tree.map(np.shape, one)}."
        )
    size = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(one))
    keys = jax.random.split(key, int(np.clip(_PILOT_NUMBERS // size, 2000, _PILOT_ROWS)))
    x, cond = jax.device_get(
        jax.jit(lambda keys: jax.lax.map(simulate, keys, batch_size=500))(keys)
    )
    lengths = {leaf.shape[0] if leaf.ndim > 1 else 0 for leaf in jax.tree.leaves(one)}
    if len(lengths) == 1 and min(lengths) >= 64 and not is_declared:
        raise ValueError(
            f"The simulator returns {jax.tree.map(np.shape, one)}, which looks like a batch. "
            "Return one draw, and `train` will vectorise it. If this is one draw, pass `space`."
        )
    return x, cond


def _is_value(value: Any) -> bool:
    entries = value.values() if isinstance(value, Mapping) else [value]
    return all(isinstance(entry, jax.ShapeDtypeStruct) and entry.size for entry in entries)


def without_failed(x: Any, cond: Any, weights: Any, cond_space: SpaceLike) -> tuple[Any, Any, Any]:
    """The rows whose numbers are all finite, padding aside.

    Leaving rows out for their observation does not change the posterior given any other.
    """
    x, x_failed = _failures(x, None, "x")
    cond, cond_failed = _failures(cond, cond_space, "cond")
    masks = [*x_failed, *cond_failed]
    if len({len(mask) for mask in masks}) > 1:
        return x, cond, weights  # for the usual message
    is_kept = ~np.any(masks, 0)
    if is_kept.sum() < 2:
        raise ValueError(
            f"{np.sum(~is_kept)} of {len(is_kept)} rows hold NaN or infinity. Mend the simulator."
        )
    if is_kept.all():
        return x, cond, weights
    message = f"Dropped {np.sum(~is_kept):,} of {len(is_kept):,} rows, which hold NaN or infinity."
    warnings.warn(message, RuntimeWarning, stacklevel=4)
    weights = None if weights is None else np.asarray(weights)[is_kept]
    return _taken(x, is_kept), _taken(cond, is_kept), weights


def _taken(value: Any, rows: np.ndarray) -> Any:
    if isinstance(value, Mapping):
        return {name: entry[rows] for name, entry in value.items()}
    return None if value is None else value[rows]


def _failures(value: Any, space: Any, name: str) -> tuple[Any, list[np.ndarray]]:
    """The value as arrays, and for each of those the rows that failed."""
    if value is None:
        return None, []
    if isinstance(value, Mapping):
        spaces = (
            space
            if isinstance(space, Mapping)
            else dict(zip(getattr(space, "names", ()), getattr(space, "spaces", ()), strict=True))
        )
        found = {k: _failures(entry, spaces.get(k), f"{name}[{k!r}]") for k, entry in value.items()}
        return {k: entry for k, (entry, _) in found.items()}, [m for _, (m,) in found.values()]
    rows: Any = as_rows(value, name, space if isinstance(space, Sequential) else None)
    if not isinstance(space, Sequential) or rows.ndim < 2:
        return rows, [~np.all(np.isfinite(rows).reshape(len(rows), -1), axis=1)]
    is_padding = padding.is_padding(rows, rows.ndim - 2)
    is_whole = np.isfinite(rows).reshape(*rows.shape[:2], -1).all(2)
    return rows, [is_padding.all(1) | ~np.all(is_whole | is_padding, 1)]


class OnFreshDraws(eqx.Module):
    """A loss on new simulations, one for each of a batch's indices."""

    objective: Objective
    simulate: Simulator

    def __call__(self, model: GenerativeModel, batch: Int[Array, " n"], key: PRNGKeyArray) -> Loss:
        draw_key, loss_key = jax.random.split(key)
        x, cond = jax.vmap(lambda row: self.simulate(jax.random.fold_in(draw_key, row)))(batch)
        x, space = model.space.pack(x, "x"), model.cond_space
        is_good = jnp.isfinite(x).reshape(len(x), -1).all(1)
        if space is not None:
            cond = space.pack(cond, "cond")
            is_good &= jax.vmap(lambda cond: space.is_usable(cond).all())(cond)
        # Good rows stand in for those that failed.
        rows = jnp.argsort(~is_good)[jnp.arange(len(x)) % jnp.maximum(is_good.sum(), 1)]
        cond = cond[rows] if model.classes is None else cond[rows].reshape(-1)
        return self.objective(model, {"x": x[rows], "cond": cond}, loss_key)
