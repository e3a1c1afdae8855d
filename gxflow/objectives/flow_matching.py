"""Flow matching."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from .._core.hardware import fusing_attention
from ..couplings import Coupling, Independent, Paired
from ..models.base import GenerativeModel, replaced
from ..models.cnf import ContinuousNormalizingFlow
from ..models.parameterizations import EulerParameterization
from ..paths import ConditionalOptimalTransport, Path, on_manifold
from .ends import draw_ends, has_independent_noise, whitened
from .method import Batch, Loss, Method, Parts
from .stable_targets import pooled_velocity
from .times import TimeDistribution, UniformTimes

_LARGEST_CROWDED = 256


class FlowMatching(Method):
    """The mean of `(field(t, xt, cond) - d xt / dt)^2` (Lipman et al. 2023).

    Attributes:
        path: By default the model's, or else `ConditionalOptimalTransport()`.
        coupling: How source samples are paired with data.
        crowding: Times are `u^(1 / crowding)` for stratified `u`, so above 1 they crowd towards
            the data, where a density's detail is. By default 2; 3 for up to three numbers; 1 for
            images and for pairs that are not independent.
        pool: Average each target over the rows of the batch that could have led
            to the same `xt`. The gradient keeps its mean and loses most of its noise.
        time_distribution: Where the times come from, in place of `crowding`.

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
    time_distribution: TimeDistribution | None = None

    def __check_init__(self) -> None:
        if not isinstance(self.path, Path | None) or not isinstance(self.coupling, Coupling):
            raise TypeError("Pass objects, as in path=gx.CosinePath(), coupling=gx.Sinkhorn().")

    @property
    def needs_distances(self) -> bool:
        return not isinstance(self.coupling, Independent)

    @property
    def takes_density_net(self) -> bool:
        return not (self.needs_distances or (self.path and self.path.diffusion))

    @property
    def needs_pairs(self) -> bool:
        return isinstance(self.coupling, Paired)

    def __call__(self, model: ContinuousNormalizingFlow, batch: Batch, key: PRNGKeyArray) -> Loss:
        manifold = model.manifold
        path = on_manifold(self.path or model.path or ConditionalOptimalTransport(), manifold)
        ends_key, pair_key, time_key, noise_key = jax.random.split(key, 4)
        drawn = draw_ends(model, batch, ends_key)
        (ends, codes), field = whitened(model, drawn), model.vector_field
        if self.needs_pairs and "x0" not in batch:
            raise ValueError('Paired() needs each row\'s source sample in batch["x0"].')
        ends = ends._replace(x0=self.coupling.on(manifold).pair(pair_key, *ends[:3]))
        size = math.prod(model.shape)
        crowding = 1 if self.needs_distances or size > _LARGEST_CROWDED else 2 if size > 3 else 3
        times = self.time_distribution or UniformTimes(self.crowding or crowding)
        t = times.sample(time_key, len(ends.x1))
        independent = not self.needs_distances and has_independent_noise(model, batch)
        noise = path.draw(noise_key, ends.x0, ends.x1, independent=independent)
        xt = path.sample(t, ends.x0, ends.x1, noise)
        if self.pool and independent and codes.affine is None:
            target = pooled_velocity(path, manifold, t, ends, noise)
        else:
            target = path.velocity(t, ends.x0, ends.x1, noise)
        with fusing_attention():
            error = jnp.mean((jax.vmap(field.velocity)(t, xt, codes) - target) ** 2)
        if (density_net := model.density_net) is None:
            return error, {}
        nll = density_net.loss(codes.affine, codes.mixture, drawn.x1)
        return error + nll / size, {"velocity_error": error, "nll": nll}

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
