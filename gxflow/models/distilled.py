"""A flow's log-density in a few passes through a net."""

import math

import equinox as eqx
from jaxtyping import Array, Float, PRNGKeyArray

from ..spaces.base import SamplesLike
from ..storage import register
from .cnf import ContinuousNormalizingFlow
from .flow_map import FlowMap


@register
class DistilledDensity(eqx.Module):
    """A normalised approximation to `flow.log_prob`, made by `distill_density`.

    Attributes:
        flow: The flow that it copies.
        flow_map: The student, whose own density this is.
        mean_error: The mean gap from `flow.log_prob` in nats, on samples held out of training.
        largest_error: The largest such gap.
    """

    flow: ContinuousNormalizingFlow
    flow_map: FlowMap
    mean_error: float = eqx.field(default=math.inf, static=True)
    largest_error: float = eqx.field(default=math.inf, static=True)

    def __hash__(self) -> int:
        # `jax.jit(density.log_prob)` hashes the model, and its arrays have no hash.
        return id(self)

    def log_prob(
        self, x: SamplesLike, *, cond: SamplesLike | None = None, key: PRNGKeyArray | None = None
    ) -> Float[Array, "..."]:
        """The log-density, with the arguments of the flow's own."""
        return self.flow_map.log_prob(x, cond=cond, key=key)
