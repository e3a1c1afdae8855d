"""Holding Ctrl-C and SIGTERM back until the run can stop cleanly."""

import contextlib
import itertools
import signal
import threading
from collections.abc import Iterator
from typing import Any

import jax
from jax.experimental import multihost_utils

_questions = itertools.count()


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """A list to which the first signal is added. A second one acts at once, as usual."""
    received: list[int] = []
    previous: dict[int, Any] = {}

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def note(number: int, frame: Any) -> None:
        received.append(number)
        restore()

    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            previous[number] = signal.signal(number, note)
    try:
        yield received
    finally:
        restore()


def is_preempted() -> bool:
    """Whether `jax.distributed`, which takes SIGTERM for itself, caught one before training began.

    Every host must ask equally often.
    """
    if not jax.distributed.is_initialized():
        return False
    try:
        return multihost_utils.reached_preemption_sync_point(next(_questions))
    except RuntimeError:  # the service is turned off, so it has taken no signal
        return False
