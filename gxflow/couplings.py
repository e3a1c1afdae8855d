"""Couplings: which source sample each data sample is paired with."""

import abc
import dataclasses
import itertools
import math
from types import ModuleType
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int, PRNGKeyArray

from ._core import precision
from ._core.checks import check_count, is_concrete
from .spaces.base import Manifold

# The cost of pairing across real conditions, relative to that of moving a sample.
_CONDITION_WEIGHT = 100.0
_HEAD_START_EPSILON = 0.025


class Coupling(eqx.Module):
    """Reorders a batch of source samples to go with a batch of data.

    The data and its conditions never move, so they cannot be separated. Sample `x0[i]` counts
    as drawn for `cond[i]` and goes only to rows with the same label, or a real condition close
    to it, so each condition still sees the whole source distribution.
    """

    def __call__(
        self, key: PRNGKeyArray, x0: ArrayLike, x1: ArrayLike, cond: ArrayLike | None = None
    ) -> Array:
        """The source sample for each row of `x1`."""
        x0, x1 = jnp.asarray(x0, float), jnp.asarray(x1, float)
        cond = None if cond is None else jnp.asarray(cond)
        if x0.shape != x1.shape or not x1.ndim or (cond is not None and len(cond) != len(x1)):
            raise ValueError(
                f"Source and data batches need one shape, but have {x0.shape} and {x1.shape}, "
                "and any conditions need one row for each sample."
            )
        paired = _pair(self, key, x0, x1, cond)
        if is_concrete(paired) and np.isnan(np.asarray(paired)).any():
            raise ValueError(
                f"{type(self).__name__} found no pairs: the batch holds NaN or infinity, or "
                "Sinkhorn did not converge and needs a larger `epsilon` or `max_iterations`."
            )
        return paired

    @abc.abstractmethod
    def pair(self, key: PRNGKeyArray, x0: Array, x1: Array, cond: Array | None) -> Array:
        """The same on checked input. On failure it is NaN, never random pairs."""

    def on(self, manifold: Manifold) -> "Coupling":
        """The same coupling, measuring distances along this manifold."""
        return self


class _ByDistance(Coupling):
    manifold: Manifold | None = eqx.field(default=None, kw_only=True)

    def on(self, manifold: Manifold) -> Coupling:
        return self if manifold.is_flat else dataclasses.replace(self, manifold=manifold)

    def _geodesic_costs(self, x0: Array, x1: Array) -> Array | None:
        if self.manifold is None:
            return None
        costs = self.manifold.squared_distance(*jnp.broadcast_arrays(x1[:, None], x0))
        return jax.lax.stop_gradient(costs.reshape(len(x1), len(x0), -1).sum(-1))


@eqx.filter_jit
def _pair(coupling: Coupling, key: PRNGKeyArray, x0: Array, x1: Array, cond: Array | None) -> Array:
    return coupling.pair(key, x0, x1, cond)


class Independent(Coupling):
    """Leaves the samples as they were drawn."""

    def pair(self, key: PRNGKeyArray, x0: Array, x1: Array, cond: Array | None) -> Array:
        return x0


class Paired(Coupling):
    """Keeps given pairs: row `i` of the source, `batch["x0"]`, goes with row `i` of the data."""

    def pair(self, key: PRNGKeyArray, x0: Array, x1: Array, cond: Array | None) -> Array:
        return x0


class OptimalTransport(_ByDistance):
    """The pairs of least total squared distance (Tong et al. 2024; Pooladian et al. 2023).

    Solving costs about the cube of the size, so a larger batch is solved in equal groups of
    at most `group_size`.
    """

    group_size: int = eqx.field(default=256, static=True)

    def __check_init__(self) -> None:
        check_count(self.group_size, "group_size")

    def pair(self, key: PRNGKeyArray, x0: Array, x1: Array, cond: Array | None) -> Array:
        size = len(x0)
        edges = np.linspace(0, size, math.ceil(size / self.group_size) + 1).astype(int)

        def assign(groups: list[tuple]) -> np.ndarray:
            orders = map(_assignment, *zip(*jax.tree.map(np.asarray, groups), strict=True), edges)
            return np.concatenate(list(orders))

        flat = jax.lax.stop_gradient(jax.tree.map(lambda a: a.reshape(size, -1), (x0, x1, cond)))
        groups = [
            (
                *jax.tree.map(lambda a, part=part: a[part], flat),
                self._geodesic_costs(x0[part], x1[part]),
            )
            for part in itertools.starmap(slice, itertools.pairwise(edges))
        ]
        result = jax.ShapeDtypeStruct((size,), jnp.int32)
        return _take(x0, jax.pure_callback(assign, result, groups, vmap_method="sequential"))


class Sinkhorn(_ByDistance):
    """Pairs drawn from the entropic transport plan (Cuturi 2013), solved in the log domain.

    Attributes:
        epsilon: The regularisation, in units of squared distance.
        tolerance: The mean relative error allowed in the source's marginal.
        max_iterations: The iterations after which the coupling fails.
    """

    epsilon: float = eqx.field(default=0.1, static=True)
    tolerance: float = eqx.field(default=0.01, static=True)
    max_iterations: int = eqx.field(default=10_000, static=True)

    def __check_init__(self) -> None:
        if not self.epsilon > 0:
            raise ValueError("`epsilon` must be positive. For 0, use OptimalTransport().")

    def pair(self, key: PRNGKeyArray, x0: Array, x1: Array, cond: Array | None) -> Array:
        flat = jax.tree.map(lambda a: a.reshape(len(a), -1), (x0, x1, cond))
        with precision.full():
            cost = self._geodesic_costs(x0, x1)
            cost = _squared_distances(flat[1], flat[0]) if cost is None else cost
            cost = jax.lax.stop_gradient(_with_conditions(cost, flat[2], jnp))

        def iterate(carry: tuple) -> tuple:
            count, potential, epsilon, _ = carry
            # Halving epsilon down to its goal converges far sooner than starting there.
            epsilon = jnp.maximum(epsilon / 2, self.epsilon)
            log_plan = jax.nn.log_softmax((potential - cost) / epsilon, axis=1)
            log_mass = jax.nn.logsumexp(log_plan, axis=0)
            error = jnp.where(epsilon > self.epsilon, 1, jnp.abs(jnp.expm1(log_mass)).mean())
            return count + 1, potential - epsilon * log_mass, epsilon, error

        largest = jnp.max(cost, where=jnp.isfinite(cost), initial=0)
        _, potential, _, error = jax.lax.while_loop(
            lambda carry: (carry[3] > self.tolerance) & (carry[0] < self.max_iterations),
            iterate,
            (0, jnp.zeros(len(x0), cost.dtype), largest, jnp.ones((), cost.dtype)),
        )
        order = jax.random.categorical(key, (potential - cost) / self.epsilon, axis=1)
        return _take(x0, jnp.where(error <= self.tolerance, order, len(x0)))


def _take(x0: Array, order: Int[Array, " n"]) -> Array:
    return x0.at[order].get(mode="fill", fill_value=jnp.nan)


def _squared_distances(a: Any, b: Any) -> Any:
    # Centring each side leaves the best pairs as they are, and keeps the precision.
    a, b = a - a.mean(0), b - b.mean(0)
    return (a**2).sum(1)[:, None] + (b**2).sum(1) - 2 * a @ b.T


def _with_conditions(cost: Any, cond: Any, xp: ModuleType) -> Any:
    if cond is None:
        return cost
    if cond.dtype.kind in "biu":
        return xp.where((cond[:, None] == cond).all(-1), cost, xp.inf)
    cond = xp.where(xp.isnan(cond), 0, cond)  # the padding of sets
    spread = cond.std(0)
    cond = cond / xp.where(spread > 0, spread, 1)
    return cost + _CONDITION_WEIGHT * cost.mean() / 2 * _squared_distances(cond, cond)


def _assignment(
    x0: np.ndarray, x1: np.ndarray, cond: np.ndarray | None, cost: np.ndarray | None, offset: int
) -> np.ndarray:
    from scipy.optimize import linear_sum_assignment

    if not all(np.isfinite(a).all() for a in (x0, x1, cost) if a is not None) or (
        cond is not None and np.isinf(cond).any()
    ):
        return np.full(len(x0), np.iinfo(np.int32).max, np.int32)
    if cost is None:
        x0, x1 = x0.astype(float), x1.astype(float)
        # Scaling one side does not change the best pairs either.
        scale = np.sqrt(x1.var(0).sum() / (x0.var(0).sum() or 1)) or 1
        cost = _squared_distances(x1, scale * x0)
    costs = _with_conditions(np.asarray(cost, float), cond, np)
    return (offset + linear_sum_assignment(_with_head_start(costs))[1]).astype(np.int32)


def _with_head_start(cost: np.ndarray) -> np.ndarray:
    """The same assignment problem, which scipy now solves several times as fast.

    Adding a number to a whole column leaves the answer as it is. A few Sinkhorn iterations
    find numbers close to the dual solution, so the solver's augmenting paths are short.
    """
    cost = cost - cost.min(0)
    cost -= cost.min(1, keepdims=True)
    epsilon = _HEAD_START_EPSILON * np.mean(cost, where=np.isfinite(cost)) or 1.0
    kernel = np.exp(np.maximum(cost / -epsilon, -50), dtype=np.float32)
    weights = np.ones(len(cost), np.float32)
    for _ in range(20):
        weights = 1 / ((1 / (kernel @ weights)) @ kernel)
    return cost - epsilon * np.nan_to_num(np.log(weights), posinf=0, neginf=0)
