"""Models as StableHLO programs that run without gxflow."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from ._core.checks import THREEFRY, Shape, float_dtype
from ._core.frames import without_frames
from ._core.hardware import targeting
from .models.base import GenerativeModel
from .solvers.divergence import ExactDivergence
from .spaces.base import Space

_RAW_KEY = jax.ShapeDtypeStruct((2,), jnp.uint32)


def export_sampler(
    model: GenerativeModel,
    *,
    platforms: Sequence[str] | None = None,
    with_log_prob: bool = False,
    **options: Any,
) -> jax.export.Exported:
    """Export `(keys, cond) -> samples`, for any number of rows; `cond` only if it is conditional.

    `keys` has one raw key for each sample, as from `jax.random.split(jax.random.PRNGKey(0), n)`.

    Args:
        model: A flow or a flow map.
        platforms: Such as `["cpu", "cuda"]`. By default, the present one.
        with_log_prob: Export `sample_and_log_prob`, which returns a pair.
        options: Fixed arguments of `model.sample`, such as `steps` or `guidance`.

    Example:
        ```python
        flow = gx.ContinuousNormalizingFlow(lambda t, x, cond: -x, shape=(2,))
        blob = gx.export_sampler(flow).serialize()
        x = jax.export.deserialize(blob).call(jax.random.split(jax.random.PRNGKey(0), 7))
        ```
    """

    model = _exportable(model)

    def sample(key: jax.Array, cond: Any = None) -> Any:
        draw = model.sample_and_log_prob if with_log_prob else model.sample
        return draw(_from_raw(key), cond=cond, **options)

    return _export(jax.vmap(sample), model, [_RAW_KEY], [], platforms)


def export_log_prob(
    flow: GenerativeModel, *, platforms: Sequence[str] | None = None
) -> jax.export.Exported:
    """Export `(x, cond, key) -> log-densities`, for any number of rows.

    It takes `cond` only if the flow is conditional, and one raw `key` only if it needs one.
    """
    model = _exportable(getattr(flow, "flow_map", flow))
    needs_key = (
        model.transform.dequantizes or getattr(model, "divergence", ExactDivergence()).estimates
    )

    def log_prob(x: jax.Array, *rest: jax.Array) -> jax.Array:
        cond = rest[0] if len(rest) > needs_key else None
        return model.log_prob(x, cond=cond, key=_from_raw(rest[-1]) if needs_key else None)

    keys = [_RAW_KEY] * needs_key
    return _export(log_prob, model, [_described(model.space, model.shape)], keys, platforms)


def _exportable(model: Any) -> Any:
    model = without_frames(model)
    if not isinstance(model, GenerativeModel):
        raise TypeError(f"Only flows and flow maps can be exported, not a {type(model).__name__}.")
    return model


def _described(space: Space | None, shape: Shape) -> PyTree[jax.ShapeDtypeStruct]:
    """One value as the user passes it: an array, or a dict of them."""
    packed = jax.ShapeDtypeStruct(shape, float_dtype())
    return packed if space is None else jax.eval_shape(lambda x: space.unpack(x), packed)


def _from_raw(key: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(key, impl=THREEFRY)


def _export(
    function: Callable, model: GenerativeModel, rows: list, shared: list, platforms: Any
) -> jax.export.Exported:
    if model.classes is not None:
        rows = [*rows, jax.ShapeDtypeStruct((), jnp.int32)]
    elif model.cond_shape is not None:
        rows = [*rows, _described(model.cond_space, model.cond_shape)]
    (n,) = jax.export.symbolic_shape("n")
    arguments = jax.tree.map(lambda row: jax.ShapeDtypeStruct((n, *row.shape), row.dtype), rows)
    platforms = platforms or [jax.export.default_export_platform()]

    def traced_for(platform: str, *arguments: jax.Array) -> Any:
        with targeting(platform):  # each platform works on its own number of rows at a time
            return function(*arguments)

    def on_any(*arguments: jax.Array) -> Any:
        versions = {name: functools.partial(traced_for, name) for name in platforms}
        return jax.lax.platform_dependent(*arguments, **versions)

    return jax.export.export(jax.jit(on_any), platforms=platforms)(*arguments, *shared)
