"""The flow map: a model that jumps between any two times in one evaluation."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .._core import precision
from .._core.batching import Rows
from .._core.calls import Outcome, call
from .._core.checks import ShapeLike, check_count
from .._core.hardware import fusing_attention
from ..distributions import ProbabilityDistribution
from ..paths import ConditionalOptimalTransport, Path, on_manifold
from ..solvers import jumps
from ..solvers.divergence import Divergence, ExactDivergence
from ..solvers.samplers import Grid, Pushforward, Sampler, UniformGrid
from ..spaces.base import Samples, SamplesLike, Space
from ..spaces.transforms import Transform
from ..storage import register
from .base import (
    GenerativeModel,
    check_dequantizing_key,
    checked_guidance,
    refuse_observed,
    solver_defaults,
)
from .cnf import ContinuousNormalizingFlow
from .conditions import Code
from .fields import NetField, net_field
from .parameterizations import EDMParameterization, Parameterization


@register
class FlowMap(GenerativeModel):
    """A two-time net that samples in any number of steps, from one up, without retraining.

    Train it with `IMM` or `MeanFlow`, or get it from `distill`. Where its jumps `F` are one-to-one,
    their samples have the density `log p(F(x0)) = log p0(x0) - log det dF/dx0`.

    Attributes:
        grid: The times that jumps pass through, unless a call gives others.
        density_steps: The jumps that densities take by default. `train` finds how many do not fold.
        jumps_back: Whether the net has learnt to reverse its jumps, which speeds `log_prob` up.

    Args:
        net: `net(t, x, cond, t_to)` for one sample, or a whole `NetField`.
        shape: The shape of one sample.
        space: What a sample is. On a manifold, the net maps its `embed` of a point to that shape.
        path: By default, `ConditionalOptimalTransport()`.
        parameterization: By default, `EDMParameterization()`.
        start: The time at which sampling starts and below which training draws none.
        has_score: Whether training pairs data with independent noise, so that the flow from
            `to_flow` can sample through an SDE.
        cond_shape: The shape of a real condition. By default, the net's.
        classes: The number of labels. By default, the net's.
        label_dropout: The share of labels that training drops, which guidance needs.
        source: A source in the user's units. By default, the space's own noise.
        transform: Between the user's units and the field's. By default, the identity.

    Example:
        ```python
        net = gx.TimeDependentResNet(shape=(2,), times=2, key=jax.random.key(0))
        x = gx.FlowMap(net, shape=(2,)).sample(jax.random.key(1), 100, steps=2)
        ```
    """

    field: NetField
    start: float = eqx.field(static=True)
    has_score: bool = eqx.field(static=True)
    grid: Grid = eqx.field(default_factory=UniformGrid)
    density_steps: int = eqx.field(default=16, static=True)
    jumps_back: bool = eqx.field(default=False, static=True)

    def __init__(
        self,
        net: Callable[..., Array],
        shape: ShapeLike,
        *,
        space: Space | None = None,
        path: Path | None = None,
        parameterization: Parameterization | None = None,
        start: float = 0.0,
        has_score: bool = True,
        cond_shape: ShapeLike | None = None,
        classes: int | None = None,
        label_dropout: float = 0.0,
        source: ProbabilityDistribution | None = None,
        transform: Transform | None = None,
    ) -> None:
        super().__init__(net, shape, cond_shape, classes, label_dropout, source, transform, space)
        if not isinstance(net, NetField):
            path = path or ConditionalOptimalTransport()
            net = net_field(
                self.manifold, net, path, parameterization or EDMParameterization(), times=2
            )
        if net.path.diffusion:
            raise ValueError(
                "A flow map cannot follow a bridge, which is random. Use another path."
            )
        self.field = net
        self.start = start
        self.has_score = has_score
        self.grid, self.density_steps, self.jumps_back = UniformGrid(), 16, False

    @property
    def path(self) -> Path:
        return self.field.path

    def sample(
        self,
        key: PRNGKeyArray,
        n: ShapeLike | None = None,
        *,
        cond: SamplesLike | None = None,
        steps: int = 2,
        guidance: ArrayLike | None = None,
        sampler: Sampler | None = None,
        grid: Grid | None = None,
        observed: None = None,
    ) -> Samples:
        """Draw samples in `steps` jumps.

        Args:
            key: The randomness.
            n: The leading axes of the result. By default, those of `cond`.
            cond: One condition, or conditions that broadcast against `n`.
            steps: The number of evaluations of the net.
            guidance: 1 is the plain conditional model and 0 the unconditional one.
            sampler: `Pushforward()`, the default, or `Restart()`.
            grid: `UniformGrid()`, `CrowdedGrid()` or `EtaGrid()`. By default, the model's.
            observed: Refused: only a joint model takes it.
        """
        refuse_observed(observed)
        options = _options(self, steps, guidance, sampler, grid)
        return call(_sample, self, key=key, n=n, cond=cond, **options)

    def sample_one(self, key: PRNGKeyArray, cond: Array | None) -> Array:
        """As another model's source, it must draw from the density that `log_prob` gives."""
        return self.sample(key, cond=cond, steps=self.density_steps)

    def from_source(
        self,
        x0: SamplesLike,
        *,
        cond: SamplesLike | None = None,
        steps: int = 2,
        guidance: ArrayLike | None = None,
        grid: Grid | None = None,
    ) -> Samples:
        """The data point that each source point is pushed to."""
        options = _options(self, steps, guidance, None, grid)
        return call(_sample, self, x=self.space.pack(x0, "x0"), cond=cond, **options)

    def sample_and_log_prob(
        self,
        key: PRNGKeyArray,
        n: ShapeLike | None = None,
        *,
        cond: SamplesLike | None = None,
        steps: int | None = None,
        guidance: ArrayLike | None = None,
        grid: Grid | None = None,
    ) -> tuple[Samples, Float[Array, "..."]]:
        """What `sample` draws in `steps` jumps, by default `density_steps`, and its log-density.

        Each jump takes a pass for each number of a sample. A row that a jump folds is NaN.
        """
        return _call_with_density(_push, self, steps, guidance, grid, key=key, n=n, cond=cond)

    def from_source_and_log_prob(
        self,
        x0: SamplesLike,
        *,
        cond: SamplesLike | None = None,
        steps: int | None = None,
        guidance: ArrayLike | None = None,
        grid: Grid | None = None,
    ) -> tuple[Samples, Float[Array, "..."]]:
        """The same from given source points."""
        x0 = self.space.pack(x0, "x0")
        return _call_with_density(_push, self, steps, guidance, grid, x=x0, cond=cond)

    def log_prob(
        self,
        x: SamplesLike,
        *,
        cond: SamplesLike | None = None,
        key: PRNGKeyArray | None = None,
        steps: int | None = None,
        guidance: ArrayLike | None = None,
        grid: Grid | None = None,
    ) -> Float[Array, "..."]:
        """The log-density of `sample_and_log_prob`'s samples, at any `x`.

        Newton's method undoes each jump. A row at which that fails, or that a jump folds, is NaN.
        """
        check_dequantizing_key(self, key)
        x = self.space.pack(x, "x")
        return _call_with_density(_log_prob, self, steps, guidance, grid, x=x, key=key, cond=cond)

    def to_flow(self, *, divergence: Divergence | None = None) -> ContinuousNormalizingFlow:
        """The continuous flow of the instantaneous field, on the same weights."""
        solver = solver_defaults(self.space, self.shape)
        if divergence is not None:
            solver["divergence"] = divergence
        return ContinuousNormalizingFlow(
            self.field,
            self.shape,
            space=self.space,
            cond_shape=self.cond_shape,
            classes=self.classes,
            label_dropout=self.label_dropout,
            source=self.explicit_source,
            transform=self.transform,
            path=self.path if self.has_score else None,
            **solver,
        )


def _options(
    model: FlowMap,
    steps: int,
    guidance: ArrayLike | None,
    sampler: Sampler | None,
    grid: Grid | None,
) -> dict[str, Any]:
    check_count(steps, "steps")
    return {
        "steps": int(steps),
        "guidance": checked_guidance(model, guidance),
        "sampler": sampler or Pushforward(),
        "grid": grid or model.grid,
    }


def _sample(
    model: FlowMap, rows: Rows, *, steps: int, guidance: Array | None, sampler: Sampler, grid: Grid
) -> Outcome:
    path = on_manifold(model.path, model.manifold)
    times = grid(model.path, model.start, steps)

    def walk(start: Array, code: Code, key: PRNGKeyArray) -> Array:
        def step(x: Array, leg: tuple[Array, Array, PRNGKeyArray]) -> tuple[Array, None]:
            t, t_to, key = leg

            def jump(to: Array) -> Array:
                with fusing_attention():
                    return _jump(model, code, guidance, t, to, x)

            return sampler(jump, path, t_to, model.draw_start(key)), None

        return jax.lax.scan(step, start, (times[:-1], times[1:], jax.random.split(key, steps)))[0]

    return model.in_fixed_steps(rows, walk, rows.keys_for(1))


def _jump(
    model: FlowMap, code: Code, guidance: Array | None, t: Array, t_to: Array, x: Array
) -> Array:
    output = model.guided(lambda code: model.field.output(t, x, code, t_to), code, guidance)
    return model.field.land(t, x, code, t_to, output)


def change_of_variables(
    model: FlowMap, code: Code, guidance: Array | None, z: Array, leg: Float[Array, " 2"]
) -> tuple[Array, Float[Array, ""]]:
    """The end of a jump between two times, and its log-determinant."""
    return jumps.forward(eqx.Partial(_jump, model, code, guidance, *leg), model.manifold, z)


def _call_with_density(
    body: Callable[..., Outcome],
    model: FlowMap,
    steps: int | None,
    guidance: ArrayLike | None,
    grid: Grid | None,
    **arguments: Any,
) -> Any:
    options = _options(model, model.density_steps if steps is None else steps, guidance, None, grid)
    del options["sampler"]
    passes = 1 + ExactDivergence().passes(math.prod(model.shape))
    return call(body, model, passes=passes, **options, **arguments)


def _legs(model: FlowMap, steps: int, grid: Grid) -> Float[Array, "steps 2"]:
    times = grid(model.path, model.start, steps)
    return jnp.stack([times[:-1], times[1:]], 1)


def _push(model: FlowMap, rows: Rows, *, steps: int, guidance: Array | None, grid: Grid) -> Outcome:
    def walk(start: Array, cond: Array | None, valid: Array) -> tuple[Array, Array]:
        code = model.field.encode(cond)
        z, log_determinants = jax.lax.scan(
            lambda z, leg: change_of_variables(model, code, guidance, z, leg),
            start,
            _legs(model, steps, grid),
        )
        z, last = code.colour(1.0, z)
        log_p = model.log_prob_from(start, z, log_determinants.sum() + last, cond)
        return jnp.where(valid & ~jnp.isnan(log_p), z, jnp.nan), log_p

    with precision.full():
        z, log_p = rows.map(walk, model.starts(rows), *model.usable_conditions(rows))
    x, failed = model.finished(z)
    return Outcome((x, jnp.where(failed, jnp.nan, log_p)), failed)  # pyright: ignore[reportArgumentType, reportCallIssue]


def _log_prob(
    model: FlowMap, rows: Rows, *, steps: int, guidance: Array | None, grid: Grid
) -> Outcome:
    def walk(z: Array, cond: Array | None) -> tuple[Array, Array]:
        code = model.field.encode(cond)

        def undo(z: Array, leg: Array) -> tuple[Array, Array]:
            guess = _jump(model, code, guidance, leg[1], leg[0], z) if model.jumps_back else z
            jump = eqx.Partial(_jump, model, code, guidance, *leg)
            return jumps.backward(jump, model.manifold, z, guess)

        # A row that is not finite would spoil the gradient of the others.
        spare = model.manifold.sample_noise(jax.random.key(0), model.shape)
        z, last = code.whiten(1.0, jnp.where(jnp.isfinite(z).all(), z, spare))
        start, log_determinants = jax.lax.scan(undo, z, _legs(model, steps, grid), reverse=True)
        return start, log_determinants.sum() + last

    z = model.transformed(rows)
    with precision.full():
        return model.scores(rows, z, *rows.map(walk, z, model.usable_conditions(rows)[0]))
