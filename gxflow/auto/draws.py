"""Where each step's batch comes from: the rows themselves, a simulator, or a stream."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, ClassVar, cast

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from .._core.checks import refuse
from .._core.frames import is_frame
from ..objectives.method import Batch
from ..training.batches import Batches
from ..training.learner import Objective
from . import simulations
from .dataset import Dataset

_OPENING_BYTES, _OPENING_ROWS = 2**27, 20_000
#: The rows that a run is sized for, where they have no end.
_ENDLESS_ROWS, _SIMULATED_ROWS = 10**6, 50_000


@dataclasses.dataclass(frozen=True)
class Draws:
    """Random batches of the rows `x` and `cond`. Subclasses hold only enough rows to fit scales to.

    Attributes:
        batch_size: That of the batches, if they come in a size of their own.
        rows: How many distinct rows the batches hold in all, if `x` has only some.
    """

    x: Any
    cond: Any
    batch_size: int | None = None
    rows: int | None = None
    validates: ClassVar[bool] = True

    def check(self, **arguments: Any) -> None:
        """Refuse those of `train`'s arguments that do not apply."""

    def trial_feed(
        self, objective: Objective, kept: Dataset, batch_size: int
    ) -> tuple[Objective, Any]:
        """A feed that takes as long as `feed`, and uses nothing up."""
        return self.feed(objective, kept, batch_size)

    def feed(self, objective: Objective, kept: Dataset, batch_size: int) -> tuple[Objective, Any]:
        """The objective and the data for a `Trainer`."""
        return objective, Batches(kept.arrays, batch_size, weights=kept.weights)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Simulated(Draws):
    simulate: simulations.Simulator
    rows: int | None = _SIMULATED_ROWS

    def check(self, *, weights: Any, source: Any, **others: Any) -> None:
        refuse("a simulator", weights=weights, source=source)

    def feed(self, objective: Objective, kept: Dataset, batch_size: int) -> tuple[Objective, Any]:
        return simulations.OnFreshDraws(objective, self.simulate), [np.arange(batch_size)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Streamed(Draws):
    batches: Iterator[Batch]
    validates = False  # every row is trained on

    def check(self, *, drop_failed: bool, **others: Any) -> None:
        refuse("a stream", drop_failed=drop_failed or None, **others)

    def trial_feed(
        self, objective: Objective, kept: Dataset, batch_size: int
    ) -> tuple[Objective, Any]:
        return Draws.feed(self, objective, kept, batch_size)

    def feed(self, objective: Objective, kept: Dataset, batch_size: int) -> tuple[Objective, Any]:
        return objective, self.batches


def draws_of(x: Any, cond: Any, space: Any, key: PRNGKeyArray) -> Draws:
    is_stream = _is_stream(x)
    if not (is_stream or callable(x)):
        return Draws(x, cond)
    if cond is not None:
        raise ValueError("A simulator or a stream gives the conditions too, so leave out `cond`.")
    source = cast(Any, x)
    if is_stream:
        return _streamed(source)
    return Simulated(
        *simulations.pilot(source, key, is_declared=space is not None), simulate=source
    )


def _is_stream(x: Any) -> bool:
    is_data = isinstance(x, Sequence | Mapping) or hasattr(x, "__array__") or is_frame(x)
    return isinstance(x, Iterable) and not is_data


def _streamed(stream: Iterable) -> Streamed:
    batches, opening, size = _checked(stream), [], 0
    for batch in batches:
        opening.append(batch)
        size = len(jax.tree.leaves(batch)[0])
        held = len(opening) * sum(leaf.nbytes for leaf in jax.tree.leaves(batch))
        is_epoch = isinstance(stream, Sized) and len(opening) >= len(stream)
        if held >= _OPENING_BYTES or len(opening) * size >= _OPENING_ROWS or is_epoch:
            break
    if not opening:
        raise ValueError("The stream is empty or used up. Pass a fresh one.")
    rows = jax.tree.map(lambda *parts: np.concatenate(parts), *opening)
    total = size * len(stream) if isinstance(stream, Sized) else _ENDLESS_ROWS
    return Streamed(
        rows["x"], rows.get("cond"), size, total, batches=itertools.chain(opening, batches)
    )


def _checked(stream: Iterable) -> Iterator[Batch]:
    """Its batches as dicts, epoch after epoch, less any that are short."""
    first = None
    while True:
        for index, batch in enumerate(stream):
            if not (isinstance(batch, Mapping) and set(batch) in ({"x"}, {"x", "cond"})):
                parts = batch if isinstance(batch, tuple | list) else [batch]
                if len(parts) not in (1, 2):
                    raise ValueError(
                        f"Batch {index} of the stream has {len(parts)} parts. "
                        "Yield an array `x`, or a pair `(x, cond)`."
                    )
                batch = dict(zip(("x", "cond")[: len(parts)], parts, strict=True))
            batch = jax.tree.map(np.array, dict(batch))  # a loader may reuse its buffers
            shapes = jax.tree.map(lambda a: f"{a.dtype}{list(a.shape[1:])}", batch)
            size = len(jax.tree.leaves(batch)[0])
            first = first or (shapes, size)
            if shapes != first[0] or size > first[1]:
                raise ValueError(
                    f"Batch {index} of the stream has {size} rows of {shapes}, but the first had "
                    f"{first[1]} of {first[0]}. Resize or pad them to one shape and type."
                )
            if size == first[1]:
                yield batch
        if first is None or isinstance(stream, Iterator):
            return
