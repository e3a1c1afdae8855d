"""Determinants and linear solves of one small matrix, which vectorise over rows.

On a CPU, JAX's own call LAPACK. That is slow for tiny matrices, and for larger ones it waits on a
pool of threads, which deadlocks when as many calls as there are cores run at once.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

Matrix = Float[Array, "d d"]

_CLOSED_FORM = 3


def solve(matrix: Matrix, vector: Array) -> Array:
    """The vector may have any shape of the right size."""
    column = vector.reshape(-1, 1)
    if len(matrix) > _CLOSED_FORM:
        return _eliminated(matrix, column)[0].reshape(vector.shape)
    swapped = (jnp.where(unit, column, matrix) for unit in np.eye(len(matrix), dtype=bool))
    return jnp.stack([*map(_determinant, swapped)]).reshape(vector.shape) / _determinant(matrix)


@jax.custom_jvp
def log_determinant(matrix: Matrix) -> Float[Array, ""]:
    """NaN unless the determinant is positive."""
    if len(matrix) > _CLOSED_FORM:
        return _eliminated(matrix, matrix[:, :0])[1]
    determinant = _determinant(matrix)
    return jnp.log(jnp.where(determinant > 0, determinant, jnp.nan))


@log_determinant.defjvp
def _differentiate(primals: tuple[Matrix], tangents: tuple[Matrix]) -> tuple[Array, Array]:
    (matrix,), (change,) = primals, tangents
    inverse, value = _eliminated(matrix, jnp.eye(len(matrix), dtype=matrix.dtype))
    return value, jnp.sum(inverse.T * change)


def symmetric_inverse(matrix: Matrix) -> tuple[Matrix, Float[Array, ""]]:
    """With the log-determinant. A positive definite matrix needs no pivoting, only sweeps."""

    def sweep(carry: tuple[Array, Array], unit: Array) -> tuple[tuple[Array, Array], None]:
        a, log_determinant = carry
        column = jnp.sum(a * unit, 1)
        pivot = jnp.sum(column * unit)
        others = (a - jnp.outer(column, column) / pivot) * jnp.outer(1 - unit, 1 - unit)
        edge = jnp.outer((1 - unit) * column, unit) / pivot
        swept = others + edge + edge.T - jnp.outer(unit, unit) / pivot
        return (swept, log_determinant + jnp.log(pivot)), None

    start = matrix, jnp.zeros((), matrix.dtype)
    swept, log_determinant = jax.lax.scan(sweep, start, jnp.eye(len(matrix), dtype=matrix.dtype))[0]
    return -swept, log_determinant


def _determinant(matrix: Matrix) -> Float[Array, ""]:
    """By cofactors. `jnp.linalg.det` pivots, and so has no derivative at a column of zeros."""
    if len(matrix) == 1:
        return matrix[0, 0]
    minors = (matrix[1:, np.arange(len(matrix)) != j] for j in range(len(matrix)))
    terms = [(-1) ** j * matrix[0, j] * _determinant(minor) for j, minor in enumerate(minors)]
    return functools.reduce(jnp.add, terms)


def _eliminated(matrix: Matrix, right: Array) -> tuple[Array, Float[Array, ""]]:
    """The solution and the log-determinant, by Gauss-Jordan elimination with partial pivoting."""
    rows = np.arange(len(matrix))[:, None]

    def step(sides: tuple[Array, Array], k: Array) -> tuple[tuple[Array, Array], Array]:
        column = sides[0][:, k, None]
        best = jnp.argmax(jnp.where(rows >= k, jnp.abs(column), -1))
        pivot, column = column[best, 0], jnp.where(rows == best, column[k], column)

        def cleared(side: Array) -> Array:
            top, swapped = side[best] / pivot, jnp.where(rows == best, side[k], side)
            return jnp.where(rows == k, top, swapped - column * top)

        return (cleared(sides[0]), cleared(sides[1])), jnp.where(best == k, pivot, -pivot)

    (_, solution), pivots = jax.lax.scan(step, (matrix, right), jnp.arange(len(matrix)))
    is_positive = jnp.prod(jnp.sign(pivots)) > 0
    return solution, jnp.where(is_positive, jnp.log(jnp.abs(pivots)).sum(), jnp.nan)
