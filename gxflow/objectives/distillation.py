"""Distilling a trained flow into a flow map."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ..models.base import replaced
from ..models.cnf import ContinuousNormalizingFlow
from ..models.flow_map import FlowMap
from ..models.parameterizations import EulerParameterization
from ..paths import on_manifold
from ..solvers.samplers import CrowdedGrid
from .ends import draw_ends, encoded, whitened
from .mean_flow import adaptive_loss, mean_flow_errors, with_instants
from .method import Batch, FlowMapMethod, Loss, Parts

_SECANT_WEIGHT = 3.0
_FINEST = 0.1  # the error in position that counts as much as losing all of the Jacobian


class Secants(NamedTuple):
    """The teacher's solved jumps of pairs of points, which end a little way apart.

    Matching both holds the student's Jacobian to the teacher's, in any dimension and without a
    determinant. So its jumps do not fold, and their densities are right.
    """

    t: Float[Array, " n"]
    t_to: Float[Array, " n"]
    before: Float[Array, "n 2 ..."]
    after: Float[Array, "n 2 ..."]
    cond: Any


class Distillation(FlowMapMethod):
    """MeanFlow's identity with a `teacher`'s velocity in place of the noisy one of a pair.

    The student must share the teacher's transform, source and any `DensityNet`. With `secants`, it
    also learns those jumps, and their reverses. `distill` sets all this up.
    """

    teacher: ContinuousNormalizingFlow
    secants: Secants | None = None
    path = parameterization = central = time_distribution = None

    @property
    def needs_pairs(self) -> bool:
        """Without a known path, only lines between the teacher's own pairs come near its own."""
        return self.teacher.path is None

    def __call__(self, model: FlowMap, batch: Batch, key: PRNGKeyArray) -> Loss:
        ends_key, time_key, instant_key = jax.random.split(key, 3)
        ends, codes = whitened(self.teacher, draw_ends(model, batch, ends_key))
        t, t_to = self.jumps(time_key, len(ends.x1), model)
        t_to = with_instants(instant_key, t, t_to, 0.25)
        xt = on_manifold(model.path, model.manifold).sample(t, ends.x0, ends.x1)
        velocity: Array = jax.lax.stop_gradient(
            jax.vmap(self.teacher.vector_field.velocity)(t, xt, codes._replace(key=None))
        )
        errors = mean_flow_errors(model, t, xt, encoded(model, ends), t_to, velocity)
        # The target has no noise, so a robust loss cannot bias it.
        loss, metrics = adaptive_loss(errors, power=0.5)
        if self.secants is None:
            return loss, metrics
        rows = jax.random.randint(
            jax.random.fold_in(key, 3), (-(-len(t) // 4),), 0, len(self.secants.t)
        )
        some = jax.tree.map(lambda a: a[rows], self.secants)
        secant_loss, found = adaptive_loss(
            jax.vmap(_secant_error, (None, 0))(model, some), power=0.5
        )
        return loss + _SECANT_WEIGHT * secant_loss, metrics | {"secant_error": found["error"]}

    def inherited(self) -> ContinuousNormalizingFlow:
        return self.teacher

    def build(self, parts: Parts) -> FlowMap:
        teacher = self.teacher
        form = EulerParameterization() if self.needs_pairs else None
        model = parts.flow_map(teacher.path, form, has_score=not self.needs_pairs)
        return (
            model if self.secants is None else replaced(model, grid=CrowdedGrid(), jumps_back=True)
        )


def _secant_error(model: FlowMap, secant: Secants) -> Float[Array, ""]:
    field, manifold = model.field, model.manifold
    code = field.encode(secant.cond)
    # The reverse jump only has to give Newton's method a good start.
    t, t_to = (jnp.stack([a, a, b]) for a, b in ((secant.t, secant.t_to), (secant.t_to, secant.t)))
    starts, ends = (
        jnp.concatenate([a, b[:1]])
        for a, b in ((secant.before, secant.after), (secant.after, secant.before))
    )
    misses = manifold.log(ends, jax.vmap(field.jump, (0, 0, None, 0))(t, starts, code, t_to))
    apart = jnp.sum(manifold.log(*secant.after) ** 2) + 1e-12
    scale = model.path.sigma(secant.t_to) ** 2 + _FINEST**2
    return jnp.sum((misses[1] - misses[0]) ** 2) / apart + jnp.mean(misses[::2] ** 2) / scale
