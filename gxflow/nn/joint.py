"""Nets for a joint model, which see some variables, and predict the others."""

import abc
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from .._core.checks import Shape, device_floats
from ..spaces.variables import Variables
from ..storage import register
from .embeddings import Context
from .layers import Dense, normal, normalize
from .resnet import ResidualBlock
from .trunk import ByDistance, ByPair, Trunk

_HARMONICS, _MOST_PAIRED = 8, 32
_RARE = 64  # beyond this many categories, each starts with no meaning


class View(NamedTuple):
    """What a net sees of each variable. One that is neither known nor flowing shows only zeros."""

    channels: Float[Array, "d 2"]
    codes: Int[Array, " d"]
    known: Bool[Array, " d"]
    flowing: Bool[Array, " d"]

    def continuous_features(self) -> Float[Array, "d 6"]:
        states = jnp.stack([self.known, self.flowing], 1).astype(self.channels.dtype)
        values = states[:, :, None] * self.channels[:, None]
        return jnp.concatenate([states, values.reshape(-1, 4)], 1)


class Logits(NamedTuple):
    """The logits of the variables at some indices, which have equally many categories."""

    indices: np.ndarray
    values: Float[Array, "m size"]


@register
class Vocabulary(eqx.Module):
    """A vector for each category of some variables. Those of an ordered one vary smoothly."""

    embeddings: Float[Array, "categories width"]
    harmonics: Float[Array, "variables harmonics width"] | None
    sizes: tuple[int, ...] = eqx.field(static=True)
    ordered: tuple[int, ...] = eqx.field(static=True)

    def __init__(
        self, sizes: np.ndarray, ordered: np.ndarray, width: int, scale: float, key: PRNGKeyArray
    ) -> None:
        self.sizes, self.ordered = tuple(sizes.tolist()), tuple(ordered.tolist())
        own_key, smooth_key = jax.random.split(key)
        is_common = np.repeat((sizes <= _RARE) & (ordered == 0), sizes)[:, None]
        self.embeddings = device_floats(
            is_common * np.asarray(normal(own_key, (int(sizes.sum()), width), scale))
        )
        shape = (len(sizes), _HARMONICS, width)
        self.harmonics = normal(smooth_key, shape, scale) if ordered.any() else None

    @property
    def starts(self) -> np.ndarray:
        return np.cumsum([0, *self.sizes])

    def table(self) -> Float[Array, "categories width"]:
        if self.harmonics is None:
            return self.embeddings
        ranks = np.concatenate([(np.arange(size) + 0.5) / size for size in self.sizes])
        is_ordered = np.repeat(self.ordered, self.sizes)[:, None]
        orders = np.arange(1, _HARMONICS + 1)
        waves = np.cos(np.pi * ranks[:, None] * orders) / orders
        basis = (is_ordered * waves).astype(self.harmonics.dtype)
        owners = np.repeat(np.arange(len(self.sizes)), self.sizes)
        smooth = jnp.sum(basis[..., None] * self.harmonics[owners], 1)
        # An ordered category's own vector learns slowly, so that it leans on its neighbours.
        return smooth + (1 - 0.8 * is_ordered).astype(smooth.dtype) * self.embeddings


class JointNet(eqx.Module):
    """Predicts a velocity for each continuous variable, and logits for each discrete one."""

    variables: eqx.AbstractVar[Variables]

    @abc.abstractmethod
    def __call__(
        self, t: Array, view: View, cond: Array | None
    ) -> tuple[Float[Array, " d"], list[Logits]]:
        """A new net outputs zeros."""


@register
class JointMLP(JointNet):
    """A residual MLP on the sum of the variables' embeddings."""

    context: Context
    first: Dense
    inputs: Vocabulary
    blocks: tuple[ResidualBlock, ...]
    last: Dense
    gain: Dense
    outputs: Vocabulary
    variables: Variables

    def __init__(
        self,
        variables: Variables,
        width: int,
        blocks: int,
        *,
        cond_shape: Shape | None,
        classes: int | None,
        key: PRNGKeyArray,
    ) -> None:
        self.variables, numbers, context = variables, len(variables.continuous), max(16, width // 4)
        context_key, first_key, input_key, *keys = jax.random.split(key, blocks + 3)
        self.context = Context(
            context, frequencies=4, times=1, cond_shape=cond_shape, classes=classes, key=context_key
        )
        extra = 0 if cond_shape is None else int(np.prod(cond_shape))
        self.first = Dense(6 * numbers + extra + context, width, key=first_key, gain=1.5)
        kinds = [
            np.array(column, int)[self._by_size] for column in (variables.sizes, variables.ordered)
        ]
        self.inputs = Vocabulary(kinds[0], kinds[1], width, (1 + len(kinds[0])) ** -0.5, input_key)
        self.outputs = Vocabulary(kinds[0], kinds[1], width, 0.0, key)
        self.blocks = tuple(ResidualBlock(width, 2 * width, context, key=k) for k in keys)
        self.last = Dense(width, numbers, key=key, gain=0.0)
        self.gain = Dense(context, numbers, key=key, gain=0.0)

    @property
    def _by_size(self) -> np.ndarray:
        discrete = self.variables.discrete
        return discrete[np.argsort(np.array(self.variables.sizes, int)[discrete], kind="stable")]

    def __call__(
        self, t: Array, view: View, cond: Array | None
    ) -> tuple[Float[Array, " d"], list[Logits]]:
        continuous, discrete = self.variables.continuous, self._by_size
        context = self.context(t, cond)
        extra = [] if self.context.values is None or cond is None else [jnp.ravel(cond)]
        h = self.first(
            jnp.concatenate([view.continuous_features()[continuous].ravel(), *extra, context])
        )
        if len(discrete):
            vectors = self.inputs.table()[self.inputs.starts[:-1] + view.codes[discrete]]
            h += jnp.sum(view.known[discrete, None] * vectors, 0)
        for block in self.blocks:
            h = block(h, context)
        velocity = self.last(h) + self.gain(context) * view.channels[continuous, 0]
        flat, sizes = self.outputs.table() @ normalize(h), np.array(self.outputs.sizes, int)
        distinct, firsts = np.unique(sizes, return_index=True)
        parts = jnp.split(flat, self.outputs.starts[firsts[1:]]) if len(discrete) else []
        logits = [
            Logits(discrete[sizes == n], part.reshape(-1, n))
            for n, part in zip(distinct, parts, strict=True)
        ]
        return jnp.zeros(len(view.codes), h.dtype).at[continuous].set(velocity), logits


@register
class JointTransformer(JointNet):
    """A transformer with one token for each variable (Gloeckler et al. 2024)."""

    context: Context
    first: Float[Array, "kinds 7 width"]
    inputs: Vocabulary
    trunk: Trunk
    last: Float[Array, "kinds width"]
    outputs: Vocabulary
    variables: Variables

    def __init__(
        self,
        variables: Variables,
        width: int,
        blocks: int,
        *,
        cond_shape: Shape | None,
        classes: int | None,
        key: PRNGKeyArray,
    ) -> None:
        self.variables = variables
        context_key, first_key, input_key, trunk_key = jax.random.split(key, 4)
        self.context = Context(
            width, frequencies=4, times=1, cond_shape=cond_shape, classes=classes, key=context_key
        )
        examples = np.unique(_kinds(variables), return_index=True)[1]
        sizes, ordered = (
            np.array(column, int)[examples] for column in (variables.sizes, variables.ordered)
        )
        self.first = normal(first_key, (len(examples), 7, width), 0.5)
        self.inputs = Vocabulary(sizes, ordered, width, 1.0, input_key)
        self.outputs = Vocabulary(sizes, ordered, width, 0.0, key)
        is_series = len(variables.discrete) or len(variables) > _MOST_PAIRED
        # On a CPU, heads of under 16 numbers take twice as long.
        heads, bias = (4, ByDistance) if is_series else (max(width // 16, 1), ByPair)
        self.trunk = Trunk(len(variables), width, blocks, heads, bias=bias, key=trunk_key)
        self.last = normal(key, (len(examples), width), 0.0)

    def __call__(
        self, t: Array, view: View, cond: Array | None
    ) -> tuple[Float[Array, " d"], list[Logits]]:
        kinds, context = _kinds(self.variables), self.context(t, cond)
        features = jnp.pad(view.continuous_features(), ((0, 0), (0, 1)), constant_values=1)
        h = jnp.einsum("df,dfw->dw", features, self.first[kinds]) + context
        if len(self.variables.discrete):
            vectors = (
                self.inputs.table().at[self.inputs.starts[kinds] + view.codes].get(mode="clip")
            )
            h += (view.known & self.variables.is_discrete)[:, None] * vectors
        h = self.trunk(h, context)
        tables = jnp.split(self.outputs.table(), self.outputs.starts[1:-1])
        logits = [
            Logits(np.flatnonzero(kinds == kind), normalize(h[kinds == kind]) @ table.T)
            for kind, table in enumerate(tables)
            if len(table)
        ]
        return jnp.sum(h * self.last[kinds], 1), logits


def _kinds(variables: Variables) -> np.ndarray:
    """The numbers of one entry share their embedding, as they often play like roles."""
    kinds = np.where(variables.is_discrete, variables.kinds, -1 - np.array(variables.entries))
    return np.unique(kinds, return_inverse=True)[1]
