"""Conversions and checks of user input, shared by every layer."""

import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend.core import find_top_trace, take_current_trace
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from .hardware import is_accelerated

Shape = tuple[int, ...]
ShapeLike = int | Sequence[int]

#: The kind of key that is two words long and gives the same numbers under `vmap` as outside.
THREEFRY = "threefry2x32"


def is_tracing() -> bool:
    """Whether the caller runs inside `jit`, `vmap`, `grad` or another transformation."""
    current = find_top_trace(())
    with jax.core.eval_context(), take_current_trace() as eager:
        return current is not eager


def is_concrete(value: Any) -> bool:
    return not isinstance(value, jax.core.Tracer)


def as_shape(shape: ShapeLike) -> Shape:
    """A tuple of sizes from one size or several. Symbolic sizes pass through."""
    sizes = shape if isinstance(shape, Sequence) else (shape,)
    try:
        sizes = tuple(n if jax.export.is_symbolic_dim(n) else operator.index(n) for n in sizes)
    except TypeError:
        raise TypeError(f"A shape is an integer or a tuple of integers, not {shape!r}.") from None
    if any(isinstance(n, int) and n < 0 for n in sizes):
        raise ValueError(f"A shape cannot hold a negative size, but got {shape!r}.")
    return sizes  # pyright: ignore[reportReturnType]


def as_optional_shape(shape: ShapeLike | None) -> Shape | None:
    return None if shape is None else as_shape(shape)


def as_key(key: Any) -> PRNGKeyArray:
    """A typed key, from a typed key or a `PRNGKey`."""
    if getattr(key, "dtype", None) == np.uint32 and key.ndim == 1:
        return jax.random.wrap_key_data(key)
    if not is_key(key) or key.ndim != 0:
        raise TypeError(f"`key` must be one JAX key, such as jax.random.key(0), not {key!r}.")
    return key


def is_key(value: Any) -> bool:
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def as_numbers(value: Any, name: str, *, keep_on_device: bool = False) -> Any:
    """A NumPy array; or a JAX array where the value is traced, or is to stay on an accelerator."""
    if is_tracing() and not isinstance(value, np.ndarray):
        return jnp.asarray(value)
    if keep_on_device and isinstance(value, jax.Array) and is_accelerated():
        return value
    if np.ma.is_masked(value):  # what lies under a mask is a placeholder, such as -9999
        value = np.ma.filled(value.astype(float), np.nan)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(
            f"`{name}` must have rows of equal length: {error} "
            f"For conditions that differ in length, pass cond_space=gx.Set() or gx.Series()."
        ) from None
    if not (jnp.issubdtype(array.dtype, jnp.floating) or array.dtype.kind in "biu"):
        raise TypeError(f"`{name}` must hold real numbers, but holds {array.dtype}. Convert it.")
    return array


def float_dtype() -> np.dtype:
    """float32, or float64 when JAX has it enabled."""
    return jnp.result_type(float)


def device_floats(value: ArrayLike) -> Array:
    """A floating-point JAX array. Host values are cast on the host, which compiles nothing."""
    if isinstance(value, jax.Array):
        return jnp.asarray(value, float)
    return jax.device_put(np.asarray(value, float_dtype()))


def leading_axes(array: Any, shape: Shape, name: str) -> Shape:
    """The axes of `array` before the trailing `shape` of one item."""
    count = array.ndim - len(shape)
    if count < 0 or array.shape[count:] != shape:
        raise ValueError(
            f"`{name}` has shape {array.shape}, but this model needs its last axes to be {shape}. "
            f"Reshape it to {shape} for one item or {('n', *shape)} for many."
        )
    return array.shape[:count]


def check_count(value: Any, name: str, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < minimum:
        raise ValueError(f"`{name}` must be an integer of at least {minimum}, not {value!r}.")


def check_finite(array: np.ndarray, name: str) -> None:
    # The extremes show any NaN or infinity without a copy of a large array.
    if array.size and not np.isfinite([array.min(), array.max()]).all():
        bad = ~np.isfinite(array)
        row, *column = first = tuple(int(i) for i in np.unravel_index(bad.argmax(), bad.shape))
        place = f"row {row}" + (f", column {', '.join(map(str, column))}" if column else "")
        raise ValueError(
            f"`{name}` holds {array[first]} at {place} ({bad.sum()} such values in all). "
            "Masked values count as NaN. Drop or fill those rows, or pass a data frame, "
            "whose empty cells are modelled. `train` drops them with drop_failed=True."
        )


def as_weights(weights: Any, rows: int) -> np.ndarray:
    """One weight for each row, in float64 and with a largest of 1."""
    weights = as_numbers(weights, "weights").astype(float)
    if weights.shape != (rows,):
        raise ValueError(
            f"`weights` has shape {weights.shape}, but there are {rows} rows. Give one for each."
        )
    if (bad := ~(np.isfinite(weights) & (weights >= 0))).any():
        raise ValueError(
            f"`weights` holds {weights[bad][0]} at row {bad.argmax()} ({bad.sum()} such values in "
            "all). Weights must be finite and at least 0; for log weights, pass "
            "np.exp(log_weights - log_weights.max())."
        )
    if not weights.any():
        raise ValueError("`weights` are all zero. Give some rows a positive weight.")
    return weights / weights.max()


def refuse(context: str, **arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"`{name}` does not apply to {context}, so leave it out.")
