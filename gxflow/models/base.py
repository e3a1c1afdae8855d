"""What flows and flow maps share: units, a source, conditions and guidance."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from ..checks import Shape, ShapeLike, as_optional_shape, as_shape, check_count, is_concrete
from ..distributions import Gaussian, ProbabilityDistribution
from ..rows import Rows, fold_each
from ..transforms import Identity, Transform
from .fields import Code, NetField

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

    def _starts(self, rows: Rows) -> Array:
        """The rows' source points if they have them, or else fresh ones, in the field's units."""
        x0 = rows.data[0]
        if x0 is None:
            return jax.vmap(self.draw_start)(fold_each(rows.keys, 0))
        return self.source_transform.forward(x0)

    def _usable(self, cond: Array | None, rows: Array) -> tuple[Array | None, Bool[Array, " n"]]:
        """Conditions with the bad ones replaced, so that they spoil no gradient, and a mask."""
        if cond is None:
            return None, jnp.ones(rows.shape[0], bool)
        good = jnp.isfinite(cond) if self.classes is None else (cond >= 0) & (cond < self.classes)
        return jnp.where(good, cond, 0), good.all(tuple(range(1, cond.ndim)))

    def _checked_guidance(self, guidance: ArrayLike | None) -> Any:
        if guidance is None:
            return None
        if self.label_dropout:
            return np.float32(guidance) if is_concrete(guidance) else guidance  # pyright: ignore[reportArgumentType]
        if is_concrete(guidance) and guidance == 1:
            return None
        raise ValueError(
            "Guidance needs a model trained on labels with some of them dropped. "
            "Train with labels and `label_dropout` above 0, or leave out `guidance`."
        )

    def _guided(
        self, predict: Callable[[Code], Array], code: Code, guidance: Float[Array, ""] | None
    ) -> Array:
        """Classifier-free guidance (Ho and Salimans 2022) of any prediction from a label."""
        if guidance is None:
            return predict(code)
        labels = jnp.stack([code.value, jnp.full_like(code.value, self.classes or 0)])
        labelled, unlabelled = jax.vmap(lambda y: predict(code._replace(value=y)))(labels)
        return unlabelled + guidance * (labelled - unlabelled)

    def _finished(self, z: Array) -> tuple[Array, Float[Array, " n"]]:
        """Samples in the user's units, and a NaN for each failed row, which uint8 cannot hold."""
        finite = jnp.isfinite(z).all(tuple(range(1, z.ndim)))
        return self.transform.inverse(z), jnp.where(finite, 0.0, jnp.nan)
