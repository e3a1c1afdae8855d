"""The training loop."""

import contextlib
import dataclasses
import re
import signal
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import optax
from jaxtyping import PRNGKeyArray, PyTree
from tqdm import tqdm

from .._core.checks import as_key, check_count
from ..storage.files import PathLike, checksum
from ..storage.trees import arrays_of
from .batches import Batches
from .callbacks import Callback, Validation
from .checkpoints import RunFolder
from .devices import Devices
from .feeds import Window, feed_for
from .learner import Learner, Objective
from .prefetch import prefetch
from .results import Interrupted, NonFiniteError, Result
from .resume_check import CheckpointMismatchError
from .run import Run
from .scan import LONGEST_SCAN, STREAK_LIMIT
from .signals import deferred_signals, is_preempted

# Short enough to answer Ctrl-C. On a CPU each scan maps its working memory afresh, which for an
# image net takes half as long as a step.
_SCAN_SECONDS = 1.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Trainer:
    """Trains any Equinox model, many steps to each compiled scan.

    With a `checkpoint_dir`, running the same call again resumes it, and a finished run returns
    its result without training. A call that differs from the saved run is refused.

    Attributes:
        checkpoint_dir: The folder for checkpoints and `metrics.csv`.
        checkpoint_every: The steps between checkpoints. By default they are written each
            second, or less often if writing would take over 2% of the time.
        keep: The number of recent checkpoints to keep.
        restart: Start afresh, moving any saved run into a subfolder.
        resume_anyway: Go on from the saved run even if this call differs from it.
        devices: The devices that share each batch. By default, all of them on all hosts.
        mesh: In place of `devices`: these also share the weights, their EMA and the optimiser's
            state (FSDP).
        progress: Show a progress bar.

    Example:
        ```python
        data = gx.Batches(jnp.arange(100.0), batch_size=16)
        objective = lambda mean, batch, key: jnp.mean((batch - mean) ** 2)
        result = gx.Trainer().train(
            jnp.zeros(()), objective, data, optax.sgd(0.01), steps=500, key=jax.random.key(0)
        )
        ```
    """

    checkpoint_dir: PathLike | None = None
    checkpoint_every: int | None = None
    keep: int = 3
    restart: bool = False
    resume_anyway: bool = False
    devices: Sequence[Any] | None = None
    mesh: jax.sharding.Mesh | None = None
    progress: bool = True

    def __post_init__(self) -> None:
        check_count(self.keep, "keep")
        if self.restart and self.resume_anyway:
            raise ValueError(
                "Pass `restart` to start afresh or `resume_anyway` to go on, not both."
            )
        if self.checkpoint_every is not None:
            check_count(self.checkpoint_every, "checkpoint_every")
            if self.checkpoint_dir is None:
                raise ValueError("`checkpoint_every` needs a `checkpoint_dir` to write to.")

    def train(
        self,
        model: PyTree,
        objective: Objective,
        data: Batches | Iterable[PyTree] | None,
        optimizer: optax.GradientTransformation,
        *,
        steps: int,
        key: PRNGKeyArray,
        average: float | None = None,
        accumulate: int = 1,
        frozen: Callable[[Any], Any] | None = None,
        validation: Validation | None = None,
        callbacks: Sequence[Callback] = (),
        settings: dict[str, Any] | None = None,
    ) -> Result:
        """Train until `steps` steps have been taken in all.

        Args:
            model: Any pytree. Its floating-point arrays are trained.
            objective: `objective(model, batch, key) -> (loss, {"name": scalar})`.
            data: `Batches`, an iterator of batches, an iterable to go through repeatedly, or
                None for an objective that needs no data.
            optimizer: An optax optimiser.
            steps: The total, counting those of a resumed run.
            key: Fixes the batches and the objective's keys.
            average: The decay of an EMA of the weights, such as 0.999.
            accumulate: The number of parts in which each batch is worked, to save memory.
            frozen: Picks parts of the model to leave alone, as in `lambda model: model.encoder`.
            validation: Keeps the best model, and can stop early.
            callbacks: Run at exact steps.
            settings: JSON values of your own that a checkpoint must agree with.

        Raises:
            Interrupted: On Ctrl-C, after a checkpoint. SIGTERM raises `SystemExit` instead.
            NonFiniteError: If the loss or gradient stays NaN or infinite.
            MemoryError: If the device runs out of memory. Earlier checkpoints are whole.
            CheckpointMismatchError: If `checkpoint_dir` holds another run.
        """
        check_count(steps, "steps")
        learner = Learner(objective, optimizer, average, accumulate, frozen)
        devices = Devices(self.devices, self.mesh)
        periods = [callback.every for callback in callbacks]
        periods += filter(None, [self.checkpoint_every, validation and validation.every])
        with devices.as_default(), _memory_advice(), contextlib.ExitStack() as stack:
            folder = None
            if self.checkpoint_dir is not None:
                folder = RunFolder(self.checkpoint_dir, keep=self.keep, writes=devices.is_first)
                stack.enter_context(folder)
            run = Run(model, learner, feed_for(data), devices, validation, as_key(key), periods)
            if folder is not None:
                run.identify(model, settings or {})
                self._resume(run, folder, steps)
            _check_hosts_agree(run)
            signals = stack.enter_context(deferred_signals())
            try:
                stopped_by = self._loop(run, folder, int(steps), callbacks, periods, signals)
            finally:
                if folder is not None:
                    run.save(folder)
                    folder.wait()
        if stopped_by or signals:
            self._stop(run, stopped_by or signals[0])
        if skipped := int(run.state.skipped):
            warnings.warn(
                f"{skipped} of {run.step} steps were skipped because their loss or gradient was "
                "not finite. Check the data and the learning rate.",
                RuntimeWarning,
                stacklevel=2,
            )
        return run.result()

    def _resume(self, run: Run, folder: RunFolder, steps: int) -> None:
        if self.restart:
            return folder.set_aside()
        if (checkpoint := folder.newest()) is None:
            return None
        if (taken := checkpoint.header["step"]) > steps:
            raise CheckpointMismatchError(
                f"The run in {folder.path} has taken {taken} steps, more than {steps}. Pass at "
                f"least steps={taken}, or restart=True to set it aside."
            )
        difference = run.difference_from(checkpoint)
        if difference is not None and not self.resume_anyway:
            raise CheckpointMismatchError(
                f"{folder.path} holds a different run: {difference}. Undo the change, pass "
                "resume_anyway=True to go on from its weights, pass restart=True to set it aside, "
                "or choose another checkpoint_dir."
            )
        run.restore(checkpoint)
        if difference is not None and run.step < steps:
            run.forget_validation()

    def _loop(
        self,
        run: Run,
        folder: RunFolder | None,
        steps: int,
        callbacks: Sequence[Callback],
        periods: Sequence[int],
        signals: list[int],
    ) -> int:
        """Train to the end or to a signal, whose number is returned."""
        if run.step:
            run.validate(steps)
        if run.step == steps or run.is_out_of_patience():
            return 0
        hidden = not (self.progress and run.devices.is_first)
        length = block = run.scan.block
        with (
            tqdm(total=steps, initial=run.step, disable=hidden, mininterval=0.5) as bar,
            contextlib.closing(_windows(run, steps)) as windows,  # pyright: ignore[reportArgumentType]
        ):
            for window in windows:
                wanted = 0 if window is None else min(length, window.stop - run.step)
                due = folder is not None and not self.checkpoint_every and folder.is_due()
                votes = run.devices.gather(
                    wanted, due, max(signals, default=signal.SIGTERM * is_preempted())
                )
                if stopped_by := int(votes[:, 2].max()):
                    return stopped_by
                if folder is not None and votes[0, 1]:
                    run.save(folder)
                count = min([int(votes[:, 0].min())] + [n - run.step % n for n in periods])
                if window is None or not count:
                    continue
                if run.step == 0:
                    run.begin(window, steps)
                started = time.monotonic()
                run.advance(window, count)
                rate = count / max(time.monotonic() - started, 1e-6)
                length = block * max(1, int(min(rate * _SCAN_SECONDS, LONGEST_SCAN) / block))
                _check_finite(run, steps)
                run.validate(steps)
                for callback in callbacks:
                    if run.step % callback.every == 0:
                        callback.function(run.snapshot())
                if folder and self.checkpoint_every and run.step % self.checkpoint_every == 0:
                    run.save(folder)
                bar.set_postfix(run.metrics, refresh=False)
                bar.update(count)
                if run.step == steps or run.is_out_of_patience():
                    bar.total = run.step
                    return 0
        warnings.warn(
            f"The data ended after {run.step} of {steps} steps, so training stopped there. "
            "Pass a longer iterator, or a list or loader, which is repeated.",
            RuntimeWarning,
            stacklevel=3,
        )
        run.validate(run.step)
        return 0

    def _stop(self, run: Run, number: int) -> None:
        message = f"Training stopped at step {run.step}."
        if self.checkpoint_dir is not None:
            message += f" Run the same call again to resume from {self.checkpoint_dir}."
        if number == signal.SIGINT:
            message += " In a notebook, the model so far is `sys.last_value.result.model`."
            raise Interrupted(message, run.result())
        print(message, file=sys.stderr)
        raise SystemExit(128 + number)


def _windows(run: Run, steps: int) -> Iterator[Window | None]:
    """The window that holds the run's next step, or None while that is being prepared."""
    # On the prefetching thread, an upload overlaps with the steps before it.
    windows = map(run.on_devices, run.feed.windows(run.seed, run.step, steps, run.position))
    for window in prefetch(windows) if run.feed.stacked else windows:
        if window is None:
            yield None
            continue
        while run.step < window.stop:
            yield window


@contextlib.contextmanager
def _memory_advice() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not re.search("RESOURCE_EXHAUSTED|Out of memory", str(error)):
            raise
        raise MemoryError(
            "The device ran out of memory. Use a smaller `batch_size`, work each batch in parts "
            "with `accumulate`, or share the state between devices with `mesh`. Any checkpoints "
            "are whole, and a run resumes with another `accumulate`."
        ) from error


def _check_finite(run: Run, steps: int) -> None:
    streak = int(run.state.streak)
    if streak >= min(STREAK_LIMIT, steps):
        run.forget_streak()
        raise NonFiniteError(
            f"The loss or gradient was not finite at step {run.step + 1} and the {streak - 1} "
            f"after it. The weights are those of step {run.step}. Look for NaN in the data, "
            "or lower the learning rate.",
            run.result(),
        )


def _check_hosts_agree(run: Run) -> None:
    if run.devices.hosts == 1:
        return
    digest = checksum(f"{run.feed.identity()} {run.seed}", arrays_of(run.feed.opening))
    steps, digests = run.devices.gather(run.step, int(digest[:12], 16)).T
    if len(set(steps)) > 1:
        raise ValueError("The hosts found different checkpoints. Give them one shared folder.")
    if len(set(digests)) > 1:
        raise ValueError(
            "The hosts have different data or keys. Give each the same key and the same whole "
            "batches; each then keeps its own share."
        )
