"""Distilling a trained flow into a flow map."""

import jax
from jaxtyping import Array, PRNGKeyArray

from ..models.base import replaced
from ..models.cnf import ContinuousNormalizingFlow
from ..models.fields import EulerParameterization
from ..models.flow_map import FlowMap
from .draws import draw_ends, jump_times
from .mean_flow import adaptive_loss, mean_flow_errors
from .method import Batch, Loss, Method, Parts


class Distillation(Method):
    """MeanFlow's identity with a `teacher`'s velocity in place of the noisy one of a pair.

    The student must share the teacher's transform and source. `distill` sets all this up.
    """

    teacher: ContinuousNormalizingFlow
    times = 2

    @property
    def needs_pairs(self) -> bool:
        """Without a known path, only lines between the teacher's own pairs come near its own."""
        return self.teacher.path is None

    def __call__(self, model: FlowMap, batch: Batch, key: PRNGKeyArray) -> Loss:
        ends_key, time_key = jax.random.split(key)
        ends = draw_ends(model, batch, ends_key)
        t, t_to = jump_times(time_key, len(ends.x1), model, None, instantaneous=0.25)
        xt = model.path.sample(t, ends.x0, ends.x1)
        velocity: Array = jax.lax.stop_gradient(jax.vmap(self.teacher.field)(t, xt, ends.cond))
        errors = mean_flow_errors(model, t, xt, ends.cond, t_to, velocity)
        # The target has no noise, so a robust loss cannot bias it.
        return adaptive_loss(errors, power=0.5)

    def build(self, parts: Parts) -> FlowMap:
        teacher = self.teacher
        if parts.classes != teacher.classes:
            raise ValueError(f"`cond` must hold each of the teacher's {teacher.classes} labels.")
        parts = parts._replace(
            source=teacher.explicit_source,
            transform=teacher.transform,
            label_dropout=teacher.label_dropout,
            active=getattr(teacher.field, "active", None),
        )
        form = EulerParameterization() if self.needs_pairs else None
        return replaced(parts.flow_map(teacher.path, form), has_score=not self.needs_pairs)
