"""Models that only files of format version 1 hold."""

import math

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .._core import precision
from .._core.batching import Rows
from .._core.calls import Outcome, call
from ..nn.resnet import TimeDependentResNet
from ..storage import register
from .base import check_dequantizing_key
from .cnf import ContinuousNormalizingFlow


@register
class OnePassDensity(eqx.Module):
    """What `distill_density` saved in format version 1. It is not normalised."""

    flow: ContinuousNormalizingFlow
    net: TimeDependentResNet
    mean_error: float = eqx.field(default=math.inf, static=True)
    largest_error: float = eqx.field(default=math.inf, static=True)

    def __hash__(self) -> int:
        # `jax.jit(density.log_prob)` hashes the model, and its arrays have no hash.
        return id(self)

    def log_prob(
        self, x: ArrayLike, *, cond: ArrayLike | None = None, key: PRNGKeyArray | None = None
    ) -> Float[Array, "..."]:
        """The approximate log-density, with the arguments of the flow's own."""
        check_dequantizing_key(self.flow, key)
        return call(
            _log_prob, self.flow, x=self.flow.space.pack(x, "x"), cond=cond, key=key, net=self.net
        )


def _jump_back(
    flow: ContinuousNormalizingFlow, net: TimeDependentResNet, z: Array, cond: Array | None
) -> tuple[Array, Float[Array, ""]]:
    """One point's source and change of log-density. The net's last number carries the change."""
    code = flow.vector_field.encode(cond)
    output = net(1.0, jnp.append(z, 0.0), code.value)
    return z + code.masked(output[:-1].reshape(z.shape), 0), output[-1]


def _log_prob(flow: ContinuousNormalizingFlow, rows: Rows, *, net: TimeDependentResNet) -> Outcome:
    z, cond = flow.transformed(rows), flow.usable_conditions(rows)[0]
    # An infinite input would spoil the gradient of the other rows.
    finite = jnp.where(jnp.isfinite(z), z, 0)
    with precision.full():
        starts, changes = rows.map(lambda *row: _jump_back(flow, net, *row), finite, cond)
    return flow.scores(rows, z, starts, -changes)
