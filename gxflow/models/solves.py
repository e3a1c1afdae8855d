"""The compiled bodies of a flow's methods. They are plain functions so that each is cached once.

Each takes `(flow, (guidance, extra))` and rows of `(x, cond)`, and gives its results and the
rows to warn of.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .._core.batching import Rows, fold_each
from .._core.calls import nan_rows
from ..solvers import sde
from ..solvers.ode import Solution
from . import fields, walks
from .base import GenerativeModel
from .fields import Code

if TYPE_CHECKING:
    from .cnf import ContinuousNormalizingFlow as Flow

Shared = tuple["Flow", tuple[Array | None, Any]]


class Motion(NamedTuple):
    """`rates(t, x, code, drawn)` gives one row's velocity and the rates of its `integrals`."""

    rates: Callable[[Array, Array, Code, Array | None], tuple[Array, Array]]
    integrals: int


def sample(shared: Shared, rows: Rows) -> tuple[Array, Array]:
    flow, (guidance, _) = shared
    solution = _carry(flow, _motion(flow, guidance), walks.starts(flow, rows), rows, 0.0, 1.0)
    return walks.finished(flow, solution.x)


def log_prob(shared: Shared, rows: Rows) -> tuple[Array, Array]:
    flow, (guidance, _) = shared
    log_p, _ = score(flow, _motion_with_density(flow, guidance), rows)
    return log_p, nan_rows(log_p)


def states_and_densities(shared: Shared, rows: Rows) -> tuple[tuple[Array, Array], Array]:
    """At the times in `extra`, or else at the end."""
    flow, (guidance, ts) = shared
    starts = walks.starts(flow, rows)
    solution = _carry(flow, _motion_with_density(flow, guidance), starts, rows, 0.0, 1.0, ts)

    def report(start: Array, z: Array, integrals: Array, cond: Any) -> tuple[Array, Array]:
        log_p = start_log_prob(flow, start) - integrals[0] - _log_slope(flow, z, cond)
        return flow.transform.inverse(z), log_p

    for_row = report if ts is None else jax.vmap(report, (None, 0, 0, None))
    x, log_p = jax.vmap(for_row)(starts, solution.x, solution.integrals, rows.data[1])
    return (x, log_p), nan_rows(log_p)


def to_source(shared: Shared, rows: Rows) -> tuple[Array, Array]:
    flow = shared[0]
    z = flow.transform.forward(rows.data[0])
    start = _carry(flow, _motion(flow, None), z, rows, 1.0, 0.0).x
    return flow.source_transform.inverse(start), nan_rows(start)


def solve(shared: Shared, rows: Rows) -> tuple[Solution, None]:
    flow, (_, (t0, t1, density)) = shared
    motion = (_motion_with_density if density else _motion)(flow, None)
    return _carry(flow, motion, rows.data[0], rows, t0, t1), None


def sample_sde(shared: Shared, rows: Rows) -> tuple[Array, Array]:
    flow, (guidance, (noise, steps)) = shared
    path: Any = flow.path
    rates, adjoint = _motion(flow, guidance).rates, flow.integrator.adjoint_for(plain=False)

    def walk(start: Array, code: Code, key: PRNGKeyArray) -> Array:
        return sde.solve_sde(
            lambda t, x: rates(t, x, code, None)[0], path, start, noise, steps, key, adjoint
        )

    return walks.in_fixed_steps(flow, rows, walk, fold_each(rows.keys, 3))


def score(flow: "Flow", motion: Motion, rows: Rows) -> tuple[Float[Array, " n"], Solution]:
    """The rows' log-densities, under a motion whose first integral is of the divergence."""
    z = transformed(flow, rows)
    solution = _carry(flow, motion, z, rows, 1.0, 0.0)
    return data_log_prob(flow, rows, z, solution.x, solution.integrals[:, 0]), solution


def transformed(flow: "Flow", rows: Rows) -> Array:
    return jax.vmap(flow.transform.forward)(rows.data[0], fold_each(rows.keys, 2))


def data_log_prob(
    flow: "Flow", rows: Rows, z: Array, starts: Array, changes: Float[Array, " n"]
) -> Float[Array, " n"]:
    """From each row's source point, and its divergence integrated back to there."""

    def finish(x: Array, cond: Any, valid: Array, z: Array, start: Array, change: Array) -> Array:
        log_p = start_log_prob(flow, start) + change - _log_slope(flow, z, cond)
        log_p = jnp.where(jnp.isinf(z).any(), -jnp.inf, log_p)  # outside the transform's range
        return jnp.where(valid & jnp.isfinite(x).all(), log_p, jnp.nan)

    x, cond = rows.data
    return jax.vmap(finish)(x, cond, walks.usable(flow, rows)[1], z, starts, changes)


def _motion(flow: "Flow", guidance: Array | None) -> Motion:
    def rates(t: Array, x: Array, code: Code, drawn: Array | None) -> tuple[Array, Array]:
        def predict(code: Code) -> Array:
            return fields.velocity(flow.field, t, x, code)

        return walks.guided(flow, predict, code, guidance), jnp.zeros(0, x.dtype)

    return Motion(rates, 0)


def _motion_with_density(flow: "Flow", guidance: Array | None) -> Motion:
    def rates(t: Array, x: Array, code: Code, drawn: Array | None) -> tuple[Array, Array]:
        def predict(code: Code) -> tuple[Array, Array]:
            return flow.divergence.of_field(flow.field, t, x, code, drawn)

        velocity, divergence = walks.guided(flow, predict, code, guidance)
        return velocity, divergence[None]

    return Motion(rates, 1)


def _carry(
    flow: "Flow",
    motion: Motion,
    z: Array,
    rows: Rows,
    t0: ArrayLike,
    t1: ArrayLike,
    ts: Array | None = None,
) -> Solution:
    cond, valid = walks.usable(flow, rows)
    code = rows.map(lambda cond, _: fields.encode(flow.field, cond), cond, valid)
    drawn = jax.vmap(flow.divergence.draw)(fold_each(rows.keys, 1), z) if motion.integrals else None
    return flow.integrator.solve(
        lambda t, x, args: motion.rates(t, x, *args),
        z,
        (code, drawn),
        t0=t0,
        t1=t1,
        integrals=motion.integrals,
        valid=valid,
        rows=rows,
        ts=ts,
    )


def start_log_prob(flow: GenerativeModel, z: Array) -> Float[Array, ""]:
    units = flow.source_transform
    return flow.source.log_prob_one(units.inverse(z), None) + units.log_slope(z).sum()


def _log_slope(flow: "Flow", z: Array, cond: Array | None) -> Float[Array, ""]:
    # For a number that is not modelled, this cancels the standard normal source's term.
    code = fields.encode(flow.field, cond)
    return code.masked(flow.transform.log_slope(z), jax.scipy.stats.norm.logpdf(z)).sum()
