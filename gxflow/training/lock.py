"""Keeping two runs out of one folder, in a way that a killed run cannot make permanent."""

import contextlib
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO

_HEARTBEAT_SECONDS = 0.5
_SILENT_BEATS = 24  # after which a holder counts as dead


@contextlib.contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Hold the folder by `flock`, or by a heartbeat where the file system has no locks."""
    with (folder / ".lock").open("ab") as file:
        try:
            locked = _flock(file)
        except BlockingIOError:
            raise _in_use(folder) from None
        with contextlib.nullcontext() if locked else _heartbeat(folder):
            yield


def _flock(file: IO[bytes]) -> bool:
    try:
        import fcntl

        fcntl.flock(file.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except (ImportError, OSError):
        return False
    return True


@contextlib.contextmanager
def _heartbeat(folder: Path) -> Iterator[None]:
    """Keep changing a file. Watching for change needs no agreement between the hosts' clocks."""
    path, stopped = folder / ".heartbeat", threading.Event()

    def read() -> bytes | None:
        with contextlib.suppress(FileNotFoundError):
            return path.read_bytes()

    def beat() -> None:
        while not stopped.wait(_HEARTBEAT_SECONDS):
            with contextlib.suppress(OSError):  # a full disk is reported by the next checkpoint
                path.write_text(uuid.uuid4().hex)

    before = read()
    for _ in range(0 if before is None else _SILENT_BEATS):
        time.sleep(_HEARTBEAT_SECONDS)
        if read() not in (before, None):
            raise _in_use(folder)
    path.write_text(uuid.uuid4().hex)
    thread = threading.Thread(target=beat, name="gxflow-heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()
        path.unlink(missing_ok=True)


def _in_use(folder: Path) -> RuntimeError:
    return RuntimeError(
        f"Another run is using {folder}. Stop it, or choose another checkpoint_dir."
    )
