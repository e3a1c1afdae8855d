"""Starting from a classical fit, so that a net learns only what that misses.

A net overfits small data before it learns what a Gaussian fits at once, and it blurs detail that
a mixture of many scales resolves. Validation also scores the start, so the net is kept only
where it adds something.
"""

import itertools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.frozen import trainable
from ..models.mixture import EmbeddedMixtureField, MixtureField
from ..objectives.method import Parts
from ..spaces.base import Manifold
from ..spaces.product import ProductManifold, split
from ..spaces.structured import Image, Series, Set
from . import gaussians, mixtures
from .dataset import Arrays, Dataset
from .gaussians import Weighted
from .mixtures import Mixture
from .problem import Problem

_MOST_DIMENSIONS, _MOST_ROWS = 256, 20_000
#: The effective rows up to which data counts as small.
SMALL = 3000
_MIXTURE_NUMBERS = 10_000
_DETAIL_DIMENSIONS, _DETAIL_ROWS = 4, 500


def fit_base(problem: Problem, times: int) -> MixtureField | None:
    """The fit for a field of one or two `times`, if one is likely to help."""
    parts, ess = problem.parts, problem.data.ess
    size = math.prod(parts.shape)
    is_flat, is_plain = parts.space.manifold.is_flat, times == 1 and not problem.cond_size
    if isinstance(parts.space, Image | Set) or size > _MOST_DIMENSIONS:
        return None
    if not is_flat:
        return _on_manifold(problem) if is_plain else None
    regresses = (
        problem.net_cond_shape is not None
        and problem.cond_size <= _MOST_DIMENSIONS
        and not any(jax.tree.leaves(trainable(parts.encoder)))
    )
    needs_gaussian = ess <= SMALL or (times == 1 and (regresses or isinstance(parts.space, Series)))
    may_have_detail = is_plain and size <= _DETAIL_DIMENSIONS and ess >= _DETAIL_ROWS
    if not (needs_gaussian or may_have_detail):
        return None

    data = problem.data.at_most(_MOST_ROWS)
    z, cond, active = _encoded(parts, data)
    if np.any(active != active[0]):
        return None
    varies = active[0]
    rows = Weighted(z[:, varies], data.shares, min(ess, data.ess))
    if not varies.any():
        return None
    mixture = slopes = None
    if may_have_detail and mixtures.has_fine_detail(jittered := _jittered(rows.z), varies.sum()):
        mixture = mixtures.fit_at_all_scales(rows._replace(z=jittered), varies.sum(), _held(data))
    elif not needs_gaussian:
        return None
    elif is_plain and 40 <= ess <= min(SMALL, _MIXTURE_NUMBERS / size) and ess > size**2:
        mixture = mixtures.fit_by_bic(rows)
    if mixture is None:
        mean, fitted, covariance = gaussians.regress(rows, cond if regresses else cond[:, :0])
        mixture = Mixture(np.ones(1), mean[None], *np.linalg.eigh(covariance[None]))
        slopes = fitted @ np.eye(size)[varies] if regresses else None
    weights, *others = _with_constants(mixture, varies)
    return MixtureField(np.log(weights), *others, slopes)


def _on_manifold(problem: Problem) -> EmbeddedMixtureField | None:
    data, manifold = problem.data.at_most(_MOST_ROWS), problem.parts.space.manifold
    if data.ess < _DETAIL_ROWS or math.prod(problem.net_shape) > 3 * _DETAIL_DIMENSIONS:
        return None
    z, _, active = _encoded(problem.parts, data)
    y, *per_factor = _embedded(manifold, z.reshape(len(z), *problem.parts.shape))
    ranks, scales, is_flat, stretch = (
        np.concatenate(arrays) for arrays in zip(*per_factor, strict=True)
    )
    rank, y = round(float(ranks.sum())), np.asarray(y, float) / scales
    if rank > _DETAIL_DIMENSIONS or not active.all() or not mixtures.has_fine_detail(y, rank):
        return None
    weights, *others = mixtures.fit_at_all_scales(
        Weighted(y, data.shares, data.ess), rank, _held(data)
    )
    stretch = stretch.reshape(problem.parts.shape)
    return EmbeddedMixtureField(
        np.log(weights), *others, scales=scales, is_flat=is_flat, stretch=stretch, rank=rank
    )


@eqx.filter_jit
def _embedded(manifold: Manifold, z: Array) -> tuple:
    """The points' embeddings, then the measures of each factor of the manifold."""
    z = manifold.project(z)
    factors: Any = [(manifold, z)]
    if isinstance(manifold, ProductManifold):
        factors = zip(manifold.parts, split(z, manifold.shapes), strict=True)
    return manifold.embed(z).reshape(len(z), -1), *itertools.starmap(_measures, factors)


def _measures(manifold: Manifold, z: Array) -> tuple[Array, Array, Array, Array]:
    """Its dimension, and the scales, flatness and stretch of an `EmbeddedMixtureField`."""
    noise_key, path_key, probe_key = jax.random.split(jax.random.key(0), 3)
    rank = jnp.trace(jax.jacfwd(manifold.project)(z[0]).reshape(z[0].size, -1))
    probes = manifold.tangent(z, jax.random.normal(probe_key, z.shape))
    moves = jax.jvp(manifold.embed, (z,), (probes,))[1]
    slope = jnp.sqrt(jnp.sum(moves**2) / jnp.sum(probes**2))
    noise = manifold.draw_displacement(path_key, manifold.sample_noise(noise_key, z.shape), z)
    spread = 1.0 if manifold.is_flat else jnp.sqrt(jnp.sum(noise**2) / (len(z) * rank))
    ones = jnp.ones(moves[0].size)
    return (
        rank[None],
        slope * spread * ones,
        manifold.is_flat * ones,
        jnp.full(z[0].size, spread**2),
    )


def _encoded(parts: Parts, data: Dataset) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Flat rows of the samples in the field's units, their codes, and which numbers are modelled."""
    found = _encode(parts.transform, parts.encoder, parts.active, data.arrays)
    z, cond, active = (np.asarray(a).reshape(len(data), -1) for a in found)
    return z.astype(float), cond.astype(float), active


@eqx.filter_jit
def _encode(
    transform: Any, encoder: Any, is_active: Any, arrays: Arrays
) -> tuple[Array, Array, Array]:
    def encode(row: Arrays, key: Array) -> tuple[Array, Array, Array]:
        z, cond = transform.forward(row["x"].astype(float), key), row.get("cond")
        code = None if encoder is None else encoder(cond)
        active = jnp.broadcast_to(True if is_active is None else is_active(cond), z.shape)
        return z, jnp.zeros(0) if code is None else code, active

    return jax.vmap(encode)(arrays, jax.random.split(jax.random.key(0), len(arrays["x"])))


def _jittered(z: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "n d"]:
    """Rounded columns spread over their usual gap, so that rounding does not pass for detail."""
    gaps = [np.diff(np.unique(column)) for column in z.T]
    widths = [np.median(gap) if 0 < len(gap) < len(z) / 4 else 0 for gap in gaps]
    return z + widths * np.random.default_rng(0).uniform(-0.5, 0.5, z.shape)


def _held(data: Dataset) -> np.ndarray:
    return data.held_out(0.15, np.random.default_rng(0))


def _with_constants(mixture: Mixture, varies: np.ndarray) -> Mixture:
    """The mixture over all numbers, with those that do not vary standard normal."""
    weights, means, variances, axes = mixture
    lift, constant = np.eye(len(varies))[:, varies], np.eye(len(varies))[:, ~varies]
    axes = np.concatenate([lift @ axes, np.broadcast_to(constant, (len(axes), *constant.shape))], 2)
    return Mixture(
        weights, means @ lift.T, np.c_[variances, np.ones((len(axes), constant.shape[1]))], axes
    )
