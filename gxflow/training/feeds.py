"""Bringing data to the compiled loop, many steps' worth at a time."""

import abc
import itertools
import sys
import time
from collections.abc import Iterable, Iterator, Sized
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from ..storage.trees import arrays_of
from .batches import Batches
from .learner import TrainState
from .resume_check import fingerprint

_WINDOW_BYTES = 2**23
_WINDOW_STEPS = 256
_WINDOW_SECONDS = 0.25  # a slow iterator must not keep finished batches waiting
_HASHED_BYTES = 2**28


class Window(NamedTuple):
    """The data for the steps from `first` up to `stop`."""

    data: PyTree
    first: int
    stop: int
    bookmark: Any = None  # the iterator's own state at or before `first`, if it has one


class Feed(abc.ABC):
    """One kind of training data."""

    #: Whether windows hold one batch for each step, and are made off the training thread.
    stacked = True
    #: For data that may differ from run to run, its first batch.
    opening: PyTree = None

    @abc.abstractmethod
    def identity(self) -> dict[str, Any]:
        """What a checkpoint must agree with."""

    @abc.abstractmethod
    def windows(self, seed: Any, start: int, stop: int, position: Any) -> Iterator[Window]:
        """Windows that cover the steps from `start` to `stop`, or until the data ends."""

    @abc.abstractmethod
    def example(self) -> PyTree[jax.ShapeDtypeStruct]:
        """The shapes and types of a batch."""

    def window_length(self) -> int:
        """The steps in a full window."""
        return _window_length(self.example()) if self.stacked else sys.maxsize

    def batch(self, data: PyTree, state: TrainState, first: Array) -> PyTree:
        return jax.tree.map(lambda stack: stack[state.step - first], data)


def feed_for(data: Batches | Iterable[PyTree] | None) -> Feed:
    if data is None:
        return _StreamFeed(itertools.repeat(None))
    if isinstance(data, Batches):
        return _DeviceFeed(data) if data.on_device else _HostFeed(data)
    if isinstance(data, dict | np.ndarray | jax.Array) or not isinstance(data, Iterable):
        raise TypeError(
            "`data` must be an iterator of batches. Wrap arrays as gx.Batches(data, batch_size)."
        )
    return _StreamFeed(data)


class _ArrayFeed(Feed):
    def __init__(self, batches: Batches) -> None:
        self.batches = batches

    def identity(self) -> dict[str, Any]:
        data = self.batches.data
        stride = 1 + sum(a.nbytes for a in jax.tree.leaves(data)) // _HASHED_BYTES
        cumulative = self.batches.cumulative
        return {
            "batch size": self.batches.batch_size,
            "rows": self.batches.rows,
            "contents": fingerprint(jax.tree.map(lambda a: a[::stride], data)),
            "weights": None
            if cumulative is None
            else fingerprint(np.diff(cumulative, prepend=0.0)),
        }

    def example(self) -> PyTree[jax.ShapeDtypeStruct]:
        return _shapes(self.batches.data, self.batches.batch_size)


class _DeviceFeed(_ArrayFeed):
    stacked = False

    def windows(self, seed: Any, start: int, stop: int, position: Any) -> Iterator[Window]:
        yield Window((self.batches.data, self.batches.cumulative), 0, stop)

    def batch(self, data: PyTree, state: TrainState, first: Array) -> PyTree:
        arrays, cumulative = data
        indices = self.batches.indices(cumulative, state.seed, state.step)
        return jax.tree.map(lambda rows: rows[indices], arrays)


class _HostFeed(_ArrayFeed):
    def windows(self, seed: Any, start: int, stop: int, position: Any) -> Iterator[Window]:
        data = jax.tree.map(np.asarray, self.batches.data)
        length = self.window_length()
        draw = jax.jit(jax.vmap(self.batches.indices, (None, None, 0)))
        cumulative = jax.device_put(self.batches.cumulative)
        for first in range(start, stop, length):
            steps = np.arange(first, first + length, dtype=np.int32)
            rows = np.asarray(draw(cumulative, seed, steps))
            window = jax.tree.map(lambda a, rows=rows: a.take(rows, axis=0), data)
            yield Window(window, first, min(first + length, stop))


class _StreamFeed(Feed):
    def __init__(self, data: Iterable[PyTree]) -> None:
        self.data = data
        self.iterator = iter(data)
        self.first_bookmark = self._bookmark()
        try:
            self.opening = jax.tree.map(_own, next(self.iterator))
        except StopIteration:
            raise ValueError("The data iterator is empty or used up. Pass a fresh one.") from None
        if any(leaf.dtype.kind in "OSU" for leaf in jax.tree.leaves(self.opening)):
            raise TypeError("A batch must be a pytree of numeric arrays. Drop text and objects.")

    def identity(self) -> dict[str, Any]:
        return {"shapes": {k: list(v.shape[1:]) for k, v in arrays_of(self.opening).items()}}

    def example(self) -> PyTree[jax.ShapeDtypeStruct]:
        return _shapes(self.opening)

    def windows(self, seed: Any, start: int, stop: int, position: Any) -> Iterator[Window]:
        batches, bookmark = self._from(start, position), position or self.first_bookmark
        stack, first, failure = None, start, None
        try:
            for batch in itertools.islice(batches, stop - start):
                if stack is not None and not stack.add(batch):
                    # A batch of another shape, such as an epoch's last, starts a new window.
                    yield stack.window(first, bookmark)
                    stack, first = None, first + stack.count
                if stack is None:
                    stack = _Stack(batch)
                    stack.add(batch)
                if stack.is_ready():
                    yield stack.window(first, bookmark)
                    stack, first = None, first + stack.count
                    bookmark = self._bookmark(first)
        except Exception as error:
            failure = error
        if stack is not None and stack.count:
            yield stack.window(first, bookmark)
        if failure is not None:
            raise failure

    def _from(self, start: int, position: Any) -> Iterator[PyTree]:
        """The batches from step `start` on."""
        skip, head = start, [self.opening]
        if position is not None:
            state = position["state"]
            state = state.encode("latin-1") if position["bytes"] else state
            self.iterator.set_state(state)  # pyright: ignore[reportAttributeAccessIssue]
            skip, head = start - position["step"], []
        elif isinstance(self.data, Sized) and not isinstance(self.data, Iterator):
            skip %= len(self.data)
        return itertools.islice(itertools.chain(head, self._epochs()), skip, None)

    def _epochs(self) -> Iterator[PyTree]:
        yield from self.iterator
        while not isinstance(self.data, Iterator):
            self.iterator, empty = iter(self.data), True
            for batch in self.iterator:
                empty = False
                yield batch
            if empty:
                return

    def _bookmark(self, step: int = 0) -> Any:
        """Grain's iterators, among others, can report their state and return to it."""
        if not hasattr(self.iterator, "get_state"):
            return None
        state = self.iterator.get_state()  # pyright: ignore[reportAttributeAccessIssue]
        raw = isinstance(state, bytes)
        return {"step": step, "state": state.decode("latin-1") if raw else state, "bytes": raw}


class _Stack:
    """Batches of one shape. Those that come on a device are stacked there."""

    def __init__(self, example: PyTree) -> None:
        leaves, self.structure = jax.tree.flatten(jax.tree.map(_own, example))
        self.length = _window_length(_shapes(leaves))
        self.columns: list[Any] = [
            [a] * self.length
            if isinstance(a, jax.Array)
            else np.zeros((self.length, *a.shape), a.dtype)
            for a in leaves
        ]
        self.layout = [(a.shape, a.dtype) for a in leaves]
        self.count = 0
        self.deadline = time.monotonic() + _WINDOW_SECONDS

    def add(self, batch: PyTree) -> bool:
        leaves, structure = jax.tree.flatten(batch)
        leaves = [leaf if isinstance(leaf, jax.Array) else np.asarray(leaf) for leaf in leaves]
        if structure != self.structure or [(a.shape, a.dtype) for a in leaves] != self.layout:
            return False
        for column, leaf in zip(self.columns, leaves, strict=True):
            column[self.count] = _own(leaf) if isinstance(column, list) else leaf
        self.count += 1
        return True

    def is_ready(self) -> bool:
        return self.count == self.length or time.monotonic() > self.deadline

    def window(self, first: int, bookmark: Any) -> Window:
        stacks = [_stack(c) if isinstance(c, list) else c for c in self.columns]
        data = jax.tree.unflatten(self.structure, stacks)
        return Window(data, first, first + self.count, bookmark)


_stack = jax.jit(jnp.stack)


def _own(leaf: Any) -> Any:
    """A copy of a host array, since an iterator may reuse its buffers."""
    return leaf if isinstance(leaf, jax.Array) else np.array(leaf)


def _shapes(data: PyTree, rows: int | None = None) -> PyTree[jax.ShapeDtypeStruct]:
    def describe(array: Any) -> jax.ShapeDtypeStruct:
        shape = array.shape if rows is None else (rows, *array.shape[1:])
        return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(array.dtype))

    return jax.tree.map(describe, data)


def _window_length(example: PyTree) -> int:
    size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(example))
    return max(1, min(_WINDOW_STEPS, _WINDOW_BYTES // max(size, 1)))
