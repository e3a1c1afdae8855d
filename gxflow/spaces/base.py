"""The abstract space, and the abstract manifold."""

import abc
import math
from collections.abc import Mapping
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray, PyTree

from .._core.checks import Shape, as_numbers, check_finite
from .scaling import Observations
from .transforms import Identity, Transform
from .variables import Variables

#: An array, or for a product of spaces a dict of arrays.
Samples = Any
SamplesLike = ArrayLike | Mapping[str, ArrayLike]

#: How far from its manifold a data point may lie, as after rounding to a few digits.
TOLERANCE = 5e-3


class Space(eqx.Module):
    """What a sample or a condition is: how it is checked and scaled, and what geometry it has.

    A subclass writes `manifold` and `fit`. For a curved space, subclass `Manifold` instead.
    """

    @property
    @abc.abstractmethod
    def manifold(self) -> "Manifold":
        """The geometry of samples in the field's units."""

    @abc.abstractmethod
    def fit(self, data: Observations) -> Transform:
        """The transform from these samples' units to the field's."""

    def fit_condition(self, data: Observations) -> Transform:
        """The same for conditions, which need no density."""
        return self.fit(data)

    def units(self) -> Transform:
        """The transform of a model that is built by hand."""
        return Identity()

    def check(self, x: np.ndarray, name: str) -> None:
        """Raise a `ValueError` if rows of training data do not belong to the space."""
        check_finite(x, name)

    def check_points(self, x: np.ndarray, name: str) -> None:
        """The check that a plain call makes of its input, in which rows may be NaN."""

    def variables(self, shape: Shape) -> Variables:
        """What each number of a sample of this shape is."""
        point = math.prod(shape[len(shape) - self.manifold.ndim :])
        return Variables.separate(shape, units=np.arange(math.prod(shape)) // point)

    def check_condition(self, x: np.ndarray, name: str) -> None:
        """The same for conditions."""
        self.check(x, name)

    def as_in(self, cond: np.ndarray) -> "Space":
        """The space with what it must know of these training conditions, such as their sizes."""
        return self

    def stack(self, x: Any, name: str) -> Any:
        """The user's values in a form that makes one array."""
        return x

    def is_usable(self, cond: Array) -> Bool[Array, "..."]:
        """For each number of one condition, whether a net can take it."""
        return jnp.isfinite(cond)

    def features(self, cond: Array) -> PyTree[Array]:
        """What a summary net sees of one condition in the field's units."""
        return self.manifold.embed(cond)

    def pack(self, x: Any, name: str) -> Any:
        """The one array that stands for the user's value."""
        if isinstance(x, Mapping):
            raise TypeError(f"`{name}` is a dict, but this model takes an array. Pass one.")
        cls, axes = type(self), self.manifold.ndim  # Equinox is slow to bind a method
        x = as_numbers(cls.stack(self, x, name), name, keep_on_device=True)
        if isinstance(x, np.ndarray) and x.ndim >= axes:
            cls.check_points(self, x[None] if x.ndim == axes else x, name)
        return x

    def unpack(self, x: Array) -> PyTree[Array]:
        """The inverse of `pack`."""
        return x


class Manifold(Space):
    """A curved space, whose points are arrays in some larger flat one.

    A subclass writes `exp`, `log`, `project`, `tangent`, `sample_noise` and `noise_log_prob`.
    Each acts on the last `ndim` axes and broadcasts over any before them. Densities are with
    respect to the manifold's volume.
    """

    #: The number of axes of one point.
    ndim: ClassVar[int] = 1
    #: Whether it is all of R^n, where Gaussian formulas hold.
    is_flat: ClassVar[bool] = False

    @abc.abstractmethod
    def exp(self, x: Array, v: Array) -> Array:
        """The end of the geodesic that leaves `x` with velocity `v`. Keep it smooth at `v = 0`."""

    @abc.abstractmethod
    def log(self, x: Array, y: Array) -> Array:
        """The velocity at `x` of a shortest geodesic to `y`."""

    @abc.abstractmethod
    def project(self, x: Array) -> Array:
        """A point of the manifold near `x`, which is `x` itself if that is one."""

    @abc.abstractmethod
    def tangent(self, x: Array, v: Array) -> Array:
        """The part of `v` that is tangent at `x`: its orthogonal projection, in the metric."""

    @abc.abstractmethod
    def sample_noise(self, key: PRNGKeyArray, shape: Shape) -> Array:
        """An array of points from the source distribution, such as the uniform one."""

    @abc.abstractmethod
    def noise_log_prob(self, x: Array) -> Float[Array, "..."]:
        """The source's log-density at each point."""

    def log_volume(self, x: Array) -> Float[Array, "..."]:
        """`log sqrt(det g)` at each point, for a chart in which the metric `g` varies."""
        return jnp.zeros(x.shape[: x.ndim - self.ndim], x.dtype)

    def embed(self, x: Array) -> Array:
        """What a net sees of points: coordinates with no seam, of about unit size."""
        return x

    def squared_distance(self, x: Array, y: Array) -> Float[Array, "..."]:
        """The cost of transport between points. Override it if the metric is not the arrays'."""
        return jnp.sum(self.log(x, y) ** 2, tuple(range(-self.ndim, 0)))

    def draw_displacement(self, key: PRNGKeyArray, x0: Array, x1: Array) -> Array:
        """The velocity at `x1` of a geodesic to independent noise, such as `x0`."""
        return self.log(x1, x0)

    def interpolate(self, alpha: ArrayLike, sigma: ArrayLike, x1: Array, v: Array) -> Array:
        """A path's point on the geodesic from the data `x1` to the source at `exp(x1, v)`."""
        return self.exp(x1, jnp.divide(sigma, jnp.add(alpha, sigma)) * v)

    @property
    def manifold(self) -> "Manifold":
        return self

    def fit(self, data: Observations) -> Transform:
        return self.units()

    def check(self, x: np.ndarray, name: str) -> None:
        if x.ndim <= self.ndim:
            raise ValueError(
                f"`{name}` has shape {x.shape}, but a point of {type(self).__name__} has "
                f"{self.ndim} axes. Pass one point in each row, or choose another space."
            )
        check_finite(x, name)
        self.check_points(x, name)

    def check_points(self, x: np.ndarray, name: str) -> None:
        """Raise a `ValueError` if any finite point is off the manifold."""
        errors = np.abs(self.project(jnp.asarray(x, float)) - x) / np.maximum(np.abs(x), 1)
        is_finite = np.isfinite(x).all(tuple(range(-self.ndim, 0)), keepdims=True)
        if (wrong := is_finite & ~(errors <= TOLERANCE)).any():
            row = np.argwhere(wrong)[0, 0]
            raise ValueError(
                f"Row {row} of `{name}` is not on {type(self).__name__}. "
                "Pass it through the space's `project`, or choose another space."
            )
