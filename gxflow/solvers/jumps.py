"""The change of variables through one jump of a flow map, in both directions.

A jump's log-determinant is NaN where it folds space over, as no density follows from it there.
"""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ..spaces.base import Manifold
from . import elimination
from .divergence import over_tangents

#: One point to another. To be differentiated in its weights, it must be a pytree.
Jump = Callable[[Array], Array]

_ITERATIONS, _TOLERANCE_IN_ROUNDINGS = 40, 5000


class _Linearized(NamedTuple):
    end: Array
    jacobian: Float[Array, "d d"]
    log_determinant: Float[Array, ""]


def forward(jump: Jump, manifold: Manifold, x: Array) -> tuple[Array, Float[Array, ""]]:
    """`jump(x)` and its log-determinant."""
    found = _linearize(jump, manifold, x)
    return found.end, found.log_determinant


def backward(
    jump: Jump, manifold: Manifold, y: Array, guess: Array
) -> tuple[Array, Float[Array, ""]]:
    """The point that `jump` takes to `y`, by Newton's method, and the log-determinant there."""
    return _inverted((jump, y), jax.lax.stop_gradient(guess), manifold=manifold)


def _linearize(jump: Jump, manifold: Manifold, x: Array) -> _Linearized:
    end, jacobian = _with_jacobian(lambda x: jump(manifold.project(x)), x)
    if manifold.is_flat:
        return _Linearized(end, jacobian, elimination.log_determinant(jacobian))
    # The Jacobian loses the directions that leave the manifold, so they are carried across.
    before, after = (
        _with_jacobian(lambda v, at=at: v - manifold.tangent(at, v), x)[1] for at in (x, end)
    )
    volume = elimination.log_determinant(jacobian.T @ jacobian + before) / 2
    jacobian += after @ before
    is_folded = jnp.isnan(elimination.log_determinant(jax.lax.stop_gradient(jacobian)))
    return _Linearized(end, jacobian, jnp.where(is_folded, jnp.nan, volume))


def _with_jacobian(function: Jump, x: Array) -> tuple[Array, Float[Array, "d d"]]:
    value, push = jax.linearize(function, x)

    def column(index: Array) -> Array:
        return push(jax.nn.one_hot(index, x.size, dtype=x.dtype).reshape(x.shape)).ravel()

    return value, over_tangents(column, jnp.arange(x.size)).T


class _Search(NamedTuple):
    x: Array
    step: Array
    miss: Float[Array, ""]
    log_determinant: Float[Array, ""]
    is_done: Bool[Array, ""]
    tries: Array


@eqx.filter_custom_jvp
def _inverted(
    inputs: tuple[Jump, Array], guess: Array, *, manifold: Manifold
) -> tuple[Array, Array]:
    jump, y = inputs
    tolerance = _TOLERANCE_IN_ROUNDINGS * jnp.finfo(y.dtype).eps

    def iterate(old: _Search) -> _Search:
        x = manifold.project(manifold.exp(old.x, old.step))
        found = _linearize(jump, manifold, x)
        gap = manifold.log(found.end, y)
        step, miss = elimination.solve(found.jacobian, gap), jnp.sum(gap**2)
        is_done = jnp.all(jnp.abs(step) <= tolerance * jnp.maximum(jnp.abs(x), 1))
        new = _Search(x, step, miss, found.log_determinant, is_done, old.tries + 1)
        shorter = old._replace(step=old.step / 2, tries=old.tries + 1)
        return jax.tree.map(lambda a, b: jnp.where(miss < old.miss, a, b), new, shorter)

    far = jnp.full((), jnp.inf, y.dtype)
    search = _Search(guess, jnp.zeros_like(y), far, far, jnp.array(False), jnp.int32(0))
    is_usable = jnp.isfinite(y).all()
    search = jax.lax.while_loop(
        lambda s: ~s.is_done & is_usable & (s.tries < _ITERATIONS), iterate, search
    )
    x = manifold.project(manifold.exp(search.x, search.step))
    return jnp.where(search.is_done, x, y), jnp.where(
        search.is_done, search.log_determinant, jnp.nan
    )


@_inverted.def_jvp
def _differentiate(primals: tuple, tangents: tuple, *, manifold: Manifold) -> tuple:
    """By the implicit function theorem, a Newton step from the solution has its derivatives."""
    x, log_determinant = found = _inverted(*primals, manifold=manifold)
    jacobian, is_good = _linearize(primals[0][0], manifold, x).jacobian, ~jnp.isnan(log_determinant)

    def step(inputs: tuple[Jump, Array], guess: Array) -> tuple[Array, Array]:
        jump, y = inputs
        moved = manifold.exp(x, elimination.solve(jacobian, manifold.log(jump(x), y)))
        return moved, _linearize(jump, manifold, moved).log_determinant

    change = eqx.filter_jvp(step, primals, tangents)[1]
    return found, jax.tree.map(lambda a: jnp.where(is_good, a, 0), change)
