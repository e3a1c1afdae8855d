"""Many training steps as one compiled program."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from .devices import Devices
from .feeds import Feed, Window
from .learner import Learner, TrainState
from .programs import jit_by_content

LONGEST_SCAN = 4096
#: Non-finite steps in a row after which a run stops.
STREAK_LIMIT = 25

Advance = Callable[[TrainState, Window, int], tuple[TrainState, dict[str, np.ndarray]]]


def compile_scan(learner: Learner, feed: Feed, devices: Devices, like: TrainState) -> Advance:
    """`advance(state, window, count)`, which returns the new state and each step's metrics.

    The count is a run-time value, so stopping at any step compiles nothing, and the weights do
    not depend on where the stops fall.
    """
    leaves, structure = jax.tree.flatten(like)
    is_array = [eqx.is_array(leaf) for leaf in leaves]
    constants = [None if array else leaf for leaf, array in zip(leaves, is_array, strict=True)]

    def pack(state: TrainState) -> list[Array]:
        return [a for a, array in zip(jax.tree.leaves(state), is_array, strict=True) if array]

    def unpack(arrays: list[Array]) -> TrainState:
        remaining = iter(arrays)
        merged = [next(remaining) if a else c for a, c in zip(is_array, constants, strict=True)]
        return jax.tree.unflatten(structure, merged)

    @jax.jit  # so that finding the metrics' names does not trace the step a second time
    def step(arrays: list[Array], data: PyTree, first: Array) -> tuple[list[Array], dict]:
        state = unpack(arrays)
        state, metrics = learner.step(state, devices.constrain(feed.batch(data, state, first), 0))
        return devices.constrain(pack(state)), {**metrics, "skipped": state.streak > 0}

    @jit_by_content
    def scan(arrays: list[Array], data: PyTree, first: Array, count: Array) -> tuple:
        def unfinished(carry: tuple) -> Array:
            return (carry[0] < count) & (unpack(carry[1]).streak < STREAK_LIMIT)

        def body(carry: tuple) -> tuple:
            index, arrays, log = carry
            arrays, metrics = step(arrays, data, first)
            return (
                index + 1,
                arrays,
                {k: log[k].at[index].set(jnp.float32(metrics[k])) for k in log},
            )

        names = step.eval_shape(arrays, data, first)[1]
        log = {name: jnp.zeros(LONGEST_SCAN, jnp.float32) for name in names}
        return devices.constrain(jax.lax.while_loop(unfinished, body, (jnp.int32(0), arrays, log)))

    def advance(state: TrainState, window: Window, count: int) -> tuple[TrainState, dict]:
        done, arrays, log = scan(pack(state), window.data, np.int32(window.first), np.int32(count))
        return unpack(arrays), {name: np.asarray(row)[: int(done)] for name, row in log.items()}

    return advance
