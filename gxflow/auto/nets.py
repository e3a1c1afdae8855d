"""The net that suits each space."""

import functools
from collections.abc import Callable
from typing import Any

from .._core.checks import Shape
from ..nn.mixer import PatchMixer
from ..nn.resnet import TimeDependentResNet
from ..nn.sets import DeepSet
from ..spaces.base import Space
from ..spaces.structured import Image, Set
from .plan import Plan


@functools.singledispatch
def default_net(space: Space, plan: Plan, **shapes: Any) -> Callable:
    sizes = plan.width, plan.expansion * plan.width, plan.blocks
    return TimeDependentResNet(
        shapes.pop("shape"), *sizes, compute_dtype=plan.compute_dtype, **shapes
    )


@default_net.register
def _(space: Image, plan: Plan, *, shape: Shape, **shapes: Any) -> Callable:
    return PatchMixer(shape, plan.width, plan.blocks, compute_dtype=plan.compute_dtype, **shapes)


@default_net.register
def _(space: Set, plan: Plan, *, shape: Shape, **shapes: Any) -> Callable:
    return DeepSet(shape, plan.width, plan.blocks, **shapes)
