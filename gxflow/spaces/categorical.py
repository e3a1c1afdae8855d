"""Categories."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from .._core.checks import Shape, check_count, check_finite
from ..storage import register
from .base import Manifold, Space
from .real import Euclidean, as_hashable
from .scaling import Observations
from .transforms import Identity, Transform
from .variables import Variables


@register
class Categorical(Space):
    """Integers from 0 to `size - 1`, which have probabilities and not densities.

    Attributes:
        size: The number of categories, or one such number for each column.
        ordered: Whether neighbouring categories are alike, or one such flag for each column.

    Example:
        ```python
        tokens = jax.random.randint(jax.random.key(0), (2000, 4), 0, 3)
        model = gx.train(tokens, key=jax.random.key(1), space=gx.Categorical(3), steps=50)
        log_p = model.log_prob(model.sample(jax.random.key(2), 10))
        ```
    """

    size: Any = eqx.field(static=True, converter=as_hashable)
    ordered: Any = eqx.field(default=False, static=True, converter=as_hashable)

    def __check_init__(self) -> None:
        for size in np.ravel(self.size):
            check_count(size, "size")

    @property
    def manifold(self) -> Manifold:
        return Euclidean()  # codes never move

    def fit(self, data: Observations) -> Transform:
        return Identity()

    def variables(self, shape: Shape) -> Variables:
        sizes, ordered = (np.broadcast_to(value, shape) for value in (self.size, self.ordered))
        return Variables.separate(shape, sizes=sizes, ordered=ordered)

    def check(self, x: np.ndarray, name: str) -> None:
        check_finite(x, name)
        self.check_points(x, name)

    def check_points(self, x: np.ndarray, name: str) -> None:
        if np.ndim(self.size) and np.shape(self.size)[-1] not in (1, x.shape[-1]):
            raise ValueError(
                f"`{name}` has shape {x.shape}, but Categorical has {np.shape(self.size)[-1]} "
                "sizes. Give one size, or one for each column."
            )
        sizes = np.broadcast_to(self.size, x.shape)
        if (wrong := ((x < 0) | (x >= sizes) | (x != np.round(x))) & ~np.isnan(x)).any():
            raise ValueError(
                f"`{name}` holds {x[wrong][0]:g}, which is out of range: its categories are the "
                f"whole numbers from 0 to {sizes[wrong][0] - 1}. Renumber them, or raise the size."
            )

    def is_usable(self, cond: Array) -> Bool[Array, "..."]:
        return (cond >= 0) & (cond < np.asarray(self.size, int))

    def features(self, cond: Array) -> Array:
        return jax.nn.one_hot(cond.astype(int), int(np.max(self.size)))

    def unpack(self, x: Array) -> Array:
        """A failed row is -1."""
        return jnp.where(jnp.isnan(x), -1, x).astype(jnp.int32)
