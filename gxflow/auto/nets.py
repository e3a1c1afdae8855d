"""The net that suits each space."""

import functools
import math
from collections.abc import Callable
from typing import Any

from .._core.checks import Shape
from ..nn.mixer import PatchMixer, ShiftMixer
from ..nn.resnet import TimeDependentResNet
from ..nn.sets import DeepSet
from ..nn.transformer import Transformer
from ..nn.unet import UNet
from ..spaces.base import Space
from ..spaces.structured import Image, Set
from .plan import Plan


@functools.singledispatch
def default_net(space: Space, plan: Plan, told: Space | None, **shapes: Any) -> Callable:
    """`told` is the space of a condition that has no summary net."""
    sizes = plan.width, plan.expansion * plan.width, plan.blocks
    return TimeDependentResNet(
        shapes.pop("shape"), *sizes, compute_dtype=plan.compute_dtype, **shapes
    )


@default_net.register
def _(space: Image, plan: Plan, told: Space | None, *, shape: Shape, **shapes: Any) -> Callable:
    sizes = shape, plan.width, plan.blocks
    options: dict = shapes | {"compute_dtype": plan.compute_dtype}
    if plan.image_net == "mixer":
        return (PatchMixer if plan.version == 1 else ShiftMixer)(*sizes, **options)
    side, is_large = max(shape[:2]), plan.compute_dtype is not None
    options |= {"cond_space": told, "dropout": 0.1 * is_large}
    if plan.image_net == "dit":
        return Transformer(*sizes, patch=math.ceil(side / (16 if is_large else 8)), **options)
    levels = max(math.ceil(math.log2(side / 8)), 1)  # down to 8 x 8
    return UNet(*sizes, multipliers=(1, *[2] * levels), attention=16 * is_large, **options)


@default_net.register
def _(space: Set, plan: Plan, told: Space | None, *, shape: Shape, **shapes: Any) -> Callable:
    return DeepSet(shape, plan.width, plan.blocks, **shapes)
