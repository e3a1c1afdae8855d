"""Compiled programs that outlive the run that made them."""

import collections
import hashlib
from collections.abc import Callable
from typing import Any

import jax
from jax.stages import Compiled, Lowered

# Python callbacks and hoisted constants belong to a program, but its text does not hold them.
_OUTSIDE_THE_TEXT = ("callback", "is_host_transfer", "jax.const")
_LONGEST_TEXT = 2**23  # a longer one holds large constants, whose memory should be freed

_recent: collections.deque[tuple[Any, Compiled]] = collections.deque(maxlen=16)


class Program:
    """Like `jax.jit`, but reuses the program of any recent function that lowers to the same.

    Each run has its own closures, so `jit` would compile again for each seed or fold. Tracing
    afresh keeps this safe for an objective that reads a variable which has since changed.
    """

    def __init__(self, function: Callable, **options: Any) -> None:
        # Both of these need to run the Python again.
        self.is_debugged = jax.config.jax_disable_jit or jax.debug_nans.value  # pyright: ignore[reportAttributeAccessIssue]
        self.jitted = jax.jit(function, **{} if self.is_debugged else options)
        self.ready: dict[tuple, Compiled] = {}

    def __call__(self, *arguments: Any) -> Any:
        return self.traced(*arguments)()(*arguments)

    def traced(self, *arguments: Any) -> Callable[[], Callable]:
        """What is left to do for these arguments, which is to compile. Any thread may call it."""
        leaves, structure = jax.tree.flatten(arguments)
        signature = structure, *((jax.typeof(a), getattr(a, "sharding", None)) for a in leaves)
        if self.is_debugged or signature in self.ready:
            return lambda: self.ready.get(signature, self.jitted)
        lowered = self.jitted.lower(*arguments)
        return lambda: self.ready.setdefault(signature, _compiled(lowered, signature))


def _compiled(lowered: Lowered, signature: tuple) -> Compiled:
    text = lowered.as_text()
    if len(text) > _LONGEST_TEXT or any(mark in text for mark in _OUTSIDE_THE_TEXT):
        return lowered.compile()
    identity = hashlib.sha256(text.encode()).digest(), signature, lowered.out_tree
    for known, compiled in list(_recent):
        if known == identity:
            return compiled
    compiled = lowered.compile()
    _recent.append((identity, compiled))
    return compiled
