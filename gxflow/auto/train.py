"""Data in, trained model out."""

import dataclasses
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import optax
from jaxtyping import PRNGKeyArray

from .._core.checks import as_key, check_count
from ..distributions import ProbabilityDistribution
from ..metrics.kernels import check_groups
from ..objectives.custom import as_method
from ..objectives.flow_matching import FlowMatching
from ..objectives.method import Method
from ..spaces.scaling import Bounds
from ..storage.files import PathLike
from ..training.batches import Batches
from ..training.callbacks import Callback
from ..training.learner import Objective
from ..training.results import Interrupted, NonFiniteError
from ..training.trainer import Trainer
from .arrays import array_problem, continued_problem
from .head_start import with_head_start
from .holdout import hold_out
from .muon import Muon
from .plan import Plan, choose_plan, default_net

_FINE_TUNING_RATE = 0.2


def train(
    x: Any,
    cond: Any = None,
    *,
    key: PRNGKeyArray,
    method: Method | Objective | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    net: Callable | None = None,
    embedding: Callable | None = None,
    model: Any = None,
    optimizer: optax.GradientTransformation | None = None,
    bounds: Bounds | Mapping[Any, Bounds] | None = None,
    source: ProbabilityDistribution | Any = None,
    label_dropout: float | None = None,
    given: Sequence = (),
    drop: Sequence = (),
    accumulate: int = 1,
    frozen: Callable[[Any], Any] | None = None,
    callbacks: Sequence[Callback] = (),
    devices: Sequence[Any] | None = None,
    checkpoint_dir: PathLike | None = None,
    restart: bool = False,
    progress: bool = True,
) -> Any:
    """Learn the distribution of `x`, with defaults chosen from its size and the hardware.

    Some rows are held out, and the model that scores best on them is returned.

    Args:
        x: An array of shape `(n, *shape)` in your own units, or a pandas frame.
        cond: `(n,)` integer labels from 0 to K - 1, or `(n, ...)` floats.
        key: Fixes the initial weights, the split and the batches.
        method: `FlowMatching()`, the default; `IMM()` or `MeanFlow()` for few-step sampling;
            `MaximumLikelihood()`; or your own `objective(model, batch, key)`, which sees the model
            and `batch["x"]` in the field's units.
        steps: The most steps to take.
        batch_size: The rows in a batch, over all devices.
        net: Your own `net(t, x, cond)`, or `net(t, x, cond, t_to)` for a flow map.
        embedding: A net that reads each standardised real condition, trained with the rest.
        model: A trained model of arrays to train further, in place of a new one.
        optimizer: An optax optimiser.
        bounds: `(low, high)`, each a number, one for each column, or None for an open side.
            For a frame, a dict of such pairs by column name.
        source: A distribution or a second data set, in your units, to flow from.
        label_dropout: The share of labels dropped so that guidance works. By default 0.1,
            or 0 with an objective of your own.
        given: A frame's columns to condition on and not model.
        drop: A frame's columns to leave out.
        accumulate: The number of parts in which each batch is worked, to save memory.
        frozen: Picks parts of the model to leave alone, as in `lambda flow: flow.field.net.first`.
        callbacks: Run at exact steps, with the model and the history so far.
        devices: The devices that share each batch. By default, all of them.
        checkpoint_dir: A folder for checkpoints. The same call then resumes from it.
        restart: Start afresh, moving a saved run into a subfolder.
        progress: Show a progress bar, and a frame's report.

    Returns:
        A `ContinuousNormalizingFlow`; a `FlowMap` for `IMM` and `MeanFlow`; a `Table` for a frame.

    Example:
        ```python
        x = gx.datasets.moons(jax.random.key(0), 2000)
        flow = gx.train(x, key=jax.random.key(1), steps=200)
        samples, log_p = flow.sample_and_log_prob(jax.random.key(2), 100)
        ```
    """
    net_key, split_key, train_key = jax.random.split(as_key(key), 3)
    method = FlowMatching() if method is None else as_method(method)
    if hasattr(x, "columns") and hasattr(x, "iloc"):
        from .frames import frame_problem

        _refuse("a data frame", cond=cond, embedding=embedding, model=model)
        _refuse("a data frame", source=source, label_dropout=label_dropout)
        problem = frame_problem(x, method, given=given, drop=drop, bounds=bounds)
        if progress:
            print(problem.finish(None).report, file=sys.stderr)
        if not math.prod(problem.parts.shape):
            return problem.finish(None)
    else:
        _refuse("arrays", given=list(given) or None, drop=list(drop) or None)
        design: dict = {"bounds": bounds, "embedding": embedding, "label_dropout": label_dropout}
        if model is None:
            problem = array_problem(x, cond, source, method, **design)
        else:
            _refuse("a trained `model`", net=net, **design)
            problem = continued_problem(x, cond, source, method, model)

    saved = {}
    plan = (
        Plan(**saved["plan"])
        if "plan" in saved
        else choose_plan(problem, method, jax.default_backend())
    )
    steps = plan.steps if steps is None else steps
    batch_size = plan.batch_size if batch_size is None else batch_size
    check_count(steps, "steps")
    check_count(batch_size, "batch_size")
    check_groups(batch_size, method.group_size)
    rate = 1.0 if model is None else _FINE_TUNING_RATE
    if model is None:
        net = default_net(plan, problem, method.times, net_key) if net is None else net
        model = with_head_start(method.build(problem.parts._replace(net=net)), problem, net_key)
    else:
        model = method.adopt(model)

    data, validation = hold_out(problem.data, model, method, steps, split_key)
    trainer = Trainer(
        checkpoint_dir=checkpoint_dir, restart=restart, devices=devices, progress=progress
    )
    try:
        result = trainer.train(
            model,
            method,
            Batches(data, batch_size),
            Muon(rate * plan.muon_rate, rate * plan.adam_rate, steps)
            if optimizer is None
            else optimizer,
            steps=steps,
            key=train_key,
            average=max(1 - 25 / steps, 0.5),
            accumulate=accumulate,
            frozen=frozen,
            validation=validation,
            callbacks=callbacks,
            settings={
                "steps": int(steps),
                "method": type(method).__name__,
                "plan": dataclasses.asdict(plan),
            },
        )
    except (Interrupted, NonFiniteError) as stop:
        stop.result = dataclasses.replace(stop.result, model=problem.finish(stop.result.model))
        raise
    return problem.finish(result.model)


def _refuse(context: str, **arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None:
            hint = (
                " Put conditions in the frame and name them in `given`." if name == "cond" else ""
            )
            raise ValueError(f"`{name}` does not apply to {context}, so leave it out.{hint}")
