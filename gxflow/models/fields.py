"""How a network's output becomes a velocity or a jump."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool

from ..paths import Path
from ..spaces.transforms import Transform
from ..storage import register
from .mixture import MixtureField

#: `field(t, x, cond) -> velocity`, for one sample.
Field = Callable[[Any, Array, Any], Array]


class Parameterization(eqx.Module):
    """Writes a jump from `t` to `t_to` as `skip * x + out * net(...)`."""

    @abc.abstractmethod
    def coefficients(self, path: Path, t: Array, t_to: Array) -> tuple[Array, Array]:
        """`skip` and `out`, which are 1 and 0 at `t_to = t`."""

    @abc.abstractmethod
    def rates(self, path: Path, t: Array) -> tuple[Array, Array]:
        """Their derivatives in `t_to` at `t_to = t`, which make the instantaneous velocity."""


@register
class EulerParameterization(Parameterization):
    """The net gives the mean velocity over the jump."""

    def coefficients(self, path: Path, t: Array, t_to: Array) -> tuple[Array, Array]:
        return jnp.ones_like(t), t_to - t

    def rates(self, path: Path, t: Array) -> tuple[Array, Array]:
        return jnp.zeros_like(t), jnp.ones_like(t)


@register
class EDMParameterization(Parameterization):
    """The net corrects the exact field of standard normal data, with a target of unit variance.

    This is the "simple EDM" form of Zhou et al. 2025.
    """

    def coefficients(self, path: Path, t: Array, t_to: Array) -> tuple[Array, Array]:
        at, alpha, sigma = path.coefficients(t), path.alpha(t_to), path.sigma(t_to)
        skip = (alpha * at.alpha + sigma * at.sigma) / at.variance
        return skip, (alpha * at.sigma - sigma * at.alpha) * jax.lax.rsqrt(at.variance)

    def rates(self, path: Path, t: Array) -> tuple[Array, Array]:
        at = path.coefficients(t)
        skip = (at.d_alpha * at.alpha + at.d_sigma * at.sigma) / at.variance
        return skip, at.determinant * jax.lax.rsqrt(at.variance)


@register
class Encoder(eqx.Module):
    """Standardises a real condition, then passes it through an optional trained `embedding`."""

    transform: Transform
    embedding: Callable[[Array], Array] | None = None

    def __call__(self, cond: Array) -> Array:
        cond = self.transform.forward(cond)
        return cond if self.embedding is None else self.embedding(cond)


@register
class FixedMask(eqx.Module):
    """The same numbers are active whatever the condition."""

    mask: Bool[Array, "..."]

    def __call__(self, cond: Any) -> Bool[Array, "..."]:
        return self.mask


class Code(NamedTuple):
    """What a field makes of a condition, once for a whole solve."""

    value: Any
    active: Bool[Array, "..."] | None = None

    def masked(self, value: Array, otherwise: ArrayLike) -> Array:
        return value if self.active is None else jnp.where(self.active, value, otherwise)


@register
class NetField(eqx.Module):
    """The whole field of a trained model: a net with its input and output scaled along a path.

    Attributes:
        net: `net(t, x, cond)`, or `net(t, x, cond, t_to)` if `times` is 2.
        encoder: Turns a condition in the user's units into the net's.
        active: From the condition, the numbers that are modelled. The others do not move, are
            hidden from the net, and add nothing to a log-density.
        base: A field for the net to correct, in place of the parameterisation's own.
    """

    net: Callable[..., Array]
    path: Path
    parameterization: Parameterization
    times: int = eqx.field(default=1, static=True)
    encoder: Callable[[Array], Array | None] | None = None
    active: Callable[[Any], Bool[Array, "..."]] | None = None
    base: MixtureField | None = None

    def __call__(self, t: ArrayLike, x: Array, cond: Array | None = None) -> Array:
        """The velocity of one sample, in the field's units. `cond` is in the user's."""
        return self.velocity(jnp.asarray(t, float), jnp.asarray(x, float), self.encode(cond))

    def encode(self, cond: Any) -> Code:
        value = cond if self.encoder is None else self.encoder(cond)
        return Code(value, None if self.active is None else self.active(cond))

    def velocity(self, t: Array, x: Array, code: Code) -> Array:
        out = self.parameterization.rates(self.path, t)[1]
        return self.baseline(t, x, code) + out * self.output(t, x, code, t)

    def baseline(self, t: Array, x: Array, code: Code) -> Array:
        """The velocity that the net adds to."""
        if self.base is None:
            return code.masked(self.parameterization.rates(self.path, t)[0] * x, 0)
        return code.masked(self.base(self.path.coefficients(t), x, code.value), 0)

    def jump(self, t: Array, x: Array, code: Code, t_to: Array) -> Array:
        """Where the sample that is at `x` at time `t` is at `t_to`."""
        return self.jump_and_output(t, x, code, t_to)[0]

    def jump_and_output(self, t: Array, x: Array, code: Code, t_to: Array) -> tuple[Array, Array]:
        skip, out = self.parameterization.coefficients(self.path, t, t_to)
        output = self.output(t, x, code, t_to)
        return code.masked(skip * x + out * output, x), output

    def output(self, t: Array, x: Array, code: Code, t_to: Array) -> Array:
        """The net's own output."""
        return code.masked(checked_velocity(self.net(*self.inputs(t, x, code, t_to)), x), 0)

    def inputs(self, t: Array, x: Array, code: Code, t_to: Array) -> tuple:
        """The net's arguments, with `x` scaled to unit variance."""
        scaled = code.masked(x, 0) * self.input_scale(t)
        return (t, scaled, code.value, t_to)[: 2 + self.times]

    def input_scale(self, t: Array) -> Array:
        return jax.lax.rsqrt(self.path.coefficients(t).variance)


def encode(field: Field, cond: Any) -> Code:
    """Any field's work on the condition."""
    return field.encode(cond) if isinstance(field, NetField) else Code(cond)


def velocity(field: Field, t: Array, x: Array, code: Code) -> Array:
    """The rest of its work."""
    if isinstance(field, NetField):
        return field.velocity(t, x, code)
    return checked_velocity(field(t, x, code.value), x)


def checked_velocity(value: Array, x: Array) -> Array:
    if jnp.shape(value) != x.shape:
        raise ValueError(
            f"The field returned shape {jnp.shape(value)} for a sample of shape {x.shape}. "
            "It must take one sample and return a velocity of the same shape."
        )
    return jnp.asarray(value, x.dtype)
