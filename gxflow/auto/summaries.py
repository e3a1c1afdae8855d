"""The summary net that suits each space of conditions."""

import functools
import math
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree

from .._core.checks import Shape
from ..nn.summaries import (
    Autocorrelations,
    Concatenated,
    PatchPyramid,
    Projection,
    SetSummary,
    Summaries,
    Summary,
)
from ..spaces.base import Space
from ..spaces.inference import LONG_VECTOR
from ..spaces.product import Product
from ..spaces.structured import Image, Series, Set
from .gaussians import is_related

_MOST_COMPONENTS, _MOST_UNRELATED, _QUIET = 256, 48, 0.3


class Examples(NamedTuple):
    """Rows of a condition's features, and the flat samples that go with them."""

    cond: PyTree[np.ndarray]
    x: np.ndarray


@functools.singledispatch
def default_summary(space: Space, rows: Examples, key: PRNGKeyArray) -> Summary | None:
    """None stands for the condition's numbers as they are."""
    is_long = rows.cond[0].size >= LONG_VECTOR
    return principal_components(rows) if is_long else None


@default_summary.register
def _(space: Set, rows: Examples, key: PRNGKeyArray) -> Summary:
    return SetSummary(rows.cond.shape[1:], key=key)


@default_summary.register
def _(space: Series, rows: Examples, key: PRNGKeyArray) -> Summary:
    pyramid = PatchPyramid(rows.cond.shape[1:], 1, key=key)
    return Concatenated((principal_components(rows), Autocorrelations(), pyramid))


@default_summary.register
def _(space: Image, rows: Examples, key: PRNGKeyArray) -> Summary:
    return Concatenated((principal_components(rows), PatchPyramid(rows.cond.shape[1:], 2, key=key)))


@default_summary.register
def _(space: Product, rows: Examples, key: PRNGKeyArray) -> Summary:
    entries = zip(space.names, space.spaces, jax.random.split(key, len(space.names)), strict=True)
    nets = {n: default_summary(s, rows._replace(cond=rows.cond[n]), k) for n, s, k in entries}
    return Summaries({name: net for name, net in nets.items() if net is not None})


def principal_components(rows: Examples) -> Projection:
    """With unit spread if they stand above the noise or go with the samples, and else less."""
    from sklearn.utils.extmath import randomized_svd

    cond = np.ma.masked_invalid(rows.cond.reshape(len(rows.cond), -1))
    (count, size), mean, scale = cond.shape, cond.mean(0).filled(0), cond.std(0).filled(0)
    # A number that hardly varies, such as a pixel at a border, is not blown up.
    scale = np.maximum(scale, np.sqrt(np.mean(scale**2)) / 4 or 1)
    z = ((cond - mean) / scale).filled(0)
    most = min(size, count, _MOST_COMPONENTS)
    scores, singular, axes = randomized_svd(z, most, n_iter=2, random_state=0)  # pyright: ignore[reportArgumentType]
    variances, others = singular**2 / count, min(size, count) - most
    rest = (np.sum(z**2) / count - variances.sum()) / max(others, 1)
    noise = max(float(np.median(np.r_[variances, [rest] * others])), 1e-6 * variances[0], 1e-12)
    # The upper edge of the Marchenko-Pastur law, below which a variance may be that of noise.
    edge = 1.1 * noise * (1 + math.sqrt(min(size / count, count / size))) ** 2
    is_large = (variances > edge) & (np.arange(most) < _MOST_UNRELATED)
    loudness = np.where(is_large | is_related(scores, rows.x), 1, _QUIET)
    return Projection(
        mean, axes.T / scale[:, None] * loudness / np.sqrt(np.maximum(variances, noise / 100))
    )


def is_read_directly(space: Space, cond_space: Space, shape: Shape, features: Shape) -> bool:
    """Whether a net of images can attend to the condition's tokens, or align with its pixels."""
    if not isinstance(space, Image) or len(features) < 2:
        return False
    is_aligned = abs(math.log(shape[0] * features[1] / (shape[1] * features[0]))) < 0.1
    return is_aligned if isinstance(cond_space, Image) else isinstance(cond_space, Series | Set)
