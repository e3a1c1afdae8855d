"""What a model's method does around its compiled body: checks, broadcasting and warnings.

These are functions, because Equinox takes as long to bind a method as XLA takes to sample a row.
"""

import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PRNGKeyArray, PyTree

from .batching import Rows, block_width, over_rows
from .checks import (
    Shape,
    ShapeLike,
    as_key,
    as_numbers,
    as_shape,
    float_dtype,
    is_concrete,
    is_tracing,
    leading_axes,
)


class Declared(Protocol):
    """What a distribution says of its samples and conditions."""

    @property
    def shape(self) -> Shape: ...
    @property
    def cond_shape(self) -> Shape | None: ...
    @property
    def classes(self) -> int | None: ...
    @property
    def cond_space(self) -> Any: ...


class Outcome(NamedTuple):
    """The results of a compiled body, and the rows to warn of."""

    results: PyTree[Array]
    failed: Bool[Array, " n"] | None


class _Bound(NamedTuple):
    body: Callable[..., Outcome]
    model: PyTree
    options: dict[str, Any]

    def __call__(self, rows: Rows) -> Outcome:
        return self.body(self.model, rows, **self.options)


def call(
    body: Callable[..., Outcome],
    model: Declared,
    *,
    cond: Any,
    x: Any = None,
    n: ShapeLike | None = None,
    key: PRNGKeyArray | None = None,
    passes: int = 1,
    x_shape: Shape | None = None,
    **options: Any,
) -> Any:
    """The results of `body(model, rows, **options)`, which takes `passes` through a net per row."""
    shape = as_shape(model.shape) if x_shape is None else x_shape
    cond, cond_shape = checked_condition(model, cond)
    batch = () if n is None else as_shape(n)
    if x is not None:
        x = as_numbers(x, "x", keep_on_device=True).astype(float_dtype(), copy=False)
        batch = _broadcast(batch, leading_axes(x, shape, "x"), n is not None)
    if cond is not None:
        batch = _broadcast(batch, leading_axes(cond, cond_shape, "cond"), n is not None)
    is_plain = not is_tracing()
    if is_plain and cond is not None and hasattr(type(model), "warn_if_unseen"):
        type(model).warn_if_unseen(model, cond)  # pyright: ignore[reportAttributeAccessIssue]
    results, failed = over_rows(
        _Bound(body, model, options),
        _broadcast_to(x, batch + shape),
        _broadcast_to(cond, batch + cond_shape),
        key=None if key is None else as_key(key),
        batch=batch,
        width=block_width(math.prod(shape), passes),
    )
    if is_plain and failed is not None and (failed := np.asarray(failed)).any():
        warnings.warn(
            f"{failed.sum()} of {failed.size} rows failed and are NaN: their input was not finite "
            "or not on the manifold, their result overflowed, their solve diverged or ran out of "
            "steps, or a flow map's jump folded. `solve` gives each row's status; "
            "a flow map needs more `steps`.",
            RuntimeWarning,
            stacklevel=4,
        )
    return jax.tree.map(lambda a: jax.device_put(a) if isinstance(a, np.ndarray) else a, results)


def failing_where_nan(rows: Array) -> Outcome:
    return Outcome(rows, jnp.isnan(rows).any(tuple(range(1, rows.ndim))))


def checked_condition(model: Declared, cond: Any) -> tuple[Any, Shape]:
    if model.classes is None and model.cond_shape is None:
        if cond is not None:
            raise ValueError(
                "This model is unconditional, so leave out `cond`. To use one, train with "
                "conditions, or declare `cond_shape=` or `classes=` when building the model."
            )
        return None, ()
    if cond is None:
        wanted = (
            f"values of shape {model.cond_shape}"
            if model.classes is None
            else f"labels from 0 to {model.classes - 1}"
        )
        raise ValueError(f"This model is conditional: pass `cond=` with {wanted}.")
    if model.cond_space is None:
        cond = as_numbers(cond, "cond", keep_on_device=True)
    else:
        cond = model.cond_space.pack(cond, "cond")
    if model.classes is None:
        return cond.astype(float_dtype(), copy=False), as_shape(model.cond_shape or ())
    if cond.dtype.kind not in "biu":
        raise TypeError(f"`cond` must hold integer labels, not {cond.dtype}. Cast it to int.")
    if is_concrete(cond) and cond.size:
        for label in (np.min(np.asarray(cond)), np.max(np.asarray(cond))):
            if not 0 <= label < model.classes:
                raise ValueError(
                    f"Label {label} is out of range: use labels from 0 to {model.classes - 1}."
                )
    return cond.astype(np.int32), ()


def _broadcast(batch: Shape, conditions: Shape, batch_is_fixed: bool) -> Shape:
    try:
        both = jnp.broadcast_shapes(batch, conditions)
    except ValueError:
        both = None
    if both is None or (batch_is_fixed and both != batch):
        raise ValueError(
            f"Conditions or observed values with leading axes {conditions} do not fit samples "
            f"with leading axes {batch}. Pass one, one for each sample, or, for n samples of each "
            "of k, samples with leading axes (n, k)."
        )
    return both


def _broadcast_to(array: Any, shape: Shape) -> Any:
    if array is None or array.shape == shape:
        return array
    on_host = isinstance(array, np.ndarray) and all(isinstance(n, int) for n in shape)
    return (np if on_host else jnp).broadcast_to(array, shape)
