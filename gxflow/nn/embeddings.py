"""Times and conditions as feature vectors."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .._core.checks import Shape, check_count
from ..storage import register
from .layers import Dense, normal


def fourier_features(t: ArrayLike, frequencies: int) -> Float[Array, " 2*frequencies"]:
    """Sines and cosines of `t`, in at least float32.

    The frequencies are low multiples of a quarter turn: a field that is smooth in time
    takes few solver steps. They are constants, so no optimiser can change them.
    """
    t = jnp.asarray(t, jnp.promote_types(jnp.result_type(t), jnp.float32))
    # A cosine is a sine a quarter turn on, which spares joining the two.
    turns, phases = np.tile(np.arange(1, frequencies + 1), 2), np.repeat([0, 1], frequencies)
    return jnp.sin(np.pi / 2 * (t * turns.astype(t.dtype) + phases.astype(t.dtype)))


@register
class Context(eqx.Module):
    """One vector from one or two times and a condition, for modulating a net's blocks."""

    time: Dense
    labels: Float[Array, "classes+1 size"] | None
    values: Dense | None
    frequencies: int = eqx.field(static=True)
    times: int = eqx.field(static=True)

    def __init__(
        self,
        size: int,
        *,
        frequencies: int,
        times: int,
        cond_shape: Shape | None,
        classes: int | None,
        key: PRNGKeyArray,
    ) -> None:
        if times not in (1, 2):
            raise ValueError(f"`times` must be 1 (a field) or 2 (a flow map), not {times!r}.")
        if cond_shape is not None and classes is not None:
            raise ValueError("Pass `cond_shape` for real conditions or `classes`, not both.")
        if classes is not None:
            check_count(classes, "classes")
        time_key, cond_key = jax.random.split(key)
        self.time = Dense(2 * frequencies * times, size, key=time_key, gain=2.0)
        # The last row stands for a dropped label.
        self.labels = None if classes is None else normal(cond_key, (classes + 1, size), 1.0)
        self.values = (
            None if cond_shape is None else Dense(math.prod(cond_shape), size, key=cond_key)
        )
        self.frequencies = frequencies
        self.times = times

    def __call__(
        self, t: ArrayLike, cond: Array | None, t_to: ArrayLike | None = None
    ) -> Float[Array, " size"]:
        conditional = self.labels is not None or self.values is not None
        if conditional != (cond is not None):
            raise ValueError(
                "This net needs a condition: pass `cond`."
                if conditional
                else "This net takes no condition: build it with `cond_shape=` or `classes=`."
            )
        if t_to is not None and self.times == 1:
            raise ValueError("A flow map needs a net that takes two times: build it with times=2.")
        features = self.features(t)
        if self.times == 2:
            jump = 0.0 if t_to is None else jnp.subtract(t_to, t)
            features = jnp.concatenate([features, self.features(jump)])
        context = self.of_times(features)
        if self.labels is not None:
            context += self.labels.at[cond].get(mode="fill", wrap_negative_indices=False)
        if self.values is not None and cond is not None:
            context += self.values(jnp.ravel(cond).astype(context.dtype))
        return jax.nn.silu(context)

    def features(self, t: ArrayLike) -> Array:
        return fourier_features(t, self.frequencies)

    def of_times(self, features: Array) -> Array:
        return self.time(features)
