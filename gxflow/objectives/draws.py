"""The random draws that the objectives share."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from .._core.calls import checked_condition
from .._core.checks import leading_axes
from ..models.base import GenerativeModel
from ..models.flow_map import FlowMap
from ..nn.mixer import is_image
from ..paths import Path
from .method import Batch

_POOL_ROWS = 512  # pooling costs the square of this
_POOL_PRECISION = 0.02  # the rounding error allowed in a log weight
_CENTRAL_SHARE, _CENTRAL_MEAN, _CENTRAL_SPREAD = 2 / 3, -0.3, 1.5


class Ends(NamedTuple):
    """A batch in the field's units, with some labels dropped."""

    x0: Array
    x1: Array
    cond: Array | None


def read_batch(model: GenerativeModel, batch: Batch) -> tuple[Array, Array | None]:
    """`batch["x"]` and `batch["cond"]`, checked against the model."""
    if not isinstance(batch, dict) or "x" not in batch:
        raise TypeError('This objective needs batches like {"x": samples, "cond": conditions}.')
    x = jnp.asarray(batch["x"], float)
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
        return cond
    # A label out of range must not pass for a dropped one: past `classes`, the loss is NaN.
    cond = jnp.where((cond >= 0) & (cond < model.classes), cond, model.classes + 1)
    dropped = jax.random.bernoulli(key, model.label_dropout, cond.shape)
    return jnp.where(dropped & (cond < model.classes), model.classes, cond)


def draw_ends(model: GenerativeModel, batch: Batch, key: PRNGKeyArray) -> Ends:
    """The data, and `batch["x0"]` or else fresh source samples."""
    x, cond = read_batch(model, batch)
    source_key, cell_key, label_key = jax.random.split(key, 3)
    x1 = model.transform.forward(x, cell_key)
    if "x0" in batch:
        x0 = model.source_transform.forward(jnp.asarray(batch["x0"], float))
        if x0.shape != x1.shape:
            raise ValueError(f'batch["x0"] has shape {x0.shape} but batch["x"] has {x1.shape}.')
    elif model.explicit_source is None:
        x0 = jax.random.normal(source_key, x1.shape)
    else:
        x0 = jax.vmap(model.draw_start)(jax.random.split(source_key, len(x1)))
    return Ends(x0, x1, drop_labels(model, cond, label_key))


def stratified(key: PRNGKeyArray, n: int) -> Float[Array, " n"]:
    """One number in each n-th of the unit interval. A random turn makes each of them uniform."""
    return (jnp.arange(n) / n + jax.random.uniform(key)) % 1


def per_row(values: Float[Array, " n"], like: Array) -> Array:
    return values.reshape(-1, *[1] * (like.ndim - 1))


def mean_square(values: Array) -> Float[Array, " n"]:
    return jnp.mean(values.reshape(len(values), -1) ** 2, 1)


def jump_times(
    key: PRNGKeyArray, n: int, model: FlowMap, central: float | None, instantaneous: float = 0.0
) -> tuple[Float[Array, " n"], Float[Array, " n"]]:
    """Times to jump from and to: uniform, but logit-normal for a `central` share of the pairs.

    An `instantaneous` share of the jumps have no length.
    """
    from_key, to_key, middle_key, share_key = jax.random.split(key, 4)
    t = stratified(from_key, n)
    t_to = t + (1 - t) * jax.random.uniform(to_key, (n,))
    middle = jax.nn.sigmoid(_CENTRAL_MEAN + _CENTRAL_SPREAD * jax.random.normal(middle_key, (2, n)))
    central = _CENTRAL_SHARE * is_image(model.shape) if central is None else central
    is_central, is_still = jax.random.uniform(share_key, (2, n)) < jnp.array(
        [[central], [instantaneous]]
    )
    t, t_to = jnp.where(is_central, middle.min(0), t), jnp.where(is_central, middle.max(0), t_to)
    t, t_to = (model.start + (1 - model.start) * v for v in (t, t_to))
    return t, jnp.where(is_still, t, t_to)


def can_pool(model: GenerativeModel, batch: Batch, path: Path) -> bool:
    """Whether `pooled` is valid, given that pairs are independent."""
    return model.explicit_source is None and "x0" not in batch and not path.diffusion


def pooled(path: Path, t: Float[Array, " n"], ends: Ends) -> Ends:
    """Other ends for the same `xt`: their means over the rows that could have led there.

    The velocity that they give has the same expectation and much less variance, which is
    Rao-Blackwellisation over the batch (compare Xu et al. 2023, "Stable target field").
    """
    size = len(t)
    rows = max(n for n in range(1, _POOL_ROWS + 1) if size % n == 0)
    product = functools.partial(jnp.matmul, precision="highest")

    def pool(ratio: Array, x0: Array, x1: Array, labels: Array | None) -> Array:
        # Row j's path meets row i's point with the noise e = x0_i + ratio (x1_i - x1_j). Its log
        # weight, (|x0_i|^2 - |e|^2) / 2, is one matrix product.
        x1 = x1 - x1.mean(0)
        squares, ones = jnp.sum(x1**2, 1, keepdims=True), jnp.ones_like(ratio)
        pull = ratio * (x0 + ratio * x1)
        own = jnp.sum(pull * x1, 1, keepdims=True) - ratio**2 / 2 * squares
        logits = product(
            jnp.hstack([pull, -(ratio**2) / 2, -own]), jnp.hstack([x1, squares, ones]).T
        )
        weights = jnp.exp(jnp.minimum(logits, 60))
        if labels is not None:
            weights = jnp.where(labels[:, None] == labels, weights, 0)
        totals = product(weights, jnp.hstack([x1, ones]))
        # Next to the data, rounding would swamp the weights, and the row keeps its own target.
        reliable = ratio**2 * (squares + 1) < _POOL_PRECISION / jnp.finfo(x1.dtype).eps
        return jnp.where(reliable, totals[:, :-1] / totals[:, -1:] - x1, 0)

    ratio = path.alpha(t) / jnp.maximum(path.sigma(t), 1e-9)
    groups = (a.reshape(size // rows, rows, -1) for a in (ratio, ends.x0, ends.x1))
    labels = None if ends.cond is None else _fingerprints(ends.cond).reshape(-1, rows)
    shift = jax.vmap(pool)(*groups, labels=labels).reshape(ends.x1.shape)
    return Ends(ends.x0 - per_row(ratio, shift) * shift, ends.x1 + shift, ends.cond)


def _fingerprints(cond: Array) -> Array:
    """A number for each row, equal where the conditions are: only those rows may be pooled."""
    bits = jax.lax.bitcast_convert_type(cond.astype(jnp.float32), jnp.uint32).reshape(len(cond), -1)
    odd = np.random.default_rng(0).integers(2**32, size=bits.shape[1], dtype=np.uint32) | 1
    return jnp.sum((bits ^ (bits >> 16)) * odd, 1)
