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
from ..spaces.base import Space
from ..spaces.variables import Variables
from .dataset import Dataset
from .summaries import is_read_directly


@dataclasses.dataclass(frozen=True)
class Problem:
    """What `train` has made of the user's data.

    Attributes:
        data: The rows that batches are drawn from.
        parts: The model's pieces, all but the net.
        finish: Turns the trained flow into what the user gets.
        roles: What each number is, where that says more than the space does.
        all_rows: The number of rows that training will see, if `data` has only some of them.
    """

    data: Dataset
    parts: Parts
    finish: Callable[[Any], Any] = lambda model: model
    roles: Variables | None = None
    all_rows: int | None = None

    @property
    def rows(self) -> float:
        """The effective number, which sizes the run."""
        return self.all_rows or self.data.ess

    @property
    def read_directly(self) -> Space | None:
        """The space of a condition whose tokens or pixels reach the net with no summary."""
        encoder: Any = self.parts.encoder
        if encoder is None or encoder.embedding is not None:
            return None
        shapes = self.parts.shape, self.net_cond_shape or ()
        return encoder.space if is_read_directly(self.parts.space, encoder.space, *shapes) else None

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
