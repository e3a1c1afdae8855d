"""Data in, trained model out."""

import dataclasses
import functools
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import optax
from jaxtyping import ArrayLike, PRNGKeyArray

from .._core.checks import as_key, check_count, is_frame
from ..distributions import ProbabilityDistribution
from ..metrics.kernels import check_groups
from ..models.base import GenerativeModel
from ..models.flow_map import FlowMap
from ..models.joint import JointFlow
from ..nn.joint import JointNet
from ..objectives.custom import as_method
from ..objectives.flips import Flipped
from ..objectives.flow_matching import FlowMatching
from ..objectives.joint import DiscreteFlowMatching, Joint
from ..objectives.method import Method
from ..spaces.inference import SpaceLike
from ..spaces.scaling import Bounds
from ..storage.files import PathLike
from ..training.callbacks import Callback
from ..training.devices import Devices
from ..training.learner import Objective
from ..training.results import Interrupted, NonFiniteError
from ..training.trainer import Trainer
from . import holdout, joint, posteriors, simulations
from .arrays import array_problem, continued_problem
from .budget import affordable_steps
from .detail import with_detail, without_detail
from .draws import Draws, draws_of
from .folds import with_density_steps
from .head_start import fit_base
from .muon import Muon
from .nets import default_net
from .plan import Plan, choose_plan
from .problem import Problem
from .resuming import SavedRun, split_of_version_1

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
    if seconds is not None and (steps is not None or not seconds > 0):
        raise ValueError("Pass a positive number of `seconds`, or `steps`, and not both.")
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
        method = FlowMatching() if method is None else as_method(method)
        draws = draws_of(x, cond, jax.random.fold_in(holdout_key, 2))
        x, cond = draws.x, draws.cond
        if type(draws) is not Draws:
            _refuse("a simulator or a stream", weights=weights, source=source)
        if draws.batch_size is not None:
            _refuse("a stream", batch_size=batch_size, drop_failed=drop_failed or None)
        finish = None
        if is_frame(x):
            from . import frames

            if cond is None:
                method = frames.table_method(method)
            else:
                x, space, weights, finish = frames.as_parameters(
                    x, model, weights, space=space, bounds=bounds, drop=drop
                )
                model, bounds, drop = model and model.model, None, ()
        method = _for_model(method, model)
        if drop_failed:
            if is_frame(x) or hasattr(source, "__len__"):
                raise ValueError("`drop_failed` does not apply to a table or to source rows.")
            known = getattr(model, "cond_space", cond_space)
            x, cond, weights = simulations.without_failed(x, cond, weights, known)
        saved = None if checkpoint_dir is None or restart else SavedRun.read(checkpoint_dir, method)
        # The user's own net, and a run of format version 1, read a condition as it is.
        is_plain = net is not None or (saved is not None and saved.plan.version == 1)

        design: dict = {"embedding": embedding, "label_dropout": label_dropout}
        design |= {"space": space, "cond_space": cond_space}
        if model is not None:
            _refuse("a trained `model`", net=net, width=width, bounds=bounds, **design)
        if model is not None or not is_frame(x):
            _refuse(
                "arrays or a trained `model`", given=list(given) or None, drop=list(drop) or None
            )
        if is_frame(x):
            _refuse("a table", source=source, net=net, **design)
            problem, model = _table_problem(
                x, weights, model, given=given, drop=drop, bounds=bounds
            )
            if progress:
                print(problem.finish(None).report, file=sys.stderr)
        elif model is None:
            design |= {"bounds": bounds, "summarises": not is_plain or cond_space is not None}
            summary_key = jax.random.fold_in(net_key, 1)
            problem = array_problem(x, cond, source, weights, method, summary_key, **design)
        else:
            problem = continued_problem(x, cond, source, weights, method, model)
        problem = dataclasses.replace(problem, finish=finish or problem.finish, all_rows=draws.rows)
        method = _for_categories(method) if len(problem.variables.discrete) else method

        for name, count in {
            "steps": steps,
            "batch_size": batch_size,
            "width": width,
            "accumulate": accumulate,
        }.items():
            check_count(1 if count is None else count, name)
        is_posterior = model is None and not is_plain and posteriors.suits(problem, method)
        if saved is None:
            plan = posteriors.plan_for(problem) if is_posterior else _plan_for(problem, method)
            plan = dataclasses.replace(
                plan, steps=int(steps or plan.steps), width=int(width or plan.width)
            )
        else:
            plan = saved.plan
        batch_size = draws.batch_size or batch_size or plan.batch_size
        check_groups(batch_size, method.group_size)
        rate = 1.0 if model is None else _FINE_TUNING_RATE

        def optimizer_for(steps: int) -> Any:
            rates = rate * plan.muon_rate, rate * plan.adam_rate
            return optimizer or Muon(*rates, steps, plan.version == 1, rate * plan.weight_decay)

        if is_new := model is None:
            if is_posterior:
                problem = posteriors.with_density_net(problem, plan, jax.random.fold_in(net_key, 2))
            model = _new_model(problem, method, plan, saved, net, net_key)
        else:
            model = method.adopt(without_detail(model))

        split_key, noise_key = jax.random.split(holdout_key)
        split = split_of_version_1 if plan.version == 1 else holdout.split
        kept, held = (problem.data, None) if draws.rows else split(problem.data, model, split_key)
        objective, data = draws.feed(Flipped(method) if flip else method, kept, batch_size)
        learning: dict = {"accumulate": accumulate, "frozen": frozen or method.frozen(model)}
        if seconds is not None and saved is None:
            run = trainer, model, objective, data, optimizer_for(plan.steps), started + seconds
            plan = dataclasses.replace(plan, steps=affordable_steps(*run, average=0.9, **learning))
        steps = plan.steps if steps is None else steps
        # The EMA and the validation follow the planned steps, so that extending a run keeps them.
        sizes = plan.steps, max(batch_size // accumulate, 1)
        validation = None
        if held is not None:
            validation = holdout.validation(kept, held, model, method, *sizes, noise_key)
        try:
            result = trainer.train(
                model,
                objective,
                data,
                optimizer_for(steps),
                steps=steps,
                key=train_key,
                average=max(1 - 25 / plan.steps, 0.5),
                **learning,
                validation=validation,
                callbacks=callbacks,
                settings={"method": type(method).__name__, "plan": dataclasses.asdict(plan)},
            )
        except (Interrupted, NonFiniteError) as stop:
            stop.result = dataclasses.replace(stop.result, model=problem.finish(stop.result.model))
            raise
        if isinstance(result.model, FlowMap):
            return problem.finish(with_density_steps(result.model, kept, noise_key))
        if is_new and held is not None:
            return problem.finish(with_detail(result.model, kept, held, noise_key))
        return problem.finish(result.model)


def _table_problem(frame: Any, weights: Any, table: Any, **columns: Any) -> tuple[Problem, Any]:
    from .frames import continued_frame_problem, frame_problem

    if table is None:
        return frame_problem(frame, weights, **columns), None
    return continued_frame_problem(frame, weights, table)


def _plan_for(problem: Problem, method: Method) -> Plan:
    is_joint = isinstance(method, Joint)
    return joint.plan_for(problem, method) if is_joint else choose_plan(problem, method)


def _for_model(method: Method, model: Any) -> Method:
    """A joint model stays joint, unless another method is asked for."""
    is_joint = isinstance(model, JointFlow) and model.is_joint
    return Joint() if is_joint and method == FlowMatching() else method


def _for_categories(method: Method) -> Method:
    if isinstance(method, Joint):
        return method
    if method != FlowMatching():
        raise ValueError(
            f"This {type(method).__name__} cannot learn categories. Leave out `method`, or pass "
            "gx.Joint(); for few steps, pass `steps` to `sample`."
        )
    return DiscreteFlowMatching()


def _new_model(
    problem: Problem,
    method: Method,
    plan: Plan,
    saved: SavedRun | None,
    net: Callable | None,
    key: PRNGKeyArray,
) -> GenerativeModel:
    if isinstance(method, Joint):
        if not isinstance(net, JointNet | None):
            raise TypeError(
                "A joint model needs a `gx.JointNet`. "
                "To choose one of ours, pass gx.Joint(attention=...)."
            )
        net = joint.default_net(problem, method, plan, key) if net is None else net
    fit = joint.fit_start if isinstance(method, Joint) else fit_base
    parts = problem.parts._replace(fit_base=functools.partial(fit, problem))
    parts = parts if saved is None else saved.with_fits(parts)
    if net is None:
        shapes: dict = {"shape": problem.net_shape, "cond_shape": problem.net_cond_shape}
        shapes |= {"classes": parts.classes, "times": method.times}
        net = default_net(parts.space, plan, problem.read_directly, key=key, **shapes)
    return method.build(parts._replace(net=net))


def _refuse(context: str, **arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"`{name}` does not apply to {context}, so leave it out.")
