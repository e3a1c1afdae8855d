"""What flows and flow maps share: units, a source, conditions and guidance."""

import copy
from typing import Any, TypeVar

import equinox as eqx
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from .._core.checks import Shape, ShapeLike, as_optional_shape, as_shape, check_count, is_concrete
from ..distributions import Gaussian, ProbabilityDistribution
from ..spaces.transforms import Identity, Transform
from .fields import Field, NetField

M = TypeVar("M", bound=eqx.Module)


def replaced(module: M, **fields: Any) -> M:
    """A copy with other fields. Unlike `eqx.tree_at`, it can replace one that has no leaves."""
    result = copy.copy(module)
    for name, value in fields.items():
        object.__setattr__(result, name, value)
    return result


class GenerativeModel(ProbabilityDistribution):
    """A field that carries a source distribution to the data.

    Attributes:
        transform: Between the user's units and the field's.
        explicit_source: A source in the user's units, or None for a standard normal in the field's.
        label_dropout: The share of labels that training replaces with the index `classes`.
    """

    field: eqx.AbstractVar[Field]
    transform: Transform
    explicit_source: ProbabilityDistribution | None
    shape: Shape = eqx.field(static=True)
    cond_shape: Shape | None = eqx.field(static=True)
    classes: int | None = eqx.field(static=True)
    label_dropout: float = eqx.field(static=True)

    def __init__(
        self,
        field: Any,
        shape: ShapeLike,
        cond_shape: ShapeLike | None,
        classes: int | None,
        label_dropout: float,
        source: ProbabilityDistribution | None,
        transform: Transform | None,
    ) -> None:
        if cond_shape is None and classes is None:
            net = field.net if isinstance(field, NetField) else field
            cond_shape, classes = getattr(net, "cond_shape", None), getattr(net, "classes", None)
        if cond_shape is not None and classes is not None:
            raise ValueError("Pass `cond_shape` for real conditions or `classes`, not both.")
        if classes is not None:
            check_count(classes, "classes")
        if not 0 <= label_dropout < 1 or (label_dropout and classes is None):
            raise ValueError("`label_dropout` must be at least 0 and below 1, and needs labels.")
        if source is not None and as_shape(source.shape) != as_shape(shape):
            raise ValueError(
                f"The source has shape {source.shape} but the data has shape {as_shape(shape)}. "
                "A flow cannot change the shape: give both the same one."
            )
        self.transform = transform or Identity()
        self.explicit_source = source
        self.shape = as_shape(shape)
        self.cond_shape = as_optional_shape(cond_shape)
        self.classes = classes
        self.label_dropout = float(label_dropout)

    @property
    def source(self) -> ProbabilityDistribution:
        """Where samples start: a standard normal, unless another source was given."""
        return Gaussian(self.shape) if self.explicit_source is None else self.explicit_source

    @property
    def source_transform(self) -> Transform:
        """From the source's units to the field's. A given source is in the user's units."""
        return Identity() if self.explicit_source is None else self.transform

    def draw_start(self, key: PRNGKeyArray) -> Array:
        """One source sample, in the field's units."""
        return self.source_transform.forward(self.source.sample_one(key, None).astype(float))

    def sample_one(self, key: PRNGKeyArray, cond: Array | None) -> Array:
        return self.sample(key, cond=cond)


def checked_guidance(model: GenerativeModel, guidance: ArrayLike | None) -> Any:
    if guidance is None:
        return None
    if model.label_dropout:
        return np.float32(guidance) if is_concrete(guidance) else guidance  # pyright: ignore[reportArgumentType]
    if is_concrete(guidance) and guidance == 1:
        return None
    raise ValueError(
        "Guidance needs a model trained on labels with some of them dropped. "
        "Train with labels and `label_dropout` above 0, or leave out `guidance`."
    )


def check_dequantizing_key(model: GenerativeModel, key: PRNGKeyArray | None) -> None:
    if key is None and model.transform.dequantizes:
        raise ValueError("This model adds noise to pixels and whole numbers: pass `key=`.")
