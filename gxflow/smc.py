"""Tempered sequential Monte Carlo (Del Moral et al. 2006), with HMC moves along geodesics."""

import math
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from scipy.optimize import brentq
from scipy.special import softmax

from ._core.batching import in_blocks
from .importance import systematic_rows
from .spaces.base import Manifold

#: The log-densities of the start and of the target at one point.
Ends = Callable[[Array], Float[Array, " 2"]]

LEAPFROG_STEPS = 12
_STAGE_ESS, _MOST_STAGES, _BLOCK = 0.7, 1000, 512
#: Each move draws its step from this range of factors, so that narrow and wide regions both mix.
_STEP_RANGE, _ACCEPTANCE = 30.0, 0.7


class Particles(NamedTuple):
    """Equally weighted points, and the longest leapfrog step that suits them."""

    z: Array
    step: Float[Array, ""]


def temper(
    ends: Ends, manifold: Manifold, is_flat: np.ndarray, z: Array, moves: int, key: PRNGKeyArray
) -> Particles:
    """From draws of the start to draws of the target, through `start^(1 - beta) target^beta`."""
    particles, beta = Particles(z, jnp.ones(())), 0.0
    for stage in range(_MOST_STAGES):
        row_key, move_key = jax.random.split(jax.random.fold_in(key, stage))
        start, target = np.asarray(evaluate(ends, particles.z), float).T
        gains = np.where(np.isfinite(target), target - start, -np.inf)
        rise = _next_rise(gains[np.isfinite(gains)], 1 - beta)
        log_weights = (rise * (gains - gains.max())).astype(z.dtype)
        beta = 1.0 if rise == 1 - beta else beta + rise
        particles = particles._replace(z=particles.z[systematic_rows(row_key, log_weights, len(z))])
        particles = move(ends, manifold, is_flat, particles, beta, moves, move_key)
        if beta == 1:
            return particles
    raise ValueError(
        f"Tempering did not reach the target in {_MOST_STAGES} stages. Check that `log_density` "
        "has a finite integral, and start nearer to it."
    )


@eqx.filter_jit
def evaluate(ends: Ends, z: Array) -> Float[Array, "n 2"]:
    return in_blocks(ends, _BLOCK, z)


def _next_rise(gains: np.ndarray, most: float) -> float:
    def spare_ess(log_rise: float) -> float:
        return 1 / np.sum(softmax(math.exp(log_rise) * gains) ** 2) / len(gains) - _STAGE_ESS

    top = math.log(most)
    return most if spare_ess(top) >= 0 else math.exp(brentq(spare_ess, top - 200, top))  # pyright: ignore[reportArgumentType]


def move(
    ends: Ends,
    manifold: Manifold,
    is_flat: np.ndarray,
    particles: Particles,
    beta: float,
    moves: int,
    key: PRNGKeyArray,
) -> Particles:
    """HMC whose mass matrix comes from the particles' covariance in the flat numbers."""
    flat = np.asarray(particles.z, float).reshape(len(particles.z), -1)
    covariance = np.atleast_2d(np.cov(flat.T)) * np.outer(is_flat, is_flat)
    covariance += np.diag(1e-6 * np.diag(covariance) + 1e-30 + ~is_flat)
    root = np.linalg.cholesky(covariance).astype(particles.z.dtype)
    return _move(
        ends, manifold, root, ~is_flat, particles, root.dtype.type(beta), np.int32(moves), key
    )


@eqx.filter_jit
def _move(
    ends: Ends,
    manifold: Manifold,
    root: Array | np.ndarray,
    is_curved: Array | np.ndarray,
    particles: Particles,
    beta: Array,
    moves: Array | np.int32,
    key: PRNGKeyArray,
) -> Particles:
    shape = particles.z.shape[1:]

    def log_density(z: Array) -> Array:
        start, target = ends(z)
        return jnp.where(beta < 1, (1 - beta) * start, 0) + beta * target

    def force(z: Array) -> tuple[Array, Array]:
        log_p, gradient = jax.value_and_grad(log_density)(z)
        return log_p, manifold.tangent(z, (jnp.nan_to_num(gradient.ravel()) @ root).reshape(shape))

    def trajectory(z: Array, momentum: Array, step: Array, chance: Array) -> tuple[Array, Array]:
        def leapfrog(_: Array, state: tuple) -> tuple:
            z, momentum, (_, pull) = state
            momentum += step / 2 * pull
            velocity = (root @ momentum.ravel()).reshape(shape)
            z, turned = jax.jvp(
                lambda s: manifold.exp(z, s * velocity), (step,), (jnp.ones_like(step),)
            )
            z = manifold.project(z)
            found = force(z)
            return (
                z,
                jnp.where(is_curved.reshape(shape), turned, momentum) + step / 2 * found[1],
                found,
            )

        first = z, manifold.tangent(z, momentum), force(z)
        last = jax.lax.fori_loop(0, LEAPFROG_STEPS, leapfrog, first)
        before, after = (state[2][0] - jnp.sum(state[1] ** 2) / 2 for state in (first, last))
        is_accepted = jnp.log(chance) < after - before
        return jnp.where(is_accepted, last[0], z), is_accepted

    def sweep(index: Array, particles: Particles) -> Particles:
        z, step = particles
        momentum_key, uniform_key = jax.random.split(jax.random.fold_in(key, index))
        share, chances = jax.random.uniform(uniform_key, (2, len(z)))
        momenta = jax.random.normal(momentum_key, z.shape)
        z, is_accepted = in_blocks(
            trajectory, _BLOCK, z, momenta, step * _STEP_RANGE ** -(share**2), chances
        )
        return Particles(z, jnp.minimum(step * jnp.exp(2 * (is_accepted.mean() - _ACCEPTANCE)), 2))

    return jax.lax.fori_loop(0, moves, sweep, particles)
