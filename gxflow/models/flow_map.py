"""The flow map: a model that jumps between any two times in one evaluation."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .._core.batching import Rows
from .._core.calls import Outcome, call
from .._core.checks import ShapeLike, check_count
from ..distributions import ProbabilityDistribution
from ..paths import ConditionalOptimalTransport, Path, on_manifold
from ..solvers.divergence import Divergence
from ..solvers.samplers import Grid, Pushforward, Sampler, UniformGrid
from ..spaces.base import Samples, SamplesLike, Space
from ..spaces.transforms import Transform
from ..storage import register
from .base import GenerativeModel, checked_guidance, refuse_observed, solver_defaults
from .cnf import ContinuousNormalizingFlow
from .conditions import Code
from .fields import NetField, net_field
from .parameterizations import EDMParameterization, Parameterization


@register
class FlowMap(GenerativeModel):
    """A two-time net that samples in any number of steps, from one up, without retraining.

    Train it with `IMM` or `MeanFlow`.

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
            grid: `UniformGrid()`, the default, or `EtaGrid()`.
            observed: Refused: only a joint model takes it.
        """
        refuse_observed(observed)
        options = _options(self, steps, guidance, sampler, grid)
        return call(_sample, self, key=key, n=n, cond=cond, **options)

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

    def log_prob(
        self, x: SamplesLike, *, cond: SamplesLike | None = None, key: PRNGKeyArray | None = None
    ) -> Float[Array, "..."]:
        """Raises an error: the density belongs to `to_flow()`, whose samples differ a little."""
        raise NotImplementedError(
            "A flow map's few-step samples have no density of their own. "
            "Use `model.to_flow().log_prob`, the density of its instantaneous field."
        )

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
        "grid": grid or UniformGrid(),
    }


def _sample(
    model: FlowMap, rows: Rows, *, steps: int, guidance: Array | None, sampler: Sampler, grid: Grid
) -> Outcome:
    field, path = model.field, on_manifold(model.path, model.manifold)
    times = grid(model.path, model.start, steps)

    def walk(start: Array, code: Code, key: PRNGKeyArray) -> Array:
        def step(x: Array, leg: tuple[Array, Array, PRNGKeyArray]) -> tuple[Array, None]:
            t, t_to, key = leg

            def jump(to: Array) -> Array:
                output = model.guided(lambda code: field.output(t, x, code, to), code, guidance)
                return field.land(t, x, code, to, output)

            return sampler(jump, path, t_to, model.draw_start(key)), None

        return jax.lax.scan(step, start, (times[:-1], times[1:], jax.random.split(key, steps)))[0]

    return model.in_fixed_steps(rows, walk, rows.keys_for(1))
