"""Running a compiled function over any number of rows, in bounded memory.

A plain call is cut into chunks of a few fixed sizes, so a new row count compiles nothing.
A traced call is one program. Each row's key depends on its index alone, so both give the
same numbers.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from .checks import THREEFRY, Shape, is_tracing
from .hardware import cores, is_accelerated, thread_settings
from .tracing import results as traced_results

_BLOCKS_PER_CHUNK, _BLOCKS_PER_DEVICE_CHUNK = 32, 4
_IDLE_SHARE = 64  # an accelerator works this fraction of a block as fast as it does one row
_LARGEST_ACTIVATION = 2**28  # bytes, of which a net holds about ten at once
_MARK = 7919  # a prime that tells the axis of rows from a net's own


class Rows(eqx.Module):
    """Rows of input, each with a key. Any from `count` on are padding."""

    x: Any  # an array, or None for a call that draws its own
    cond: Array | None
    keys: PRNGKeyArray
    count: Int[Array, ""] | None
    width: int = eqx.field(static=True)  # how many rows to work on at a time

    def keys_for(self, purpose: int) -> PRNGKeyArray:
        """A key for each row, independent of those for any other purpose."""
        return jax.vmap(jax.random.fold_in, (0, None))(self.keys, purpose)

    def fitting(self, function: Callable[..., PyTree], *rows: PyTree[Array]) -> "Rows":
        """With a width at which the activations of `function` fit an accelerator's memory."""
        if not is_accelerated():
            return self
        marked = jax.tree.map(lambda a: jax.ShapeDtypeStruct((_MARK, *a.shape[1:]), a.dtype), rows)
        arrays = traced_results(jax.make_jaxpr(jax.vmap(function))(*marked))
        sizes = [a.size // _MARK * a.dtype.itemsize for a in arrays if a.size % _MARK == 0]
        most = _power_of_two(_LARGEST_ACTIVATION / max([1, *sizes]), math.floor)
        return dataclasses.replace(self, width=min(self.width, most))

    def map(self, function: Callable[..., PyTree], *rows: PyTree[Array]) -> PyTree[Array]:
        """Like `vmap(function)(*rows)`, but holding only `width` rows' work at once."""
        width = self.fitting(function, *rows).width
        return in_blocks(function, width, *rows, count=self.count)


def in_blocks(
    function: Callable[..., PyTree], width: int, *rows: PyTree[Array], count: Array | None = None
) -> PyTree[Array]:
    """`vmap(function)(*rows)`, `width` rows at a time.

    With a `count`, the rows fill whole blocks, and those that hold only padding are skipped.
    """
    size = jax.tree.leaves(rows)[0].shape[0]
    if jax.export.is_symbolic_dim(size) or size <= width:
        return jax.vmap(function)(*rows)
    if count is None:
        # Padding to whole blocks keeps `lax.map` from compiling a second copy for the rest.
        padded = jnp.minimum(jnp.arange(size + -size % width), size - 1)
        blocks = jax.tree.map(lambda a: a[padded], rows)
        results = jax.lax.map(lambda row: function(*row), blocks, batch_size=width)
        return jax.tree.map(lambda a: a[:size], results)

    @jax.jit  # so that finding the results' shapes does not trace it a second time
    def block(start: Array) -> PyTree[Array]:
        cut = jax.tree.map(lambda a: jax.lax.dynamic_slice_in_dim(a, start, width), rows)
        return jax.vmap(function)(*cut)

    def fill(index: Array, results: PyTree[Array]) -> PyTree[Array]:
        put = functools.partial(
            jax.lax.dynamic_update_slice_in_dim, start_index=index * width, axis=0
        )
        return jax.tree.map(put, results, block(index * width))

    empty = jax.tree.map(
        lambda a: jnp.zeros((size, *a.shape[1:]), a.dtype), block.eval_shape(count)
    )
    return jax.lax.fori_loop(jnp.int32(0), -(-count // width), fill, empty)


def block_width(numbers: int, passes: int = 1) -> int:
    """How many rows fill a CPU's cache or a GPU, at `passes` net evaluations for each row."""
    if not is_accelerated():
        return max(max(192 // max(numbers // 16, 1), 32) // math.ceil(passes / 4), 4)
    return _power_of_two(max(2**17 / (max(passes, 2) * max(numbers // 64, 1)), 4), math.floor)


def _power_of_two(number: float, rounded: Callable[[float], int]) -> int:
    return 2 ** rounded(math.log2(max(number, 1)))


def over_rows(
    compute: Callable[[Rows], PyTree[Array]],
    x: Any,
    cond: Any,
    *,
    key: PRNGKeyArray | None,
    batch: Shape,
    width: int,
) -> PyTree:
    """Call `compute`, which must be a pytree, on inputs that have the leading axes `batch`.

    The results of a plain call on a CPU are NumPy arrays.
    """
    size: Any = math.prod(batch)  # symbolic under `jax.export`
    inputs = jax.tree.map(lambda a: a.reshape(size, *a.shape[len(batch) :]), (x, cond))
    program = _Flattened(compute)
    if is_tracing():
        # With no threads of ours, XLA needs wider blocks to share each one between cores.
        chunk = _Chunk(size, width if is_accelerated() else width * max(cores() // 2, 1))
        results = _run(program, inputs, key, 0, None, chunk)
    else:
        in_chunks = _on_accelerator if is_accelerated() else _on_threads
        results = in_chunks(program, inputs, key, size, width)
    return jax.tree.map(lambda a: a.reshape(batch + a.shape[1:]), results)


@dataclasses.dataclass(frozen=True)
class _Chunk:
    size: int
    width: int


@jax.tree_util.register_pytree_node_class
class _Flattened:
    """A callable pytree, flattened once, whose leaves that are not arrays are static.

    `eqx.filter_jit` does the same, but takes longer than a row's solve, and waits for the device.
    """

    def __init__(self, compute: Callable[[Rows], PyTree[Array]]) -> None:
        leaves, structure = jax.tree.flatten(compute)
        constants = {i: leaf for i, leaf in enumerate(leaves) if not eqx.is_array(leaf)}
        self.arrays = [None if i in constants else leaf for i, leaf in enumerate(leaves)]
        self.static = structure, tuple(constants.items())

    def tree_flatten(self) -> tuple[list[Array | None], tuple]:
        return self.arrays, self.static

    @classmethod
    def tree_unflatten(cls, static: tuple, arrays: list[Array | None]) -> "_Flattened":
        program = object.__new__(cls)
        program.static, program.arrays = static, arrays
        return program

    def __call__(self, rows: Rows) -> PyTree[Array]:
        structure, constants = self.static[0], dict(self.static[1])
        leaves = (constants.get(i, array) for i, array in enumerate(self.arrays))
        return jax.tree.unflatten(structure, leaves)(rows)


@functools.partial(jax.jit, static_argnums=5)
def _run(
    program: _Flattened,
    inputs: tuple[Array | None, Array | None],
    key: PRNGKeyArray | None,
    start: Any,
    count: Any,
    chunk: _Chunk,
) -> PyTree[Array]:
    keys = jax.vmap(jax.random.fold_in, (None, 0))(_threefry(key), start + jnp.arange(chunk.size))
    rows = Rows(*inputs, keys, count, chunk.width)
    if not jax.sharding.get_abstract_mesh().explicit_axes:
        return program(rows)
    # Rows move between lanes, which explicit shardings cannot express, so the compiler decides.
    automatic: Any = jax.sharding.auto_axes(_Flattened.__call__, out_sharding=jax.P())
    return automatic(program, rows)


def _threefry(key: PRNGKeyArray | None) -> PRNGKeyArray:
    """Under `vmap`, other kinds of key draw every row from the first row's."""
    if key is None:  # callers that need randomness have demanded a key
        return jax.random.key(0, impl=THREEFRY)
    if jax.random.key_impl(key) == THREEFRY:
        return key
    return jax.random.wrap_key_data(jax.random.bits(key, (2,), "uint32"), impl=THREEFRY)


def _on_accelerator(
    program: _Flattened, inputs: tuple, key: PRNGKeyArray | None, size: int, width: int
) -> PyTree[Array]:
    """Inputs and results stay on the device, and all chunks are queued at once."""
    wanted = _power_of_two(max(size, width // _IDLE_SHARE), math.ceil)
    chunk = _Chunk(min(wanted, width * _BLOCKS_PER_DEVICE_CHUNK), min(wanted, width))
    parts = [
        _run(program, *_arguments(inputs, key, start, min(chunk.size, size - start), chunk), chunk)
        for start in range(0, max(size, 1), chunk.size)
    ]
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays)[:size], *parts)


def _on_threads(
    program: _Flattened, inputs: tuple, key: PRNGKeyArray | None, size: int, width: int
) -> PyTree[np.ndarray]:
    while width >= 16 and size <= width // 4:  # idle lanes cost as much as busy ones
        width = max(width // 16, 4)
    chunk = _Chunk(1, 1) if size == 1 else _Chunk(width * _BLOCKS_PER_CHUNK, width)
    threads = cores()
    # Chunks of equal length keep every core busy to the end.
    chunks = min(threads * math.ceil(size / (chunk.size * threads)), math.ceil(size / chunk.width))
    length = math.ceil(size / chunks) if size else 1

    def run(function: Callable, start: int) -> PyTree[np.ndarray]:
        count = min(length, size - start)
        results = function(program, *_arguments(inputs, key, start, count, chunk))
        return jax.tree.map(lambda a: np.asarray(a)[:count], results)

    if chunks <= 1:
        return run(lambda *arguments: _run(*arguments, chunk), 0)
    # Most of JAX's settings belong to a thread, so compile here and only execute in the workers.
    compiled = _run.lower(program, *_arguments(inputs, key, 0, length, chunk), chunk).compile()
    settings = thread_settings()

    def work(start: int) -> PyTree[np.ndarray]:
        with settings():
            return run(compiled, start)

    with ThreadPoolExecutor(threads) as pool:
        parts = list(pool.map(work, range(0, size, length)))
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)


def _arguments(
    inputs: tuple, key: PRNGKeyArray | None, start: int, count: int, chunk: _Chunk
) -> tuple:
    def cut(rows: Any) -> Any:
        rows = rows[start : start + count]
        if isinstance(rows, jax.Array):
            return jnp.pad(rows, [(0, chunk.size - count)] + [(0, 0)] * (rows.ndim - 1))
        padded = np.zeros((chunk.size, *rows.shape[1:]), rows.dtype)
        padded[:count] = rows
        return padded

    return jax.tree.map(cut, inputs), key, np.int32(start), np.int32(count)
