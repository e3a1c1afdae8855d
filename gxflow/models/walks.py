"""What every walk from the source to the data needs, whether by jumps, an SDE or an ODE."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PRNGKeyArray

from .._core.batching import Rows, fold_each
from . import fields
from .base import GenerativeModel
from .fields import Code

T = TypeVar("T")


def starts(model: GenerativeModel, rows: Rows) -> Array:
    """The rows' source points if they have them, or else fresh ones, in the field's units."""
    x0 = rows.data[0]
    if x0 is None:
        return jax.vmap(model.draw_start)(fold_each(rows.keys, 0))
    return model.source_transform.forward(x0)


def usable(model: GenerativeModel, rows: Rows) -> tuple[Array | None, Bool[Array, " n"]]:
    """Conditions with the bad ones replaced, so that they spoil no gradient, and a mask."""
    cond = rows.data[1]
    if cond is None:
        return None, jnp.ones(rows.keys.shape, bool)
    good = jnp.isfinite(cond) if model.classes is None else (cond >= 0) & (cond < model.classes)
    return jnp.where(good, cond, 0), good.all(tuple(range(1, cond.ndim)))


def guided(
    model: GenerativeModel, predict: Callable[[Code], T], code: Code, guidance: Array | None
) -> T:
    """Classifier-free guidance (Ho and Salimans 2022) of any prediction from a label."""
    if guidance is None:
        return predict(code)
    labels = jnp.stack([code.value, jnp.full_like(code.value, model.classes or 0)])
    both = jax.vmap(lambda label: predict(code._replace(value=label)))(labels)
    return jax.tree.map(lambda pair: pair[1] + guidance * (pair[0] - pair[1]), both)


def finished(model: GenerativeModel, z: Array) -> tuple[Array, Bool[Array, " n"]]:
    """Samples in the user's units, and the failed rows, which uint8 cannot show."""
    finite = jnp.isfinite(z).all(tuple(range(1, z.ndim)))
    return model.transform.inverse(z), ~finite


def in_fixed_steps(
    model: GenerativeModel,
    rows: Rows,
    walk: Callable[[Array, Code, PRNGKeyArray], Array],
    keys: PRNGKeyArray,
) -> tuple[Array, Bool[Array, " n"]]:
    """The finished samples of `walk(start, code, key)`, which carries one row."""

    def one(start: Array, cond: Array | None, valid: Array, key: PRNGKeyArray) -> Array:
        return jnp.where(valid, walk(start, fields.encode(model.field, cond), key), jnp.nan)

    return finished(model, rows.map(one, starts(model, rows), *usable(model, rows), keys))
