"""How the large nets read times and conditions."""

import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .._core.checks import Shape
from ..spaces.base import Space
from ..spaces.structured import Image, Series, Set
from ..storage import register
from .embeddings import Context
from .layers import Dense

_FASTEST, _PLACE_FEATURES = 30.0, 16  # radians in a unit of time


def _sinusoids(x: ArrayLike, count: int, fastest: float, slowest: float) -> Array:
    rates = np.geomspace(fastest, slowest, count // 2, dtype=np.float32)
    angles = jnp.asarray(x)[..., None] * np.tile(rates, 2)
    return jnp.sin(angles + np.repeat(np.array([0, np.pi / 2], np.float32), count // 2))


@register
class WideContext(Context):
    """A `Context` whose times go through many frequencies and a hidden layer."""

    hidden: Dense

    def __init__(
        self,
        size: int,
        features: int,
        *,
        times: int,
        cond_shape: Shape | None,
        classes: int | None,
        key: PRNGKeyArray,
    ) -> None:
        key, hidden_key = jax.random.split(key)
        frequencies = max(features // (2 * times), 1)
        super().__init__(
            size,
            frequencies=frequencies,
            times=times,
            cond_shape=cond_shape,
            classes=classes,
            key=key,
        )
        self.hidden = Dense(size, size, key=hidden_key)

    def features(self, t: ArrayLike) -> Array:
        return _sinusoids(jnp.asarray(t, float), 2 * self.frequencies, _FASTEST, 0.5)

    def of_times(self, features: Array) -> Array:
        return self.hidden(jax.nn.silu(self.time(features)))


class Told(NamedTuple):
    """A vector for every block, and perhaps tokens to attend to or channels to add to the image."""

    context: Float[Array, " size"]
    tokens: Float[Array, "length features"] | None
    channels: Float[Array, "height width channels"] | None


@register
class Conditioning(eqx.Module):
    """Reads a `Series` or a `Set` by cross-attention, an `Image` as channels, and else a vector."""

    context: Context
    shape: Shape | None = eqx.field(static=True)
    kind: str = eqx.field(static=True)

    def __init__(
        self,
        context: int,
        features: int,
        *,
        times: int,
        cond_shape: Shape | None,
        cond_space: Space | None,
        classes: int | None,
        key: PRNGKeyArray,
    ) -> None:
        kinds = {Series: "series", Set: "set", Image: "image"}
        self.shape, self.kind = cond_shape, kinds.get(type(cond_space), "vector")  # pyright: ignore[reportArgumentType, reportCallIssue]
        if self.kind != "vector" and cond_shape is None:
            raise ValueError("`cond_space` describes a condition, so pass its `cond_shape` too.")
        reading: dict = {"times": times, "classes": classes, "key": key}
        reading["cond_shape"] = cond_shape if self.kind == "vector" else None
        self.context = WideContext(context, features, **reading)

    @property
    def token_features(self) -> int:
        if self.shape is None or self.kind not in ("series", "set"):
            return 0
        return math.prod(self.shape[1:]) + _PLACE_FEATURES * (self.kind == "series")

    @property
    def channels(self) -> int:
        return math.prod(self.shape[2:]) if self.shape and self.kind == "image" else 0

    def __call__(
        self, t: ArrayLike, cond: Array | None, t_to: ArrayLike | None, sides: Shape
    ) -> Told:
        given = None if cond is None else jnp.shape(cond)
        if self.shape is not None and given != self.shape:
            raise ValueError(f"This net takes a condition of shape {self.shape}, not {given}.")
        if cond is None or self.kind == "vector":
            return Told(self.context(t, cond, t_to), None, None)
        context = self.context(t, None, t_to)
        if self.kind == "image":
            image = cond.reshape(*cond.shape[:2], -1)
            return Told(context, None, jax.image.resize(image, (*sides, image.shape[-1]), "linear"))
        places = _sinusoids(np.arange(len(cond)), _PLACE_FEATURES, 2.0, 1 / len(cond))
        tokens = [cond.reshape(len(cond), -1), *[places] * (self.kind == "series")]
        return Told(context, jnp.concatenate(tokens, 1), None)
