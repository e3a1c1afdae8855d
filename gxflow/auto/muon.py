"""The default optimiser: Muon (Jordan et al. 2024) on hidden matrices, and Adam on the rest."""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int, PyTree

from ..training.packing import Packing
from .stacking import Layout, Stacked

_SMALLEST_SIDE = 32
_MUON_DECAY, _ADAM_DECAYS = 0.95, (0.9, 0.99)
_QUINTIC, _ITERATIONS = (3.4445, -4.775, 2.0315), 5
# The attributes under which gxflow's nets keep embeddings, and their first and last layers.
_OUTER = {
    "first",
    "last",
    "gain",
    "positions",
    "labels",
    "values",
    "embeddings",
    "inputs",
    "outputs",
}


class MuonState(NamedTuple):
    count: Int[Array, ""]
    momentum: PyTree[Array]
    variance: PyTree[Array]  # of the weights that Adam trains


@dataclasses.dataclass(frozen=True)
class Muon:
    """An optax optimiser whose rates warm up briefly, then decay linearly to 0 at `steps`.

    Attributes:
        outer: Whether Muon also takes large embeddings and first and last layers.
        weight_decay: The share of each weight lost in a step at the full rate.
    """

    muon_rate: float
    adam_rate: float
    steps: int
    outer: bool = False
    weight_decay: float = 0.0

    @property
    def description(self) -> dict[str, Any]:
        """What a resumed run must agree with. It leaves `steps` out, so a run can be extended."""
        return {"rates": [self.muon_rate, self.adam_rate]}

    def init(self, weights: PyTree) -> MuonState:
        zeros = jax.tree.map(lambda w: jnp.zeros_like(w, jnp.promote_types(w.dtype, "f4")), weights)
        variance = eqx.filter(zeros, self._is_hidden(weights), inverse=True)
        return MuonState(jnp.zeros((), jnp.int32), zeros, variance)

    def update(
        self, gradient: PyTree, state: MuonState, weights: PyTree = None
    ) -> tuple[PyTree, MuonState]:
        count, hidden = state.count + 1, self._is_hidden(gradient)
        (hidden_gradient, gradient), (hidden_momentum, momentum) = (
            eqx.partition(tree, hidden) for tree in (gradient, state.momentum)
        )
        adam = optax.scale_by_adam(*_ADAM_DECAYS)
        moments: Any = optax.ScaleByAdamState(state.count, momentum, state.variance)
        adam_step, moments = adam.update(gradient, moments)

        hidden_momentum = optax.tree.update_moment(hidden_gradient, hidden_momentum, _MUON_DECAY, 1)
        nesterov = optax.tree.update_moment(
            optax.tree.bias_correction(hidden_gradient, _MUON_DECAY, count),
            optax.tree.bias_correction(hidden_momentum, _MUON_DECAY, count + 1),
            _MUON_DECAY,
            1,
        )
        if isinstance(nesterov, Stacked):
            muon_step = _orthogonalized(nesterov)
        else:
            layout = Layout(nesterov, jax.tree.map(lambda _: True, nesterov))
            muon_step = layout.unpack(_orthogonalized(layout.pack(nesterov)))

        schedule = jnp.minimum(
            count / (min(50, self.steps // 10) + 1), 1 - state.count / self.steps
        )
        updates = eqx.combine(
            optax.tree.scale(-self.muon_rate * schedule, muon_step),
            optax.tree.scale(-self.adam_rate * schedule, adam_step),
        )
        if self.weight_decay:
            decay = self.weight_decay * schedule
            updates = jax.tree.map(lambda u, w: u - decay * w, updates, weights)
        return updates, MuonState(count, eqx.combine(hidden_momentum, moments.mu), moments.nu)

    def packing(self, weights: PyTree) -> Packing:
        """Weights and state as a few large arrays, on which `update` does just the same."""
        hidden = self._is_hidden(weights)
        layout = Layout(weights, hidden)

        def pack_state(state: MuonState) -> MuonState:
            return MuonState(state.count, layout.pack(state.momentum), layout.pack(state.variance))

        def unpack_state(state: MuonState) -> MuonState:
            return MuonState(
                state.count, layout.unpack(state.momentum), layout.unpack(state.variance)
            )

        return Packing(layout.pack, layout.unpack, pack_state, unpack_state)

    def _is_hidden(self, weights: PyTree) -> PyTree[bool]:
        if isinstance(weights, Stacked):
            return jax.tree.map(lambda part: part.ndim == 3, weights)
        outer = set() if self.outer else _outer_paths(weights)
        return jax.tree.map_with_path(
            lambda path, w: w.ndim == 2 and min(w.shape) >= _SMALLEST_SIDE and path not in outer,
            weights,
        )


def _outer_paths(weights: PyTree) -> set[tuple]:
    """Where the embeddings and the first and last layers are, in our nets and in Equinox's."""

    def is_outer_module(node: Any) -> bool:
        return isinstance(node, eqx.nn.MLP | eqx.nn.Embedding)

    paths = set()
    for path, node in jax.tree.leaves_with_path(weights, is_outer_module):
        inner = [p for p, w in jax.tree.leaves_with_path(node) if w.ndim == 2]
        if is_outer_module(node) or _OUTER & {getattr(entry, "name", None) for entry in path}:
            paths |= {path + p for p in inner[:1] + inner[-1:]}
    return paths


def _orthogonalized(stacked: Stacked) -> Stacked:
    """Widening layers then take longer steps."""
    stacks = [
        _newton_schulz(stack) * np.sqrt(np.maximum(ratios, 1), dtype=np.float32)[:, None, None]
        for stack, ratios in zip(stacked.stacks, stacked.widenings, strict=True)
    ]
    return dataclasses.replace(stacked, stacks=stacks)


def _newton_schulz(stack: Float[Array, "k short long"]) -> Float[Array, "k short long"]:
    """Bring every singular value close to 1."""
    a, b, c = _QUINTIC

    def iterate(_: Array, x: Array) -> Array:
        gram, identity = x @ x.conj().mT, jnp.eye(x.shape[1], dtype=x.dtype)
        return (a * identity + b * gram + c * (gram @ gram)) @ x

    norms = jnp.linalg.norm(stack, axis=(1, 2), keepdims=True)
    return jax.lax.fori_loop(0, _ITERATIONS, iterate, stack / (norms + 1e-8))
