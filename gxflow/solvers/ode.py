"""Solving an ODE for each row, with failure as data."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from .._core import precision
from .._core.batching import in_blocks
from .._core.checks import check_count
from ..storage import register
from .adjoint import with_discrete_adjoint
from .lanes import FIRST_STEP, Ends, Problem, Status, solve_in_lanes

#: `(t, x, args) -> (velocity, rates)` for one row. The vector `rates` is integrated beside x.
Dynamics = Callable[[Array, Array, Any], tuple[Array, Array]]

_EASE = 0.6


class Solution(eqx.Module):
    """The end of a solve, in the field's units. A failed row is NaN.

    Attributes:
        x: The final states.
        integrals: For each row, the integrals over time that were asked for.
        status: A `Status` for each row.
        steps: The steps that each row took, rejected ones included.
    """

    x: Array
    integrals: Float[Array, "*rows k"]
    status: Int[Array, "*rows"]
    steps: Int[Array, "*rows"]


@register
class Integrator(eqx.Module):
    """A diffrax solver and adjoint, with fixed `steps` or, if that is None, adaptive ones."""

    solver: diffrax.AbstractSolver = eqx.field(static=True)
    adjoint: diffrax.AbstractAdjoint = eqx.field(static=True)
    rtol: float = eqx.field(static=True)
    atol: float = eqx.field(static=True)
    steps: int | None = eqx.field(static=True)
    max_steps: int = eqx.field(static=True)

    def __check_init__(self) -> None:
        check_count(self.max_steps, "max_steps")
        if not (self.rtol >= 0 and self.atol > 0):
            raise ValueError(f"Tolerances must be positive, not {self.rtol} and {self.atol}.")
        if self.steps is not None:
            check_count(self.steps, "steps")
        elif not isinstance(self.solver, diffrax.AbstractAdaptiveSolver):
            raise ValueError(
                f"{type(self.solver).__name__} has no error estimate: pass `steps=` with it."
            )

    def changed(self, **settings: Any) -> "Integrator":
        """With the settings that are not None. A tolerance and no `steps` means adaptive ones."""
        changes = {name: value for name, value in settings.items() if value is not None}
        is_adaptive = changes.keys() & {"rtol", "atol"}
        return dataclasses.replace(self, **({"steps": None} if is_adaptive else {}) | changes)

    @property
    def uses_lanes(self) -> bool:
        return self.steps is None and isinstance(self.solver, diffrax.AbstractERK)

    def adjoint_for(self, *, plain: bool) -> diffrax.AbstractAdjoint:
        """The chosen adjoint. Solving backwards works only for a `plain` ODE's end point."""
        if not isinstance(self.adjoint, diffrax.BacksolveAdjoint):
            return self.adjoint
        if not plain:
            return diffrax.RecursiveCheckpointAdjoint()
        # It would inherit `throw=False`, and nothing reads its result: the gradient would be wrong.
        return diffrax.BacksolveAdjoint(**{"throw": True} | self.adjoint.kwargs)

    def solve(
        self,
        dynamics: Dynamics,
        x: Array,
        args: PyTree[Array],
        *,
        t0: ArrayLike,
        t1: ArrayLike,
        integrals: int,
        valid: Bool[Array, " n"],
        count: Int[Array, ""] | None,
        width: int,
        ts: Float[Array, " times"] | None = None,
    ) -> Solution:
        """Carry each valid row from `t0` to `t1`, `width` at a time.

        Rows from `count` on are padding. With `ts`, report each of those times along a second axis.
        """
        shape, size = x.shape[1:], math.prod(x.shape[1:])
        y0 = jnp.pad(x.reshape(x.shape[0], size), ((0, 0), (0, integrals)))

        # A field is smooth near the noise and sharp near the data. Time that slows down on the way
        # there spares adaptive solves their rejected steps.
        ease = _EASE if self.steps is None and isinstance(t0, float) and t0 == 0 else 0.0

        def between(t0: Any, t1: Any, y0: Array, valid: Array, at: Array | None) -> tuple:
            # Every solve runs over s from 0 to 1, so diffrax sees only constant times: traced
            # ones would add run-time checks, whose callbacks cannot be exported.
            def vector_field(s: Array, y: Array, row: tuple[Array, Any]) -> Array:
                t, pace = t0 + s * (1 + ease * (1 - s)) * (t1 - t0), 1 + ease * (1 - 2 * s)
                velocity, rates = dynamics(t, y[:size].reshape(shape), row[1])
                slope = pace * (t1 - t0) * jnp.concatenate([jnp.ravel(velocity), rates])
                return jnp.where(row[0], slope, 0).astype(y.dtype)

            valid &= jnp.isfinite(y0).all(-1)
            y0 = jnp.where(valid[:, None], y0, 0)
            y, status, steps = self._solve(vector_field, y0, (valid, args), size, count, width, at)
            finite = jnp.isfinite(y).all(tuple(range(1, y.ndim)))
            status = jnp.where(finite | (status != Status.OK), status, jnp.int32(Status.DIVERGED))
            status = jnp.where(valid, status, jnp.int32(Status.INVALID_INPUT))
            y = jax.vmap(jnp.where, (0, 0, None))(status == Status.OK, y, jnp.nan)
            return y, status, steps

        if ts is None:
            y, status, steps = between(t0, t1, y0, valid, None)
        elif self.steps is not None:
            y, status, steps = between(t0, t1, y0, valid, (ts - t0) / (jnp.asarray(t1) - t0))
        else:
            # Solving from each time to the next keeps the error control at all of them.
            def leg(carry: tuple[Array, Array], t: Array) -> tuple:
                result = between(carry[0], t, carry[1], valid, None)
                return (t, result[0]), result

            _, (y, status, steps) = jax.lax.scan(leg, (jnp.asarray(t0, ts.dtype), y0), ts)
            y, status, steps = y.swapaxes(0, 1), status.max(0), steps.sum(0)
        return Solution(y[..., :size].reshape(*y.shape[:-1], *shape), y[..., size:], status, steps)

    def _solve(
        self,
        vector_field: Callable,
        y0: Array,
        args: tuple,
        size: int,
        count: Array | None,
        width: int,
        at: Array | None,
    ) -> Ends:
        one_row = jax.tree.map(lambda a: jnp.zeros(a.shape[1:], a.dtype), (y0, args))
        # Traces the field once, and hands its weights to the adjoints as arguments.
        traced: Any = eqx.filter_closure_convert(vector_field, jnp.zeros((), y0.dtype), *one_row)
        problem = Problem(diffrax.ODETerm(_Timed(traced, self.steps or 1)), y0, args)
        floor = precision.smallest_tolerance(traced.jaxpr)
        self = dataclasses.replace(self, rtol=max(self.rtol, floor), atol=max(self.atol, floor))
        if not self.uses_lanes:
            return self.with_diffrax(problem, size, width, count, at)
        count = jnp.asarray(y0.shape[0], "int32") if count is None else count
        solver: Any = self.solver
        limits = {"width": width, "max_steps": self.max_steps}
        solve = functools.partial(
            solve_in_lanes, solver=solver, controller=self.controller(size, y0.dtype), **limits
        )
        if self.adjoint == diffrax.RecursiveCheckpointAdjoint():
            return with_discrete_adjoint(
                problem, count, solve=solve, tableau=solver.tableau, **limits
            )
        again = functools.partial(self.with_diffrax, size=size, width=width)
        return _with_diffraxs_adjoint((problem, count), solve=solve, again=again)

    def controller(self, size: int, dtype: Any) -> diffrax.PIDController:
        def norm(error: PyTree[Array]) -> Array:
            # One norm over everything would let a large x drown the error of the log-density.
            flat = ravel_pytree(error)[0]
            # A log-density also sums the errors of all of x, so more of them must be smaller.
            strictness = min(max(size / 8, 1), 16) if len(flat) > size else 1
            of_x = jnp.sqrt(strictness * jnp.mean(flat[:size] ** 2))
            return jnp.max(jnp.abs(flat[size:]), initial=of_x)

        # A row that blows up shrinks its steps without end; the floor stops it promptly.
        floor = max(4 * float(jnp.finfo(dtype).eps), 1e-12)
        return diffrax.PIDController(
            self.rtol, self.atol, norm=norm, safety=0.7, dtmin=floor, force_dtmin=False
        )

    def with_diffrax(
        self,
        problem: Problem,
        size: int,
        width: int,
        count: Array | None = None,
        at: Array | None = None,
    ) -> Ends:
        adaptive = self.steps is None

        def solve_row(y0: Array, args: PyTree) -> Ends:
            solution = diffrax.diffeqsolve(
                problem.term,
                self.solver,
                t0=0.0,
                t1=float(self.steps or 1),  # whole-number times make the step count exact
                dt0=FIRST_STEP if adaptive else 1.0,
                y0=y0,
                args=args,
                saveat=diffrax.SaveAt(t1=True, dense=at is not None),
                stepsize_controller=(
                    self.controller(size, y0.dtype) if adaptive else diffrax.ConstantStepSize()
                ),
                adjoint=self.adjoint_for(plain=at is None),
                max_steps=self.steps or self.max_steps,
                throw=False,
            )
            status = jnp.select(
                [
                    solution.result == diffrax.RESULTS.successful,
                    solution.result == diffrax.RESULTS.max_steps_reached,
                ],
                [jnp.int32(Status.OK), jnp.int32(Status.OUT_OF_STEPS)],
                jnp.int32(Status.DIVERGED),
            )
            ends: Any = solution.ys
            y = ends[0] if at is None else jax.vmap(solution.evaluate)(at * (self.steps or 1))
            return Ends(y, status, jnp.int32(solution.stats["num_steps"]))

        return in_blocks(solve_row, width, problem.y0, problem.args, count=count)


class _Timed(eqx.Module):
    """A vector field on the unit interval, stretched over `duration`."""

    vector_field: Callable
    duration: int

    def __call__(self, t: Any, y: Array, args: Any) -> Array:
        s = jnp.asarray(t / self.duration, y.dtype)
        return self.vector_field(s, y, args) / self.duration


@eqx.filter_custom_jvp
def _with_diffraxs_adjoint(
    inputs: tuple[Problem, Array], *, solve: Callable, again: Callable
) -> Ends:
    return solve(*inputs[0], count=inputs[1])[0]


@_with_diffraxs_adjoint.def_jvp
def _differentiate(primals: tuple, tangents: tuple, *, solve: Callable, again: Callable) -> tuple:
    """Derivatives come from `diffeqsolve` and the chosen adjoint, which take the same steps."""
    found = _with_diffraxs_adjoint(*primals, solve=solve, again=again)
    # A failed row's NaN stages would reach the weights' gradient, so it stands still instead.
    good = found.status == Status.OK

    def solve_good_rows(inputs: tuple[Problem, Array]) -> Ends:
        term, y0, (valid, args) = inputs[0]
        ends = again(Problem(term, jnp.where(good[:, None], y0, 0), (valid & good, args)))
        return Ends(ends.y, jnp.where(good, ends.status, found.status), found.steps)

    return eqx.filter_jvp(solve_good_rows, primals, tangents)
