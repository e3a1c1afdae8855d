"""Velocity fields: a net scaled along a path, or any function."""

import abc
import inspect
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, PRNGKeyArray

from ..paths import Path
from ..solvers.divergence import ExactDivergence, Traced, factored_trace
from ..spaces.base import Manifold
from ..spaces.real import Euclidean
from ..storage import register
from .conditions import Code
from .density_net import DensityNet
from .detail import Detail
from .mixture import MixtureField
from .parameterizations import EulerParameterization, Parameterization

#: `field(t, x, cond) -> velocity`, for one sample.
Field = Callable[[Any, Array, Any], Array]


class AbstractField(eqx.Module):
    """A field whose work on the condition is done once for a whole solve."""

    def __call__(self, t: ArrayLike, x: Array, cond: Any = None) -> Array:
        """The velocity of one sample, in the field's units. `cond` is in the user's."""
        t, code = jnp.asarray(t, float), self.encode(cond)
        z = code.whiten(t, jnp.asarray(x, float))[0]
        return jax.jvp(code.colour, (t, z), (jnp.ones_like(t), self.velocity(t, z, code)))[1][0]

    def encode(self, cond: Any) -> Code:
        return Code(cond)

    @abc.abstractmethod
    def velocity(self, t: Array, x: Array, code: Code) -> Array:
        """The velocity at `(t, x)`, given an encoded condition, in its whitened units."""

    def velocity_and_divergence(self, t: Array, x: Array, code: Code) -> Traced:
        """The velocity and its exact divergence, by the cheapest way that the field knows."""
        return ExactDivergence()(lambda x: self.velocity(t, x, code), x, None)[:2]


class FunctionField(AbstractField):
    """Any `function(t, x, cond)`, made tangent to the manifold.

    It is read at the nearest point of the manifold, so its trace in the surrounding space is the
    Riemannian divergence.
    """

    function: Field
    manifold: Manifold

    def velocity(self, t: Array, x: Array, code: Code) -> Array:
        x = self.manifold.project(x)
        return self.manifold.tangent(
            x, checked_velocity(_run(self.function, code.key, t, x, code.value), x)
        )

    def velocity_and_divergence(self, t: Array, x: Array, code: Code) -> Traced:
        if not (self.manifold.is_flat and (factors := _factors_of(self.function))):
            return super().velocity_and_divergence(t, x, code)
        return factored_trace(factors(t, x, code.value), x, jnp.ones(x.size, x.dtype))


@register
class NetField(AbstractField):
    """The whole field of a trained model: a net with its input and output scaled along a path.

    Attributes:
        net: `net(t, x, cond)`, or `net(t, x, cond, t_to)` if `times` is 2.
        encoder: Turns a condition in the user's units into the net's.
        active: From the condition, the numbers that are modelled. The others do not move, are
            hidden from the net, and add nothing to a log-density.
        base: A field for the net to correct, in place of the parameterisation's own. A flow
            map's must be a single Gaussian.
        detail: A kernel estimate that takes over near the data.
        density_net: From a real condition, the coordinates that the net works in, and a start.
    """

    net: Callable[..., Array]
    path: Path
    parameterization: Parameterization
    times: int = eqx.field(default=1, static=True)
    encoder: Callable[[Array], Array | None] | None = None
    active: Callable[[Any], Bool[Array, "..."]] | None = None
    base: MixtureField | None = None
    detail: Detail | None = None
    density_net: DensityNet | None = None

    def encode(self, cond: Any) -> Code:
        value = cond if self.encoder is None else self.encoder(cond)
        active = None if self.active is None else self.active(cond)
        if self.density_net is None:
            return Code(value, active)
        features = self.density_net.condense(jnp.asarray(value))
        affine, mixture = self.density_net(features)
        return Code(features, active, affine, mixture if self.times == 1 else None)

    def velocity(self, t: Array, x: Array, code: Code) -> Array:
        out = self.parameterization.rates(self.path, t)[1]
        velocity = self._baseline(t, x, code)[0] + out * self.output(t, x, code, t)
        return self._with_detail(velocity, Euclidean(), t, x)

    def velocity_and_divergence(self, t: Array, x: Array, code: Code) -> Traced:
        if type(self) is not NetField or self.detail is not None:  # the shortcut would miss these
            return super().velocity_and_divergence(t, x, code)
        if factors := _factors_of(self.net):
            inputs, active = self._inputs(t, x, code, t), code.masked(jnp.ones_like(x), 0).ravel()
            output, trace = factored_trace(factors(*inputs), inputs[1], active)
            output, trace = code.masked(output, 0), self._input_scale(t) * trace
        else:
            output, trace, _ = ExactDivergence()(lambda x: self.output(t, x, code, t), x, None)
        out = self.parameterization.rates(self.path, t)[1]
        baseline, divergence = self._baseline(t, x, code)
        return baseline + out * output, divergence + out * trace

    def jump(self, t: Array, x: Array, code: Code, t_to: Array) -> Array:
        """Where the sample that is at `x` at time `t` is at `t_to`."""
        return self.land(t, x, code, t_to, self.output(t, x, code, t_to))

    def land(self, t: Array, x: Array, code: Code, t_to: Array, output: Array) -> Array:
        """The end of a jump, given the net's `output` for it."""
        skip, out = self.parameterization.coefficients(self.path, t, t_to)
        start = skip * x if self.base is None else self.base.jump(self.path, t, x, code.value, t_to)
        return code.masked(start + out * output, x)

    def output(self, t: Array, x: Array, code: Code, t_to: Array) -> Array:
        """The net's own output."""
        return code.masked(
            checked_velocity(_run(self.net, code.key, *self._inputs(t, x, code, t_to)), x), 0
        )

    def pull_back(self, t: Array, x: Array, t_to: Array, output: Array, shift: Array) -> Array:
        """The direction in which to change `output` so as to `shift` the end of a jump."""
        return shift

    def _with_detail(self, velocity: Array, manifold: Manifold, t: Array, x: Array) -> Array:
        if self.detail is None:
            return velocity
        return self.detail.blend(velocity, manifold, self.path.coefficients(t), x)

    def _baseline(self, t: Array, x: Array, code: Code) -> Traced:
        """The velocity that the net adds to, and its divergence."""
        active = code.masked(jnp.ones_like(x), 0)
        if (mixture := code.mixture) is not None:
            at = self.path.coefficients(t)
            return ExactDivergence()(lambda x: mixture.velocity(at, x), x, None)[:2]
        if self.base is not None:
            return self.base(self.path.coefficients(t), x, code.value, active)
        skip = self.parameterization.rates(self.path, t)[0]
        return skip * active * x, skip * active.sum()

    def _inputs(self, t: Array, x: Array, code: Code, t_to: Array) -> tuple:
        """The net's arguments, with `x` scaled to unit variance."""
        scaled = code.masked(x, 0) * self._input_scale(t)
        return (t, scaled, code.value, t_to)[: 2 + self.times]

    def _input_scale(self, t: Array) -> Array:
        return jax.lax.rsqrt(self.path.coefficients(t).variance)


@register
class GeodesicField(NetField):
    """A net's field on a manifold, whose jumps are `exp(x, (t_to - t) u)`.

    The net sees the manifold's embedding of a point, and its output there is pulled back to the
    tangent space.
    """

    manifold: Manifold = eqx.field(kw_only=True)

    def velocity(self, t: Array, x: Array, code: Code) -> Array:
        start = 0 if code.mixture is None else code.mixture.velocity(self.path.coefficients(t), x)
        return self._with_detail(start + self.output(t, x, code, t), self.manifold, t, x)

    def land(self, t: Array, x: Array, code: Code, t_to: Array, output: Array) -> Array:
        return self.manifold.exp(self.manifold.project(x), (t_to - t) * output)

    def output(self, t: Array, x: Array, code: Code, t_to: Array) -> Array:
        x = self.manifold.project(code.masked(x, 0))
        features, pull = jax.vjp(self.manifold.embed, x)
        output = _run(self.net, code.key, *(t, features, code.value, t_to)[: 2 + self.times])
        return code.masked(self.manifold.tangent(x, pull(checked_velocity(output, features))[0]), 0)

    def pull_back(self, t: Array, x: Array, t_to: Array, output: Array, shift: Array) -> Array:
        return jax.vjp(lambda v: self.manifold.exp(x, v), (t_to - t) * output)[1](shift)[0]


def net_field(
    manifold: Manifold, net: Callable[..., Array], path: Path, form: Parameterization, **parts: Any
) -> NetField:
    """The kind of field that suits the manifold."""
    if manifold.is_flat:
        return NetField(net, path, form, **parts)
    return GeodesicField(net, path, EulerParameterization(), manifold=manifold, **parts)


def takes_key(net: Any) -> bool:
    """Whether a net, or a field's, has a `key` argument and so may be random in training."""
    net = net.net if isinstance(net, NetField) else net
    return getattr(net, "dropout", True) != 0 and "key" in inspect.signature(net).parameters


def _run(net: Any, key: PRNGKeyArray | None, *arguments: Any) -> Array:
    if not takes_key(net):
        return net(*arguments)
    return (eqx.nn.inference_mode(net) if key is None else net)(*arguments, key=key)


def _factors_of(net: Any) -> Callable | None:
    """A net's `affine_factors` method, unless a subclass has changed what the net computes."""
    for cls in type(net).__mro__:
        if "__call__" in vars(cls):
            return net.affine_factors if "affine_factors" in vars(cls) else None
    return None


def checked_velocity(value: Array, x: Array) -> Array:
    if jnp.shape(value) != x.shape:
        raise ValueError(
            f"The field returned shape {jnp.shape(value)} for a sample of shape {x.shape}. "
            "It must take one sample and return a velocity of the same shape."
        )
    return jnp.asarray(value, x.dtype)
