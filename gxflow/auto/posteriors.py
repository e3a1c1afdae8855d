"""The defaults for a few numbers given a real condition: the run's size, and a `DensityNet`."""

import dataclasses
import math

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from .._core.frozen import trainable
from .._core.hardware import is_accelerated
from ..models.density_net import DensityNet, Regression
from ..objectives.method import Method, Parts
from ..spaces.base import Manifold
from ..spaces.inference import LONG_VECTOR
from ..spaces.manifolds import Circle
from ..spaces.product import ProductManifold
from ..spaces.real import Euclidean
from ..spaces.structured import Image, Set
from . import gaussians
from .dataset import Dataset
from .head_start import SMALL, encoded
from .plan import Plan, rounded
from .problem import Problem

_MOST_NUMBERS, _MOST_ROWS, _MOST_ENCODED = 32, 20_000, 2**23
_SPARSITY = 2.0  # over the root of the rows, as the noise of a gradient is


def suits(problem: Problem, method: Method) -> bool:
    parts = problem.parts
    is_few = math.prod(parts.shape) <= _MOST_NUMBERS and not isinstance(parts.space, Image | Set)
    return (
        not parts.label_dropout
        and method.takes_density_net
        and is_few
        and parts.cond_shape is not None
        and parts.source is None
    )


def plan_for(problem: Problem) -> Plan:
    rows, size = problem.rows, math.prod(problem.parts.shape)
    steps = min(40 * math.sqrt(rows), 12_000) * max(rows / 1e5, 1) ** 0.25
    scale = 4 if is_accelerated() and rows >= 20_000 else 1
    length = math.prod(problem.parts.cond_shape or ())
    batch_size = scale * (256 if length <= 512 else 128 if length <= 4096 else 64)
    width = (32 if size <= 16 else 64) * (1 + (rows > 1e5))
    # Weights forget in about a dozen passes over the data, which keeps them from memorising it.
    # With only a few numbers in a row there is less to memorise, and more need for precision.
    decay = min(batch_size / (13 * rows) * min((size + length) / 12, 1), 5e-3)
    return Plan(rounded(steps), batch_size, width, 3, 0.02, 0.007, weight_decay=decay)


def with_density_net(problem: Problem, plan: Plan, key: PRNGKeyArray) -> Problem:
    """It starts from a linear regression."""
    parts, size = problem.parts, math.prod(problem.parts.shape)
    data = problem.data.at_most(
        int(np.clip(_MOST_ENCODED // problem.data.arrays["cond"][0].size, 1000, _MOST_ROWS))
    )
    z, cond, active = _with_fixed_features(parts, data)
    is_moved = active[0] & ~problem.variables.is_discrete
    flat, angles = (
        np.flatnonzero(is_moved & lies_on(parts.space.manifold, kind, size))
        for kind in (Euclidean, Circle)
    )
    intercept, slopes, root = np.zeros(size), np.zeros((cond.shape[1], size)), np.eye(size)
    if len(flat):
        used = np.flatnonzero(np.isfinite(cond).all(0))
        # Slopes on many features add noise, which a net that has the data to do better must undo.
        if len(used) >= LONG_VECTOR:
            used = used[
                gaussians.is_related(cond[:, used], z[:, flat]) & (problem.data.ess <= SMALL)
            ]
        rows = gaussians.Weighted(z[:, flat], data.shares, min(problem.data.ess, data.ess))
        intercept[flat], slopes[np.ix_(used, flat)], covariance = gaussians.regress(
            rows, cond[:, used]
        )
        root[np.ix_(flat, flat)] = np.linalg.inv(np.linalg.cholesky(covariance))
    net = DensityNet(
        Regression(intercept, slopes, root),
        flat,
        angles,
        width=plan.width,
        components=int(np.clip(48 // size, 4, 16)),
        categories=sum(problem.variables.sizes),
        sparsity=_SPARSITY * math.log(cond.shape[1]) / math.sqrt(problem.rows),
        key=key,
    )
    return dataclasses.replace(problem, parts=parts._replace(density_net=net))


def lies_on(manifold: Manifold, kind: type, size: int) -> np.ndarray:
    if not isinstance(manifold, ProductManifold):
        return np.full(size, isinstance(manifold, kind))
    sizes = [math.prod(shape) for shape in manifold.shapes]
    return np.repeat([isinstance(part, kind) for part in manifold.parts], sizes)


def _with_fixed_features(parts: Parts, data: Dataset) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`encoded`, with NaN for the features of a condition that training will change."""
    weights, rest = eqx.partition(parts.encoder, trainable(parts.encoder))
    spoilt = jax.tree.map(lambda w: np.full(w.shape, np.nan, w.dtype), weights)
    return encoded(parts._replace(encoder=eqx.combine(spoilt, rest)), data)
