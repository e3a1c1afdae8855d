"""Distilling a trained flow into a flow map."""

import jax
from jaxtyping import Array, PRNGKeyArray

from ..models.cnf import ContinuousNormalizingFlow
from ..models.flow_map import FlowMap
from ..models.parameterizations import EulerParameterization
from ..paths import on_manifold
from .ends import draw_ends, whitened
from .mean_flow import adaptive_loss, mean_flow_errors, with_instants
from .method import Batch, FlowMapMethod, Loss, Parts


class Distillation(FlowMapMethod):
    """MeanFlow's identity with a `teacher`'s velocity in place of the noisy one of a pair.

    The student must share the teacher's transform, source and any `DensityNet`. `distill` sets all this up.
    """

    teacher: ContinuousNormalizingFlow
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
            jax.vmap(self.teacher.vector_field.velocity)(t, xt, codes)
        )
        errors = mean_flow_errors(model, t, xt, ends.cond, t_to, velocity)
        # The target has no noise, so a robust loss cannot bias it.
        return adaptive_loss(errors, power=0.5)

    def inherited(self) -> ContinuousNormalizingFlow:
        return self.teacher

    def build(self, parts: Parts) -> FlowMap:
        teacher = self.teacher
        form = EulerParameterization() if self.needs_pairs else None
        return parts.flow_map(teacher.path, form, has_score=not self.needs_pairs)
