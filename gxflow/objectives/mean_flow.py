"""MeanFlow (Geng et al. 2025), in gxflow's time: 0 is noise."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ..models.conditions import Code
from ..models.flow_map import FlowMap
from ..models.parameterizations import EulerParameterization, Parameterization
from ..paths import Path, on_manifold
from ..spaces.structured import Image
from .ends import draw_ends, has_independent_noise, whitened
from .guidance import guided_ends
from .method import Batch, FlowMapMethod, Loss
from .stable_targets import pooled_ends
from .times import LogitNormalTimes, TimeDistribution, Times


def mean_flow_errors(
    model: FlowMap, t: Array, xt: Array, codes: Code, t_to: Array, velocity: Array
) -> Float[Array, " n"]:
    """How fast each landing point drifts as its start moves along `velocity`; it should not.

    Under Euler's parameterisation the drift is `v + (t_to - t) du/dt - u`, so this regresses the
    mean velocity `u` on `stop_gradient(v + (t_to - t) du/dt)`, as the paper does.
    """

    def residual(t: Array, xt: Array, code: Code, t_to: Array, velocity: Array) -> Array:
        field = model.field

        def land(t: Array, x: Array) -> tuple[Array, Array]:
            output = field.output(t, x, code, t_to)
            return field.land(t, x, code, t_to, output), output

        _, drift, output = jax.jvp(land, (t, xt), (jnp.ones_like(t), velocity), has_aux=True)
        correction = code.masked(field.pull_back(t, xt, t_to, output, drift), 0)
        return jnp.mean((output - jax.lax.stop_gradient(output + correction)) ** 2)

    return jax.vmap(residual)(t, xt, codes, t_to, velocity)


def with_instants(key: PRNGKeyArray, t: Times, t_to: Times, share: float) -> Times:
    """The ends of the jumps, with a `share` of them cut to no length."""
    return jnp.where(jax.random.bernoulli(key, share, t.shape), t, t_to)


def adaptive_loss(errors: Float[Array, " n"], power: float) -> Loss:
    """The mean of squared `errors`, each weighted down by its own size to this `power`."""
    weighted = errors / jax.lax.stop_gradient(errors + 0.01) ** power
    return weighted.mean(), {"error": errors.mean()}


class MeanFlow(FlowMapMethod):
    """Trains a `FlowMap` on the identity between mean and instantaneous velocity, with one JVP.

    The defaults differ from the paper's, which give small modes too little weight;
    `MeanFlow.paper()` has its settings.

    Attributes:
        instantaneous: The share of rows whose jump has no length, which is flow matching.
        power: Each squared error `q` is divided by `stop_gradient(q + 0.01)^power`. By default
            0, or 1 for images.
        path: For `train`, the new model's path.
        parameterization: For `train`, the new model's parameterisation.
        central: The share of time pairs drawn near the middle of the path and not uniformly.
            By default 0, or 2/3 for images.
        pool: Average each path's velocity over the batch, as in `FlowMatching`.
        time_distribution: Where the pairs of times come from, in place of `central`.
        guidance: A scale of classifier-free guidance to train in, which then costs no second pass.
        summed: Whether `q` is the sum over a sample's numbers, and not their mean.
    """

    instantaneous: float = 0.25
    power: float | None = None
    path: Path | None = None
    parameterization: Parameterization | None = None
    central: float | None = None
    pool: bool = True
    time_distribution: TimeDistribution | None = None
    guidance: float = 1.0
    summed: bool = False

    @staticmethod
    def paper() -> "MeanFlow":
        """The published objective, with the settings of its ImageNet runs."""
        return MeanFlow(
            instantaneous=0.75,
            power=1.0,
            parameterization=EulerParameterization(),
            time_distribution=LogitNormalTimes(0.4, 1.0),
            summed=True,
            pool=False,
        )

    def __call__(self, model: FlowMap, batch: Batch, key: PRNGKeyArray) -> Loss:
        self.check(model)
        ends_key, time_key, instant_key = jax.random.split(key, 3)
        ends, codes = whitened(model, draw_ends(model, batch, ends_key))
        path = on_manifold(model.path, model.manifold)
        t, t_to = self.jumps(time_key, len(ends.x1), model)
        t_to = with_instants(instant_key, t, t_to, self.instantaneous)
        xt = path.sample(t, ends.x0, ends.x1)
        if self.pool and has_independent_noise(model, batch):
            ends = pooled_ends(path, model.manifold, t, ends)
        ends = guided_ends(model, self.guidance, t, xt, ends)
        errors = mean_flow_errors(model, t, xt, codes, t_to, path.velocity(t, ends.x0, ends.x1))
        errors = errors * math.prod(model.shape) if self.summed else errors
        power = float(isinstance(model.space, Image)) if self.power is None else self.power
        return adaptive_loss(errors, power)
