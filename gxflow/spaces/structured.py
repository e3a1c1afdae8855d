"""Arrays whose leading axes have a meaning: images, series and sets."""

import dataclasses
import math
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from .._core.checks import Shape, as_numbers, check_finite
from ..storage import register
from . import padding, pixels, scaling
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


class Sequential(Structured):
    """Points along the first axis. As conditions they share their scales, and can differ in number.

    Attributes:
        shape: That of the longest condition in training, to which shorter ones are padded.
        fewest: The fewest points that a condition may have.
    """

    shape: Shape | None = eqx.field(default=None, static=True, kw_only=True)
    fewest: int = eqx.field(default=1, static=True, kw_only=True)

    def fit_condition(self, data: Observations) -> Transform:
        rows = data._replace(x=padding.with_fill_as_padding(data.typical()), drawn=None)
        return self.element.fit_condition(rows.pooled())

    def as_in(self, cond: np.ndarray) -> "Sequential":
        counts = np.sum(~padding.is_padding(cond, cond.ndim - 2), 1)
        fewest = max(int(counts.min() - np.ptp(counts) // 50), 1)
        return dataclasses.replace(self, shape=cond.shape[1:], fewest=fewest)

    def stack(self, x: Any, name: str) -> Any:
        x = padding.stacked(x, name) if padding.is_ragged(x) else x
        if self.shape is None:
            return x
        x = as_numbers(x, name, keep_on_device=True)
        return padding.to_length(x, self.shape, self.fewest, name)

    def check_points(self, x: np.ndarray, name: str) -> None:
        # Where training had no padding, NaN makes a failed row, as in any other space.
        if self.shape and self.fewest < self.shape[0] and x.shape[-len(self.shape) :] == self.shape:
            self._check_padding(x.reshape(-1, *self.shape), name)
        super().check_points(x, name)

    def check_condition(self, x: np.ndarray, name: str) -> None:
        self.check_layout(x, name)
        is_padding = self._check_padding(x, name)
        check_finite(np.where(np.expand_dims(is_padding, tuple(range(2, x.ndim))), 0, x), name)
        self.element.check(x[~is_padding], name)

    def _check_padding(self, x: np.ndarray, name: str) -> np.ndarray:
        is_padding, kind = padding.is_padding(x, x.ndim - 2), type(self).__name__.lower()
        is_partial = np.isnan(x).reshape(*x.shape[:2], math.prod(x.shape[2:])).any(-1) & ~is_padding
        if is_partial.any():
            row, point = np.argwhere(is_partial)[0]
            raise ValueError(
                f"Point {point} in row {row} of `{name}` is only partly NaN. Fill it in, or make "
                "all of it NaN, which is padding."
            )
        counts = np.sum(~is_padding, 1)
        if (is_short := counts < self.fewest).any():
            row = is_short.argmax()
            fault = (
                f"has {counts[row]} points, fewer than any in training"
                if counts[row]
                else "is empty"
            )
            raise ValueError(
                f"The {kind} in row {row} of `{name}` {fault}. "
                "Drop it, as `train` does with drop_failed=True, or train on such ones."
            )
        return is_padding

    def is_usable(self, cond: Array) -> Bool[Array, "..."]:
        is_padding = jnp.isnan(cond).all(tuple(range(1, cond.ndim)), keepdims=True)
        return self.element.is_usable(cond) | (is_padding & (jnp.sum(~is_padding) >= self.fewest))

    def features(self, cond: Array) -> Array:
        features, is_padding = self.element.features(cond), padding.is_padding(cond, cond.ndim - 1)
        return jax.vmap(jnp.where, (0, None, 0))(is_padding, jnp.nan, features)


@register
class Series(Sequential):
    """Values in order along the first axis, such as a time series, with any channels last.

    In a condition, a step that is all NaN is padding, so series can differ in length.
    """

    layouts: ClassVar = {2: "(n, length)", 3: "(n, length, channels)"}


@register
class Set(Sequential):
    """Points along the first axis, whose order carries nothing. All share their scales.

    A density is that of the points in a random order. In a condition, a point that is all NaN is
    padding, so sets can differ in size.
    """

    layouts: ClassVar = {2: "(n, points)", 3: "(n, points, features)"}

    def fit(self, data: Observations) -> Transform:
        return self.element.fit(data.pooled())
