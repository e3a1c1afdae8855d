"""Models as StableHLO programs that run without gxflow."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ._core.checks import THREEFRY, float_dtype
from .models.base import GenerativeModel
from .models.cnf import ContinuousNormalizingFlow


def export_sampler(
    model: GenerativeModel, *, platforms: Sequence[str] | None = None, **options: Any
) -> jax.export.Exported:
    """Export `(keys, cond) -> samples`, for any number of rows; `cond` only if it is conditional.

    `keys` has one raw key for each sample, as from `jax.random.split(jax.random.PRNGKey(0), n)`.

    Args:
        model: A flow or a flow map.
        platforms: Such as `["cpu", "cuda"]`. By default, the present one.
        options: Fixed arguments of `model.sample`, such as `steps` or `guidance`.

    Example:
        ```python
        flow = gx.ContinuousNormalizingFlow(lambda t, x, cond: -x, shape=(2,))
        blob = gx.export_sampler(flow).serialize()
        x = jax.export.deserialize(blob).call(jax.random.split(jax.random.PRNGKey(0), 7))
        ```
    """

    def sample(key: jax.Array, cond: Any = None) -> jax.Array:
        return model.sample(_from_raw(key), cond=cond, **options)

    return _export(jax.vmap(sample), model, [((2,), jnp.uint32)], [], platforms)


def export_log_prob(
    flow: ContinuousNormalizingFlow, *, platforms: Sequence[str] | None = None
) -> jax.export.Exported:
    """Export `(x, cond, key) -> log-densities`, for any number of rows.

    It takes `cond` only if the flow is conditional, and one raw `key` only if it needs one.
    """
    if not isinstance(flow, ContinuousNormalizingFlow):
        raise TypeError("Only a flow has a density to export. For a flow map, pass `to_flow()`.")
    needs_key = flow.transform.dequantizes or flow.divergence.estimates

    def log_prob(x: jax.Array, *rest: jax.Array) -> jax.Array:
        cond = rest[0] if len(rest) > needs_key else None
        return flow.log_prob(x, cond=cond, key=_from_raw(rest[-1]) if needs_key else None)

    keys = [jax.ShapeDtypeStruct((2,), jnp.uint32)] * needs_key
    return _export(log_prob, flow, [(flow.shape, float_dtype())], keys, platforms)


def _from_raw(key: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(key, impl=THREEFRY)


def _export(
    function: Callable, model: GenerativeModel, rows: list, shared: list, platforms: Any
) -> jax.export.Exported:
    if not isinstance(model, GenerativeModel):
        raise TypeError(f"Only flows and flow maps can be exported, not a {type(model).__name__}.")
    if model.classes is not None:
        rows = [*rows, ((), jnp.int32)]
    elif model.cond_shape is not None:
        rows = [*rows, (model.cond_shape, float_dtype())]
    (n,) = jax.export.symbolic_shape("n")
    arguments = [jax.ShapeDtypeStruct((n, *shape), dtype) for shape, dtype in rows]
    return jax.export.export(jax.jit(function), platforms=platforms)(*arguments, *shared)
