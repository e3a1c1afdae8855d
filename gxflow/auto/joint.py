"""The defaults of joint models: the size of the run, the net and the start."""

import math
from typing import Any

import numpy as np
from jaxtyping import PRNGKeyArray
from scipy.spatial.distance import cdist
from scipy.special import log_softmax

from .._core.hardware import is_accelerated
from ..models.joint_start import JointStart, PartialMixture
from ..nn.joint import JointMLP, JointNet, JointTransformer
from ..objectives.joint import Joint
from ..spaces.product import Product
from ..spaces.variables import Variables
from . import gaussians
from .gaussians import Weighted
from .head_start import SMALL, encoded, fit_mixture, has_plain_condition
from .plan import Plan, rounded
from .problem import Problem

_MOST_NUMBERS_TO_START, _MOST_CATEGORIES_TO_START = 24, 256
_LONGEST_SERIES, _ROWS_PER_NUMBER = 512, 1000


def plan_for(problem: Problem, method: Joint) -> Plan:
    variables, rows = problem.variables, problem.data.ess
    scale = 2 if is_accelerated() else 1
    if _attends(problem, method):
        steps = (
            min(120 * math.sqrt(rows), 12_000)
            if len(variables.continuous)
            else min(80 * math.sqrt(rows), 2500)
        )
        batch_size = int(np.clip(2 ** round(math.log2(3328 / len(variables))), 16, 256))
        return Plan(
            rounded(steps),
            scale**2 * batch_size,
            scale * 32,
            4,
            0.01,
            0.01,
            weight_decay=2e-4 * bool(len(variables.continuous)),
        )
    width = 64 if len(variables) <= 8 or rows <= SMALL else 128 if len(variables) <= 256 else 256
    steps = (
        min(max(30 * math.sqrt(rows), min(60 * math.sqrt(rows), 3000)), 10_000)
        * max(rows / 1e5, 1) ** 0.25
    )
    # A net soon memorises categories, while the noise of flow matching protects numbers.
    is_modelled = ~np.array(variables.given, bool)
    discrete, continuous = (np.sum(is_modelled & (variables.is_discrete == k)) for k in (1, 0))
    numbers = float(continuous / max(continuous, discrete))
    steps *= 1 + numbers * (rows > SMALL)
    batch_size, decay = scale * (256 if rows < 5000 else 512), (1 - numbers) * min(1e-3, 30 / rows)
    return Plan(rounded(max(steps, 600)), batch_size, width, 3, 0.01, 0.003, weight_decay=decay)


def default_net(problem: Problem, method: Joint, plan: Plan, key: PRNGKeyArray) -> JointNet:
    kind = JointTransformer if _attends(problem, method) else JointMLP
    conditions: Any = {"cond_shape": problem.net_cond_shape, "classes": problem.parts.classes}
    return kind(problem.variables, plan.width, plan.blocks, **conditions, key=key)


def _attends(problem: Problem, method: Joint) -> bool:
    if method.attention is not None:
        return method.attention
    variables = problem.variables
    if len(variables.discrete):
        kinds = np.array(variables.kinds)[variables.discrete]
        return 8 * len(set(kinds)) <= len(kinds) <= _LONGEST_SERIES
    is_dict = isinstance(problem.parts.space, Product)
    return is_dict and 5 <= len(variables) <= 32 and problem.data.ess > SMALL


def fit_start(problem: Problem, times: int) -> JointStart:
    """The categories' frequencies, and for small data a Gaussian fit of the numbers given them."""
    variables, data = problem.variables, problem.data
    codes = data.arrays["x"].reshape(len(data), -1)[:, variables.discrete]
    sizes, frequencies = np.array(variables.sizes, int)[variables.discrete], []
    for column, size in zip(codes.T, sizes, strict=True):
        is_there = ~np.isnan(column)
        counts = (
            np.bincount(column[is_there].astype(int), data.ess * data.shares[is_there], size) + 0.1
        )
        frequencies.append(counts / counts.sum())
    size, parts = len(variables.continuous), problem.parts
    # A net overfits categories given many numbers long before it does the numbers themselves.
    is_small = data.ess <= max(SMALL, _ROWS_PER_NUMBER * size * bool(frequencies))
    is_plain = parts.space.manifold.is_flat and parts.density_net is None
    has_start = is_small and is_plain and 0 < size <= _MOST_NUMBERS_TO_START
    numbers = _fit_numbers(problem, variables, frequencies) if has_start else None
    return JointStart(np.log(np.concatenate([[], *frequencies])), numbers, bool(data.ess <= SMALL))


def _fit_numbers(
    problem: Problem, variables: Variables, frequencies: list[np.ndarray]
) -> PartialMixture:
    data = problem.data.at_most(20_000)
    values, cond, _ = encoded(problem.parts, data)
    z, size = values[:, variables.continuous], len(variables.continuous)
    is_whole = ~np.isnan(z).any(1)
    if is_whole.mean() > 0.7:
        data, values, cond, z = data[is_whole], values[is_whole], cond[is_whole], z[is_whole]
    z = np.where(np.isnan(z), np.random.default_rng(0).normal(size=z.shape), z)
    rows = Weighted(z, data.shares, data.ess)
    cond = cond if has_plain_condition(problem) else cond[:, :0]
    # Centred indicators, so that a category that is not known shifts nothing.
    lifts = [
        np.eye(len(p)) - p if len(p) <= _MOST_CATEGORIES_TO_START else np.zeros((len(p), 0))
        for p in frequencies
    ]
    indicators = [
        np.where(np.isnan(codes)[:, None], 0, lift[np.nan_to_num(codes).astype(int)])
        for codes, lift in zip(values[:, variables.discrete].T, lifts, strict=True)
    ]
    inputs = np.hstack([*indicators, cond])
    mixture = None if inputs.size else fit_mixture(rows)
    if mixture is not None:
        weights, means, variances, axes = mixture
        covariances, slopes = (axes * variances[:, None]) @ axes.swapaxes(1, 2), np.zeros((0, size))
    else:
        mean, slopes, covariance = gaussians.regress(rows, inputs)
        weights, means, covariances = np.ones(1), mean[None], covariance[None]
    residuals = z - means[0] - inputs @ slopes
    *parts, slopes = np.split(slopes, np.cumsum([lift.shape[1] for lift in lifts], dtype=int))
    effects = [lift @ part for lift, part in zip(lifts, parts, strict=True)]
    roots = [
        np.linalg.qr(np.vstack([np.sqrt(p)[:, None] * effect, np.zeros((size, size))]), "r")
        for effect, p in zip(effects, frequencies, strict=True)
    ]
    return PartialMixture(
        np.log(weights),
        means,
        covariances,
        np.vstack([np.zeros((0, size)), *effects]),
        np.reshape(roots, (-1, size, size)),
        slopes,
        np.array(
            [
                _sharpness(rows._replace(z=residuals), covariances[0], *variable)
                for variable in zip(
                    values[:, variables.discrete].T, effects, frequencies, strict=True
                )
            ]
        ),
    )


def _sharpness(
    residuals: Weighted,
    covariance: np.ndarray,
    codes: np.ndarray,
    effects: np.ndarray,
    p: np.ndarray,
) -> float:
    """The power of the likelihood that predicts left-out rows best. Shrinkage makes it above 1."""
    is_there = ~np.isnan(codes)
    if not (effects.any() and is_there.any()):
        return 1.0
    codes, root = codes[is_there].astype(int), np.linalg.cholesky(np.linalg.inv(covariance))
    centres, own = effects @ root, (np.arange(len(codes)), codes)
    distances = cdist(residuals.z[is_there] @ root + centres[codes], centres, "sqeuclidean")
    distances[own] /= (1 - 1 / np.maximum(residuals.ess * p[codes], 2)) ** 2

    def score(power: float) -> float:
        log_p = log_softmax(np.log(p) - power * distances / 2, 1)[own]
        return residuals.shares[is_there] @ log_p - np.log(power) ** 2 / residuals.ess

    return max(2 ** np.arange(-4, 3.1, 0.25), key=score)
