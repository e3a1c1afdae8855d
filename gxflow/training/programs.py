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


def jit_by_content(function: Callable, **options: Any) -> Callable:
    """Like `jax.jit`, but reuses the program of any recent function that lowers to the same.

    Each run has its own closures, so `jit` would compile again for each seed or fold. Tracing
    afresh keeps this safe for an objective that reads a variable which has since changed.
    """
    jitted, ready = jax.jit(function, **options), {}
    if jax.config.jax_disable_jit or jax.debug_nans.value:  # pyright: ignore[reportAttributeAccessIssue]
        return jax.jit(function)  # both need to run the Python again

    def call(*arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        signature = structure, *((jax.typeof(a), getattr(a, "sharding", None)) for a in leaves)
        if signature not in ready:
            ready[signature] = _compiled(jitted.lower(*arguments), signature)
        return ready[signature](*arguments)

    return call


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
