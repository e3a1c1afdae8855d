"""Data in, trained model out."""

import dataclasses
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import optax
from jaxtyping import ArrayLike, PRNGKeyArray

from .._core.checks import as_key, check_count, refuse
from .._core.frames import is_frame
from ..distributions import ProbabilityDistribution
from ..metrics.kernels import check_groups
from ..models.flow_map import FlowMap
from ..objectives.custom import as_method
from ..objectives.flips import Flipped
from ..objectives.flow_matching import FlowMatching
from ..objectives.method import Method
from ..spaces.inference import SpaceLike
from ..spaces.scaling import Bounds
from ..storage.files import PathLike
from ..training.callbacks import Callback
from ..training.devices import Devices
from ..training.learner import Objective
from ..training.results import Interrupted, NonFiniteError
from ..training.trainer import Trainer
from . import holdout, posteriors
from .budget import affordable_steps
from .detail import with_detail, without_detail
from .draws import draws_of
from .folds import with_density_steps
from .new_models import new_model, plan_for
from .request import Request, for_variables
from .resuming import SavedRun, split_of_version_1
from .validation import validation_for

_FINE_TUNING_RATE = 0.2


def train(
    x: Any,
    cond: Any = None,
    *,
    key: PRNGKeyArray,
    space: SpaceLike = None,
    cond_space: SpaceLike = None,
    weights: ArrayLike | str | None = None,
    method: Method | Objective | None = None,
    steps: int | None = None,
    seconds: float | None = None,
    batch_size: int | None = None,
    width: int | None = None,
    net: Callable | None = None,
    embedding: Callable | None = None,
    model: Any = None,
    optimizer: optax.GradientTransformation | None = None,
    bounds: Bounds | Mapping[Any, Bounds] | None = None,
    source: ProbabilityDistribution | Any = None,
    label_dropout: float | None = None,
    flip: bool = False,
    given: Sequence = (),
    drop: Sequence = (),
    drop_failed: bool = False,
    accumulate: int = 1,
    frozen: Callable[[Any], Any] | None = None,
    callbacks: Sequence[Callback] = (),
    devices: Sequence[Any] | None = None,
    mesh: jax.sharding.Mesh | None = None,
    checkpoint_dir: PathLike | None = None,
    restart: bool = False,
    resume_anyway: bool = False,
    progress: bool = True,
) -> Any:
    """Learn the distribution of `x`, with defaults chosen from its size and the hardware.

    Some rows are held out, and the model that scores best on them is returned.

    Args:
        x: An array of shape `(n, *shape)` in your own units, a dict of them, or a data frame.
            Or a JAX simulator, `simulate(key) -> (x, cond)`, which gives fresh draws at every step.
            Or a stream, such as a generator or a data loader, of batches `x` or `(x, cond)`.
        cond: `(n,)` integer labels from 0 to K - 1, `(n, ...)` floats, or a dict of arrays.
            Sets and series may be a list of arrays that differ in length.
        key: Fixes the initial weights, the split and the batches.
        space: What a sample is, such as `Sphere()`, or for a dict a dict of spaces. By default it
            is guessed: real numbers, an image or a series.
        cond_space: The same for `cond`.
        weights: One for each row, or the name of a frame's column that holds them.
        method: `FlowMatching()`, the default; `IMM()` or `MeanFlow()` for few-step sampling;
            `Joint()` for every conditional; `MaximumLikelihood()`;
            or your own `objective(model, batch, key)`, which sees the model
            and `batch["x"]` in the field's units.
        steps: The most steps to take. More than a saved run took extends it.
        seconds: A time budget, from which a short trial sets the steps. Runs then differ in length.
        batch_size: The rows in a batch, over all devices.
        width: The width of the default net.
        net: Your own `net(t, x, cond)`, or `net(t, x, cond, t_to)` for a flow map.
        embedding: Your own summary net for a standardised real condition, trained with the rest.
        model: A trained model to train further, in place of a new one.
        optimizer: An optax optimiser.
        bounds: `(low, high)`, each a number, one for each column, or None for an open side.
            For a frame, a dict of such pairs by column name.
        source: A distribution or a second data set, in your units, to flow from.
        label_dropout: The share of conditions dropped so that guidance works. By default 0.1 for
            labels and for any condition of images; otherwise, or with your own objective, 0.
        flip: Mirror half of the images in each batch from left to right.
        given: A frame's columns to condition on and not model.
        drop: A frame's columns to leave out.
        drop_failed: Leave out, and count, the rows that hold NaN or infinity other than padding.
        accumulate: The number of parts in which each batch is worked, to save memory.
        frozen: Picks parts of the model to leave alone, as in `lambda flow: flow.field.net.first`.
        callbacks: Run at exact steps, with the model and the history so far.
        devices: The devices that share each batch. By default, all of them.
        mesh: In place of `devices`: these also share the weights and the optimiser's state.
        checkpoint_dir: A folder for checkpoints. The same call then resumes from it.
        restart: Start afresh, moving a saved run into a subfolder.
        resume_anyway: Go on from a saved run even if this call differs from it.
        progress: Show a progress bar, and a frame's report.

    Returns:
        A `ContinuousNormalizingFlow`; a `FlowMap` for `IMM` and `MeanFlow`; a `JointFlow` for
        `Joint` and for categories; a `Table` for a frame, or with `cond` a `FrameModel`.

    Example:
        ```python
        x = gx.datasets.moons(jax.random.key(0), 2000)
        flow = gx.train(x, key=jax.random.key(1), steps=200)
        samples, log_p = flow.sample_and_log_prob(jax.random.key(2), 100)
        ```
    """
    started = time.monotonic()
    _check_sizes(seconds, steps=steps, batch_size=batch_size, width=width, accumulate=accumulate)
    if model is not None:
        refuse("a trained `model`", net=net, width=width)
    trainer = Trainer(
        checkpoint_dir=checkpoint_dir,
        restart=restart,
        resume_anyway=resume_anyway,
        devices=devices,
        mesh=mesh,
        progress=progress,
    )
    with Devices(devices, mesh).as_default():
        net_key, holdout_key, train_key = jax.random.split(as_key(key), 3)
        draws = draws_of(x, cond, space, jax.random.fold_in(holdout_key, 2))
        draws.check(weights=weights, source=source, batch_size=batch_size, drop_failed=drop_failed)
        request = Request(
            x=draws.x,
            cond=draws.cond,
            method=FlowMatching() if method is None else as_method(method),
            model=model,
            space=space,
            cond_space=cond_space,
            bounds=bounds,
            weights=weights,
            source=source,
            embedding=embedding,
            label_dropout=label_dropout,
            given=given,
            drop=drop,
        ).settled()
        request = request.without_failed() if drop_failed else request
        resumes = checkpoint_dir is not None and not restart
        saved = SavedRun.read(checkpoint_dir or "", request.method) if resumes else None
        # The user's own net, and a run of format version 1, read a condition as it is.
        is_plain = net is not None or (saved is not None and saved.plan.version == 1)
        summarises = not is_plain or cond_space is not None
        problem, model = request.problem(jax.random.fold_in(net_key, 1), summarises=summarises)
        problem = dataclasses.replace(problem, all_rows=draws.rows)
        method, is_new = for_variables(request.method, problem), model is None
        if is_frame(request.x):
            refuse("a table", net=net)
            if progress:
                print(problem.finish(None).report, file=sys.stderr)

        is_posterior = is_new and not is_plain and posteriors.suits(problem, method)
        plan = (
            saved.plan
            if saved
            else plan_for(problem, method, is_posterior).with_sizes(steps, width)
        )
        batch_size = draws.batch_size or batch_size or plan.batch_size
        check_groups(batch_size, method.group_size)
        if is_posterior:
            problem = posteriors.with_density_net(problem, plan, jax.random.fold_in(net_key, 2))
        if is_new:
            model = new_model(problem, method, plan, saved, net, net_key)
        else:
            model = method.adopt(without_detail(model))

        def optimizer_for(steps: int) -> Any:
            return optimizer or plan.optimizer(steps, 1.0 if is_new else _FINE_TUNING_RATE)

        split_key, noise_key = jax.random.split(holdout_key)
        split = split_of_version_1 if plan.version == 1 else holdout.split
        kept, held = (
            split(problem.data, model, split_key) if draws.validates else (problem.data, None)
        )
        objective = Flipped(method) if flip else method
        learning: dict = {"accumulate": accumulate, "frozen": frozen or method.frozen(model)}
        if seconds is not None and saved is None:
            trial = model, *draws.trial_feed(objective, kept, batch_size), optimizer_for(plan.steps)
            plan = plan.with_sizes(affordable_steps(trainer, *trial, started + seconds, **learning))
        steps = steps or plan.steps
        if held is not None:
            # It follows the planned steps, as the EMA does, so that extending a run keeps both.
            sizes = plan.steps, max(batch_size // accumulate, 1)
            learning["validation"] = validation_for(kept, held, model, method, *sizes, noise_key)
        try:
            model = trainer.train(
                model,
                *draws.feed(objective, kept, batch_size),
                optimizer_for(steps),
                steps=steps,
                key=train_key,
                average=max(1 - 25 / plan.steps, 0.5),
                callbacks=callbacks,
                settings={"method": type(method).__name__, "plan": dataclasses.asdict(plan)},
                **learning,
            ).model
        except (Interrupted, NonFiniteError) as stop:
            stop.result = dataclasses.replace(stop.result, model=problem.finish(stop.result.model))
            raise
        if isinstance(model, FlowMap):
            model = with_density_steps(model, kept, noise_key)
        elif is_new and held is not None:
            model = with_detail(model, kept, held, noise_key)
        return problem.finish(model)


def _check_sizes(seconds: float | None, **counts: int | None) -> None:
    for name, count in counts.items():
        check_count(1 if count is None else count, name)
    if seconds is not None and (counts["steps"] is not None or not seconds > 0):
        raise ValueError("Pass a positive number of `seconds`, or `steps`, and not both.")
