"""The continuous normalizing flow."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .._core.batching import Rows
from .._core.calls import Outcome, call, failing_where_nan
from .._core.checks import ShapeLike, as_numbers, check_count, float_dtype, is_concrete
from ..distributions import Gaussian, ProbabilityDistribution
from ..paths import Path
from ..solvers import sde
from ..solvers.cash_karp import CashKarp
from ..solvers.divergence import Divergence, ExactDivergence
from ..solvers.ode import Integrator, Solution
from ..spaces.base import Samples, SamplesLike, Space
from ..spaces.transforms import Transform
from ..storage import register
from .base import (
    GenerativeModel,
    check_dequantizing_key,
    checked_guidance,
    refuse_observed,
    replaced,
)
from .conditions import Code
from .dynamics import Dynamics, Transport, WithDivergence
from .fields import Field


@register
class ContinuousNormalizingFlow(GenerativeModel):
    """The distribution of `x(1)` when `dx/dt = field(t, x, cond)` and `x(0)` is from the source.

    Its density is `log p(x1) = log p0(x0) - integral of div field dt` (Chen et al. 2018).
    Every row takes its own steps. A row that fails is NaN and does not affect the others.

    Args:
        field: `field(t, x, cond) -> velocity` for one sample.
        shape: The shape of one sample.
        space: What a sample is. On a manifold, the velocity is projected on the tangent space.
        cond_shape: The shape of a real condition. By default, the net's.
        classes: The number of labels. By default, the net's.
        label_dropout: The share of labels that training drops, which guidance needs.
        source: A source in the user's units. By default, the space's own noise.
        transform: Between the user's units and the field's. By default, the identity.
        path: The path on which the field is matched to independent standard normal noise.
            Only `sample_sde` needs it.
        solver: Any diffrax solver. By default, `CashKarp()`.
        adjoint: Any diffrax adjoint. By default, `RecursiveCheckpointAdjoint()`.
        rtol: The relative tolerance of adaptive steps.
        atol: The absolute tolerance, in the field's units.
        steps: A number of equal steps to take in place of adaptive ones.
        max_steps: The adaptive steps after which a row fails.
        divergence: `ExactDivergence()`, the default, or `Hutchinson()`, which needs a key.
        sampling_tolerance: Both tolerances, for `sample` and `from_source` alone.

    Example:
        ```python
        flow = gx.ContinuousNormalizingFlow(lambda t, x, cond: 0.5 * x, shape=(2,))
        x, log_p = flow.sample_and_log_prob(jax.random.key(0), 100)
        ```
    """

    field: Field
    path: Path | None
    integrator: Integrator
    divergence: Divergence
    sampling_tolerance: float | None = eqx.field(default=None, static=True)

    def __init__(
        self,
        field: Field,
        shape: ShapeLike,
        *,
        space: Space | None = None,
        cond_shape: ShapeLike | None = None,
        classes: int | None = None,
        label_dropout: float = 0.0,
        source: ProbabilityDistribution | None = None,
        transform: Transform | None = None,
        path: Path | None = None,
        solver: diffrax.AbstractSolver | None = None,
        adjoint: diffrax.AbstractAdjoint | None = None,
        rtol: float = 4e-5,
        atol: float = 4e-5,
        steps: int | None = None,
        max_steps: int = 1024,
        divergence: Divergence | None = None,
        sampling_tolerance: float | None = None,
    ) -> None:
        super().__init__(field, shape, cond_shape, classes, label_dropout, source, transform, space)
        self.field = field
        self.path = path
        adjoint = adjoint or diffrax.RecursiveCheckpointAdjoint()
        self.integrator = Integrator(solver or CashKarp(), adjoint, rtol, atol, steps, max_steps)
        self.divergence = divergence or ExactDivergence()
        self.sampling_tolerance = sampling_tolerance

    def with_solver(
        self,
        solver: diffrax.AbstractSolver | None = None,
        *,
        adjoint: diffrax.AbstractAdjoint | None = None,
        rtol: float | None = None,
        atol: float | None = None,
        steps: int | None = None,
        max_steps: int | None = None,
        divergence: Divergence | None = None,
    ) -> "ContinuousNormalizingFlow":
        """The same model, solved another way. What is left out stays as it is.

        Giving a tolerance and no `steps` goes back to adaptive steps. It holds for sampling too.
        """
        limits = {"rtol": rtol, "atol": atol, "steps": steps, "max_steps": max_steps}
        integrator = self.integrator.changed(solver=solver, adjoint=adjoint, **limits)
        return replaced(
            self,
            integrator=integrator,
            divergence=divergence or self.divergence,
            sampling_tolerance=self.sampling_tolerance if rtol is atol is None else None,
        )

    def sample(
        self,
        key: PRNGKeyArray,
        n: ShapeLike | None = None,
        *,
        cond: SamplesLike | None = None,
        guidance: ArrayLike | None = None,
        observed: None = None,
    ) -> Samples:
        """Draw samples with the leading axes `n`, or one for each condition if `n` is left out.

        `guidance` is 1 for the plain conditional model and 0 for the unconditional one.
        """
        refuse_observed(observed)
        return call(
            _sample, self, key=key, n=n, cond=cond, guidance=checked_guidance(self, guidance)
        )

    def log_prob(
        self,
        x: SamplesLike,
        *,
        cond: SamplesLike | None = None,
        key: PRNGKeyArray | None = None,
        guidance: ArrayLike | None = None,
        observed: None = None,
    ) -> Float[Array, "..."]:
        """The log-density in nats and the user's units. Leading axes of `x` and `cond` broadcast.

        A model that dequantises pixels or estimates the divergence needs a `key`.
        """
        refuse_observed(observed)
        check_dequantizing_key(self, key)
        x = self.space.pack(x, "x")
        return _call_with_density(_log_prob, self, guidance, x=x, key=key, cond=cond)

    def bits_per_dim(
        self, x: SamplesLike, *, cond: SamplesLike | None = None, key: PRNGKeyArray | None = None
    ) -> Float[Array, "..."]:
        """`-log_prob` in bits for each number. For pixels, its mean bounds their code length."""
        return -self.log_prob(x, cond=cond, key=key) / (math.prod(self.shape) * math.log(2))

    def sample_and_log_prob(
        self,
        key: PRNGKeyArray,
        n: ShapeLike | None = None,
        *,
        cond: SamplesLike | None = None,
        guidance: ArrayLike | None = None,
    ) -> tuple[Samples, Float[Array, "..."]]:
        """Samples and their log-densities, from one solve."""
        return _call_with_density(_states_and_densities, self, guidance, key=key, n=n, cond=cond)

    def from_source_and_log_prob(
        self, x0: SamplesLike, *, cond: SamplesLike | None = None, key: PRNGKeyArray | None = None
    ) -> tuple[Samples, Float[Array, "..."]]:
        """The same from given source points."""
        x0 = self.space.pack(x0, "x0")
        return _call_with_density(_states_and_densities, self, None, x=x0, key=key, cond=cond)

    def trajectory(
        self,
        x0: SamplesLike,
        ts: Float[ArrayLike, " times"],
        *,
        cond: SamplesLike | None = None,
        key: PRNGKeyArray | None = None,
        guidance: ArrayLike | None = None,
    ) -> tuple[Samples, Float[Array, "... times"]]:
        """The states and log-densities, in the user's units, at times `ts` from the source point.

        Leading axes of `x0` come before the time axis, as they would under `vmap`.
        """
        times = as_numbers(ts, "ts").astype(float_dtype())
        if times.ndim != 1 or not len(times) or not _within_unit_interval(times):
            raise ValueError(f"`ts` must be a list of times from 0 to 1, not {ts}.")
        x0 = self.space.pack(x0, "x0")
        return _call_with_density(
            _states_and_densities, self, guidance, x=x0, key=key, cond=cond, ts=times
        )

    def from_source(
        self, x0: SamplesLike, *, cond: SamplesLike | None = None, guidance: ArrayLike | None = None
    ) -> Samples:
        """The data point that each source point flows to."""
        x0, guidance = self.space.pack(x0, "x0"), checked_guidance(self, guidance)
        return call(_sample, self, x=x0, cond=cond, guidance=guidance)

    def to_source(self, x: SamplesLike, *, cond: SamplesLike | None = None) -> Array:
        """The source point that each data point comes from."""
        return call(_to_source, self, x=self.space.pack(x, "x"), cond=cond)

    def solve(
        self,
        z: ArrayLike,
        t0: ArrayLike = 0.0,
        t1: ArrayLike = 1.0,
        *,
        cond: SamplesLike | None = None,
        key: PRNGKeyArray | None = None,
        density: bool = False,
    ) -> Solution:
        """Carry `z`, in the field's units, from `t0` to `t1`, and report how each row fared.

        With `density`, `integrals[..., 0]` is the divergence integrated from `t0` to `t1`.
        """
        span = [as_numbers(t, "t0, t1").astype(float_dtype()) for t in (t0, t1)]
        if density:
            return _call_with_density(
                _solve, self, None, x=z, key=key, cond=cond, span=span, density=True
            )
        return call(_solve, self, x=z, key=key, cond=cond, guidance=None, span=span, density=False)

    def sample_sde(
        self,
        key: PRNGKeyArray,
        n: ShapeLike | None = None,
        *,
        noise: ArrayLike = 1.0,
        steps: int | None = None,
        cond: SamplesLike | None = None,
        guidance: ArrayLike | None = None,
    ) -> Samples:
        """Sample through an SDE that has the same marginals, at any level of `noise`.

        The default number of `steps` grows as `noise^2`; a traced `noise` needs `steps`.
        """
        if (
            self.path is None
            or self.path.diffusion
            or not isinstance(self.source, Gaussian)
            or self.explicit_source
        ):
            raise ValueError(
                "The score follows from the velocity only for a field matched to the default "
                "standard normal source of a flat space, with independent pairs, on a path that is "
                "not a bridge. "
                "If yours is one, build the flow with that `path=`; otherwise use `sample`."
            )
        level = as_numbers(noise, "noise").astype(float_dtype())
        if is_concrete(noise):
            if not 0 <= np.asarray(noise) < np.inf:
                raise ValueError(f"`noise` must be finite and at least 0, not {noise}.")
            steps = sde.default_steps(float(np.asarray(noise))) if steps is None else steps
        check_count(steps, "steps")
        options = {"guidance": checked_guidance(self, guidance), "noise": level, "steps": steps}
        return call(_sample_sde, self, key=key, n=n, cond=cond, **options)

    def score(self, dynamics: Dynamics, rows: Rows) -> tuple[Outcome, Solution]:
        """The rows' log-densities, under dynamics whose first integral is of the divergence."""
        z = self.transformed(rows)
        solution = dynamics.solve(self.integrator, z, rows, 1.0, 0.0)
        return self.scores(rows, z, solution.x, -solution.integrals[:, 0]), solution


# The compiled bodies of the methods. As plain functions, each is cached once for all models.

Flow = ContinuousNormalizingFlow


def _sample(flow: Flow, rows: Rows, *, guidance: Array | None) -> Outcome:
    integrator, tolerance = flow.integrator, flow.sampling_tolerance
    if tolerance is not None:
        integrator = dataclasses.replace(integrator, rtol=tolerance, atol=tolerance)
    solution = Transport(flow, guidance).solve(integrator, flow.starts(rows), rows, 0.0, 1.0)
    return flow.finished(solution.x)


def _log_prob(flow: Flow, rows: Rows, *, guidance: Array | None) -> Outcome:
    return flow.score(WithDivergence(flow, guidance, flow.divergence), rows)[0]


def _states_and_densities(
    flow: Flow, rows: Rows, *, guidance: Array | None, ts: Array | None = None
) -> Outcome:
    """At the times `ts`, or else at the end."""
    starts, cond = flow.starts(rows), flow.usable_conditions(rows)[0]
    dynamics = WithDivergence(flow, guidance, flow.divergence)
    solution = dynamics.solve(flow.integrator, starts, rows, 0.0, 1.0, ts)

    def report(z: Array, integrals: Array) -> Outcome:
        x, failed = flow.finished(z)
        log_p = jax.vmap(flow.log_prob_from)(starts, z, integrals[:, 0], cond)
        log_p = jnp.where(failed, jnp.nan, log_p)  # pyright: ignore[reportArgumentType, reportCallIssue]
        return Outcome((x, log_p), jnp.isnan(log_p))

    if ts is None:
        return report(solution.x, solution.integrals)
    results, _ = jax.vmap(report, 1, 1)(solution.x, solution.integrals)
    return Outcome(results, jnp.isnan(results[1]).any(1))


def _to_source(flow: Flow, rows: Rows) -> Outcome:
    z = flow.on_manifold(flow.transform.forward(rows.x))  # pyright: ignore[reportArgumentType]
    start = Transport(flow, None).solve(flow.integrator, z, rows, 1.0, 0.0).x
    return failing_where_nan(flow.source_transform.inverse(flow.manifold.project(start)))


def _solve(flow: Flow, rows: Rows, *, guidance: None, span: list[Array], density: bool) -> Outcome:
    dynamics = WithDivergence(flow, None, flow.divergence) if density else Transport(flow, None)
    return Outcome(dynamics.solve(flow.integrator, rows.x, rows, *span), None)  # pyright: ignore[reportArgumentType]


def _sample_sde(
    flow: Flow, rows: Rows, *, guidance: Array | None, noise: Array, steps: int
) -> Outcome:
    path: Any = flow.path
    dynamics, adjoint = Transport(flow, guidance), flow.integrator.adjoint_for(plain=False)

    def walk(start: Array, code: Code, key: PRNGKeyArray) -> Array:
        return sde.solve_sde(
            lambda t, x: dynamics.rates(t, x, code, None)[0],
            path,
            start,
            noise,
            steps,
            key,
            adjoint,
        )

    return flow.in_fixed_steps(rows, walk, rows.keys_for(3))


def _call_with_density(
    body: Callable[..., Outcome], flow: Flow, guidance: ArrayLike | None, **arguments: Any
) -> Any:
    if arguments["key"] is None and flow.divergence.estimates:
        raise ValueError(
            "This model estimates the divergence: pass `key=`, or get the exact one with "
            "`flow.with_solver(divergence=gx.ExactDivergence())`."
        )
    passes = 1 + flow.divergence.passes(math.prod(flow.shape))
    return call(body, flow, passes=passes, guidance=checked_guidance(flow, guidance), **arguments)


def _within_unit_interval(times: Any) -> bool:
    return not isinstance(times, np.ndarray) or bool(np.all((times >= 0) & (times <= 1)))
