"""From a condition in the user's units to what a field works with."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, PyTree

from ..spaces.base import Space
from ..spaces.ranges import SeenRange
from ..spaces.real import Real
from ..spaces.transforms import Transform
from ..storage import register


@register
class Encoder(eqx.Module):
    """Standardises a real condition, then passes it through an optional trained `embedding`."""

    transform: Transform
    embedding: Callable[[PyTree[Array]], Array] | None = None
    space: Space = eqx.field(default_factory=Real)
    seen: SeenRange | None = None

    def __call__(self, cond: Any) -> Array:
        cond = self.space.pack(cond, "cond") if isinstance(cond, dict) else cond
        cond = cond if self.seen is None else self.seen(cond)
        features = self.space.features(self.transform.forward(cond))
        return features if self.embedding is None else self.embedding(features)


@register
class FixedMask(eqx.Module):
    """The same numbers are active whatever the condition."""

    mask: Bool[Array, "..."]

    def __call__(self, cond: Any) -> Bool[Array, "..."]:
        return self.mask


class Code(NamedTuple):
    """An encoded condition, and which numbers of the sample are modelled under it."""

    value: Any
    active: Bool[Array, "..."] | None = None

    def masked(self, value: Array, otherwise: ArrayLike) -> Array:
        return value if self.active is None else jnp.where(self.active, value, otherwise)
