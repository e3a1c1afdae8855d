"""Dicts of arrays, each in its own space."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray, PyTree

from .._core.checks import Shape, ShapeLike, as_shape, float_dtype, leading_axes
from .._core.frames import is_frame
from ..storage import register
from .base import Manifold, Space
from .real import Euclidean
from .scaling import Observations
from .transforms import Transform
from .variables import Variables


def split(x: Any, shapes: tuple[Shape, ...]) -> list[Any]:
    """The entries that lie side by side along the last axis."""
    edges = itertools.pairwise(itertools.accumulate(map(math.prod, shapes), initial=0))
    pairs = zip(edges, shapes, strict=True)
    return [x[..., start:stop].reshape(*x.shape[:-1], *shape) for (start, stop), shape in pairs]


def _join(entries: list[Any], batch: Shape, xp: Any = jnp) -> Any:
    flat = [a.reshape(*batch, math.prod(a.shape[len(batch) :])) for a in entries]
    return xp.concatenate(flat, -1)


@register
class Product(Space):
    """Named entries, each in its own space. `train` makes one from a dict.

    Inside a model, and in the field's units, the entries lie side by side in one vector.

    Args:
        spaces: Each entry's space.
        shapes: Each entry's shape in one sample.
    """

    names: tuple[str, ...] = eqx.field(static=True)
    spaces: tuple[Space, ...]
    shapes: tuple[Shape, ...] = eqx.field(static=True)

    def __init__(self, spaces: Mapping[str, Space], shapes: Mapping[str, ShapeLike]) -> None:
        self.names = tuple(shapes)
        self.spaces = tuple(spaces[name] for name in self.names)
        self.shapes = tuple(as_shape(shapes[name]) for name in self.names)

    @property
    def manifold(self) -> Manifold:
        parts = tuple(space.manifold for space in self.spaces)
        is_flat = all(part.is_flat for part in parts)
        return Euclidean() if is_flat else ProductManifold(parts, self.shapes)

    def entries(self, x: Any) -> Iterator[tuple[str, Space, Any]]:
        """The name, the space and the array of each entry of packed values."""
        return zip(self.names, self.spaces, split(x, self.shapes), strict=True)

    def fit(self, data: Observations) -> Transform:
        return Blockwise([space.fit(part) for space, part in self._parts(data)], self.shapes)

    def fit_condition(self, data: Observations) -> Transform:
        parts = [space.fit_condition(part) for space, part in self._parts(data)]
        return Blockwise(parts, self.shapes)

    def _parts(self, data: Observations) -> Iterator[tuple[Space, Observations]]:
        sources = itertools.repeat(None) if data.source is None else split(data.source, self.shapes)
        for (name, space, x), source in zip(self.entries(data.x), sources, strict=False):
            yield space, data._replace(x=x, source=source, names=None, entry=name)

    def units(self) -> Transform:
        return Blockwise([space.units() for space in self.spaces], self.shapes)

    def check(self, x: np.ndarray, name: str) -> None:
        for entry, space, part in self.entries(x):
            space.check(part, f"{name}[{entry!r}]")

    def check_condition(self, x: np.ndarray, name: str) -> None:
        for entry, space, part in self.entries(x):
            space.check_condition(part, f"{name}[{entry!r}]")

    def as_in(self, cond: np.ndarray) -> "Product":
        spaces = {name: space.as_in(part) for name, space, part in self.entries(cond)}
        return Product(spaces, dict(zip(self.names, self.shapes, strict=True)))

    def variables(self, shape: Shape) -> Variables:
        return Variables.joined(
            [s.variables(n) for s, n in zip(self.spaces, self.shapes, strict=True)]
        )

    def is_usable(self, cond: Array) -> Bool[Array, "..."]:
        return _join([space.is_usable(part) for _, space, part in self.entries(cond)], ())

    def features(self, cond: Array) -> PyTree[Array]:
        return {name: space.features(part) for name, space, part in self.entries(cond)}

    def pack(self, x: Any, name: str) -> Any:
        if not (isinstance(x, Mapping) or is_frame(x)):
            return super().pack(x, name)  # already packed
        missing = [entry for entry in self.names if entry not in x]
        extra = [entry for entry in getattr(x, "columns", x) if entry not in self.names]
        if missing or extra:
            fault = (
                f"lacks the entry {missing[0]!r}" if missing else f"has an extra entry {extra[0]!r}"
            )
            raise ValueError(f"`{name}` {fault}. Pass a dict with exactly {list(self.names)}.")
        labels = [f"{name}[{entry!r}]" for entry in self.names]
        parts = [s.pack(x[e], n) for s, e, n in zip(self.spaces, self.names, labels, strict=True)]
        batches = list(map(leading_axes, parts, self.shapes, labels))
        try:
            batch = jnp.broadcast_shapes(*batches)
        except ValueError:
            raise ValueError(
                f"The entries of `{name}` have the leading axes "
                f"{dict(zip(self.names, batches, strict=True))}. Give each the same number of rows."
            ) from None
        xp: Any = jnp if any(isinstance(part, jax.Array) for part in parts) else np
        parts = [xp.broadcast_to(a, batch + s) for a, s in zip(parts, self.shapes, strict=True)]
        packed = _join(parts, batch, xp)
        return packed if packed.dtype.kind == "f" else packed.astype(float_dtype())

    def unpack(self, x: Array) -> PyTree[Array]:
        return {name: space.unpack(part) for name, space, part in self.entries(x)}


@register
class Blockwise(Transform):
    """A transform for each entry of a product."""

    parts: tuple[Transform, ...] = eqx.field(converter=tuple)
    shapes: tuple[Shape, ...] = eqx.field(static=True)

    @property
    def dequantizes(self) -> bool:
        return any(part.dequantizes for part in self.parts)

    def forward(self, x: Array, key: PRNGKeyArray | None = None) -> Array:
        keys = (
            itertools.repeat(None) if key is None else iter(jax.random.split(key, len(self.parts)))
        )
        return self._each(lambda part, x: part.forward(x, next(keys)), x)

    def inverse(self, z: Array) -> Array:
        return self._each(lambda part, z: part.inverse(z), z)

    def log_slope(self, z: Array) -> Array:
        return self._each(lambda part, z: part.log_slope(z), z)

    def varies(self, shape: Shape) -> Bool[np.ndarray, " d"]:
        return _join([p.varies(s) for p, s in zip(self.parts, self.shapes, strict=True)], (), np)

    def _each(self, function: Callable[[Transform, Array], Array], x: Array) -> Array:
        return _join(list(map(function, self.parts, split(x, self.shapes))), x.shape[:-1])


@register
class ProductManifold(Manifold):
    """Manifolds side by side along the last axis."""

    parts: tuple[Manifold, ...]
    shapes: tuple[Shape, ...] = eqx.field(static=True)

    def each(self, function: Callable[..., Array], *arrays: Array) -> Array:
        """`function(part, *its entries of the arrays)` for each part, joined."""
        arrays = tuple(jnp.broadcast_arrays(*arrays))
        entries = (split(array, self.shapes) for array in arrays)
        return _join(list(map(function, self.parts, *entries)), arrays[0].shape[:-1])

    def exp(self, x: Array, v: Array) -> Array:
        return self.each(lambda part, x, v: part.exp(x, v), x, v)

    def log(self, x: Array, y: Array) -> Array:
        return self.each(lambda part, x, y: part.log(x, y), x, y)

    def project(self, x: Array) -> Array:
        return self.each(lambda part, x: part.project(x), x)

    def tangent(self, x: Array, v: Array) -> Array:
        return self.each(lambda part, x, v: part.tangent(x, v), x, v)

    def sample_noise(self, key: PRNGKeyArray, shape: Shape) -> Array:
        keys = iter(jax.random.split(key, len(self.parts)))
        return self.each(lambda part, x: part.sample_noise(next(keys), x.shape), jnp.zeros(shape))

    def noise_log_prob(self, x: Array) -> Float[Array, "..."]:
        return self.each(lambda part, x: part.noise_log_prob(x), x).sum(-1)

    def log_volume(self, x: Array) -> Float[Array, "..."]:
        return self.each(lambda part, x: part.log_volume(x), x).sum(-1)

    def embed(self, x: Array) -> Array:
        return self.each(lambda part, x: part.embed(x), x)

    def squared_distance(self, x: Array, y: Array) -> Float[Array, "..."]:
        return self.each(lambda part, x, y: part.squared_distance(x, y), x, y).sum(-1)

    def draw_displacement(self, key: PRNGKeyArray, x0: Array, x1: Array) -> Array:
        keys = iter(jax.random.split(key, len(self.parts)))
        return self.each(lambda part, x0, x1: part.draw_displacement(next(keys), x0, x1), x0, x1)

    def interpolate(self, alpha: ArrayLike, sigma: ArrayLike, x1: Array, v: Array) -> Array:
        return self.each(lambda part, x1, v: part.interpolate(alpha, sigma, x1, v), x1, v)
