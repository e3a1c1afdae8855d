"""Adaptive solves of many rows, in which no row waits for another.

Under `vmap`, a batch takes as many steps as its slowest row, about twice the average. Here a
fixed number of lanes step together, and a lane whose row is done takes the next from the queue.
The steps themselves are diffrax's.
"""

import enum
from typing import Any, NamedTuple, Protocol

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

FIRST_STEP = 0.03


class Status(enum.IntEnum):
    """How one row's solve ended."""

    OK = 0
    INVALID_INPUT = 1
    DIVERGED = 2
    OUT_OF_STEPS = 3


class Problem(NamedTuple):
    """An ODE on the unit interval, with each row's first state and arguments."""

    term: diffrax.ODETerm
    y0: Float[Array, "n d"]
    args: PyTree


class Ends(NamedTuple):
    """Each row's state at time 1, its status, and the steps that it tried."""

    y: Float[Array, "n d"]
    status: Int[Array, " n"]
    steps: Int[Array, " n"]


class Record(Protocol):
    """A pytree, with a leading axis of rows, that keeps something of each accepted step."""

    def noted(self, rows: Array, y: Array, t: Array) -> "Record":
        """With a step from `y` to time `t` for each of the `rows` that is in range."""
        ...


class _Lane(NamedTuple):
    row: Array
    t0: Any
    t1: Any
    y: Array
    control: Any
    steps: Array


def solve_in_lanes(
    term: diffrax.ODETerm,
    y0: Float[Array, "n d"],
    args: PyTree[Array],
    *,
    solver: diffrax.AbstractERK,
    controller: diffrax.PIDController,
    count: Int[Array, ""],
    width: int,
    max_steps: int,
    record: Record | None = None,
) -> tuple[Ends, Any]:
    """The ends of the first `count` rows, and the filled `record`."""
    weights, structure = eqx.partition(term, eqx.is_array)

    def solve(weights: PyTree, count: Array, y0: Array, args: PyTree, record: Any) -> tuple:
        term = eqx.combine(weights, structure)
        lanes = min(width, max(len(y0), 1)) if isinstance(y0.shape[0], int) else width
        return _run_lanes(term, solver, controller, y0, args, record, count, lanes, max_steps)

    merging = jax.custom_batching.custom_vmap(solve)

    @merging.def_vmap
    def under_vmap(size: Any, batched: list, *arguments: Any) -> tuple:
        """Rows that share their field join one queue, so a user's `vmap` is as fast as a batch."""
        axes = jax.tree.map(lambda is_batched: 0 if is_batched else None, tuple(batched))
        if any(jax.tree.leaves(batched[:2])) or not isinstance(size, int):
            return _all_batched(jax.vmap(solve, axes)(*arguments))
        rows = jax.vmap(lambda *rows: rows, axes[2:])(*arguments[2:])
        each = rows[0].shape[1]
        rows = jax.tree.map(lambda a: a.reshape(size * each, *a.shape[2:]), rows)
        results = merging(arguments[0], jnp.asarray(size * each, "int32"), *rows)
        return _all_batched(jax.tree.map(lambda a: a.reshape(size, each, *a.shape[1:]), results))

    return merging(weights, count, y0, args, record)


def _all_batched(results: PyTree[Array]) -> tuple[PyTree[Array], PyTree[bool]]:
    return results, jax.tree.map(lambda _: True, results)


def _run_lanes(
    term: diffrax.ODETerm,
    solver: diffrax.AbstractERK,
    controller: diffrax.PIDController,
    y0: Array,
    args: PyTree[Array],
    record: Record | None,
    count: Array,
    width: int,
    max_steps: int,
) -> tuple[Ends, Record | None]:
    order: Any = solver.error_order(term)

    def args_of(row: Array) -> PyTree[Array]:
        return jax.tree.map(lambda a: a.at[row].get(mode="clip"), args)

    def start(row: Array) -> _Lane:
        y, t0 = y0.at[row].get(mode="clip"), jnp.zeros((), y0.dtype)
        t1, control = controller.init(term, t0, 1, y, FIRST_STEP, args_of(row), solver.func, order)
        control = jax.tree.map(jnp.asarray, control)
        return _Lane(row, t0, jnp.asarray(t1), y, control, jnp.zeros_like(row))

    def attempt(lane: _Lane) -> tuple[_Lane, Array, Array]:
        row, t0, t1, y, control, steps = lane
        row_args = args_of(row)
        # A fresh solver state on every step lets a lane change rows at any time.
        state = solver.init(term, t0, t1, y, row_args)
        step: Any = solver.step(term, t0, t1, y, row_args, state, made_jump=False)
        y1, error = step[0], jnp.where(jnp.isnan(step[1]), jnp.inf, step[1])
        keep, t0, t1, _, control, result = controller.adapt_step_size(
            t0,
            t1,
            y,
            y1,
            row_args,
            error,
            order,
            control,
        )
        lane = _Lane(row, t0, jnp.minimum(t1, 1), jnp.where(keep, y1, y), control, steps + 1)
        status = jnp.select(
            [t0 >= 1, result != diffrax.RESULTS.successful],
            [jnp.int32(Status.OK), jnp.int32(Status.DIVERGED)],
            jnp.int32(Status.OUT_OF_STEPS),
        )
        return lane, status, (status != Status.OUT_OF_STEPS) | (lane.steps >= max_steps)

    def advance(carry: tuple) -> tuple:
        before, next_row, results, record = carry
        lanes, status, done = jax.vmap(attempt)(before)

        def rows_where(mask: Array) -> Array:
            return jnp.where(mask & (lanes.row < count), lanes.row, jnp.iinfo(jnp.int32).max)

        if record is not None:
            record = record.noted(rows_where(lanes.t0 > before.t0), before.y, lanes.t0)
        done &= lanes.row < count
        target = rows_where(done)
        results = jax.tree.map(
            lambda whole, part: whole.at[target].set(part, mode="drop"),
            results,
            Ends(lanes.y, status, lanes.steps),
        )
        taken = jnp.cumsum(done, dtype=jnp.int32)
        fresh = jax.vmap(start)(next_row + taken - 1)
        lanes = jax.tree.map(lambda a, b: jax.vmap(jnp.where)(done, a, b), fresh, lanes)
        return lanes, next_row + taken[-1], results, record

    zeros = jnp.zeros(y0.shape[0], jnp.int32)
    lanes = jax.vmap(start)(jnp.arange(width, dtype=jnp.int32))
    carry = lanes, jnp.int32(width), Ends(y0, zeros, zeros), record
    return jax.lax.while_loop(lambda carry: jnp.any(carry[0].row < count), advance, carry)[2:]
