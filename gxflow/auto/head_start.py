"""Starting from a classical fit, so that a net learns only what that misses.

A net overfits small data before it learns what a Gaussian or a mixture fits at once. Validation
also scores the start, so the net is kept only where it adds something.
"""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core.frozen import trainable
from ..models.mixture import MixtureField
from ..objectives.method import Parts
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


def fit_base(problem: Problem, times: int) -> MixtureField | None:
    """The fit for a field of one or two `times`, if one is likely to help."""
    parts, ess, size = problem.parts, problem.data.ess, math.prod(problem.parts.shape)
    if (
        isinstance(parts.space, Image | Set)
        or not parts.space.manifold.is_flat
        or size > _MOST_DIMENSIONS
    ):
        return None
    regresses = has_plain_condition(problem)
    if ess > SMALL and not (times == 1 and (regresses or isinstance(parts.space, Series))):
        return None
    data = problem.data.at_most(_MOST_ROWS)
    z, cond, active = encoded(parts, data)
    varies = active[0]
    if np.any(active != varies) or not varies.any():
        return None
    rows, mixture, slopes = Weighted(z[:, varies], data.shares, min(ess, data.ess)), None, None
    if times == 1 and not problem.cond_size:
        mixture = fit_mixture(rows)
    if mixture is None:
        mean, fitted, covariance = gaussians.regress(rows, cond if regresses else cond[:, :0])
        mixture = Mixture(np.ones(1), mean[None], *np.linalg.eigh(covariance[None]))
        slopes = fitted @ np.eye(size)[varies] if regresses else None
    weights, means, variances, axes = _with_constants(mixture, varies)
    return MixtureField(np.log(weights), means, variances, axes, slopes)


def has_plain_condition(problem: Problem) -> bool:
    """Whether the net gets a few real numbers that no trained embedding has made."""
    is_short = problem.net_cond_shape is not None and problem.cond_size <= _MOST_DIMENSIONS
    return is_short and not any(jax.tree.leaves(trainable(problem.parts.encoder)))


def fit_mixture(rows: Weighted) -> Mixture | None:
    size = rows.z.shape[1]
    return (
        mixtures.fit_by_bic(rows)
        if max(40, size**2) <= rows.ess <= _MIXTURE_NUMBERS / size
        else None
    )


def encoded(parts: Parts, data: Dataset) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Flat samples in the field's units, their codes, and which numbers are modelled."""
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
        return (
            jnp.where(jnp.isnan(row["x"]), jnp.nan, z),
            jnp.zeros(0) if code is None else code,
            active,
        )

    return jax.vmap(encode)(arrays, jax.random.split(jax.random.key(0), len(arrays["x"])))


def _with_constants(mixture: Mixture, varies: np.ndarray) -> Mixture:
    """The mixture over all numbers, with those that do not vary standard normal."""
    weights, means, variances, axes = mixture
    lift, constant = np.eye(len(varies))[:, varies], np.eye(len(varies))[:, ~varies]
    axes = np.concatenate([lift @ axes, np.broadcast_to(constant, (len(axes), *constant.shape))], 2)
    return Mixture(
        weights, means @ lift.T, np.c_[variances, np.ones((len(axes), constant.shape[1]))], axes
    )
