"""A flow from a log-density alone."""

import functools
import math
import sys
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from .. import smc
from .._core.checks import Shape, as_key, check_count
from ..distributions import ProbabilityDistribution
from ..importance import LogDensity, check_values, checked
from ..models.cnf import ContinuousNormalizingFlow
from ..spaces.base import Space
from ..spaces.inference import SpaceLike, resolve
from ..spaces.product import Blockwise, Product
from ..spaces.real import Euclidean, Real
from ..spaces.scaling import bounds_as_arrays
from ..spaces.structured import Structured
from ..spaces.transforms import Bounded, Transform
from .posteriors import lies_on
from .train import train

Start = ProbabilityDistribution | Mapping[str, ProbabilityDistribution]

_SNAPSHOTS = 8
_OPERATIONS = 1e11  # that the moves at the target may take
_FEWEST_MOVES, _MOST_MOVES = 8, 200


def train_sampler(
    log_density: LogDensity,
    start: Start,
    *,
    key: PRNGKeyArray,
    space: SpaceLike = None,
    particles: int = 8192,
    moves: int | None = None,
    progress: bool = True,
    **options: Any,
) -> ContinuousNormalizingFlow:
    """Train a flow to sample an unnormalised density, with no data.

    Tempered SMC carries particles from `start` to the target, and the flow is matched to them. So
    finding the modes does not rest on the flow. `importance_sample` then corrects what is left.

    Args:
        log_density: A differentiable JAX function of one sample, which need not be normalised.
        start: A distribution that covers every mode, such as the prior or a wide `Gaussian`; for
            named parameters, a dict of them. Its draws are projected onto a manifold.
        key: The randomness.
        space: What a sample is: any continuous space, or a dict of them.
        particles: Enough that the lightest mode that matters gets a hundred or so.
        moves: The HMC moves between the eight sets of particles that the flow learns from. By
            default 200, or as few as 8 if `log_density` is costly.
        progress: Show progress.
        options: Any other arguments of `train`, such as `steps`.

    Example:
        ```python
        def log_density(x):
            return jnp.logaddexp(-jnp.sum((x - 4) ** 2), -jnp.sum((x + 4) ** 2))

        start, key = gx.Gaussian(2, scale=10.0), jax.random.key(0)
        flow = gx.train_sampler(log_density, start, key=key, particles=512, moves=4, steps=100)
        ```
    """
    check_count(particles, "particles", minimum=64)
    check_count(1 if moves is None else moves, "moves")
    start_key, temper_key, move_key, train_key = jax.random.split(as_key(key), 4)
    x, space = resolve(_drawn(start, start_key, particles), space, "start", lambda x: Real())
    shape, manifold = x.shape[1:], space.manifold
    if len(space.variables(shape).discrete):
        raise ValueError("A sampler needs a continuous space. Sum categories out of `log_density`.")
    ends = _Ends(checked(log_density), start, space, _unconstrained(space, shape))
    z = manifold.project(ends.transform.forward(jnp.asarray(x, float)))
    z = z[np.resize(np.flatnonzero(_is_finite(z)), particles)]
    check_values(np.asarray(smc.evaluate(ends, z))[:, 1], f"the {particles:,} draws of `start`")

    moves = moves or _affordable_moves(ends, z)
    setting = ends, manifold, lies_on(manifold, Euclidean, math.prod(shape))
    if progress:
        print(f"Tempering {particles:,} particles", file=sys.stderr)
    found, snapshots = smc.temper(*setting, z, max(moves // 8, 4), temper_key), []
    for index in range(2 + _SNAPSHOTS):
        found = smc.move(*setting, found, 1.0, moves, jax.random.fold_in(move_key, index))
        snapshots.append(np.asarray(ends.transform.inverse(found.z)))
    rows = np.random.default_rng(0).permutation(np.concatenate(snapshots[-_SNAPSHOTS:]))
    if math.prod(shape) <= 3 and "net" not in options:  # many modes need more than the usual net
        options = {"width": 64, "steps": 8000} | options
    return train(rows, key=train_key, space=space, progress=progress, **options)


class _Ends(eqx.Module):
    """The start's and the target's log-densities, in coordinates that have no bounds."""

    log_density: LogDensity
    start: Start
    space: Space
    transform: Transform

    def __call__(self, z: Array) -> Float[Array, " 2"]:
        x = self.space.unpack(self.transform.inverse(z))
        pairs = (
            [(self.start[n], x[n]) for n in x]
            if isinstance(self.start, Mapping)
            else [(self.start, x)]
        )
        start = sum(part.log_prob_one(value, None) for part, value in pairs)
        return jnp.stack([start, self.log_density(x)]) + self.transform.log_slope(z).sum()  # pyright: ignore[reportArgumentType]


def _drawn(start: Start, key: PRNGKeyArray, count: int) -> Any:
    if isinstance(start, Mapping):
        keys = jax.random.split(key, len(start))
        return {name: _drawn(start[name], k, count) for name, k in zip(start, keys, strict=True)}
    if not isinstance(start, ProbabilityDistribution):
        raise TypeError(
            f"`start` must be a distribution, such as gx.Gaussian(2, scale=10), not {start!r}."
        )
    return start.sample_and_log_prob(key, count)[0]


def _is_finite(z: Array) -> np.ndarray:
    is_finite = np.all(np.isfinite(np.asarray(z)).reshape(len(z), -1), axis=1)
    if is_finite.sum() < max(len(z) / 100, 16):
        raise ValueError(
            f"Only {is_finite.sum()} draws of `start` lie within the bounds. Move it inside them."
        )
    return is_finite


def _affordable_moves(ends: _Ends, z: Array) -> int:
    costs = jax.jit(jax.grad(lambda z: ends(z).sum())).lower(z[0]).cost_analysis() or {}
    each = costs.get("flops", 0) + 20 * costs.get("transcendentals", 0) + 4 * z[0].size ** 2
    moves = _OPERATIONS / (each * len(z) * smc.LEAPFROG_STEPS * (2 + _SNAPSHOTS))
    return int(np.clip(moves, _FEWEST_MOVES, _MOST_MOVES))


@functools.singledispatch
def _unconstrained(space: Space, shape: Shape) -> Transform:
    return space.units()


@_unconstrained.register
def _(space: Real, shape: Shape) -> Transform:
    return (
        Bounded(*bounds_as_arrays((space.low, space.high), shape))
        if space.is_bounded
        else space.units()
    )


@_unconstrained.register
def _(space: Structured, shape: Shape) -> Transform:
    return _unconstrained(space.element, shape)


@_unconstrained.register
def _(space: Product, shape: Shape) -> Transform:
    return Blockwise(list(map(_unconstrained, space.spaces, space.shapes)), space.shapes)
