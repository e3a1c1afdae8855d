"""The two ends of each path in a batch."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from .._core.calls import checked_condition
from .._core.checks import leading_axes
from ..models.base import GenerativeModel
from ..models.conditions import Code
from ..models.fields import takes_key
from .method import Batch


class Ends(NamedTuple):
    """A batch in the field's units, with some conditions dropped.

    Attributes:
        keys: For a net with dropout, one for each row.
        whole_cond: The conditions with none dropped.
    """

    x0: Array
    x1: Array
    cond: Array | None
    keys: PRNGKeyArray | None = None
    whole_cond: Array | None = None


def read_batch(model: GenerativeModel, batch: Batch) -> tuple[Array, Array | None]:
    """`batch["x"]` and `batch["cond"]`, checked against the model."""
    if not isinstance(batch, dict) or "x" not in batch:
        raise TypeError('This objective needs batches like {"x": samples, "cond": conditions}.')
    x = jnp.asarray(model.space.pack(batch["x"], "x"), float)
    cond, cond_shape = checked_condition(model, batch.get("cond"))
    rows = leading_axes(x, model.shape, 'batch["x"]')
    if len(rows) != 1 or (cond is not None and cond.shape != rows + cond_shape):
        raise ValueError(
            f"A batch needs one leading axis and a condition for each row, but has shapes "
            f"{jax.tree.map(jnp.shape, batch)}."
        )
    return x, None if cond is None else jnp.asarray(cond)


def drop_labels(model: GenerativeModel, cond: Any, key: PRNGKeyArray) -> Any:
    if model.classes is None:
        if not model.label_dropout:
            return cond
        dropped = jax.random.bernoulli(key, model.label_dropout, cond.shape[:1])
        return jax.vmap(jnp.where, (0, None, 0))(dropped, jnp.nan, cond)
    # A label out of range must not pass for a dropped one: past `classes`, the loss is NaN.
    cond = jnp.where((cond >= 0) & (cond < model.classes), cond, model.classes + 1)
    dropped = jax.random.bernoulli(key, model.label_dropout, cond.shape)
    return jnp.where(dropped & (cond < model.classes), model.classes, cond)


def draw_ends(model: GenerativeModel, batch: Batch, key: PRNGKeyArray) -> Ends:
    """The data, and `batch["x0"]` or else fresh source samples."""
    x, cond = read_batch(model, batch)
    source_key, cell_key, label_key = jax.random.split(key, 3)
    x1 = model.manifold.project(model.transform.forward(x, cell_key))
    if "x0" in batch:
        x0 = jnp.asarray(model.space.pack(batch["x0"], "x0"), float)
        x0 = model.manifold.project(model.source_transform.forward(x0))
        if x0.shape != x1.shape:
            raise ValueError(f'batch["x0"] has shape {x0.shape} but batch["x"] has {x1.shape}.')
    elif model.explicit_source is None:
        x0 = model.manifold.sample_noise(source_key, x1.shape)
    else:
        x0 = jax.vmap(model.draw_start)(jax.random.split(source_key, len(x1)))
    keys = jax.random.split(jax.random.fold_in(key, 3), len(x1)) if takes_key(model.field) else None
    return Ends(x0, x1, drop_labels(model, cond, label_key), keys, cond)


def encoded(model: GenerativeModel, ends: Ends) -> Code:
    """Each row's code, with its key."""
    codes = jax.vmap(lambda cond, _: model.vector_field.encode(cond))(ends.cond, ends.x1)
    return codes._replace(key=ends.keys)


def whitened(model: GenerativeModel, ends: Ends) -> tuple[Ends, Code]:
    """The ends in the units that the net works in, and each row's encoded condition."""
    codes = encoded(model, ends)
    return ends._replace(x1=whitened_data(codes, ends.x1)), codes


def whitened_data(codes: Code, x1: Array) -> Array:
    """The whitening learns from its own likelihood alone, so no gradient reaches it from here."""
    return jax.vmap(Code.whiten, (0, None, 0))(jax.lax.stop_gradient(codes), 1.0, x1)[0]


def has_independent_noise(model: GenerativeModel, batch: Batch) -> bool:
    """Whether `draw_ends` gives the space's own noise as the source samples."""
    return model.explicit_source is None and "x0" not in batch
