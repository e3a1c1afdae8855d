"""Sampling and scoring categories on the masked path (Campbell et al. 2024; Gat et al. 2024).

Each step unmasks one group of variables, independently given what is known. The groups are
fixed, so the chain rule gives the exact probability of a sample.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

Values = Float[Array, " d"]
Mask = Bool[Array, " d"]
#: `(values, known)` to pairs of some variables' indices and their categories' log-probabilities.
Predictor = Callable[[Values, Mask], list[tuple[np.ndarray, Array]]]


def schedule(is_masked: Bool[np.ndarray, " d"], steps: int | None) -> Int[np.ndarray, " d"]:
    """The step at which each variable is unmasked, or -1. Those of one step lie far apart."""
    rank = np.cumsum(is_masked) - 1
    return np.where(is_masked, rank if steps is None else rank % steps, -1)


def sample(
    predict: Predictor,
    values: Values,
    known: Mask,
    wanted: Mask,
    groups: np.ndarray,
    key: PRNGKeyArray,
    barred: Int[Array, " d"] | None = None,
) -> tuple[Values, Mask]:
    """The values with the `wanted` ones drawn, never as their `barred` category."""
    # Each variable is drawn once, so one number each serves all the steps.
    levels = jax.random.uniform(key, values.shape)

    def step(carry: tuple[Values, Mask], group: Array) -> tuple[tuple[Values, Mask], None]:
        values, known = carry
        drawn, is_due = values, wanted & (groups == group)
        for indices, log_p in predict(values, known):
            if barred is not None:
                log_p = jnp.where(
                    barred[indices, None] == jnp.arange(log_p.shape[1]), -jnp.inf, log_p
                )
            totals = jnp.cumsum(jnp.exp(log_p - log_p.max(1, keepdims=True)), 1)
            choices = jnp.sum(totals <= levels[indices, None] * totals[:, -1:], 1)
            drawn = drawn.at[indices].set(
                jnp.minimum(choices, totals.argmax(1)).astype(values.dtype)
            )
        return (jnp.where(is_due, drawn, values), known | is_due), None

    return jax.lax.scan(step, (values, known), jnp.arange(groups.max() + 1))[0]


def log_prob(
    predict: Predictor, values: Values, known: Mask, wanted: Mask, groups: np.ndarray
) -> Float[Array, ""]:
    """The log-probability that `sample` draws the `wanted` values."""

    def step(group: Array) -> Array:
        earlier = known | (wanted & (groups >= 0) & (groups < group))
        return jnp.sum(
            jnp.where(wanted & (groups == group), of_values(predict(values, earlier), values), 0)
        )

    return jnp.sum(jax.lax.map(step, jnp.arange(groups.max() + 1)))


def of_values(predictions: list, values: Values) -> Values:
    """The log-probability of each discrete variable's own value."""
    found = jnp.zeros_like(values)
    for indices, log_p in predictions:
        is_own = values[indices, None] == jnp.arange(log_p.shape[1])
        found = found.at[indices].set(jnp.sum(jnp.where(is_own, log_p, 0), 1))
    return found
