"""One run: its state between scans, and that state to and from a checkpoint."""

import dataclasses
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray, PyTree

from .._core.checks import THREEFRY, is_key
from .._core.hardware import is_accelerated
from ..storage import trees
from . import resume_check
from .callbacks import Validation
from .checkpoints import Checkpoint, RunFolder
from .devices import Devices, by_rows_of_each_batch, copied, whole
from .feeds import Feed, Window
from .history import History
from .learner import Learner, TrainState
from .programs import Program
from .results import Result
from .scan import changing, choose_scan

_LARGEST_BESIDE_STEPS = 2**28  # bytes
_COUNTERS = ("seed", "step", "skipped", "streak")


class Run:
    """The state of training. Each scan uses its buffers up, so others only ever get copies."""

    def __init__(
        self,
        model: PyTree,
        learner: Learner,
        feed: Feed,
        devices: Devices,
        validation: Validation | None,
        key: PRNGKeyArray,
        periods: Sequence[int],
    ) -> None:
        self.learner, self.feed, self.devices, self.validation = learner, feed, devices, validation
        self.state = _initial_state(learner, model, key, devices)
        self.seed = np.asarray(devices.local(self.state.seed))
        self.scan = choose_scan(learner, feed, devices, self.state, periods)
        self.step = 0
        self.history = History()
        self.metrics: dict[str, float] = {}
        self.best: PyTree = None
        self.position: Any = None
        self.identity: dict[str, Any] = {}
        self.saved: tuple | None = None

    def on_devices(self, window: Window) -> Window:
        data = self.devices.put(window.data, by_rows_of_each_batch if self.feed.stacked else whole)
        return window._replace(data=data)

    def begin(self, window: Window, last: int) -> None:
        """The first validation, which on a CPU compiles while the steps do."""
        if is_accelerated():  # its compiler times kernels, so it needs the card to itself
            return self.validate(last)
        build = self.scan.program.traced(*self.scan.arguments(self.state, window, last))
        with ThreadPoolExecutor(1) as pool:
            building = pool.submit(build)
            self.validate(last)
            building.result()

    def advance(self, window: Window, count: int) -> None:
        state, log = self.scan.advance(self.state, window, self.step, self.step + count)
        good = log.pop("skipped") == 0
        steps = self.step + 1 + np.arange(len(good))
        self.history.record(steps[good], {name: values[good] for name, values in log.items()})
        if good.any():
            self.metrics = self.metrics | {k: float(values[good][-1]) for k, values in log.items()}
        self.state, self.step, self.position = state, self.step + len(good), window.bookmark

    def forget_streak(self) -> None:
        """Go back to before the last non-finite steps, which changed nothing but the counts."""
        step, skipped, streak = (int(getattr(self.state, name)) for name in _COUNTERS[1:])
        counts = {"step": step - streak, "skipped": skipped - streak, "streak": 0}
        counts = self.devices.put(jax.tree.map(np.int32, counts))
        self.state, self.step = dataclasses.replace(self.state, **counts), step - streak
        if self.position is not None and self.position["step"] > self.step:
            self.position = None

    def validate(self, last: int) -> None:
        if self.validation is None or self.history.validated_at(self.step):
            return
        if self.step % self.validation.every == 0 or self.step == last:
            model = self._model(copy=True)
            score = float(self.devices.gather(float(self.validation.score(model)))[0, 0])
            self.history.record_validation(self.step, score)
            self.metrics = self.metrics | {"validation": score}
            if self.history.best_validation(self.validation.ties_to_latest) == (self.step, 0):
                self.best = model

    def is_out_of_patience(self) -> bool:
        if self.validation is None or self.validation.patience is None:
            return False
        best = self.history.best_validation(self.validation.ties_to_latest)
        return best is not None and best[1] >= self.validation.patience

    def snapshot(self, *, copy: bool = True) -> Result:
        history = dict(self.history.arrays)
        state = self._addressable(copy=copy)
        return Result(self._model(copy=copy), history, self.step, self.metrics, state)

    def result(self) -> Result:
        result = self.snapshot(copy=False)
        return result if self.best is None else dataclasses.replace(result, model=self.best)

    def _addressable(self, *, copy: bool) -> TrainState:
        state = copied(self.state, self.scan.changing) if copy else self.state
        return self.devices.addressable(state)

    def _model(self, *, copy: bool) -> PyTree:
        """The EMA if there is one, whole and in the model's own types."""
        state = self.state
        model = state.model if state.average is None else _typed_like(state.model, state.average)
        return self.devices.local(copied(model, self.scan.changing.model) if copy else model)

    def save(self, folder: RunFolder) -> None:
        progress = self.step, self.history.validated_at(self.step)
        # A scan that failed, as for lack of memory, has used the state up.
        if self.step == 0 or progress == self.saved or self.state.step.is_deleted():
            return
        folder.wait()  # so that only one copy is held at a time
        header = {
            "step": self.step,
            "identity": self.identity,
            "position": self.position,
            "metrics": self.metrics,
            "history_stride": self.history.stride,
        }
        parts = {**_parts(self._addressable(copy=True)), "best": self.best}
        folder.save(header, {**parts, "opening": self.feed.opening}, dict(self.history.arrays))
        self.saved = progress
        size = sum(leaf.nbytes for leaf in trees.leaves_of(self.state).values())
        if size > _LARGEST_BESIDE_STEPS and not is_accelerated():
            folder.wait()  # on a CPU the copy would share its memory with the steps'

    def identify(self, model: PyTree, settings: dict[str, Any]) -> None:
        """Describe the run that is about to begin with this model."""
        learner, state, validation = self.learner, self.state, self.validation
        weights = eqx.filter(model, learner.trained(model))

        def update(gradient: PyTree, optimizer: PyTree, weights: PyTree, value: Any) -> PyTree:
            return learner.update(gradient, optimizer, weights, value, optax.tree.norm)

        def evaluate(objective: Any, *arguments: Any) -> Any:
            return objective(*arguments)

        batch, key = self.feed.example(), jax.random.key(0, impl=THREEFRY)
        self.identity = {
            "settings": settings,
            "data": self.feed.identity(),
            "model": trees.describe(model),
            "key": self.seed.tolist(),
            "average": learner.average,
            "validation interval": validation and validation.every,
            "trained": dict.fromkeys(trees.leaves_of(weights), True),
            "initial weights": resume_check.fingerprint(weights),
            "objective": resume_check.trace(evaluate, learner.objective, model, batch, key),
            "objective's arrays": resume_check.fingerprint(learner.objective),
            "optimiser state": dict.fromkeys(trees.leaves_of(state.optimizer), True),
            "optimiser or its schedule": getattr(learner.optimizer, "description", None)
            or resume_check.trace(update, weights, state.optimizer, weights, np.float32(0)),
        }

    def difference_from(self, checkpoint: Checkpoint) -> str | None:
        """How this run, not yet begun, differs from the one that wrote the checkpoint."""
        if difference := resume_check.first_difference(
            checkpoint.header["identity"], self.identity
        ):
            return difference
        saved = checkpoint.part("opening")
        opening = trees.leaves_of(self.feed.opening)
        return resume_check.opening_difference(
            [saved[name] for name in opening], [*opening.values()]
        )

    def restore(self, checkpoint: Checkpoint) -> None:
        header, parts = checkpoint.header, _parts(self.state)
        identity = header["identity"]
        if (
            identity.get("optimiser state", self.identity["optimiser state"])
            != self.identity["optimiser state"]
        ):
            del parts["optimizer"]  # another optimiser, which the user has accepted, starts afresh
        for name, like in parts.items():
            for leaf in jax.tree.leaves(eqx.filter(like, _parts(self.scan.changing)[name])):
                if not is_key(leaf):
                    leaf.delete()  # only its shape and type are still needed
            restored = _typed_like(like, trees.fill(like, checkpoint.take(name)))
            restored = self.devices.put(restored, self.devices.state_layout)
            changes = restored if name == "counters" else {name: restored}
            self.state = dataclasses.replace(self.state, **changes)
        self.seed = np.asarray(self.devices.local(self.state.seed))
        best = checkpoint.part("best")
        self.best = trees.fill(self.state.model, best) if best else None
        self.history = History(checkpoint.part("history"), header["history_stride"])
        self.step, self.position = header["step"], header["position"]
        self.metrics = header["metrics"]
        self.saved = self.step, self.history.validated_at(self.step)

    def forget_validation(self) -> None:
        """Scores from before a change of the run do not compare with those after it."""
        arrays = {k: a for k, a in self.history.arrays.items() if not k.startswith("validation")}
        self.history, self.best, self.saved = History(arrays, self.history.stride), None, None


def _initial_state(
    learner: Learner, model: PyTree, key: PRNGKeyArray, devices: Devices
) -> TrainState:
    """Made by one program where it will live, in buffers that the user's model does not share."""
    model, key = devices.put(model, devices.state_layout), devices.put(key)
    arrays, static = eqx.partition(model, eqx.is_array)
    constants = []

    def init(arrays: PyTree, key: PRNGKeyArray) -> list[Array]:
        state = learner.init(eqx.combine(arrays, static), key=key)
        moving, rest = eqx.partition(state, changing(learner, state))
        constants.extend(
            [jax.tree.structure(moving), eqx.filter(rest.optimizer, eqx.is_array, inverse=True)]
        )
        # A copy has a buffer of its own, and a strong type, which the first step will not change.
        made = [
            a if is_key(a) else jnp.array(a, a.dtype) for a in (rest.seed, *jax.tree.leaves(moving))
        ]
        return devices.constrain(made, devices.state_layout)

    seed, *leaves = Program(init)(arrays, key)
    structure, optimizer = constants
    moving = jax.tree.unflatten(structure, leaves)
    average = None if learner.average is None else model
    return eqx.combine(moving, TrainState(model, average, optimizer, seed, None, None, None))  # pyright: ignore[reportArgumentType]


def _typed_like(like: PyTree, tree: PyTree) -> PyTree:
    def cast(old: Any, new: Any) -> Any:
        return new.astype(old.dtype) if eqx.is_inexact_array(old) else new

    return jax.tree.map(cast, like, tree)


def _parts(state: TrainState) -> dict[str, PyTree]:
    counters = {name: getattr(state, name) for name in _COUNTERS}
    trained = {"model": state.model, "average": state.average, "optimizer": state.optimizer}
    return {**trained, "counters": counters}
