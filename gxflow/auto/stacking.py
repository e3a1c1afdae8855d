"""A tree of weights as a few large arrays: stacks of like matrices, and one vector of the rest."""

import collections
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree


class Stacked(eqx.Module):
    """`widenings` holds each stacked matrix's outputs over its inputs."""

    stacks: list[Float[Array, "k short long"]]
    vectors: list[Float[Array, " n"]]
    widenings: tuple[tuple[float, ...], ...] = eqx.field(static=True)


class Layout:
    """Where each array of a tree goes. Trees that lack all the stacked ones fit it too."""

    def __init__(self, like: PyTree[Array], is_stacked: PyTree[bool]) -> None:
        leaves, self.structure = jax.tree.flatten(like)
        self.shapes = [leaf.shape for leaf in leaves]
        stacks, vectors = collections.defaultdict(list), collections.defaultdict(list)
        flags = jax.tree.leaves(is_stacked)
        for index, (leaf, stacked) in enumerate(zip(leaves, flags, strict=True)):
            group = stacks[leaf.dtype, *sorted(leaf.shape)] if stacked else vectors[leaf.dtype]
            group.append(index)
        self.stacks = list(stacks.values())
        # With like shapes side by side, a net that joins them reads one slice.
        self.vectors = [sorted(group, key=self.shapes.__getitem__) for group in vectors.values()]
        ratios = jax.tree.leaves(jax.tree.map(_widenings, like, is_leaf=_is_linear))
        self.widenings = tuple(tuple(ratios[index] for index in group) for group in self.stacks)

    def pack(self, tree: PyTree[Array]) -> Stacked:
        leaves = self.structure.flatten_up_to(tree)
        stacks: list[Any] = [
            None
            if leaves[group[0]] is None
            else jnp.stack([self._wide(i, leaves[i]) for i in group])
            for group in self.stacks
        ]
        vectors = [jnp.concatenate([leaves[i].ravel() for i in group]) for group in self.vectors]
        return Stacked(stacks, vectors, self.widenings)

    def unpack(self, stacked: Stacked) -> PyTree[Array]:
        leaves: list[Any] = [None] * len(self.shapes)
        for group, stack in zip(self.stacks, stacked.stacks, strict=True):
            for index, matrix in zip(
                group, () if stack is None else jnp.unstack(stack), strict=False
            ):
                leaves[index] = self._wide(index, matrix)
        for group, vector in zip(self.vectors, stacked.vectors, strict=True):
            edges = np.cumsum([math.prod(self.shapes[index]) for index in group])[:-1]
            for index, part in zip(group, jnp.split(vector, edges), strict=True):
                leaves[index] = part.reshape(self.shapes[index])
        return jax.tree.unflatten(self.structure, leaves)

    def _wide(self, index: int, matrix: Array) -> Array:
        return matrix.T if self.shapes[index][0] > self.shapes[index][1] else matrix


def _is_linear(node: Any) -> bool:
    return isinstance(node, eqx.nn.Linear)


def _widenings(node: Any) -> PyTree[float]:
    """Equinox's layers have their outputs first, and ours last."""
    power = -1 if _is_linear(node) else 1
    return jax.tree.map(
        lambda w: (w.shape[1] / w.shape[0]) ** power if w.ndim == 2 and w.size else 1.0, node
    )
