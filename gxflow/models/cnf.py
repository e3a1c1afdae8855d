"""The continuous normalizing flow."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import diffrax
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .._core.calls import call
from .._core.checks import ShapeLike, as_numbers, check_count, float_dtype, is_concrete
from ..distributions import ProbabilityDistribution
from ..paths import Path
from ..solvers import sde
from ..solvers.cash_karp import CashKarp
from ..solvers.divergence import Divergence, ExactDivergence
from ..solvers.ode import Integrator, Solution
from ..spaces.transforms import Transform
from ..storage import register
from . import solves
from .base import GenerativeModel, check_dequantizing_key, checked_guidance, replaced
from .fields import Field


@register
class ContinuousNormalizingFlow(GenerativeModel):
    """The distribution of `x(1)` when `dx/dt = field(t, x, cond)` and `x(0)` is from the source.

    Its density is `log p(x1) = log p0(x0) - integral of div field dt` (Chen et al. 2018).
    Every row takes its own steps. A row that fails is NaN and does not affect the others.

    Args:
        field: `field(t, x, cond) -> velocity` for one sample.
        shape: The shape of one sample.
        cond_shape: The shape of a real condition. By default, the net's.
        classes: The number of labels. By default, the net's.
        label_dropout: The share of labels that training drops, which guidance needs.
        source: A source in the user's units. By default, a standard normal in the field's.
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

    def __init__(
        self,
        field: Field,
        shape: ShapeLike,
        *,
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
    ) -> None:
        super().__init__(field, shape, cond_shape, classes, label_dropout, source, transform)
        self.field = field
        self.path = path
        adjoint = adjoint or diffrax.RecursiveCheckpointAdjoint()
        self.integrator = Integrator(solver or CashKarp(), adjoint, rtol, atol, steps, max_steps)
        self.divergence = divergence or ExactDivergence()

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

        Giving a tolerance and no `steps` goes back to adaptive steps.
        """
        given = {"solver": solver, "adjoint": adjoint, "rtol": rtol, "atol": atol}
        changes = {k: v for k, v in {**given, "max_steps": max_steps}.items() if v is not None}
        if (steps, rtol, atol) != (None, None, None):
            changes["steps"] = steps
        integrator = dataclasses.replace(self.integrator, **changes)
        return replaced(self, integrator=integrator, divergence=divergence or self.divergence)

    def sample(
        self,
        key: PRNGKeyArray,
        n: ShapeLike | None = None,
        *,
        cond: ArrayLike | None = None,
        guidance: ArrayLike | None = None,
    ) -> Array:
        """Draw samples with the leading axes `n`, or one for each condition if `n` is left out.

        `guidance` is 1 for the plain conditional model and 0 for the unconditional one.
        """
        return _run(self, solves.sample, key=key, n=n, cond=cond, guidance=guidance)

    def log_prob(
        self,
        x: ArrayLike,
        *,
        cond: ArrayLike | None = None,
        key: PRNGKeyArray | None = None,
        guidance: ArrayLike | None = None,
    ) -> Float[Array, "..."]:
        """The log-density in nats and the user's units. Leading axes of `x` and `cond` broadcast.

        A model that dequantises pixels or estimates the divergence needs a `key`.
        """
        check_dequantizing_key(self, key)
        return _run(self, solves.log_prob, x=x, key=key, cond=cond, guidance=guidance, density=True)

    def log_prob_one(self, x: Array, cond: Array | None) -> Float[Array, ""]:
        return self.log_prob(x, cond=cond)

    def bits_per_dim(
        self, x: ArrayLike, *, cond: ArrayLike | None = None, key: PRNGKeyArray | None = None
    ) -> Float[Array, "..."]:
        """`-log_prob` in bits for each number. For pixels, its mean bounds their code length."""
        return -self.log_prob(x, cond=cond, key=key) / (math.prod(self.shape) * math.log(2))

    def sample_and_log_prob(
        self,
        key: PRNGKeyArray,
        n: ShapeLike | None = None,
        *,
        cond: ArrayLike | None = None,
        guidance: ArrayLike | None = None,
    ) -> tuple[Array, Float[Array, "..."]]:
        """Samples and their log-densities, from one solve."""
        return _run(
            self,
            solves.states_and_densities,
            key=key,
            n=n,
            cond=cond,
            guidance=guidance,
            density=True,
        )

    def trajectory(
        self,
        x0: ArrayLike,
        ts: Float[ArrayLike, " times"],
        *,
        cond: ArrayLike | None = None,
        key: PRNGKeyArray | None = None,
        guidance: ArrayLike | None = None,
    ) -> tuple[Array, Float[Array, "... times"]]:
        """The states and log-densities, in the user's units, at times `ts` from the source point.

        Leading axes of `x0` come before the time axis, as they would under `vmap`.
        """
        times = as_numbers(ts, "ts").astype(float_dtype())
        if times.ndim != 1 or not len(times) or not _within_unit_interval(times):
            raise ValueError(f"`ts` must be a list of times from 0 to 1, not {ts}.")
        return _run(
            self,
            solves.states_and_densities,
            x=x0,
            key=key,
            cond=cond,
            guidance=guidance,
            density=True,
            extra=times,
        )

    def from_source(
        self, x0: ArrayLike, *, cond: ArrayLike | None = None, guidance: ArrayLike | None = None
    ) -> Array:
        """The data point that each source point flows to."""
        return _run(self, solves.sample, x=x0, cond=cond, guidance=guidance)

    def to_source(self, x: ArrayLike, *, cond: ArrayLike | None = None) -> Array:
        """The source point that each data point comes from."""
        return _run(self, solves.to_source, x=x, cond=cond)

    def solve(
        self,
        z: ArrayLike,
        t0: ArrayLike = 0.0,
        t1: ArrayLike = 1.0,
        *,
        cond: ArrayLike | None = None,
        key: PRNGKeyArray | None = None,
        density: bool = False,
    ) -> Solution:
        """Carry `z`, in the field's units, from `t0` to `t1`, and report how each row fared.

        With `density`, `integrals[..., 0]` is the divergence integrated from `t0` to `t1`.
        """
        ends = [as_numbers(t, "t0, t1").astype(float_dtype()) for t in (t0, t1)]
        extra = (*ends, density)
        return _run(self, solves.solve, x=z, key=key, cond=cond, density=density, extra=extra)

    def sample_sde(
        self,
        key: PRNGKeyArray,
        n: ShapeLike | None = None,
        *,
        noise: ArrayLike = 1.0,
        steps: int | None = None,
        cond: ArrayLike | None = None,
        guidance: ArrayLike | None = None,
    ) -> Array:
        """Sample through an SDE that has the same marginals, at any level of `noise`.

        The default number of `steps` grows as `noise^2`; a traced `noise` needs `steps`.
        """
        if self.path is None or self.path.diffusion or self.explicit_source is not None:
            raise ValueError(
                "The score follows from the velocity only for a field matched to the default "
                "standard normal source, with independent pairs, on a path that is not a bridge. "
                "If yours is one, build the flow with that `path=`; otherwise use `sample`."
            )
        level = as_numbers(noise, "noise").astype(float_dtype())
        if is_concrete(noise):
            if not 0 <= np.asarray(noise) < np.inf:
                raise ValueError(f"`noise` must be finite and at least 0, not {noise}.")
            steps = sde.default_steps(float(np.asarray(noise))) if steps is None else steps
        check_count(steps, "steps")
        options = checked_guidance(self, guidance), (level, steps)
        return call(self, solves.sample_sde, key=key, n=n, cond=cond, options=options)


def _run(
    flow: ContinuousNormalizingFlow,
    compute: Callable,
    *,
    cond: Any,
    x: Any = None,
    n: ShapeLike | None = None,
    key: PRNGKeyArray | None = None,
    guidance: ArrayLike | None = None,
    density: bool = False,
    extra: Any = None,
) -> Any:
    if density and key is None and flow.divergence.estimates:
        raise ValueError(
            "This model estimates the divergence: pass `key=`, or get the exact one with "
            "`flow.with_solver(divergence=gx.ExactDivergence())`."
        )
    return call(
        flow,
        compute,
        x=x,
        n=n,
        key=key,
        cond=cond,
        options=(checked_guidance(flow, guidance), extra),
        passes=1 + flow.divergence.passes(math.prod(flow.shape)) if density else 1,
    )


def _within_unit_interval(times: Any) -> bool:
    return not isinstance(times, np.ndarray) or bool(np.all((times >= 0) & (times <= 1)))
