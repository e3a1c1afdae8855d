"""Distilling a flow's log-density into one pass."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from .._core.checks import as_key, check_count
from ..models.cnf import ContinuousNormalizingFlow
from ..models.distilled import DistilledDensity, jump_back
from ..nn.resnet import TimeDependentResNet
from ..solvers.divergence import ExactDivergence
from ..solvers.lanes import Status
from ..training.batches import Batches
from ..training.trainer import Trainer
from .muon import Muon
from .plan import Plan
from .refit import own_pairs

_HELD_OUT = 2000
#: The blur of each row in turn, in standard deviations, so that the net also sees the tails.
_BLURS = (*[0.0] * 15, 0.05, 0.1, 0.2, 0.4, 1.0)


def distill_density(
    flow: ContinuousNormalizingFlow,
    *,
    key: PRNGKeyArray,
    n: int = 50_000,
    cond: ArrayLike | None = None,
    steps: int = 6000,
    width: int = 64,
    progress: bool = True,
) -> DistilledDensity:
    """Train a net to give `flow.log_prob` in one pass, and measure its error.

    Args:
        flow: A trained flow.
        key: The randomness.
        n: The number of solved points to learn from.
        cond: For a conditional flow, conditions to use in turn, such as the training ones.
        steps: The number of training steps.
        width: The width of the net.
        progress: Show a progress bar.

    Example:
        ```python
        flow = gx.ContinuousNormalizingFlow(lambda t, x, cond: jnp.sin(x), shape=(2,))
        fast = gx.distill_density(flow, key=jax.random.key(0), n=2000, steps=200)
        print(fast.log_prob(jnp.ones(2)), "is off by about", fast.mean_error)
        ```
    """
    if isinstance(flow, ContinuousNormalizingFlow) and not flow.manifold.is_flat:
        raise ValueError(
            "A one-pass density needs a flat space. On a manifold, use `flow.log_prob`."
        )
    check_count(n, "n")
    check_count(steps, "steps")
    sample_key, blur_key, net_key, train_key = jax.random.split(as_key(key), 4)
    _, x, cond = own_pairs(flow, sample_key, _HELD_OUT + n, cond)
    exact = flow.with_solver(divergence=ExactDivergence())
    held, kept = (
        jax.tree.map(lambda a, rows=rows: np.asarray(a)[rows], (x, cond))
        for rows in (slice(_HELD_OUT), slice(_HELD_OUT, None))
    )
    data = _solved(exact, kept[0], kept[1], blur_key)

    def objective(net: TimeDependentResNet, batch: dict, key: PRNGKeyArray) -> Array:
        def loss(row: dict) -> Array:
            start, change = jump_back(flow, net, row["z"], row["cond"])
            error = flow.start_log_prob(start) - flow.start_log_prob(row["start"])
            errors = jnp.append(start - row["start"], change - row["change"] + error)
            # Nearly the absolute error, so that the blurred rows cannot dominate.
            sizes = jnp.sqrt(errors**2 + 1e-5)
            return sizes[:-1].mean() + sizes[-1]

        return jax.vmap(loss)(batch).mean()

    plan = Plan(steps, 512, width, 3, 0.01, 0.01)
    result = Trainer(progress=progress).train(
        _new_net(flow, plan, kept[1], net_key),
        objective,
        Batches(data, plan.batch_size),
        Muon(plan.muon_rate, plan.adam_rate, steps),  # pyright: ignore[reportArgumentType]
        steps=steps,
        key=train_key,
    )
    ours, theirs = (
        np.asarray(model.log_prob(held[0], cond=held[1], key=key))
        for model in (DistilledDensity(flow, result.model), exact)
    )
    errors = np.abs(ours - theirs)
    return DistilledDensity(flow, result.model, float(errors.mean()), float(errors.max()))


def _solved(
    flow: ContinuousNormalizingFlow, x: np.ndarray, cond: Any, key: PRNGKeyArray
) -> dict[str, Any]:
    """Points in the field's units, with their sources and changes of log-density."""
    cell_key, noise_key = jax.random.split(key)
    z = np.asarray(flow.transform.forward(jnp.asarray(x, float), cell_key))
    noise = np.asarray(jax.random.normal(noise_key, z.shape)) * z.std(0)
    z = z + (noise.T * np.resize(_BLURS, len(z))).T.astype(z.dtype)
    solution = flow.solve(z, 1.0, 0.0, cond=cond, density=True)
    data = {"z": z, "cond": cond, "start": solution.x, "change": solution.integrals[:, 0]}
    solved = np.asarray(solution.status) == Status.OK
    return jax.tree.map(lambda a: np.asarray(a)[solved], data)


def _new_net(
    flow: ContinuousNormalizingFlow, plan: Plan, cond: Any, key: PRNGKeyArray
) -> TimeDependentResNet:
    code = eqx.filter_eval_shape(
        lambda cond: flow.vector_field.encode(cond), None if cond is None else cond[0]
    )
    return TimeDependentResNet(
        math.prod(flow.shape) + 1,
        plan.width,
        2 * plan.width,
        plan.blocks,
        cond_shape=None if flow.classes or code.value is None else code.value.shape,
        classes=flow.classes,
        key=key,
    )
