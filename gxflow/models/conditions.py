"""From a condition in the user's units to what a field works with."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, PRNGKeyArray, PyTree

from ..spaces.base import Space
from ..spaces.ranges import SeenRange
from ..spaces.real import Real
from ..spaces.transforms import Transform
from ..storage import register
from .density_net import Mixture
from .whitening import Affine


@register
class Encoder(eqx.Module):
    """Standardises a real condition, then passes it through an optional trained `embedding`.

    Attributes:
        null: The learnt stand-in for a condition that training drops by making all of it NaN.
    """

    transform: Transform
    embedding: Callable[[PyTree[Array]], Array] | None = None
    space: Space = eqx.field(default_factory=Real)
    seen: SeenRange | None = None
    null: Array | None = None

    def __call__(self, cond: Any) -> Array:
        cond = self.space.pack(cond, "cond") if isinstance(cond, dict) else cond
        if self.null is None:
            return self._encoded(cond)
        is_dropped = jnp.isnan(cond).all()
        return jnp.where(is_dropped, self.null, self._encoded(jnp.where(is_dropped, 0, cond)))

    def _encoded(self, cond: Array) -> Array:
        cond = cond if self.seen is None else self.seen(cond)
        is_padding = jnp.isnan(cond)  # kept from the transform, where it would spoil gradients
        scaled = self.transform.forward(jnp.where(is_padding, 0, cond))
        features = self.space.features(jnp.where(is_padding, jnp.nan, scaled))
        return features if self.embedding is None else self.embedding(features)


@register
class FixedMask(eqx.Module):
    """The same numbers are active whatever the condition."""

    mask: Bool[Array, "..."]

    def __call__(self, cond: Any) -> Bool[Array, "..."]:
        return self.mask


class Code(NamedTuple):
    """An encoded condition, and what it says of the sample.

    Attributes:
        value: What the net is told.
        active: Which numbers are modelled.
        affine: The map that whitens them.
        mixture: A density of the whitened numbers, whose field the net corrects.
        key: In training, the randomness of the net's dropout.
    """

    value: Any
    active: Bool[Array, "..."] | None = None
    affine: Affine | None = None
    mixture: Mixture | None = None
    key: PRNGKeyArray | None = None

    def whiten(self, t: ArrayLike, x: Array) -> tuple[Array, Array]:
        """The point that `velocity` and `jump` take for `x`, and `log |det|` of the way back."""
        return (x, jnp.zeros((), x.dtype)) if self.affine is None else self.affine.whiten(t, x)

    def colour(self, t: ArrayLike, z: Array) -> tuple[Array, Array]:
        """The inverse of `whiten`, and its own `log |det|`."""
        return (z, jnp.zeros((), z.dtype)) if self.affine is None else self.affine.colour(t, z)

    def masked(self, value: Array, otherwise: ArrayLike) -> Array:
        return value if self.active is None else jnp.where(self.active, value, otherwise)
