"""Stepping on a few large arrays in place of many small ones, each of which costs kernels."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
from jaxtyping import PRNGKeyArray, PyTree

from .learner import Learner, TrainState

Conversion = Callable[[PyTree], PyTree]


class Packing(NamedTuple):
    """What an optimiser's `packing(weights)` method gives, if it has one."""

    pack: Conversion
    unpack: Conversion
    pack_state: Conversion
    unpack_state: Conversion


def packed(
    learner: Learner, state: TrainState
) -> tuple[Learner, TrainState, Callable[[TrainState], TrainState]]:
    """A learner and a state that take the same steps, and the way back from such a state."""
    trained = learner.trained(state.model)
    weights, rest = eqx.partition(state.model, trained)
    packing: Packing = learner.optimizer.packing(weights)  # pyright: ignore[reportAttributeAccessIssue]

    def pack(model: PyTree) -> PyTree:
        return None if model is None else packing.pack(eqx.filter(model, trained))

    def unpack(weights: PyTree) -> PyTree:
        return None if weights is None else eqx.combine(packing.unpack(weights), rest)

    def convert(state: TrainState, of_model: Conversion, of_optimizer: Conversion) -> TrainState:
        models = {"model": of_model(state.model), "average": of_model(state.average)}
        return dataclasses.replace(state, **models, optimizer=of_optimizer(state.optimizer))

    def objective(weights: PyTree, batch: PyTree, key: PRNGKeyArray) -> Any:
        return learner.objective(unpack(weights), batch, key)

    return (
        dataclasses.replace(learner, objective=objective, frozen=None),
        convert(state, pack, packing.pack_state),
        lambda state: convert(state, unpack, packing.unpack_state),
    )
