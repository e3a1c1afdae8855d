"""Training data, checked and described."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax

from .._core.checks import Shape, float_dtype
from ..objectives.method import Parts
from ..spaces.variables import Variables
from .dataset import Dataset


@dataclasses.dataclass(frozen=True)
class Problem:
    """What `train` has made of the user's data.

    Attributes:
        data: The rows that batches are drawn from.
        parts: The model's pieces, all but the net.
        finish: Turns the trained flow into what the user gets.
        roles: What each number is, where that says more than the space does.
    """

    data: Dataset
    parts: Parts
    finish: Callable[[Any], Any] = lambda model: model
    roles: Variables | None = None

    @functools.cached_property
    def variables(self) -> Variables:
        return self.parts.space.variables(self.parts.shape) if self.roles is None else self.roles

    @functools.cached_property
    def net_shape(self) -> Shape:
        """The shape of a sample as the net sees it."""
        sample = jax.ShapeDtypeStruct(self.parts.shape, float_dtype())
        return eqx.filter_eval_shape(self.parts.space.manifold.embed, sample).shape

    @functools.cached_property
    def net_cond_shape(self) -> Shape | None:
        """The shape of the real condition that reaches the net, if one does."""
        encoder, shape = self.parts.encoder, self.parts.cond_shape
        if self.parts.density_net is not None:
            return (self.parts.density_net.features,)
        if encoder is None or shape is None:
            return shape
        code = eqx.filter_eval_shape(encoder, jax.ShapeDtypeStruct(shape, float_dtype()))
        return None if code is None else code.shape

    @property
    def cond_size(self) -> int:
        shape = self.net_cond_shape
        return min(self.parts.classes or 0, 4) if shape is None else math.prod(shape)
