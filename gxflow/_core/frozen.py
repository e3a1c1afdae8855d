"""Which leaves of a model are trained."""

import equinox as eqx
import jax
from jaxtyping import PyTree


class Frozen(eqx.Module):
    """Base for parts of a model whose arrays are fixed, such as fitted scales.

    Weight decay shrinks every array that an optimiser sees, gradient or not, so the
    `Trainer` never shows it the arrays of a `Frozen` module.
    """


def trainable(model: PyTree) -> PyTree[bool]:
    """A filter for `eqx.partition`: true at each floating-point array that is not `Frozen`."""
    return jax.tree.map(
        lambda node: (
            jax.tree.map(lambda _: False, node)
            if isinstance(node, Frozen)
            else eqx.is_inexact_array(node)
        ),
        model,
        is_leaf=lambda node: isinstance(node, Frozen),
    )
