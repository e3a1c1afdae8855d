"""The pure `init` and `step` beneath the Trainer."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree, UInt32

from .._core.checks import THREEFRY, as_key, check_count
from .._core.frozen import trainable

Metrics = dict[str, Float[Array, ""]]

#: `objective(model, batch, key)` returns a loss, or a loss and a dict of scalar metrics.
Objective = Callable[[Any, Any, PRNGKeyArray], Any]

_SMALL_LEAF = 2**17
_RESERVED = {"step", "skipped", "validation", "validation_step"}


class TrainState(eqx.Module):
    """Everything that one training step reads and writes.

    Attributes:
        model: The model with its current weights.
        average: The model with the EMA of its weights, in at least float32, or None.
        optimizer: The optax state.
        seed: With `step`, it fixes all the randomness of a step.
        step: The steps taken.
        skipped: How many of them changed nothing because they were not finite.
        streak: How many of those came last, in a row.
    """

    model: Any
    average: Any
    optimizer: optax.OptState
    seed: UInt32[Array, "2"]
    step: Int[Array, ""]
    skipped: Int[Array, ""]
    streak: Int[Array, ""]


def step_keys(seed: UInt32[Array, "2"], step: Int[Array, ""]) -> PRNGKeyArray:
    """Two keys for a step: one to choose its batch and one for its objective."""
    key = jax.random.wrap_key_data(seed, impl=THREEFRY)
    return jax.random.split(jax.random.fold_in(key, step))


@dataclasses.dataclass(frozen=True, eq=False)
class Learner:
    """Pure functions for writing your own loop. Both work under `jit` and `scan`.

    Attributes:
        objective: `objective(model, batch, key) -> (loss, {"name": scalar})`.
        optimizer: An optax optimiser.
        average: The decay of an EMA of the weights, such as 0.999.
        accumulate: The number of parts in which each batch is worked, to save memory.
            Each part gets its own key.
        frozen: Picks parts of the model to leave alone, as in `lambda model: model.encoder`.

    Example:
        ```python
        learner = gx.Learner(lambda w, batch, key: jnp.mean((w - batch) ** 2), optax.sgd(0.1))
        state = learner.init(jnp.zeros(2), key=jax.random.key(0))
        state, metrics = eqx.filter_jit(learner.step)(state, jnp.ones((8, 2)))
        ```
    """

    objective: Objective
    optimizer: optax.GradientTransformation
    average: float | None = None
    accumulate: int = 1
    frozen: Callable[[Any], Any] | None = None

    def __post_init__(self) -> None:
        check_count(self.accumulate, "accumulate")
        if self.average is not None and not 0 < self.average < 1:
            raise ValueError(f"`average` is a decay between 0 and 1, not {self.average}.")
        if not hasattr(self.optimizer, "update"):
            raise TypeError("`optimizer` must be an optax optimiser, such as optax.adam(1e-3).")

    def trained(self, model: PyTree) -> PyTree[bool]:
        """True at each leaf that the optimiser changes."""
        mask = trainable(model)
        if self.frozen is None:
            return mask
        held = eqx.tree_at(self.frozen, model, replace_fn=_hide, is_leaf=lambda x: x is None)
        return jax.tree.map(lambda train, leaf: train and leaf is not None, mask, held)

    def init(self, model: PyTree, *, key: PRNGKeyArray) -> TrainState:
        """The state before the first step."""
        weights, rest = eqx.partition(model, self.trained(model))
        if not jax.tree.leaves(weights):
            raise ValueError("The model has no floating-point arrays to train.")
        zero = jnp.zeros((), jnp.int32)
        seed = jax.random.bits(as_key(key), (2,), jnp.uint32)
        # In bfloat16, the small steps of an EMA would be rounded away.
        average = None if self.average is None else eqx.combine(jax.tree.map(_wide, weights), rest)
        optimizer = _on_plain_weights(self.optimizer).init(weights)
        return TrainState(model, average, optimizer, seed, zero, zero, zero)

    def update(
        self, gradient: PyTree, state: optax.OptState, weights: PyTree, value: Array, loss: Callable
    ) -> tuple[PyTree, optax.OptState]:
        """The optimiser's update, given all that a line search or a Hessian estimate asks for."""
        optimizer = optax.with_extra_args_support(_on_plain_weights(self.optimizer))
        extra = {"value": value, "grad": gradient, "value_fn": loss}
        # A line search refuses arguments that it does not use, so only Sophia gets this one.
        if any(map(_is_sophia, jax.tree.leaves(state, _is_sophia))):
            extra["obj_fn"] = loss
        return optimizer.update(gradient, state, weights, **extra)

    def step(self, state: TrainState, batch: PyTree) -> tuple[TrainState, Metrics]:
        """One update. If its loss, gradient or update is not finite, only the counts change."""
        mask = self.trained(state.model)
        weights, rest = eqx.partition(state.model, mask)
        key = step_keys(state.seed, state.step)[1]

        def loss(weights: PyTree, batch: PyTree, key: PRNGKeyArray) -> tuple[Array, Metrics]:
            metrics = _as_metrics(self.objective(eqx.combine(weights, rest), batch, key))
            return metrics["loss"], metrics

        gradient, metrics = self._gradient(loss, weights, batch, key)
        # For complex weights, JAX's gradient is the conjugate of the direction of ascent.
        gradient = jax.tree.map(jnp.conj, gradient)
        updates, optimizer = self.update(
            gradient, state.optimizer, weights, metrics["loss"], lambda w: loss(w, batch, key)[0]
        )
        # Squares, because a gradient whose square overflows would ruin Adam's second moment.
        size = _sum_of_squares(gradient, updates)
        finite = jnp.isfinite(metrics["loss"] + size)

        def choose(new: PyTree, old: PyTree) -> PyTree:
            return jax.tree.map(lambda a, b: jnp.where(finite, a, b), new, old)

        weights = choose(optax.apply_updates(weights, updates), weights)
        average = None
        if self.average is not None:
            # A short memory at first, so that the average soon forgets the initial weights.
            decay = jnp.minimum(self.average, (1 + state.step) / (10 + state.step))
            old = eqx.filter(state.average, mask)
            new = jax.tree.map(
                lambda a, w: (a + (1 - decay) * (w - a)).astype(a.dtype), old, weights
            )
            average = eqx.combine(choose(new, old), rest)
        state = TrainState(
            eqx.combine(weights, rest),
            average,
            choose(optimizer, state.optimizer),
            state.seed,
            state.step + 1,
            state.skipped + ~finite,
            jnp.where(finite, 0, state.streak + 1),
        )
        return state, metrics

    def _gradient(
        self, loss: Callable, weights: PyTree, batch: PyTree, key: PRNGKeyArray
    ) -> tuple[PyTree, Metrics]:
        gradient = jax.grad(loss, has_aux=True)
        if self.accumulate == 1:
            return gradient(weights, batch, key)

        def add(total: PyTree, part: tuple) -> tuple[PyTree, Metrics]:
            part_gradient, metrics = gradient(weights, *part)
            return optax.tree.add_scale(total, 1 / self.accumulate, part_gradient), metrics

        parts = jax.tree.map(self._split, batch), jax.random.split(key, self.accumulate)
        total, metrics = jax.lax.scan(add, optax.tree.zeros_like(weights), parts)
        return total, jax.tree.map(jnp.mean, metrics)

    def _split(self, leaf: Array) -> Array:
        if leaf.ndim == 0 or len(leaf) % self.accumulate:
            raise ValueError(
                f"A batch of shape {leaf.shape} does not divide into {self.accumulate} parts. "
                "Use a batch size that is a multiple of `accumulate`."
            )
        return leaf.reshape(self.accumulate, -1, *leaf.shape[1:])


def _on_plain_weights(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    """`optax.lookahead` wants a pair of weights, so its slow ones are kept in its state."""
    if not getattr(optimizer.update, "__qualname__", "").startswith("lookahead."):
        return optimizer

    def init(weights: PyTree) -> tuple:
        return optimizer.init(optax.LookaheadParams(weights, weights)), weights

    def update(gradient: PyTree, state: tuple, weights: PyTree) -> tuple:
        inner, slow = state
        updates: Any
        updates, inner = optimizer.update(gradient, inner, optax.LookaheadParams(weights, slow))
        return updates.fast, (inner, optax.apply_updates(slow, updates.slow))

    return optax.GradientTransformation(init, update)  # pyright: ignore[reportArgumentType]


def _is_sophia(state: optax.OptState) -> bool:
    return isinstance(state, optax.contrib.SophiaState)


def _wide(array: Array) -> Array:
    return array.astype(jnp.promote_types(array.dtype, "float32"))


def _hide(part: PyTree) -> PyTree:
    return jax.tree.map(lambda _: None, part)


def _sum_of_squares(*trees: PyTree[Array]) -> Array:
    """Over trees of one structure."""
    squares = jax.tree.map(lambda *like: sum(jnp.abs(_wide(a)).ravel() ** 2 for a in like), *trees)
    # Each reduction is a kernel to compile and to launch, so the small leaves share one.
    leaves = jax.tree.leaves(squares)
    small = [leaf for leaf in leaves if leaf.size <= _SMALL_LEAF]
    parts = [leaf for leaf in leaves if leaf.size > _SMALL_LEAF]
    return sum(jnp.sum(part) for part in parts + ([jnp.concatenate(small)] if small else []))  # pyright: ignore[reportReturnType]


def _as_metrics(output: Any) -> Metrics:
    loss, extra = output if isinstance(output, tuple) else (output, {})
    if not isinstance(extra, dict) or extra.keys() & _RESERVED:
        raise ValueError(
            "An objective returns `loss` or `(loss, {name: scalar})`, with names other than "
            f"{sorted(_RESERVED)}."
        )
    metrics = {name: jnp.asarray(value) for name, value in {**extra, "loss": loss}.items()}
    for name, value in metrics.items():
        if value.shape:
            raise ValueError(f"The objective's `{name}` has shape {value.shape}. Return its mean.")
    return metrics
