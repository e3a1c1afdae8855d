"""Small arrays side by side in one buffer, so that one kernel updates them all."""

import itertools

import jax.numpy as jnp
from jaxtyping import Array

from .._core.checks import is_key

_SMALL = 2**16


class Packing:
    """Joins the small arrays of each type in a list, and parts them again."""

    def __init__(self, like: list[Array], *, enabled: bool = True) -> None:
        self.shapes = [array.shape for array in like]
        self.sizes = [array.size for array in like]
        self.alone: list[int] = []
        groups: dict[object, list[int]] = {}
        for index, array in enumerate(like):
            is_small = enabled and array.size <= _SMALL and not is_key(array)
            (groups.setdefault(array.dtype, []) if is_small else self.alone).append(index)
        self.groups = list(groups.values())

    def pack(self, arrays: list[Array]) -> list[Array]:
        joined = [jnp.concatenate([arrays[i].ravel() for i in group]) for group in self.groups]
        return joined + [arrays[index] for index in self.alone]

    def unpack(self, packed: list[Array]) -> list[Array]:
        arrays = dict(zip(self.alone, packed[len(self.groups) :], strict=True))
        for group, joined in zip(self.groups, packed, strict=False):
            edges = itertools.accumulate((self.sizes[index] for index in group), initial=0)
            for index, (start, stop) in zip(group, itertools.pairwise(edges), strict=True):
                arrays[index] = joined[start:stop].reshape(self.shapes[index])
        return [arrays[index] for index in range(len(arrays))]
