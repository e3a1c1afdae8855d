"""Reading a traced function."""

from collections.abc import Iterator
from typing import Any

import jax.core


def results(node: Any) -> Iterator[jax.core.ShapedArray]:
    """The shape and type of every array that a jaxpr computes, at any depth."""
    if isinstance(node, tuple | list):
        for item in node:
            yield from results(item)
    for equation in getattr(node, "eqns", ()):
        yield from (v.aval for v in equation.outvars if isinstance(v.aval, jax.core.ShapedArray))
        yield from results(list(equation.params.values()))
