"""What training saw of real conditions, and what to do outside that."""

import warnings
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._core.checks import device_floats
from .._core.frozen import Frozen
from ..storage import register


@register
class SeenRange(Frozen):
    """Limits for each number of a condition, well outside the training data.

    A net's dependence on a number that tells nothing is noise, which grows without end outside
    the data. So towards its limits such a number fades to its typical value.

    Attributes:
        low: The lower limits.
        high: The upper limits.
        typical: The medians.
        is_idle: Whether training showed no dependence of the samples on the number.
        names: The names of the flattened numbers, if they have any.
    """

    low: Float[Array, "..."] = eqx.field(converter=device_floats)
    high: Float[Array, "..."] = eqx.field(converter=device_floats)
    typical: Float[Array, "..."] = eqx.field(converter=device_floats)
    is_idle: Bool[Array, "..."]
    names: tuple[str, ...] | None = eqx.field(static=True, default=None)

    def __call__(self, cond: Array) -> Array:
        offset = jnp.where(self.is_idle, cond - self.typical, 0)
        reach = jnp.where(offset > 0, self.high - self.typical, self.typical - self.low)
        is_inside = self.is_idle & (jnp.abs(offset) < reach)
        weight = jnp.minimum(4 - 4 * jnp.abs(offset) / jnp.where(is_inside, reach, 1), 1)
        faded = self.typical + jnp.where(is_inside, weight * offset, 0)
        return jnp.where(self.is_idle, faded, cond)


def warn_outside(seen: SeenRange, cond: Any) -> None:
    """Warn of conditions outside the limits. Any numbers before those with limits are codes."""
    low, high = np.asarray(seen.low), np.asarray(seen.high)
    cond = cond[..., -len(low) :] if low.ndim == 1 else cond
    outside = ((cond < low) | (cond > high)).reshape(-1, low.size)
    if outside.any():
        row, column = divmod(int(outside.argmax()), low.size)
        warnings.warn(
            f"Column {seen.names[column] if seen.names else column} of the condition is "
            f"{cond.reshape(-1, low.size)[row, column]:g}, far outside what training saw, so the "
            f"result is a guess ({outside.any(1).sum()} such rows). Train on conditions like it.",
            RuntimeWarning,
            stacklevel=6,
        )
