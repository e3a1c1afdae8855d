"""Training a new model on a trained flow's own samples."""

from typing import Any

import jax
import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray

from .._core.calls import checked_condition
from .._core.checks import as_key
from ..couplings import Paired
from ..models.cnf import ContinuousNormalizingFlow
from ..models.flow_map import FlowMap
from ..objectives.distillation import Distillation
from ..objectives.flow_matching import FlowMatching
from ..paths import ConditionalOptimalTransport
from .train import train


def reflow(
    flow: ContinuousNormalizingFlow,
    *,
    key: PRNGKeyArray,
    n: int = 50_000,
    cond: ArrayLike | None = None,
    **options: Any,
) -> ContinuousNormalizingFlow:
    """Straighten a flow by matching it to its own source-sample pairs (Liu et al. 2023).

    Args:
        flow: A trained flow.
        key: The randomness.
        n: The number of pairs.
        cond: For a conditional flow, conditions to use in turn, such as the training ones.
        options: Any other arguments of `train`, such as `steps`.
    """
    pair_key, train_key = jax.random.split(as_key(key))
    x0, x1, cond = own_pairs(flow, pair_key, n, cond)
    method = FlowMatching(path=ConditionalOptimalTransport(), coupling=Paired())
    return train(x1, cond, key=train_key, method=method, model=flow, source=x0, **options)


def distill(
    flow: ContinuousNormalizingFlow,
    *,
    key: PRNGKeyArray,
    n: int = 50_000,
    cond: ArrayLike | None = None,
    **options: Any,
) -> FlowMap:
    """A flow map that follows a trained flow in a few steps. The arguments are as for `reflow`."""
    pair_key, train_key = jax.random.split(as_key(key))
    x0, x1, cond = own_pairs(flow, pair_key, n, cond)
    method = Distillation(flow)  # pyright: ignore[reportCallIssue]
    source = x0 if method.needs_pairs else None
    return train(x1, cond, key=train_key, method=method, source=source, **options)


def own_pairs(flow: ContinuousNormalizingFlow, key: PRNGKeyArray, n: int, cond: Any) -> tuple:
    if not isinstance(flow, ContinuousNormalizingFlow):
        raise TypeError(f"Pass a ContinuousNormalizingFlow, not a {type(flow).__name__}.")
    if cond is not None:
        cond = np.asarray(checked_condition(flow, cond)[0])
        cond = cond[np.arange(n) % len(cond)]
    x0 = flow.source.sample(key, n)
    return x0, flow.space.pack(flow.from_source(x0, cond=cond), "x"), cond
