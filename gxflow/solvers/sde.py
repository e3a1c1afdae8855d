"""The SDE that has the same marginals as a flow-matched field."""

import math
from collections.abc import Callable
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ..paths import Path


def default_steps(noise: float) -> int:
    """The score's pull grows as `noise^2`, and the steps must resolve it to stay stable."""
    return 32 * 2 ** math.ceil(math.log2(1 + noise**2))


def solve_sde(
    velocity: Callable[[Array, Array], Array],
    path: Path,
    x0: Array,
    noise: Float[Array, ""],
    steps: int,
    key: PRNGKeyArray,
    adjoint: diffrax.AbstractAdjoint,
) -> Array:
    """Solve `dx = (v + g^2 score / 2) dt + g dW` from 0 to 1 with Heun's method.

    With `g^2 = noise^2 sigma (alpha' sigma - sigma' alpha)`, the score's denominator cancels,
    so the drift is finite at both ends. On the straight path, `g = noise sqrt(1 - t)`.
    """

    def clock(step: Any) -> tuple[Array, Array]:
        """The time and its rate: steps crowd towards the data, where the score is steep."""
        remaining = jnp.asarray(1 - step / steps, x0.dtype)
        return 1 - remaining**2, 2 * remaining / steps

    def drift(step: Any, x: Array, args: None) -> Array:
        t, rate = clock(step)
        at, v = path.coefficients(t), velocity(t, x)
        return rate * (v - noise**2 / 2 * (at.d_alpha * x - at.alpha * v))

    def spread(step: Any) -> Array:
        t, rate = clock(step)
        at = path.coefficients(t)
        return noise * jnp.sqrt(jnp.maximum(rate * at.sigma * at.determinant, 0))

    terms = diffrax.MultiTerm(diffrax.ODETerm(drift), _StepNoise(spread, key, x0.shape, x0.dtype))
    solution: Any = diffrax.diffeqsolve(
        terms,
        diffrax.Heun(),
        0.0,
        float(steps),
        1.0,
        x0,
        adjoint=adjoint,
        max_steps=steps,
        throw=False,
    )
    return solution.ys[0]


class _StepNoise(diffrax.AbstractTerm):
    """Additive noise on unit steps. Keying it by the step needs no Brownian tree."""

    spread: Callable[[Any], Array]
    key: PRNGKeyArray
    shape: tuple[int, ...]
    dtype: Any

    def vf(self, t: Any, y: Array, args: Any) -> Array:
        return self.spread(t)

    def contr(self, t0: Any, t1: Any, **kwargs: Any) -> Array:
        key = jax.random.fold_in(self.key, jnp.round(t0).astype(jnp.int32))
        return jax.random.normal(key, self.shape, self.dtype)

    def prod(self, vf: Array, control: Array) -> Array:
        return vf * control
