"""The net, and the summary net of a condition, that suit each space."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jaxtyping import PRNGKeyArray

from .._core.checks import Shape, float_dtype
from ..nn.embeddings import Summaries
from ..nn.mixer import PatchMixer
from ..nn.resnet import TimeDependentResNet
from ..nn.sets import DeepSet, SetSummary
from ..spaces.base import Space
from ..spaces.product import Product
from ..spaces.structured import Image, Set
from .plan import Plan


@functools.singledispatch
def default_net(space: Space, plan: Plan, **shapes: Any) -> Callable:
    sizes = plan.width, 2 * plan.width, plan.blocks
    return TimeDependentResNet(
        shapes.pop("shape"), *sizes, compute_dtype=plan.compute_dtype, **shapes
    )


@default_net.register
def _(space: Image, plan: Plan, *, shape: Shape, **shapes: Any) -> Callable:
    return PatchMixer(shape, plan.width, plan.blocks, compute_dtype=plan.compute_dtype, **shapes)


@default_net.register
def _(space: Set, plan: Plan, *, shape: Shape, **shapes: Any) -> Callable:
    return DeepSet(shape, plan.width, plan.blocks, **shapes)


@functools.singledispatch
def default_summary(space: Space, shape: Shape, key: PRNGKeyArray) -> Callable | None:
    """None stands for the condition's numbers as they are."""
    return None


@default_summary.register
def _(space: Set, shape: Shape, key: PRNGKeyArray) -> Callable:
    features = eqx.filter_eval_shape(space.features, jax.ShapeDtypeStruct(shape, float_dtype()))
    return SetSummary(features.shape, key=key)


@default_summary.register
def _(space: Product, shape: Shape, key: PRNGKeyArray) -> Callable:
    keys = jax.random.split(key, len(space.names))
    nets = zip(space.names, map(default_summary, space.spaces, space.shapes, keys), strict=True)
    return Summaries({name: net for name, net in nets if net is not None})
