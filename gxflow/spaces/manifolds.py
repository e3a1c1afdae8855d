"""Circles, spheres and rotations."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .._core.checks import Shape
from ..storage import register
from .base import TOLERANCE, Manifold
from .scaling import Observations
from .transforms import Angle, Transform

#: The spread of a normal angle that is uniform to 1.5% once wrapped.
WINDING_SPREAD = math.pi


@register
class Circle(Manifold):
    """Angles. Every entry of a sample is one, so several make a torus.

    Densities are per unit of angle. Samples lie in `[0, period)`, or are centred on 0 if the
    training data has negative angles.

    Attributes:
        period: A whole turn in your units, such as 360 or 24.

    Example:
        ```python
        hours = 23 + jax.random.normal(jax.random.key(0), (2000,))
        flow = gx.train(hours % 24, key=jax.random.key(1), space=gx.Circle(24), steps=100)
        ```
    """

    period: float = eqx.field(default=math.tau, static=True, converter=float)
    ndim = 0

    def __check_init__(self) -> None:
        if not 0 < self.period < math.inf:
            raise ValueError(f"`period` must be positive, not {self.period}.")

    def exp(self, x: Array, v: Array) -> Array:
        return x + v

    def log(self, x: Array, y: Array) -> Array:
        return y - x - math.tau * jnp.round((y - x) / math.tau)

    def project(self, x: Array) -> Array:
        return x

    def tangent(self, x: Array, v: Array) -> Array:
        return v

    def sample_noise(self, key: PRNGKeyArray, shape: Shape) -> Array:
        return jax.random.uniform(key, shape, minval=-math.pi, maxval=math.pi)

    def noise_log_prob(self, x: Array) -> Float[Array, "..."]:
        return jnp.full_like(x, -math.log(math.tau))

    def embed(self, x: Array) -> Array:
        return math.sqrt(2) * jnp.stack([jnp.cos(x), jnp.sin(x)], -1)

    def draw_displacement(self, key: PRNGKeyArray, x0: Array, x1: Array) -> Array:
        """Geodesics that may wind. The shortest would fill a box, whose edges are hard to learn."""
        return WINDING_SPREAD * jax.random.normal(key, x1.shape)

    def units(self) -> Transform:
        return Angle(self.period, -self.period / 2)

    def fit(self, data: Observations) -> Transform:
        return Angle(self.period, -self.period / 2 if np.nanmin(data.x) < 0 else 0.0)

    def check(self, x: np.ndarray, name: str) -> None:
        super().check(x, name)
        if self.period == math.tau and (largest := np.abs(x).max()) > 2 * math.tau:
            raise ValueError(
                f"`{name}` reaches {largest:g}, but Circle() takes radians. For degrees, use "
                "Circle(period=360). If these are radians, wrap them: x % (2 * np.pi)."
            )

    def check_points(self, x: np.ndarray, name: str) -> None:
        """Every number is an angle."""


@register
class Sphere(Manifold):
    """Unit vectors along the last axis, in any dimension. Densities are per unit area.

    Example:
        ```python
        x = 1 + jax.random.normal(jax.random.key(0), (2000, 3))
        x /= jnp.linalg.norm(x, axis=1, keepdims=True)
        flow = gx.train(x, key=jax.random.key(1), space=gx.Sphere(), steps=100)
        ```
    """

    def exp(self, x: Array, v: Array) -> Array:
        sinc, versine = _turn(_dot(v, v))
        return x + sinc * v - versine * _dot(v, v) * x

    def log(self, x: Array, y: Array) -> Array:
        cosine, across = _dot(x, y), self.tangent(x, self.tangent(x, y - x))
        # Every direction leads to the antipode, so take one.
        spare = self.tangent(x, jax.nn.one_hot(jnp.abs(x).argmin(-1), x.shape[-1], dtype=x.dtype))
        is_antipode = (_dot(across, across) < 1e-12) & (cosine < 0)
        return _arc(jnp.where(is_antipode, 1e-7 * spare, across), cosine)

    def project(self, x: Array) -> Array:
        return x * jax.lax.rsqrt(_dot(x, x))

    def tangent(self, x: Array, v: Array) -> Array:
        return v - _dot(x, v) * x

    def sample_noise(self, key: PRNGKeyArray, shape: Shape) -> Array:
        return self.project(jax.random.normal(key, shape))

    def noise_log_prob(self, x: Array) -> Float[Array, "..."]:
        half = x.shape[-1] / 2
        return jnp.full_like(x[..., 0], math.lgamma(half) - math.log(2) - half * math.log(math.pi))

    def embed(self, x: Array) -> Array:
        return math.sqrt(x.shape[-1]) * x

    def check_points(self, x: np.ndarray, name: str) -> None:
        if x.shape[-1] < 2:
            raise ValueError(f"`{name}` has shape {x.shape}, but Sphere needs (n, d) with d >= 2.")
        lengths = np.linalg.norm(x, axis=-1)
        if (wrong := np.abs(lengths - 1) > TOLERANCE).any():
            raise ValueError(
                f"Row {np.argwhere(wrong)[0, 0]} of `{name}` has length {lengths[wrong][0]:.4g}, "
                "but Sphere needs unit vectors. Divide by np.linalg.norm(x, axis=-1, "
                "keepdims=True); for latitude and longitude, use gx.Sphere.from_degrees."
            )

    @staticmethod
    def from_degrees(latitude: ArrayLike, longitude: ArrayLike) -> Float[np.ndarray, "... 3"]:
        """Unit vectors for places on a globe, with the north pole along the last axis."""
        north, east = np.radians(np.broadcast_arrays(latitude, longitude))
        return np.stack(
            [np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)], -1
        )

    @staticmethod
    def to_degrees(x: Float[ArrayLike, "... 3"]) -> tuple[np.ndarray, np.ndarray]:
        """The latitude and longitude of unit vectors."""
        a, b, c = np.moveaxis(np.asarray(x), -1, 0)
        return np.degrees(np.arctan2(c, np.hypot(a, b))), np.degrees(np.arctan2(b, a))


@register
class Rotations(Manifold):
    """3 x 3 rotation matrices, SO(3). Distance is the angle turned, so the volume is `8 pi^2`."""

    ndim = 2

    def exp(self, x: Array, v: Array) -> Array:
        spin = _skew(_product(x.mT, v))
        sinc, versine = _turn(jnp.sum(spin**2, (-2, -1), keepdims=True) / 2)
        return x + _product(x, sinc * spin + versine * _product(spin, spin))

    def log(self, x: Array, y: Array) -> Array:
        q = _quaternion(_product(x.mT, y))
        q = jnp.where(q[..., :1] < 0, -q, q)
        return _product(x, _cross_matrix(2 * _arc(q[..., 1:], q[..., :1])))

    def project(self, x: Array) -> Array:
        return _matrix(_quaternion(x))

    def tangent(self, x: Array, v: Array) -> Array:
        return _product(x, _skew(_product(x.mT, v)))

    def sample_noise(self, key: PRNGKeyArray, shape: Shape) -> Array:
        return _matrix(Sphere().sample_noise(key, (*shape[:-2], 4)))

    def noise_log_prob(self, x: Array) -> Float[Array, "..."]:
        return jnp.full_like(x[..., 0, 0], -math.log(8 * math.pi**2))

    def embed(self, x: Array) -> Array:
        return math.sqrt(3) * x

    def squared_distance(self, x: Array, y: Array) -> Float[Array, "..."]:
        return jnp.arccos(jnp.clip((jnp.sum(x * y, (-2, -1)) - 1) / 2, -1, 1)) ** 2

    def check_points(self, x: np.ndarray, name: str) -> None:
        if x.shape[-2:] != (3, 3):
            raise ValueError(
                f"`{name}` has shape {x.shape}, but Rotations needs (n, 3, 3). Convert quaternions "
                "or angles with scipy's Rotation.as_matrix."
            )
        skewed = np.abs(x.swapaxes(-1, -2) @ x - np.eye(3)).max((-2, -1)) > 2 * TOLERANCE
        if (wrong := skewed | (np.linalg.det(np.nan_to_num(x)) < 0)).any():
            fault = "is not orthogonal" if skewed[wrong][0] else "is a reflection"
            raise ValueError(
                f"Row {np.argwhere(wrong)[0, 0]} of `{name}` {fault}, so it is not a rotation. "
                "Drop such rows, or take the nearest rotations with gx.Rotations().project(x)."
            )


def _dot(a: Array, b: Array) -> Array:
    return jnp.sum(a * b, -1, keepdims=True)


def _turn(squared_angle: Array) -> tuple[Array, Array]:
    """`sin(a) / a` and `(1 - cos(a)) / a^2`, with finite derivatives at 0."""
    is_small = squared_angle < 1e-6
    angle = jnp.sqrt(jnp.where(is_small, 1, squared_angle))
    return (
        jnp.where(is_small, 1 - squared_angle / 6, jnp.sin(angle) / angle),
        jnp.where(is_small, 0.5 - squared_angle / 24, 2 * (jnp.sin(angle / 2) / angle) ** 2),
    )


def _arc(across: Array, cosine: Array) -> Array:
    """A vector whose length is the sine of an angle, stretched to that angle."""
    is_zero = _dot(across, across) < 1e-20
    sine = jnp.sqrt(jnp.where(is_zero, 1, _dot(across, across)))
    return across * jnp.where(is_zero, 1, jnp.arctan2(sine, cosine) / sine)


def _product(a: Array, b: Array) -> Array:
    """A matrix product that fuses with its neighbours, and never runs in TF32."""
    return jnp.sum(a[..., :, :, None] * b[..., None, :, :], -2)


def _skew(a: Array) -> Array:
    return (a - a.mT) / 2


def _cross_matrix(v: Array) -> Array:
    return jnp.cross(jnp.eye(3, dtype=v.dtype), v[..., None, :])


def _matrix(q: Array) -> Array:
    spin = _cross_matrix(q[..., 1:])
    return jnp.eye(3, dtype=q.dtype) + 2 * q[..., :1, None] * spin + 2 * _product(spin, spin)


def _quaternion(x: Array) -> Array:
    """That of the nearest rotation, by power iteration on a matrix that is `4 q q^T` for one."""
    trace = jnp.trace(x, axis1=-2, axis2=-1)[..., None]
    axis = (x - x.mT)[..., np.array([2, 0, 1]), np.array([1, 2, 0])]
    block = x + x.mT + (1 - trace[..., None]) * jnp.eye(3, dtype=x.dtype)
    top = jnp.concatenate([1 + trace, axis], -1)[..., None, :]
    outer = jnp.concatenate([top, jnp.concatenate([axis[..., None], block], -1)], -2)
    q = jax.nn.one_hot(jnp.diagonal(outer, axis1=-2, axis2=-1).argmax(-1), 4, dtype=x.dtype)
    for _ in range(3):
        q = jnp.sum(outer * q[..., None, :], -1)
    return Sphere().project(q)
