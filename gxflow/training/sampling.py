"""Sampling on several devices."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array, PyTree

from .devices import AXIS, Devices, by_rows


def map_sharded(
    function: Callable[..., PyTree[Array]],
    *rows: PyTree,
    devices: Sequence[Any] | None = None,
) -> PyTree[Array]:
    """Call `function(*rows)` with the rows split evenly between devices, on any number of hosts.

    Every host passes the same whole arrays and gets the same whole result.

    Example:
        ```python
        flow = gx.ContinuousNormalizingFlow(lambda t, x, cond: -x, shape=(2,))
        x = gx.map_sharded(flow.from_source, flow.source.sample(jax.random.key(0), 1000))
        log_p = gx.map_sharded(flow.log_prob, x)
        ```
    """
    arrays = [np.asarray(leaf) for leaf in jax.tree.leaves(rows)]
    sizes = {len(array) if array.ndim else 0 for array in arrays}
    if len(sizes) != 1 or 0 in sizes:
        raise ValueError("Pass one or more arrays with the same number of rows, at least one.")
    size, group = sizes.pop(), Devices(devices)
    padded = np.minimum(np.arange(size + -size % group.mesh.size), size - 1)
    rows = group.put(jax.tree.map(lambda a: np.asarray(a)[padded], rows), by_rows)
    results = _apply(group.put(function), rows, group.mesh)
    return jax.tree.map(lambda a: jax.device_put(np.asarray(a)[:size]), group.local(results))


@eqx.filter_jit
def _apply(function: Callable[..., PyTree[Array]], rows: tuple, mesh: Any) -> PyTree[Array]:
    weights, rest = eqx.partition(function, eqx.is_array)
    whole, split = PartitionSpec(), PartitionSpec(AXIS)

    @functools.partial(
        jax.shard_map, mesh=mesh, in_specs=(whole, split), out_specs=whole, check_vma=False
    )
    def on_device(weights: PyTree, rows: tuple) -> PyTree[Array]:
        return jax.lax.all_gather(eqx.combine(weights, rest)(*rows), AXIS, tiled=True)

    return on_device(weights, rows)
