"""Adding the detail that a net blurs, where held-out rows show that it is real."""

import itertools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from ..models.base import replaced
from ..models.cnf import ContinuousNormalizingFlow
from ..models.detail import Detail
from ..models.fields import NetField
from ..spaces.base import Manifold
from ..spaces.product import ProductManifold, split
from ..spaces.structured import Set
from ..spaces.transforms import Transform
from . import kernel_estimate
from .dataset import Dataset
from .gaussians import Weighted
from .validation import is_significant, likelihoods

_MOST_DIMENSIONS, _FEWEST_ROWS, _MOST_ROWS, _JUDGING_ROWS = 4, 500, 50_000, 256


def with_detail(flow: Any, kept: Dataset, held: Dataset, key: PRNGKeyArray) -> Any:
    """A flow that ends on a kernel estimate if that scores better, or else the same flow."""
    if not (_can_take_detail(flow) and kept.ess >= _FEWEST_ROWS):
        return flow
    share = len(held) / (len(kept) + len(held))
    kept = kept.at_most(_MOST_ROWS)
    y, *factors = jax.device_get(
        _embedded(
            flow.manifold, flow.transform, np.concatenate([kept.arrays["x"], held.arrays["x"]]), key
        )
    )
    ranks, scales, is_flat, stretch = map(np.concatenate, zip(*factors, strict=True))
    rank = round(float(ranks.sum()))
    if rank > _MOST_DIMENSIONS:
        return flow
    y = _jittered(y.astype(float) / scales)
    if not kernel_estimate.has_fine_detail(y[: len(kept)], rank):
        return flow

    def ending_on(rows: Weighted) -> ContinuousNormalizingFlow:
        weights, centres, directions, along, across = kernel_estimate.fit(rows, rank, levels)
        units = scales, is_flat, stretch.reshape(flow.shape), rank
        detail = Detail(weights, centres.T, directions.T, along, across, *units)
        return replaced(flow, field=replaced(flow.field, detail=detail))

    known = Weighted(y[: len(kept)], kept.shares, kept.ess)
    new = Weighted(y[len(kept) :], held.shares, held.ess)
    levels = kernel_estimate.choose_levels(known, new, rank)
    judges = held.at_most(_JUDGING_ROWS)
    losses = likelihoods(judges, math.prod(flow.shape), key)
    if not is_significant(losses(flow) - losses(ending_on(known)), judges):
        return flow
    shares = np.r_[(1 - share) * kept.shares, share * held.shares]
    return ending_on(Weighted(y, shares, kept.ess + held.ess))


def without_detail(model: Any) -> Any:
    """For training further: the kernels cannot learn, and the net is a whole model without them."""
    has_detail = getattr(model.field, "detail", None) is not None
    return replaced(model, field=replaced(model.field, detail=None)) if has_detail else model


def _can_take_detail(flow: Any) -> bool:
    return (
        isinstance(flow, ContinuousNormalizingFlow)
        and isinstance(flow.field, NetField)
        and flow.field.active is flow.cond_shape is flow.classes is flow.explicit_source is None
        and flow.path is not None
        and not flow.path.diffusion
        and not isinstance(flow.space, Set)
        and math.prod(flow.shape) <= (_MOST_DIMENSIONS if flow.manifold.is_flat else 12)
    )


@eqx.filter_jit
def _embedded(manifold: Manifold, transform: Transform, x: Any, key: PRNGKeyArray) -> tuple:
    """The points' embeddings, then the measures of each factor of the manifold."""
    z = manifold.project(transform.forward(x.astype(float), key))
    factors: Any = [(manifold, z)]
    if isinstance(manifold, ProductManifold):
        factors = zip(manifold.parts, split(z, manifold.shapes), strict=True)
    return manifold.embed(z).reshape(len(z), -1), *itertools.starmap(_measures, factors)


def _measures(manifold: Manifold, z: Array) -> tuple[Array, Array, Array, Array]:
    """Its dimension, and the scales, flatness and stretch of a `Detail`."""
    if manifold.is_flat:
        ones = jnp.ones(z[0].size)
        return ones.sum(keepdims=True), ones, ones, ones
    noise_key, path_key, probe_key = jax.random.split(jax.random.key(0), 3)
    rank = jnp.trace(jax.jacfwd(manifold.project)(z[0]).reshape(z[0].size, -1))
    probes = manifold.tangent(z, jax.random.normal(probe_key, z.shape))
    moves = jax.jvp(manifold.embed, (z,), (probes,))[1]
    slope = jnp.sqrt(jnp.sum(moves**2) / jnp.sum(probes**2))
    noise = manifold.draw_displacement(path_key, manifold.sample_noise(noise_key, z.shape), z)
    spread = jnp.sqrt(jnp.sum(noise**2) / (len(z) * rank))
    ones = jnp.ones(moves[0].size)
    return (
        rank[None],
        slope * spread * ones,
        0 * ones,
        jnp.full(z[0].size, spread**2),
    )


def _jittered(z: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "n d"]:
    """Rounded columns spread over their usual gap, so that rounding does not pass for detail."""
    gaps = [np.diff(np.unique(column)).astype(float) for column in z.T]
    widths = [np.median(gap) if 0 < len(gap) < len(z) / 4 else 0 for gap in gaps]
    return z + widths * np.random.default_rng(0).uniform(-0.5, 0.5, z.shape)
