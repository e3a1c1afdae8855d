"""One run: its state between scans, and that state to and from a checkpoint."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import numpy as np
import optax
from jaxtyping import PRNGKeyArray, PyTree

from ..storage import trees
from . import resume_check
from .callbacks import Validation
from .checkpoints import Checkpoint, RunFolder
from .devices import Devices
from .feeds import Feed, Window
from .history import History
from .learner import Learner, TrainState
from .programs import jit_by_content
from .results import Result
from .scan import compile_scan

_COUNTERS = ("seed", "step", "skipped", "streak")


class Run:
    """The state of training, on the devices and on the host."""

    def __init__(
        self,
        model: PyTree,
        learner: Learner,
        feed: Feed,
        devices: Devices,
        validation: Validation | None,
        key: PRNGKeyArray,
    ) -> None:
        self.learner, self.feed, self.devices, self.validation = learner, feed, devices, validation
        # One program, in place of one for each shape of optimiser state.
        optimizer = learner.optimizer
        optimizer = optax.GradientTransformation(jit_by_content(optimizer.init), optimizer.update)
        initial = dataclasses.replace(learner, optimizer=optimizer).init(model, key=key)
        self.seed = np.asarray(initial.seed)
        self.state: TrainState = devices.put(initial)
        self.scan = compile_scan(learner, feed, devices, self.state)
        self.step = 0
        self.history = History()
        self.metrics: dict[str, float] = {}
        self.best: PyTree = None
        self.position: Any = None
        self.opening = feed.opening
        self.identity: dict[str, Any] = {}
        self.probe: dict[str, Any] = {}
        self.saved: tuple | None = None

    def on_devices(self, window: Window) -> Window:
        data = self.devices.put(window.data, split_axis=1 if self.feed.stacked else None)
        return window._replace(data=data)

    def advance(self, window: Window, count: int) -> None:
        state, log = self.scan(self.state, window, count)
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
            model = self.snapshot().model
            score = float(self.devices.gather(float(self.validation.score(model)))[0, 0])
            self.history.record_validation(self.step, score)
            self.metrics = self.metrics | {"validation": score}
            if self.history.best_validation() == (self.step, 0):
                self.best = model

    def is_out_of_patience(self) -> bool:
        best = self.history.best_validation()
        patience = self.validation and self.validation.patience
        return bool(best and patience and best[1] >= patience)

    def snapshot(self) -> Result:
        state = self.devices.local(self.state)
        model = state.model if state.average is None else state.average
        return Result(model, dict(self.history.arrays), self.step, self.metrics, state)

    def result(self) -> Result:
        result = self.snapshot()
        return result if self.best is None else dataclasses.replace(result, model=self.best)

    def save(self, folder: RunFolder) -> None:
        progress = self.step, self.history.validated_at(self.step)
        if self.step == 0 or progress == self.saved:
            return
        header = {
            "step": self.step,
            "identity": self.identity,
            "probe": self.probe,
            "position": self.position,
            "metrics": self.metrics,
            "history_stride": self.history.stride,
        }
        parts = {**_parts(self.devices.local(self.state)), "best": self.best}
        folder.save(header, {**parts, "opening": self.opening}, dict(self.history.arrays))
        self.saved = progress

    def identify(self, settings: dict[str, Any]) -> None:
        model, validation = self.state.model, self.validation
        trained = eqx.filter(model, self.learner.trained(model))
        self.identity = {
            "settings": settings,
            "data": self.feed.identity(),
            "model": trees.describe(model),
            "key": self.seed.tolist(),
            "average": self.learner.average,
            "accumulate": self.learner.accumulate,
            "validation interval": validation and validation.every,
            "trained": dict.fromkeys(trees.arrays_of(trained), True),
            "optimiser state": dict.fromkeys(trees.arrays_of(self.state.optimizer), True),
        }

    def take_probe(self, counts: list[int]) -> None:
        window = self.on_devices(self.feed.probe(self.seed, self.opening))

        def step(state: TrainState) -> tuple[TrainState, float]:
            state, log = self.scan(self.devices.put(state), window, 1)
            return state, float(log["loss"][0])

        measures = resume_check.probe(self.state, counts, step)
        platform = resume_check.platform(self.devices.mesh.size)
        self.probe = {"counts": counts, "measures": measures, "platform": platform}

    def difference_from(self, checkpoint: Checkpoint) -> str | None:
        """How this run, not yet begun, differs from the one that wrote the checkpoint."""
        header = checkpoint.header
        if difference := resume_check.first_difference(header["identity"], self.identity):
            return difference
        # A shuffling loader opens with another batch each time, so probe with the saved one.
        saved = checkpoint.part("opening")
        leaves = [saved[name] for name in trees.arrays_of(self.opening)]
        self.opening = jax.tree.unflatten(jax.tree.structure(self.opening), leaves)
        if difference := resume_check.opening_difference(self.opening, self.feed.opening):
            return difference
        self.take_probe(header["probe"]["counts"])
        return resume_check.probe_difference(header["probe"], self.probe)

    def restore(self, checkpoint: Checkpoint) -> None:
        header, like = checkpoint.header, self.devices.local(self.state)
        parts = {k: trees.fill(part, checkpoint.part(k)) for k, part in _parts(like).items()}
        counters = parts.pop("counters")
        self.state = self.devices.put(TrainState(**parts, **counters))
        best = checkpoint.part("best")
        self.best = trees.fill(like.model, best) if best else None
        self.history = History(checkpoint.part("history"), header["history_stride"])
        self.step, self.position = header["step"], header["position"]
        self.metrics = header["metrics"]
        self.saved = self.step, self.history.validated_at(self.step)


def _parts(state: TrainState) -> dict[str, PyTree]:
    counters = {name: getattr(state, name) for name in _COUNTERS}
    trained = {"model": state.model, "average": state.average, "optimizer": state.optimizer}
    return {**trained, "counters": counters}
