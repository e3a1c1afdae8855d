"""What every net of gxflow's says about itself."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from .._core.checks import Shape, ShapeLike, as_optional_shape, as_shape, check_count


class Net(eqx.Module):
    """A function of one sample. A model takes its kind of condition from these fields."""

    shape: Shape = eqx.field(static=True)
    cond_shape: Shape | None = eqx.field(static=True)
    classes: int | None = eqx.field(static=True)

    def __init__(
        self, shape: ShapeLike, cond_shape: ShapeLike | None, classes: int | None, **sizes: Any
    ) -> None:
        for name, value in sizes.items():
            check_count(value, name)
        self.shape, self.cond_shape = as_shape(shape), as_optional_shape(cond_shape)
        self.classes = classes


def check_one_sample(x: Array, shape: Shape) -> None:
    if jnp.shape(x) != shape:
        raise ValueError(
            f"This net takes one sample of shape {shape}, not {jnp.shape(x)}. "
            "Use jax.vmap for a batch."
        )
