"""Holding rows out, and scoring a model on them."""

import math
import warnings
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from ..distributions import ProbabilityDistribution
from ..models.cnf import ContinuousNormalizingFlow
from ..objectives.method import Method
from ..solvers.divergence import ExactDivergence, Hutchinson
from ..training.callbacks import Validation

Data = dict[str, np.ndarray]

_SHARE, _MOST_ROWS, _FEWEST_ROWS = 0.12, 2048, 4
_MOST_ROWS_TO_MATCH = 200_000
_LARGEST_FOR_LIKELIHOOD = 256
_EXACT_BUDGET = 5000  # rows times dimensions
_LOSS_ROWS = 4096


def hold_out(
    data: Data, model: Any, method: Method, steps: int, key: PRNGKeyArray
) -> tuple[Data, Validation | None]:
    """The rows to train on, and a validation on the rest."""
    rows = len(data["x"])
    size = math.prod(model.shape)
    count = min(round(_SHARE * rows), _MOST_ROWS // (1 + (size > 4)))
    # A flow map's loss says little about its samples, so it keeps its final average.
    if not isinstance(model, ContinuousNormalizingFlow) or count < _FEWEST_ROWS:
        return data, None
    split_key, noise_key = jax.random.split(key)
    kept, held = _split(data, count, split_key)
    has_density = type(model.source).log_prob_one is not ProbabilityDistribution.log_prob_one
    if has_density and size <= _LARGEST_FOR_LIKELIHOOD and not method.needs_pairs:
        score = _likelihood(held, size, noise_key)
    else:
        score = _loss(held, method, noise_key)
    # The more often each row is seen, the sooner overfitting can begin.
    checks = 5 if rows > 12 * steps else 16 if rows > 5000 else 40
    return kept, Validation(score, every=math.ceil(steps / checks), patience=max(checks // 5, 4))


def _split(data: Data, count: int, key: PRNGKeyArray) -> tuple[Data, Data]:
    rows = len(data["x"])
    if isinstance(data["x"], np.memmap):
        held: Any = slice(rows - count, None)  # slices copy nothing
        kept: Any = slice(rows - count)
    else:
        rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
        if rows > _MOST_ROWS_TO_MATCH:
            held = rng.choice(rows, count, replace=False)
        else:
            held = np.argsort(rng.permutation(rows)[_duplicate_groups(data)], kind="stable")[:count]
        kept = np.ones(rows, bool)
        kept[held] = False
    return {k: a[kept] for k, a in data.items()}, {k: np.asarray(a[held]) for k, a in data.items()}


def _duplicate_groups(data: Data) -> np.ndarray:
    """Equal rows share a number. Split across the two sides, they would reward memorising."""
    rows = len(data["x"])
    flat = np.hstack(
        [np.ascontiguousarray(a).reshape(rows, -1).view(np.uint8) for a in data.values()]
    )
    distinct, groups = np.unique(flat.view(f"S{flat.shape[1]}")[:, 0], return_inverse=True)
    return groups if len(distinct) > rows / 2 else np.arange(rows)


def _likelihood(held: Data, size: int, key: PRNGKeyArray) -> Any:
    exact = len(held["x"]) * size <= _EXACT_BUDGET
    divergence = ExactDivergence() if exact else Hutchinson(probes=2)

    def score(flow: ContinuousNormalizingFlow) -> float:
        flow = flow.with_solver(rtol=1e-3, atol=1e-3, divergence=divergence)
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            log_p = np.asarray(flow.log_prob(held["x"], cond=held.get("cond"), key=key))
        return -float(log_p.mean(dtype=float))

    return score


def _loss(held: Data, method: Method, key: PRNGKeyArray) -> Any:
    # Each row many times over, with the same noise at every check, so that scores compare.
    rows = np.arange(_LOSS_ROWS).reshape(16, -1) % len(held["x"])

    @eqx.filter_jit
    def mean_loss(flow: ContinuousNormalizingFlow, held: Data) -> jax.Array:
        def loss(part: tuple) -> jax.Array:
            return method(flow, jax.tree.map(lambda a: a[part[0]], held), part[1])[0]

        return jnp.mean(jax.lax.map(loss, (rows, jax.random.split(key, len(rows)))))

    return lambda flow: mean_loss(flow, held)
