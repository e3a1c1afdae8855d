"""The divergence of a field, exactly or as an estimate."""

import abc
import math
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ..checks import Shape, check_count
from ..rows import in_blocks
from ..storage import register
from ..transforms import Transform

# Tangents pushed through the net at once, which bounds the memory for large samples.
_TANGENTS = 64


class Divergence(eqx.Module):
    """A way to find the trace of a field's Jacobian."""

    #: Whether the result is random, and so needs a key.
    estimates = False

    def draw(self, key: PRNGKeyArray, x: Array) -> Array | None:
        """The randomness of one sample, which stays fixed through its solve."""
        return None

    @abc.abstractmethod
    def passes(self, size: int) -> int:
        """The tangents in flight for a sample of `size` numbers."""

    @abc.abstractmethod
    def __call__(
        self, velocity: Callable[[Array], Array], x: Array, drawn: Array | None
    ) -> tuple[Array, Float[Array, ""], Float[Array, ""]]:
        """`velocity(x)`, and the trace and squared Frobenius norm of its Jacobian."""


@register
class ExactDivergence(Divergence):
    """Linearises the field once and pushes every basis vector through: one pass for each number."""

    def passes(self, size: int) -> int:
        return min(size, _TANGENTS)

    def __call__(
        self, velocity: Callable[[Array], Array], x: Array, drawn: Array | None
    ) -> tuple[Array, Float[Array, ""], Float[Array, ""]]:
        def basis(index: Array) -> Array:
            return jax.nn.one_hot(index, x.size, dtype=x.dtype).reshape(x.shape)

        value, traces, squares = _project(velocity, x, basis, jnp.arange(x.size))
        return value, traces.sum(), squares.sum()


@register
class Hutchinson(Divergence):
    """The unbiased estimate `mean of e^T J e` over Rademacher `probes`: one pass for each."""

    probes: int = eqx.field(default=1, static=True)
    estimates = True

    def __check_init__(self) -> None:
        check_count(self.probes, "probes")

    def draw(self, key: PRNGKeyArray, x: Array) -> Array:
        return jax.random.rademacher(key, (self.probes, *x.shape), jnp.int8)

    def passes(self, size: int) -> int:
        return min(self.probes, _TANGENTS)

    def __call__(
        self, velocity: Callable[[Array], Array], x: Array, drawn: Array
    ) -> tuple[Array, Float[Array, ""], Float[Array, ""]]:
        value, traces, squares = _project(velocity, x, lambda probe: probe.astype(x.dtype), drawn)
        return value, traces.mean(), squares.mean()


def _project(
    velocity: Callable[[Array], Array], x: Array, direction: Callable[[Array], Array], items: Array
) -> tuple[Array, Array, Array]:
    """`velocity(x)`, with `e^T J e` and `|J e|^2` for the direction `e` of each item."""
    value, push = jax.linearize(velocity, x)

    def project(item: Array) -> tuple[Array, Array]:
        pushed = push(direction(item))
        return jnp.sum(direction(item) * pushed), jnp.sum(pushed**2)

    blocks = -(-len(items) // _TANGENTS)
    return value, *in_blocks(project, -(-len(items) // blocks), items)


def default_divergence(shape: Shape, transform: Transform) -> Divergence:
    """Exact, except for large images: their score is already random, so it asks for a key."""
    return (
        Hutchinson()
        if transform.dequantizes and len(shape) > 1 and math.prod(shape) > 256
        else ExactDivergence()
    )
