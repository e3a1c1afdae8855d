"""Timing, and the rows of the table."""

import os
import subprocess
import sys
import time
from typing import NamedTuple

import jax

from gxflow.training import programs

LONG_CALL = 30  # seconds; beside a call this long, warming up is negligible
_ALONE = """
import re, time, jax, numpy as np, gxflow as gx
key = jax.random.key(0)
{setup}
started = time.perf_counter()
jax.block_until_ready({call})
print(time.perf_counter() - started)
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


class Row(NamedTuple):
    case: str
    seconds: float | None
    accuracy: str = ""
    peer: str = ""
    peer_seconds: float | None = None
    peer_accuracy: str = ""

    def cells(self):
        ratio = (
            f"{self.peer_seconds / self.seconds:.2f}x" if self.seconds and self.peer_seconds else ""
        )
        ours, theirs = duration(self.seconds), duration(self.peer_seconds)
        return [self.case, ours, self.accuracy, self.peer, theirs, self.peer_accuracy, ratio]


def duration(seconds):
    if seconds is None:
        return ""
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{1000 * seconds:.3g} ms"


def timed(function, *arguments, **options):
    """The result and the seconds of one call, once every device has finished."""
    started = time.perf_counter()
    result = jax.block_until_ready(function(*arguments, **options))
    if "torch" in sys.modules and sys.modules["torch"].cuda.is_available():
        sys.modules["torch"].cuda.synchronize()
    return result, time.perf_counter() - started


def from_scratch(train, *arguments, **options):
    """Like `timed`, but nothing that an earlier run compiled is reused."""
    jax.clear_caches()
    programs._recent.clear()
    return timed(train, *arguments, **options)


def warm(function, *arguments, **options):
    """The result and the best time of the calls after the first, over about a second."""
    result, first = timed(function, *arguments, **options)
    if first > LONG_CALL:
        return result, first
    times = []
    while not times or sum(times) < (1 if len(times) >= 3 else 5):
        times.append(timed(function, *arguments, **options)[1])
    return result, min(times)


def alone(setup, call, **environment):
    """The seconds of one call in a new process, and that process's peak memory in GB."""
    command = [sys.executable, "-c", _ALONE.format(setup=setup, call=call)]
    seconds, peak = map(
        float, subprocess.check_output(command, env=os.environ | environment).split()
    )
    return seconds, peak / 1e6


def hardware():
    device = jax.devices()[0].device_kind
    return f"{device}; {len(os.sched_getaffinity(0))} cores; jax {jax.__version__}"
