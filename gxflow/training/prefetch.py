"""Running an iterator ahead on another thread."""

import contextlib
import queue
import threading
from collections.abc import Iterator
from typing import Any

from .._core.hardware import thread_settings

_POLL_SECONDS = 0.1


def prefetch[T](items: Iterator[T]) -> Iterator[T | None]:
    """The items, made two ahead. It yields None while it waits, so the caller can see signals."""
    ready: queue.Queue[tuple[Any, BaseException | None]] = queue.Queue(2)
    closed = threading.Event()
    settings = thread_settings()

    def offer(item: Any, error: BaseException | None) -> None:
        while not closed.is_set():
            with contextlib.suppress(queue.Full):
                return ready.put((item, error), timeout=_POLL_SECONDS)

    def produce() -> None:
        try:
            with settings():
                while not closed.is_set():
                    offer(next(items), None)
        except BaseException as error:
            offer(None, error)

    threading.Thread(target=produce, name="gxflow-prefetch", daemon=True).start()
    try:
        while True:
            try:
                item, error = ready.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                item, error = None, None
            if isinstance(error, StopIteration):
                return
            if error is not None:
                raise error
            yield item
    finally:
        closed.set()
