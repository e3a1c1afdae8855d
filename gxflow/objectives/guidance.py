"""Training classifier-free guidance into a flow map (Geng et al. 2025)."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ..models.conditions import Code
from ..models.flow_map import FlowMap
from .ends import Ends, encoded


def guided_ends(model: FlowMap, scale: float, t: Array, xt: Array, ends: Ends) -> Ends:
    """Other ends for the same `xt`, whose mean velocity is the guided one.

    The unconditional velocity is the model's own, which the rows with no condition train.
    """
    if scale == 1:
        return ends
    if not model.label_dropout or not model.manifold.is_flat:
        raise ValueError(
            "Guidance is trained from dropped conditions, in a flat space. Pass conditions and a "
            "`label_dropout` above 0, or leave out `guidance`."
        )

    def shifted(
        t: Array, xt: Array, x0: Array, x1: Array, cond: Any, code: Code
    ) -> tuple[Array, Array]:
        at, plain = model.path.coefficients(t), model.field.velocity(t, xt, model.dropped(code))
        is_dropped = jnp.isnan(cond).all() if model.classes is None else cond == model.classes
        change = jnp.where(is_dropped, 0, scale - 1) * (model.path.velocity(t, x0, x1) - plain)
        change = jax.lax.stop_gradient(change) / at.determinant
        return x0 - at.alpha * change, x1 + at.sigma * change

    x0, x1 = jax.vmap(shifted)(t, xt, *ends[:3], encoded(model, ends))
    return ends._replace(x0=x0, x1=x1)
