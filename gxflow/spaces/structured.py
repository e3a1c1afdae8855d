"""Arrays whose leading axes have a meaning: images, series and sets."""

import dataclasses
import math
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from .._core.checks import Shape, check_finite
from ..storage import register
from . import pixels, scaling
from .base import Manifold, Space
from .real import Real
from .scaling import Observations
from .transforms import Transform
from .variables import Variables


class Structured(Space):
    """Many values of one `element` space."""

    element: Space = eqx.field(default_factory=Real)
    #: The shapes that training data may have, by their number of axes.
    layouts: ClassVar[dict[int, str]]

    def __check_init__(self) -> None:
        if not isinstance(self.element, Space):
            raise TypeError(
                f"The element must be a space, such as gx.Real(), not {self.element!r}."
            )

    @property
    def manifold(self) -> Manifold:
        return self.element.manifold

    def fit(self, data: Observations) -> Transform:
        return self.element.fit(data)

    def units(self) -> Transform:
        return self.element.units()

    def check(self, x: np.ndarray, name: str) -> None:
        self.check_layout(x, name)
        self.element.check(x, name)

    def check_points(self, x: np.ndarray, name: str) -> None:
        self.element.check_points(x, name)

    def variables(self, shape: Shape) -> Variables:
        """Every position has the kinds of the first."""
        kinds = np.arange(math.prod(shape)) % math.prod(shape[min(self.layouts) - 1 :])
        return dataclasses.replace(self.element.variables(shape), kinds=kinds)

    def is_usable(self, cond: Array) -> Bool[Array, "..."]:
        return self.element.is_usable(cond)

    def features(self, cond: Array) -> Array:
        return self.element.features(cond)

    def unpack(self, x: Array) -> Array:
        return self.element.unpack(x)

    def check_layout(self, x: np.ndarray, name: str) -> None:
        if x.ndim - max(self.manifold.ndim - 1, 0) not in self.layouts:
            raise ValueError(
                f"`{name}` has shape {x.shape}, but {type(self).__name__} needs "
                f"{' or '.join(self.layouts.values())}. Reshape it, or choose another space."
            )


@register
class Image(Structured):
    """Pixels, with any number of channels last. Each channel has one scale.

    uint8 pixels are dequantised. Samples keep to the range and the two levels of the data, where
    it has those.
    """

    layouts: ClassVar = {3: "(n, height, width)", 4: "(n, height, width, channels)"}

    def fit(self, data: Observations) -> Transform:
        if self.element != Real() or data.source is not None:
            return self.element.fit(data)
        fit_scale = scaling.fit_shared_scale if data.shared_scale else pixels.fit_image_scale
        return pixels.fit_pixels(data, fit_scale(data.typical()))

    def fit_condition(self, data: Observations) -> Transform:
        if self.element != Real():
            return self.element.fit_condition(data)
        return pixels.fit_image_scale(data.typical())


@register
class Series(Structured):
    """Values in order along the first axis, such as a time series, with any channels last."""

    layouts: ClassVar = {2: "(n, length)", 3: "(n, length, channels)"}

    def fit_condition(self, data: Observations) -> Transform:
        return self.element.fit_condition(data.pooled())


@register
class Set(Structured):
    """Points along the first axis, whose order carries nothing. All share their scales.

    A density is that of the points in a random order. In a condition, a point that is all NaN is
    padding, so sets can differ in size.
    """

    layouts: ClassVar = {2: "(n, points)", 3: "(n, points, features)"}

    def fit(self, data: Observations) -> Transform:
        return self.element.fit(data.pooled())

    def fit_condition(self, data: Observations) -> Transform:
        return self.element.fit_condition(data.pooled())

    def check_condition(self, x: np.ndarray, name: str) -> None:
        self.check_layout(x, name)
        is_padding = np.isnan(x).reshape(*x.shape[:2], -1).all(-1)
        if (is_empty := np.all(is_padding, axis=1)).any():
            raise ValueError(f"The set in row {is_empty.argmax()} of `{name}` is empty. Drop it.")
        check_finite(np.where(np.expand_dims(is_padding, tuple(range(2, x.ndim))), 0, x), name)
        self.element.check(x[~is_padding], name)

    def is_usable(self, cond: Array) -> Bool[Array, "..."]:
        is_padding = jnp.isnan(cond).all(tuple(range(1, cond.ndim)), keepdims=True)
        return self.element.is_usable(cond) | (is_padding & ~is_padding.all())

    def features(self, cond: Array) -> Array:
        features = self.element.features(cond)
        is_padding = jnp.isnan(cond).reshape(len(cond), -1).all(1)
        return jax.vmap(jnp.where, (0, None, 0))(is_padding, jnp.nan, features)
