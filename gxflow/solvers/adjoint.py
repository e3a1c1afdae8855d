"""The gradient of an adaptive solve, from a record of its accepted steps.

This is the discrete adjoint (Onken and Ruthotto 2020): the backward pass differentiates each
step that the forward pass kept. Rejected steps and failed rows never reach it, and neither do
their NaNs.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from .lanes import Ends, Problem, Status

# The first states are all kept, and later ones this far apart, which bounds the memory.
_STRIDE = 32


class Steps(NamedTuple):
    """Each row's accepted steps: how many, their times, and some of their starting states."""

    taken: Int[Array, " n"]
    times: Float[Array, "n most+1"]
    states: Float[Array, "n slots d"]

    @staticmethod
    def empty(y0: Array, most: int) -> "Steps":
        rows, slots = y0.shape[0], min(most, _STRIDE + most // _STRIDE)
        times, states = ((rows, most + 1), (rows, slots, y0.shape[1]))
        return Steps(
            jnp.zeros(rows, jnp.int32), jnp.zeros(times, y0.dtype), jnp.zeros(states, y0.dtype)
        )

    def noted(self, rows: Array, y: Array, t: Array) -> "Steps":
        index = self.taken.at[rows].get(mode="clip")
        slot, kept = _slot(index)
        slot = jnp.where(kept == index, slot, self.states.shape[1])
        return Steps(
            self.taken.at[rows].add(1, mode="drop"),
            self.times.at[rows, index + 1].set(t, mode="drop"),
            self.states.at[rows, slot].set(y, mode="drop"),
        )


def _slot(index: Array) -> tuple[Array, Array]:
    """Where the latest kept state at or before a step is, and which step that began."""
    is_early = index < _STRIDE
    slot = jnp.where(is_early, index, _STRIDE - 1 + index // _STRIDE)
    return slot, jnp.where(is_early, index, index - index % _STRIDE)


@eqx.filter_custom_vjp
def with_discrete_adjoint(
    problem: Problem,
    count: Int[Array, ""],
    *,
    solve: Callable[..., tuple[Ends, Any]],
    tableau: diffrax.ButcherTableau,
    width: int,
    max_steps: int,
) -> Ends:
    """`solve(term, y0, args, count=count)`, differentiable in all of the `problem`."""
    return solve(*problem, count=count)[0]


@with_discrete_adjoint.def_fwd
def _forward(perturbed: Problem, problem: Problem, count: Array, **options: Any) -> tuple:
    record = Steps.empty(problem.y0, options["max_steps"])
    ends, steps = options["solve"](*problem, count=count, record=record)
    return ends, steps._replace(taken=jnp.where(ends.status == Status.OK, steps.taken, 0))


@with_discrete_adjoint.def_bwd
def _backward(
    steps: Steps,
    cotangent: Ends,
    perturbed: Problem,
    problem: Problem,
    count: Array,
    **options: Any,
) -> Problem:
    term, y0, args = problem
    if cotangent.y is None:
        return jax.tree.map(lambda _: None, problem)
    weights, fixed = eqx.partition(term, perturbed.term)
    size = len(y0)
    width = min(options["width"], size)

    def step(weights: PyTree, y: Array, varied: PyTree, rest: PyTree, span: Array) -> Array:
        field = eqx.combine(weights, fixed).vector_field
        return _runge_kutta(options["tableau"], field, span, y, eqx.combine(varied, rest))

    def block(total: PyTree, rows: tuple) -> tuple[PyTree, tuple]:
        steps, by_y, args = rows
        varied, rest = eqx.partition(args, perturbed.args)

        def replay(row: Array, index: Array) -> tuple[Array, PyTree, PyTree, Array]:
            own, others = jax.tree.map(lambda a: a[row], (varied, rest))
            slot, kept = _slot(index)

            def span(index: Array) -> Array:
                return steps.times[row, index + jnp.arange(2)]

            def advance(index: Array, y: Array) -> Array:
                return step(weights, y, own, others, span(index))

            y = jax.lax.fori_loop(kept, index, advance, steps.states[row, slot])
            return y, own, others, span(index)

        def undo(carry: tuple) -> tuple:
            left, total, by_y, by_args = carry
            # A finished row repeats a busy row's step, which is sure to be finite, for nothing.
            busy = left > 0
            rows = jnp.where(busy, jnp.arange(width), busy.argmax())
            y, own, others, spans = jax.vmap(replay)(rows, left[rows] - 1)
            all_rows: Callable = jax.vmap(step, (None, 0, 0, 0, 0))
            _, pull = jax.vjp(lambda *inputs: all_rows(*inputs, others, spans), weights, y, own)
            by_weights, earlier, by_own = pull(jnp.where(busy[:, None], by_y, 0))
            total, by_args = jax.tree.map(jnp.add, (total, by_args), (by_weights, by_own))
            return left - busy, total, jnp.where(busy[:, None], earlier, by_y), by_args

        carry = steps.taken, total, jnp.where(steps.taken[:, None] > 0, by_y, 0), _zeros(varied)
        _, total, *by_rows = jax.lax.while_loop(lambda carry: carry[0].max() > 0, undo, carry)
        return total, tuple(by_rows)

    def in_blocks(array: Array) -> Array:
        padded = jnp.pad(array, [(0, -size % width)] + [(0, 0)] * (array.ndim - 1))
        return padded.reshape(len(padded) // width, width, *array.shape[1:])

    blocks = jax.tree.map(in_blocks, (steps, cotangent.y, args))
    by_weights, by_rows = jax.lax.scan(block, _zeros(weights), blocks)
    return Problem(by_weights, *jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:])[:size], by_rows))


def _runge_kutta(
    tableau: diffrax.ButcherTableau, field: Callable, span: Array, y: Array, args: PyTree
) -> Array:
    """One explicit step, as a scan over the stages so that the field is compiled once."""
    stages, length = len(tableau.b_sol), span[1] - span[0]
    lower = np.array([np.pad(row, (0, stages - len(row))) for row in [[], *tableau.a_lower]])
    # What each stage's slope adds to the input of every later stage, and to the result.
    effects = np.vstack([lower, tableau.b_sol]).T.astype(y.dtype)

    def stage(inputs: Array, given: tuple) -> tuple[Array, None]:
        index, node, effect = given
        slope = field(span[0] + node * length, inputs[index], args)
        return inputs + length * effect[:, None] * slope, None

    nodes = np.r_[0, tableau.c].astype(y.dtype)
    inputs = jnp.broadcast_to(y, (stages + 1, len(y)))
    return jax.lax.scan(stage, inputs, (np.arange(stages), nodes, effects))[0][-1]


def _zeros(tree: PyTree[Array]) -> PyTree[Array]:
    return jax.tree.map(jnp.zeros_like, tree)
