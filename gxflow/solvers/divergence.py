"""The divergence of a field, exactly or as an estimate."""

import abc
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from .._core.batching import in_blocks
from .._core.checks import check_count
from ..storage import register

Velocity = Callable[[Array], Array]
#: A velocity and its divergence.
Traced = tuple[Array, Float[Array, ""]]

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
        self, velocity: Velocity, x: Array, drawn: Array | None
    ) -> tuple[Array, Float[Array, ""], Float[Array, ""]]:
        """`velocity(x)`, and the trace and squared Frobenius norm of its Jacobian."""

    def trace(
        self, velocity: Velocity, x: Array, drawn: Array | None, exact: Callable[[], Traced]
    ) -> Traced:
        """The velocity and the trace alone. `exact` is the field's own best way to them."""
        return self(velocity, x, drawn)[:2]


@register
class ExactDivergence(Divergence):
    """Linearises the field once and pushes every basis vector through: one pass for each number."""

    def passes(self, size: int) -> int:
        return min(size, _TANGENTS)

    def __call__(
        self, velocity: Velocity, x: Array, drawn: Array | None
    ) -> tuple[Array, Float[Array, ""], Float[Array, ""]]:
        def basis(index: Array) -> Array:
            return jax.nn.one_hot(index, x.size, dtype=x.dtype).reshape(x.shape)

        value, traces, squares = _project(velocity, x, basis, jnp.arange(x.size))
        return value, traces.sum(), squares.sum()

    def trace(
        self, velocity: Velocity, x: Array, drawn: Array | None, exact: Callable[[], Traced]
    ) -> Traced:
        return exact()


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
        self, velocity: Velocity, x: Array, drawn: Array
    ) -> tuple[Array, Float[Array, ""], Float[Array, ""]]:
        value, traces, squares = _project(velocity, x, lambda probe: probe.astype(x.dtype), drawn)
        return value, traces.mean(), squares.mean()


def _project(
    velocity: Velocity, x: Array, direction: Callable[[Array], Array], items: Array
) -> tuple[Array, Array, Array]:
    """`velocity(x)`, with `e^T J e` and `|J e|^2` for the direction `e` of each item."""
    value, push = jax.linearize(velocity, x)

    def project(item: Array) -> tuple[Array, Array]:
        pushed = push(direction(item))
        return jnp.sum(direction(item) * pushed), jnp.sum(pushed**2)

    return value, *over_tangents(project, items)


def factored_trace(
    factors: tuple[Callable, Callable, Callable, Array], x: Array, active: Array
) -> Traced:
    """`leave(core(enter(x))) + gain * x`, and its Jacobian's trace over the `active` numbers.

    Tangents go forward through the core to meet cotangents that came back through `leave`, so
    that under `vmap` the two affine ends are worked once for all rows. A trace is cyclic, so it
    can be taken over the core's basis where that is the smaller one.
    """
    (enter, core, leave, gain), flat = factors, x.ravel()
    h, push_in = jax.linearize(enter, flat)
    inner, push = jax.linearize(core, h)
    output, pull_out = jax.vjp(leave, inner)

    def diagonal(index: Array) -> Any:
        if flat.size <= h.size:
            unit = jax.nn.one_hot(index, flat.size, dtype=flat.dtype)
            tangent, cotangent, weight = push_in(unit), unit, active[index]
        else:
            tangent, weight = jax.nn.one_hot(index, h.size, dtype=h.dtype), 1
            cotangent = active * jax.linear_transpose(push_in, flat)(tangent)[0]
        pairs = zip(push(tangent), pull_out(cotangent.astype(output.dtype))[0], strict=True)
        return weight * sum(jnp.vdot(a, b, preferred_element_type=x.dtype) for a, b in pairs)

    trace = over_tangents(diagonal, jnp.arange(min(flat.size, h.size))).sum()
    trace += jnp.sum(gain * active)
    return (output + gain * flat).reshape(x.shape).astype(x.dtype), trace.astype(x.dtype)


def over_tangents(function: Callable[[Array], Any], items: Array) -> Any:
    blocks = -(-len(items) // _TANGENTS)
    return in_blocks(function, -(-len(items) // blocks), items)
