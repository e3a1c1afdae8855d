"""Flow matching."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from ..couplings import Coupling, Independent, Paired
from ..models.base import GenerativeModel, replaced
from ..models.cnf import ContinuousNormalizingFlow
from ..models.fields import EulerParameterization, checked_velocity
from ..paths import ConditionalOptimalTransport, Path
from .draws import can_pool, draw_ends, pooled, stratified
from .method import Batch, Loss, Method, Parts

_LARGEST_CROWDED = 256


class FlowMatching(Method):
    """The mean of `(field(t, xt, cond) - d xt / dt)^2` (Lipman et al. 2023).

    Attributes:
        path: By default the model's, or else `ConditionalOptimalTransport()`.
        coupling: How source samples are paired with data.
        crowding: Times are `u^(1 / crowding)` for stratified `u`, so above 1 they crowd towards
            the data, where a density's detail is. By default 2, or 1 for images and for
            pairs that are not independent.
        pool: Average each target over the rows of the batch that could have led
            to the same `xt`. The gradient keeps its mean and loses most of its noise.

    Example:
        ```python
        key = jax.random.key(0)
        flow = gx.ContinuousNormalizingFlow(gx.TimeDependentResNet((2,), key=key), shape=(2,))
        loss, _ = gx.FlowMatching()(flow, {"x": gx.datasets.moons(key, 256)}, key)
        ```
    """

    path: Path | None = None
    coupling: Coupling = eqx.field(default_factory=Independent)
    crowding: float | None = None
    pool: bool = True

    def __check_init__(self) -> None:
        if not isinstance(self.path, Path | None) or not isinstance(self.coupling, Coupling):
            raise TypeError("Pass objects, as in path=gx.CosinePath(), coupling=gx.Sinkhorn().")

    @property
    def needs_distances(self) -> bool:
        return not isinstance(self.coupling, Independent)

    @property
    def needs_pairs(self) -> bool:
        return isinstance(self.coupling, Paired)

    def __call__(self, model: ContinuousNormalizingFlow, batch: Batch, key: PRNGKeyArray) -> Loss:
        path = self.path or model.path or ConditionalOptimalTransport()
        ends_key, pair_key, time_key, noise_key = jax.random.split(key, 4)
        ends = draw_ends(model, batch, ends_key)
        if self.needs_pairs and "x0" not in batch:
            raise ValueError('Paired() needs each row\'s source sample in batch["x0"].')
        ends = ends._replace(x0=self.coupling.pair(pair_key, *ends))
        independent = isinstance(self.coupling, Independent)
        crowded = independent and math.prod(model.shape) <= _LARGEST_CROWDED
        t = stratified(time_key, len(ends.x1)) ** (1 / (self.crowding or 1 + crowded))
        noise = jax.random.normal(noise_key, ends.x1.shape) if path.diffusion else None
        xt = path.sample(t, ends.x0, ends.x1, noise)
        if self.pool and independent and can_pool(model, batch, path):
            ends = pooled(path, t, ends)
        velocity = checked_velocity(jax.vmap(model.field)(t, xt, ends.cond), xt)
        return jnp.mean((velocity - path.velocity(t, ends.x0, ends.x1, noise)) ** 2), {}

    def build(self, parts: Parts) -> ContinuousNormalizingFlow:
        # The Gaussian field that the default form starts from belongs to independent noise.
        plain = parts.source is None and not self.needs_distances
        return parts.flow(self.path, None if plain else EulerParameterization(), has_score=plain)

    def adopt(self, model: GenerativeModel) -> GenerativeModel:
        if not isinstance(model, ContinuousNormalizingFlow):
            raise TypeError(
                "FlowMatching trains a flow. Pass `model.to_flow()`, or method=gx.IMM()."
            )
        path = self.path or model.path or ConditionalOptimalTransport()
        return replaced(model, path=None if self.needs_distances else path)
