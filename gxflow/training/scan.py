"""Many training steps as one compiled program."""

import abc
import dataclasses
import math
from collections.abc import Callable, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PyTree

from .._core.hardware import is_accelerated
from .devices import Devices, by_rows, whole
from .feeds import Feed, Window
from .learner import Learner, Metrics, TrainState
from .packing import packed
from .programs import Program

LONGEST_SCAN = 4096
#: Non-finite steps in a row after which a run stops.
STREAK_LIMIT = 25

_LONGEST_BLOCK = 16
# The larger the state, the longer a step, and the less that dispatches and kernel launches matter.
_BLOCK_NUMBERS, _PACKED_NUMBERS = 2**28, 2**26

_TAKEN = "step taken"

Log = dict[str, np.ndarray]
Step = Callable[[TrainState], tuple[TrainState, Metrics]]
Test = Callable[[TrainState], Bool[Array, ""]]


def changing(learner: Learner, state: TrainState) -> PyTree[bool]:
    """True at each leaf of the state that a step writes."""
    trained = learner.trained(state.model)
    average = None if state.average is None else trained
    optimizer = jax.tree.map(eqx.is_array, state.optimizer)
    return TrainState(trained, average, optimizer, False, True, True, True)  # pyright: ignore[reportArgumentType]


class Scan(abc.ABC):
    """Runs steps on the devices. The weights do not depend on where it is made to stop.

    The arrays that change are donated. The others, such as a teacher's, are arguments and not
    constants of the program.
    """

    #: Counts that are multiples of this waste no work.
    block = 1

    def __init__(self, learner: Learner, feed: Feed, devices: Devices, like: TrainState) -> None:
        self.learner, self.feed, self.devices = learner, feed, devices
        self.changing = changing(learner, like)
        moving, rest = eqx.partition(like, self.changing)
        self.structure = jax.tree.structure(moving)
        fixed, self.static = eqx.partition((learner.objective, rest), eqx.is_array)
        self.fixed_structure = jax.tree.structure(fixed)
        self.objective = devices.put(fixed[0])
        self.packs = (
            hasattr(learner.optimizer, "packing")
            and devices.state_layout is whole
            and _size(like) <= _PACKED_NUMBERS
        )
        self.program = Program(self.run, donate_argnums=0)

    def run(
        self, arrays: list[Array], fixed: list[Array], data: PyTree, first: Array, stop: Array
    ) -> tuple[list[Array], Metrics]:
        """Steps towards step `stop`, with a log that marks the real ones."""
        objective, rest = eqx.combine(jax.tree.unflatten(self.fixed_structure, fixed), self.static)
        learner = dataclasses.replace(self.learner, objective=objective)
        state, unpack = eqx.combine(jax.tree.unflatten(self.structure, arrays), rest), None
        if self.packs:
            learner, state, unpack = packed(learner, state)
        is_moving = changing(learner, state)
        moving, rest = eqx.partition(state, is_moving)

        def step(moving: TrainState) -> tuple[TrainState, Metrics]:
            state = eqx.combine(moving, rest)
            batch = self.devices.constrain(self.feed.batch(data, state, first), by_rows)
            state, metrics = learner.step(state, batch)
            metrics |= {"skipped": state.streak > 0, _TAKEN: 1}
            moving = self.devices.constrain(eqx.filter(state, is_moving), self.devices.state_layout)
            return moving, {name: jnp.float32(value) for name, value in metrics.items()}

        moving, log = self.loop(step, moving, lambda s: (s.step < stop) & (s.streak < STREAK_LIMIT))
        state = eqx.combine(moving, rest)
        arrays = jax.tree.leaves(eqx.filter(unpack(state) if unpack else state, self.changing))
        arrays = self.devices.constrain(arrays, self.devices.state_layout)
        return arrays, self.devices.constrain(log)

    @abc.abstractmethod
    def loop(self, step: Step, state: TrainState, goes_on: Test) -> tuple[TrainState, Metrics]:
        """Repeat `step` while the state `goes_on`, and stack its metrics."""

    @abc.abstractmethod
    def calls(self, count: int) -> int:
        """The calls of `run` that take `count` steps."""

    def arguments(self, state: TrainState, window: Window, stop: int) -> tuple:
        moving, rest = eqx.partition(state, self.changing)
        fixed = jax.tree.leaves((self.objective, eqx.filter(rest, eqx.is_array)))
        return jax.tree.leaves(moving), fixed, window.data, np.int32(window.first), np.int32(stop)

    def advance(
        self, state: TrainState, window: Window, start: int, stop: int
    ) -> tuple[TrainState, Log]:
        """The state at step `stop`, and each step's metrics. The old state is used up."""
        arrays, *others = self.arguments(state, window, stop)
        logs = []
        for _ in range(self.calls(stop - start)):  # all are queued before any is waited for
            arrays, log = self.program(arrays, *others)
            logs.append(log)
        log = jax.tree.map(lambda *parts: np.concatenate(parts), *jax.device_get(logs))
        taken = log.pop(_TAKEN) > 0
        state = eqx.combine(jax.tree.unflatten(self.structure, arrays), state)
        return state, {name: values[taken] for name, values in log.items()}


class WhileScan(Scan):
    """One loop of run-time length, which costs a CPU nothing."""

    def loop(self, step: Step, state: TrainState, goes_on: Test) -> tuple[TrainState, Metrics]:
        traced = jax.jit(step)  # so that finding the metrics' names does not trace it again

        def body(carry: tuple) -> tuple:
            state, log, index = carry
            state, metrics = traced(state)
            return state, {k: log[k].at[index].set(metrics[k]) for k in log}, index + 1

        log = {name: jnp.zeros(LONGEST_SCAN, jnp.float32) for name in traced.eval_shape(state)[1]}
        return jax.lax.while_loop(
            lambda carry: goes_on(carry[0]), body, (state, log, jnp.int32(0))
        )[:2]

    def calls(self, count: int) -> int:
        return 1


class BlockScan(Scan):
    """Loops of a length that the compiler knows.

    A GPU waits for the host whenever a loop or a branch depends on a value. So the steps of a
    block that lie past the stop are worked, and change nothing.
    """

    def __init__(
        self, learner: Learner, feed: Feed, devices: Devices, like: TrainState, block: int
    ) -> None:
        super().__init__(learner, feed, devices, like)
        self.block = block

    def loop(self, step: Step, state: TrainState, goes_on: Test) -> tuple[TrainState, Metrics]:
        names = []

        def body(before: TrainState, _: None) -> tuple[TrainState, Array]:
            taken, (after, metrics) = goes_on(before), step(before)
            after = jax.tree.map(lambda new, old: jnp.where(taken, new, old), after, before)
            metrics |= {_TAKEN: taken}
            names[:] = metrics
            return after, jnp.stack(list(metrics.values()))  # one write for the whole log

        state, log = jax.lax.scan(body, state, length=self.block)
        return state, dict(zip(names, log.T, strict=True))

    def calls(self, count: int) -> int:
        return math.ceil(count / self.block)


def choose_scan(
    learner: Learner, feed: Feed, devices: Devices, like: TrainState, periods: Sequence[int]
) -> Scan:
    """The scan for this hardware, for a run that stops at each multiple of the `periods`."""
    if not is_accelerated():
        return WhileScan(learner, feed, devices, like)
    longest = min(_LONGEST_BLOCK, max(_BLOCK_NUMBERS // _size(like), 1), feed.window_length())

    def waste(block: int) -> float:
        stops = [*periods, feed.window_length()]
        return sum(-period % block / period for period in stops)

    block = max(block for block in range(1, longest + 1) if waste(block) < 0.03)
    return BlockScan(learner, feed, devices, like, block)


def _size(state: TrainState) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(eqx.filter(state, eqx.is_array)))
