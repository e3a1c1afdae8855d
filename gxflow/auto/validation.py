"""Scoring a model on held-out rows."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from ..distributions import ProbabilityDistribution
from ..models.flow_map import FlowMap
from ..models.joint import JointFlow
from ..objectives.method import Method
from ..solvers.divergence import ExactDivergence, Hutchinson
from ..training.callbacks import Validation
from .dataset import Arrays, Dataset

#: A loss for each held row.
RowLosses = Callable[[Any], Float[np.ndarray, " n"]]

_LARGEST_FOR_LIKELIHOOD, _LARGEST_FOR_NEIGHBOURS = 256, 32
_EXACT_BUDGET = 5000  # rows times dimensions
_FAILED_ROW_NATS = 10
_LOSS_ROWS = 4096
_SAMPLED_ROWS, _SAMPLES, _NEIGHBOURS = 256, 2**15, 3


def validation_for(
    kept: Dataset,
    held: Dataset,
    start: Any,
    method: Method,
    steps: int,
    batch_size: int,
    key: PRNGKeyArray,
) -> Validation:
    """Scores for a run from the model `start`, which never work on more rows than it does."""
    size, rows = math.prod(start.shape), (len(kept) + len(held)) * kept.ess / len(kept)
    # The more often each row is seen, the sooner overfitting can begin.
    checks = 5 if rows > 12 * steps else 16 if rows > 5000 else 40
    every, patience = math.ceil(steps / checks), 8
    has_density = type(start.source).log_prob_one is not ProbabilityDistribution.log_prob_one
    if isinstance(start, FlowMap):
        held = held.at_most(_SAMPLED_ROWS)
        if size > _LARGEST_FOR_NEIGHBOURS:
            return Validation(_Copying(kept, held, key), every, 2, ties_to_latest=True)
        losses, patience = _neighbour_distances(held, key), checks // 2
    elif has_density and size <= _LARGEST_FOR_LIKELIHOOD and not method.needs_pairs:
        numbers = len(start.field.variables.continuous) if isinstance(start, JointFlow) else size
        losses = likelihoods(held, numbers, key)
        if start.density_net is not None:  # it gains most as its rate falls
            every = math.ceil(steps / (10 if rows > 5000 else 25))
            patience = 7 if rows > 5000 else 12
        if isinstance(start, JointFlow) and start.is_joint:
            losses, patience = _with_conditionals(losses, held, numbers, start, key), checks // 2
    else:
        return Validation(_loss(held, method, batch_size, key), every, patience)
    return Validation(_AgainstStart(losses, held, start), every, patience)


@dataclasses.dataclass
class _AgainstStart:
    """The mean loss. A model that beats the start by no more than chance scores as the start does.

    On a few held rows, the best of many checks would otherwise be the luckiest.
    """

    losses: RowLosses
    held: Dataset
    start: Any

    @functools.cached_property
    def at_start(self) -> np.ndarray:
        return self.losses(self.start)

    def __call__(self, model: Any) -> float:
        shares, losses = self.held.shares, self.losses(model)
        # A young net can lose a few rows on an unbounded manifold, and must not be given up for it.
        losses = np.where(np.isnan(losses), self.at_start + _FAILED_ROW_NATS, losses)
        is_better = shares @ losses < shares @ self.at_start < np.inf
        is_chance = is_better and not is_significant(self.at_start - losses, self.held)
        return float(shares @ (self.at_start if is_chance else losses))


def is_significant(gains: Float[np.ndarray, " n"], rows: Dataset) -> bool:
    """Whether the rows' mean gain is above its standard error, and more so if they are few."""
    if not np.isfinite(gains).all() or rows.ess < 2:
        return False
    mean = rows.shares @ gains
    error = np.sqrt(rows.shares @ (gains - mean) ** 2 / (rows.ess - 1))
    return bool(mean > (1 + 16 / rows.ess) * error)


def likelihoods(
    held: Dataset, size: int, key: PRNGKeyArray, observed: np.ndarray | None = None
) -> RowLosses:
    x = held.arrays["x"]
    x = x if observed is None else np.where(np.isnan(observed), x, np.nan)
    divergence = ExactDivergence() if len(held) * size <= _EXACT_BUDGET else Hutchinson(probes=2)

    def losses(flow: Any) -> np.ndarray:
        flow = flow.with_solver(rtol=1e-3, atol=1e-3, divergence=divergence)
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            log_p = flow.log_prob(x, cond=held.arrays.get("cond"), key=key, observed=observed)
        return -np.asarray(log_p, float)

    return losses


def _with_conditionals(
    whole: RowLosses, held: Dataset, size: int, start: JointFlow, key: PRNGKeyArray
) -> RowLosses:
    """Adds half of each row given the other half, which a net learns later than whole rows."""
    x, units = held.arrays["x"], np.array(start.field.variables.units)
    is_observed = np.random.default_rng(0).random((len(x), units.max() + 1))[:, units] < 0.5
    half = likelihoods(held, size, key, np.where(is_observed.reshape(x.shape), x, np.nan))
    return lambda flow: whole(flow) + half(flow)


def _loss(held: Dataset, method: Method, batch_size: int, key: PRNGKeyArray) -> Callable:
    # Each row many times over, with the same noise at every check, so that scores compare.
    batches = math.ceil(_LOSS_ROWS / batch_size)
    rows = np.random.default_rng(0).permutation(held.drawn(batches * batch_size))  # pyright: ignore[reportArgumentType, reportCallIssue]
    arrays = jax.device_put(held.arrays)
    return lambda flow: _mean_loss(flow, method, arrays, rows.reshape(batches, -1), key)


@eqx.filter_jit
def _mean_loss(flow: Any, method: Method, held: Arrays, rows: Array, key: PRNGKeyArray) -> Array:
    def loss(part: tuple) -> Array:
        return method(flow, jax.tree.map(lambda a: a[part[0]], held), part[1])[0]

    return jnp.mean(jax.lax.map(loss, (rows, jax.random.split(key, len(rows)))))


def _neighbour_distances(held: Dataset, key: PRNGKeyArray) -> RowLosses:
    """Each row's distance to its nearest samples, as an estimate of `-log p` less a constant."""
    cond = held.arrays.get("cond")
    count = (2048, 1) if cond is None else (min(_SAMPLES // len(held), 2048), len(held))

    def losses(model: FlowMap) -> np.ndarray:
        samples = _sampled(model, key, count, cond)
        return np.asarray(_log_distances(model, samples, held.arrays["x"], key), float)

    return losses


@eqx.filter_jit
def _log_distances(model: FlowMap, samples: Array, held: Any, key: PRNGKeyArray) -> Array:
    ours, theirs = (_features(model, x, key) for x in (samples, held))
    nearest = -jax.lax.top_k(-jnp.sum((ours - theirs) ** 2, -1).T, _NEIGHBOURS)[0]
    return math.prod(model.shape) / 2 * jnp.log(nearest + 1e-12).mean(1)


class _Copying:
    """The share of samples, beyond that of held rows, that lie on top of one training row.

    With many dimensions, nearness to the held rows would favour blurred samples.
    """

    def __init__(self, kept: Dataset, held: Dataset, key: PRNGKeyArray) -> None:
        self.kept, self.held, self.key = jax.device_put(kept.arrays["x"]), held.arrays, key

    def __call__(self, model: FlowMap) -> float:
        cond = self.held.get("cond")
        count = (math.ceil(_SAMPLED_ROWS / len(self.held["x"])), len(self.held["x"]))
        samples = _sampled(model, self.key, count, cond).reshape(-1, *model.shape)
        ours, theirs = (
            float(_copied(model, x, self.kept, self.key)) for x in (samples, self.held["x"])
        )
        return max(ours - theirs - 0.05, 0.0)


@eqx.filter_jit
def _copied(model: FlowMap, x: Any, kept: Array, key: PRNGKeyArray) -> Array:
    """The share of rows whose nearest training row is far nearer than the next."""
    a, b = _features(model, x, key), _features(model, kept, key)
    nearest = -jax.lax.top_k(
        2 * a @ b.T - jnp.sum(a**2, 1)[:, None] - jnp.sum(b**2, 1), min(len(b), 2)
    )[0]
    return jnp.mean(2 * nearest[:, 0] < nearest[:, -1])


def _sampled(model: FlowMap, key: PRNGKeyArray, count: tuple[int, int], cond: Any) -> Array:
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        samples = model.sample(key, count, cond=cond)
    return model.space.pack(samples, "x") if isinstance(samples, dict) else samples


def _features(model: FlowMap, x: Array, key: PRNGKeyArray) -> Array:
    z = model.manifold.embed(model.transform.forward(x.astype(float), key))
    return z.reshape(*x.shape[: x.ndim - len(model.shape)], -1)
