"""Running a compiled function over any number of rows, in bounded memory.

A plain call is cut into chunks of a few fixed sizes, so a new row count compiles nothing.
A traced call is one program. Each row's key depends on its index alone, so both give the
same numbers.
"""

import functools
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from .checks import THREEFRY, Shape, is_tracing

_BLOCKS_PER_CHUNK = 32


class Rows(eqx.Module):
    """Rows of `data`, each with a key. The first `count` are real and the rest are padding."""

    data: PyTree[Array]
    keys: PRNGKeyArray
    count: Int[Array, ""]
    width: int = eqx.field(static=True)  # how many rows to work on at a time
    padded: bool = eqx.field(static=True, default=False)

    def map(self, function: Callable[..., PyTree], *rows: PyTree[Array]) -> PyTree[Array]:
        """Like `vmap(function)(*rows)`, but holding only `width` rows' work at once."""
        size = self.keys.shape[0]
        if not self.padded or size == self.width:
            return in_blocks(function, self.width, *rows)

        @jax.jit  # so that finding the results' shapes does not trace it a second time
        def block(start: Array) -> PyTree[Array]:
            cut = jax.tree.map(lambda a: jax.lax.dynamic_slice_in_dim(a, start, self.width), rows)
            return jax.vmap(function)(*cut)

        def fill(index: Array, results: PyTree[Array]) -> PyTree[Array]:
            start = index * self.width
            put = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
            return jax.tree.map(put, results, block(start))

        shapes = block.eval_shape(self.count)
        empty = jax.tree.map(lambda a: jnp.zeros((size, *a.shape[1:]), a.dtype), shapes)
        # A loop of run-time length spends nothing on blocks of padding.
        return jax.lax.fori_loop(jnp.int32(0), -(-self.count // self.width), fill, empty)


def fold_each(keys: PRNGKeyArray, purpose: int) -> PRNGKeyArray:
    """Independent keys for one `purpose`, from the rows' keys."""
    return jax.vmap(jax.random.fold_in, (0, None))(keys, purpose)


def in_blocks(function: Callable[..., PyTree], width: int, *rows: PyTree[Array]) -> PyTree[Array]:
    size = jax.tree.leaves(rows)[0].shape[0]
    if jax.export.is_symbolic_dim(size) or size <= width:
        return jax.vmap(function)(*rows)
    # Padding to whole blocks keeps `lax.map` from compiling a second copy for the rest.
    padded = jnp.minimum(jnp.arange(size + -size % width), size - 1)
    blocks = jax.tree.map(lambda a: a[padded], rows)
    results = jax.lax.map(lambda row: function(*row), blocks, batch_size=width)
    return jax.tree.map(lambda a: a[:size], results)


def block_width(numbers: int, passes: int = 1) -> int:
    """How many rows fill a CPU's cache or a GPU, at `passes` net evaluations for each row."""
    if jax.default_backend() == "cpu":
        return max(max(192 // max(numbers // 16, 1), 32) // math.ceil(passes / 4), 4)
    rows = 2**17 // (max(passes, 2) * max(numbers // 64, 1))
    return 2 ** int(math.log2(max(rows, 4)))


def over_rows(
    compute: Callable[[Any, Rows], PyTree[Array]],
    shared: PyTree,
    data: PyTree,
    *,
    key: PRNGKeyArray | None,
    batch: Shape,
    width: int,
) -> PyTree:
    """Call `compute(shared, rows)` on `data`, whose leaves have the leading axes `batch`.

    The results of a plain call are on the host.
    """
    size: Any = math.prod(batch)  # symbolic under `jax.export`
    data = jax.tree.map(lambda a: a.reshape(size, *a.shape[len(batch) :]), data)
    if is_tracing():
        count = jnp.asarray(size, "int32")
        # With no threads of ours, XLA needs wider blocks to share each one between cores.
        width *= max(_threads() // 2, 1)
        results = _run(compute, shared, data, key, 0, count, size, width, False)
    else:
        results = _in_chunks(compute, shared, data, key, size, width)
    return jax.tree.map(lambda a: a.reshape(batch + a.shape[1:]), results)


@eqx.filter_jit
def _run(
    compute: Callable[[Any, Rows], PyTree[Array]],
    shared: PyTree,
    data: PyTree,
    key: PRNGKeyArray | None,
    start: Any,
    count: Any,
    size: int,
    width: int,
    padded: bool,
) -> PyTree[Array]:
    keys = jax.vmap(jax.random.fold_in, (None, 0))(_threefry(key), start + jnp.arange(size))
    rows = Rows(data, keys, count, width, padded)
    if not jax.sharding.get_abstract_mesh().explicit_axes:
        return compute(shared, rows)
    # Rows move between lanes, which explicit shardings cannot express, so the compiler decides.
    arrays, rest = eqx.partition((shared, rows), eqx.is_array)
    automatic = jax.sharding.auto_axes(
        lambda arrays: compute(*eqx.combine(arrays, rest)), out_sharding=jax.P()
    )
    return automatic(arrays)


def _threefry(key: PRNGKeyArray | None) -> PRNGKeyArray:
    """Under `vmap`, other kinds of key draw every row from the first row's."""
    if key is None:  # callers that need randomness have demanded a key
        return jax.random.key(0, impl=THREEFRY)
    if jax.random.key_impl(key) == THREEFRY:
        return key
    return jax.random.wrap_key_data(jax.random.bits(key, (2,), "uint32"), impl=THREEFRY)


def _in_chunks(
    compute: Callable[[Any, Rows], PyTree[Array]],
    shared: PyTree,
    data: PyTree,
    key: PRNGKeyArray | None,
    size: int,
    width: int,
) -> PyTree[np.ndarray]:
    blocks = _BLOCKS_PER_CHUNK if jax.default_backend() == "cpu" else 4
    while width >= 16 and size <= width // 4:  # idle lanes cost as much as busy ones
        width = max(width // 16, 4)
    width, capacity = (1, 1) if size == 1 else (width, width * blocks)
    threads = _threads()
    # Chunks of equal length keep every core busy to the end.
    chunks = min(threads * math.ceil(size / (capacity * threads)), math.ceil(size / width))
    length = math.ceil(size / chunks) if size else 1

    def arguments(start: int) -> tuple:
        count = min(length, size - start)
        chunk = jax.tree.map(lambda a: _pad(a[start : start + count], capacity), data)
        return compute, shared, chunk, key, np.int32(start), np.int32(count), capacity, width, True

    def run(function: Callable, start: int) -> PyTree[np.ndarray]:
        results = function(*arguments(start))
        return jax.tree.map(lambda a: np.asarray(a)[: min(length, size - start)], results)

    if chunks <= 1:
        return run(_run, 0)
    # JAX's settings belong to a thread, so compile here and only execute in the workers.
    compiled = _run.lower(*arguments(0)).compile()  # pyright: ignore[reportFunctionMemberAccess]
    x64 = jax.enable_x64.value

    def work(start: int) -> PyTree[np.ndarray]:
        with jax.enable_x64(x64):
            return run(compiled, start)

    with ThreadPoolExecutor(threads) as pool:
        parts = list(pool.map(work, range(0, size, length)))
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)


def _pad(rows: np.ndarray, capacity: int) -> np.ndarray:
    padded = np.zeros((capacity, *rows.shape[1:]), rows.dtype)
    padded[: len(rows)] = rows
    return padded


def _threads() -> int:
    if jax.default_backend() != "cpu":
        return 1
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
