"""Training data held in arrays."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int, PyTree, UInt32

from .._core.checks import as_numbers, as_weights, check_count
from .learner import step_keys

_CPU_COPY_LIMIT = 2**30


class Batches:
    """Random batches from a pytree of arrays that share their first axis.

    Rows are drawn with replacement, and a step's rows depend only on the run's key and the
    step's number, so a resumed run sees the same batches.

    Args:
        data: Arrays or memory maps, in any pytree.
        batch_size: The rows in a batch, over all devices.
        weights: One for each row, which is then drawn in proportion to it.
        on_device: Whether to copy the data to the device and draw batches there. By default,
            yes unless it is memory-mapped or would take over a quarter of the device's memory.
            The batches are the same either way.
    """

    def __init__(
        self,
        data: PyTree,
        batch_size: int,
        *,
        weights: ArrayLike | None = None,
        on_device: bool | None = None,
    ) -> None:
        check_count(batch_size, "batch_size")
        self.data = jax.tree.map(_as_array, data, is_leaf=_is_list_of_numbers)
        arrays = jax.tree.leaves(self.data)
        lengths = {len(array) if array.ndim else 0 for array in arrays}
        if len(lengths) != 1 or 0 in lengths:
            raise ValueError(
                "The arrays must all have the same number of rows, at least one, but have shapes "
                f"{[array.shape for array in arrays]}."
            )
        self.rows: int = lengths.pop()
        self.batch_size = int(batch_size)
        self.on_device = _fits_on_device(arrays) if on_device is None else on_device
        self.cumulative: UInt32[np.ndarray, " rows"] | None = None
        if weights is not None:
            # Whole numbers, because float32 sums would starve the later of millions of rows.
            total = np.cumsum(as_weights(weights, self.rows))
            self.cumulative = np.round(total / total[-1] * 2**31).astype(np.uint32)

    def indices(
        self, cumulative: Array | None, seed: UInt32[Array, "2"], step: Int[Array, ""]
    ) -> Int[Array, " batch"]:
        """A step's rows. The `cumulative` weights are an argument to keep them out of programs."""
        key = step_keys(seed, step)[0]
        if cumulative is None:
            return jax.random.randint(key, (self.batch_size,), 0, self.rows, jnp.int32)
        draws = jax.random.bits(key, (self.batch_size,), jnp.uint32) >> 1
        return jnp.searchsorted(cumulative, draws, "right", method="scan_unrolled")


def _is_list_of_numbers(node: Any) -> bool:
    return isinstance(node, list) and (not node or isinstance(node[0], int | float | list))


def _as_array(leaf: Any) -> Any:
    if np.ma.isMaskedArray(leaf):
        return as_numbers(leaf, "data")
    return leaf if isinstance(leaf, jax.Array | np.ndarray) else np.asarray(leaf)


def _fits_on_device(arrays: list[Any]) -> bool:
    (device,) = jax.device_put(0).devices()
    memory = device.memory_stats() or {}
    limit = memory["bytes_limit"] // 4 if "bytes_limit" in memory else _CPU_COPY_LIMIT
    mapped = any(isinstance(array, np.memmap) for array in arrays)
    return not mapped and sum(a.nbytes for a in arrays if isinstance(a, np.ndarray)) <= limit
