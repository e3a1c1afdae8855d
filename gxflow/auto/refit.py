"""Training a new model on a trained flow's own samples."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from .._core.calls import checked_condition
from .._core.checks import as_key, check_count
from .._core.frames import OfFrames, without_frames
from ..couplings import Paired
from ..models.base import replaced
from ..models.cnf import ContinuousNormalizingFlow
from ..models.distilled import DistilledDensity
from ..models.flow_map import FlowMap
from ..objectives.distillation import Distillation, Secants
from ..objectives.flow_matching import FlowMatching
from ..paths import ConditionalOptimalTransport
from ..solvers.divergence import ExactDivergence
from ..solvers.samplers import CrowdedGrid
from ..spaces.structured import Image
from .folds import FEWEST_JUMPS, LARGEST_PROBED
from .train import train

_HELD_OUT, _APART = 2000, 0.02
#: The blur of each row in turn, in standard deviations.
_BLURS = (*[0.0] * 26, 0.05, 0.1, 0.2, 0.5, 1.5, 5.0)


def _also_of_frames[F: Callable](refit: F) -> F:
    """Lets a function from flows to models take a `FrameModel`, and give one back."""

    @functools.wraps(refit)
    def wrapper(flow: Any, **options: Any) -> Any:
        model = refit(without_frames(flow), **options)
        return replaced(flow, model=model) if isinstance(flow, OfFrames) else model

    return cast(F, wrapper)


@_also_of_frames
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
        flow: A trained flow, or a `FrameModel` of one.
        key: The randomness.
        n: The number of pairs.
        cond: For a conditional flow, conditions to use in turn, such as the training ones.
        options: Any other arguments of `train`, such as `steps`.
    """
    pair_key, train_key = jax.random.split(as_key(key))
    x0, x1, cond = own_pairs(flow, pair_key, n, cond)
    method = FlowMatching(path=ConditionalOptimalTransport(), coupling=Paired())
    return train(x1, cond, key=train_key, method=method, model=flow, source=x0, **options)


@_also_of_frames
def distill(
    flow: ContinuousNormalizingFlow,
    *,
    key: PRNGKeyArray,
    n: int = 50_000,
    cond: ArrayLike | None = None,
    **options: Any,
) -> FlowMap:
    """A flow map that follows a trained flow in a few steps. The arguments are as for `reflow`.

    For samples of up to 64 numbers it also learns the flow's Jacobian, so that its `log_prob` needs
    few jumps.
    """
    pair_key, train_key = jax.random.split(as_key(key))
    x0, x1, cond = own_pairs(flow, pair_key, n, cond)
    is_small = math.prod(flow.shape) <= LARGEST_PROBED and not isinstance(flow.space, Image)
    secants = _secants(flow, x0, cond, jax.random.fold_in(pair_key, 1)) if is_small else None
    method = Distillation(flow, secants)  # pyright: ignore[reportCallIssue]
    source = x0 if method.needs_pairs else None
    return train(x1, cond, key=train_key, method=method, source=source, **options)


def distill_density(
    flow: ContinuousNormalizingFlow,
    *,
    key: PRNGKeyArray,
    n: int = 50_000,
    cond: ArrayLike | None = None,
    steps: int | None = None,
    width: int | None = None,
    progress: bool = True,
) -> DistilledDensity:
    """Distil a flow for the sake of a fast `log_prob`, and measure its error.

    Args:
        flow: A trained flow, or a `FrameModel` of one.
        key: The randomness.
        n: The number of solved points to learn from.
        cond: For a conditional flow, conditions to use in turn, such as the training ones.
        steps: The number of training steps.
        width: The width of the net.
        progress: Show a progress bar.

    Example:
        ```python
        flow = gx.ContinuousNormalizingFlow(lambda t, x, cond: jnp.sin(x), shape=(2,))
        fast = gx.distill_density(flow, key=jax.random.key(0), n=4000, steps=200)
        print(fast.log_prob(jnp.ones(2)), "is off by about", fast.mean_error)
        ```
    """
    check_count(n, "n")
    flow = without_frames(flow)
    held_key, train_key = jax.random.split(as_key(key))
    _, x, held = own_pairs(flow, held_key, _HELD_OUT, cond)
    options: dict = {"n": n, "cond": cond, "steps": steps, "progress": progress}
    student = distill(flow, key=train_key, width=width, **options)
    exact = flow.with_solver(divergence=ExactDivergence())
    ours, theirs = (np.asarray(model.log_prob(x, cond=held, key=key)) for model in (student, exact))
    errors = np.abs(ours - theirs)
    return DistilledDensity(flow, student, float(np.nanmean(errors)), float(np.nanmax(errors)))


def _secants(flow: ContinuousNormalizingFlow, x0: Array, cond: Any, key: PRNGKeyArray) -> Secants:
    """A share of the source points for each of the jumps that a density first tries."""
    times, parts = np.asarray(CrowdedGrid()(ConditionalOptimalTransport(), 0.0, FEWEST_JUMPS)), []
    z0 = np.asarray(flow.source_transform.forward(jnp.asarray(x0, float)))
    for index, (t, t_to) in enumerate(itertools.pairwise(times)):
        z, own = jax.tree.map(lambda a, index=index: a[index::FEWEST_JUMPS], (z0, cond))
        ends = flow.solve(z, 0.0, t_to, cond=own).x
        ends = _nearby_pairs(flow, ends, own, t_to, jax.random.fold_in(key, index))
        starts = flow.solve(ends, t_to, t, cond=own).x
        pairs = _whitened(flow, starts, own, t), _whitened(flow, ends, own, t_to)
        spans: Any = np.full(len(z), t), np.full(len(z), t_to)
        parts.append(Secants(spans[0], spans[1], *pairs, own))
    secants = jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)
    is_solved = np.isfinite(secants.before).reshape(len(secants.t), -1).all(1)
    return jax.tree.map(lambda a: jax.device_put(a[is_solved]), secants)


@eqx.filter_jit
def _nearby_pairs(
    flow: ContinuousNormalizingFlow, x: Array, cond: Any, t: Any, key: PRNGKeyArray
) -> Array:
    """Some points are blurred first, so that the student also sees the tails."""

    def pair(x: Array, cond: Any, blur: Array, noise: Array) -> Array:
        code, manifold = flow.vector_field.encode(cond), flow.manifold
        noise, z = code.masked(noise, 0), code.whiten(t, x)[0]
        z = manifold.exp(z, blur * manifold.tangent(z, noise[0]))
        apart = manifold.tangent(z, noise[1])
        other = manifold.exp(z, _APART * apart / jnp.linalg.norm(apart.ravel()))
        return jnp.stack([code.colour(t, point)[0] for point in (z, other)])

    noise = jax.random.normal(key, (len(x), 2, *flow.shape))
    return jax.vmap(pair, out_axes=1)(x, cond, jnp.resize(jnp.array(_BLURS), (len(x),)), noise)


@eqx.filter_jit
def _whitened(flow: ContinuousNormalizingFlow, pairs: Array, cond: Any, t: Any) -> Array:
    def whiten(pair: Array, cond: Any) -> Array:
        return jax.vmap(flow.vector_field.encode(cond).whiten, (None, 0))(t, pair)[0]

    return jax.vmap(whiten, (1, 0))(pairs, cond)


def own_pairs(flow: ContinuousNormalizingFlow, key: PRNGKeyArray, n: int, cond: Any) -> tuple:
    if not isinstance(flow, ContinuousNormalizingFlow):
        raise TypeError(f"Pass a ContinuousNormalizingFlow, not a {type(flow).__name__}.")
    if cond is not None:
        cond = np.asarray(checked_condition(flow, cond)[0])
        cond = cond[np.arange(n) % len(cond)]
    x0 = flow.source.sample(key, n)
    return x0, flow.space.pack(flow.from_source(x0, cond=cond), "x"), cond
