"""The GPU tests and benchmark rows, in parts that are each stopped at their time limit."""

import argparse
import os
import signal
import subprocess
import sys
import time

MINUTES = (7.5, 7.5, 5, 4.5)


def commands(options):
    # The tests are mostly compilation, so they use the host's cores.
    workers = min(len(os.sched_getaffinity(0)), 8)
    needs = [f"--{name}={value}" for name in ("data", "judge") if (value := getattr(options, name))]
    return [
        ["pytest", "-q", f"-n{workers}", "-m", "not examples"],
        ["benchmarks", "swiss_roll"],
        ["benchmarks", "likelihood"],
        ["benchmarks", "image_step", *["mnist"] * (len(needs) == 2), *needs],
    ]


def succeeds(command, minutes):
    env = os.environ | {"JAX_PLATFORMS": "cuda,cpu", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    process = subprocess.Popen([sys.executable, "-m", *command], env=env, start_new_session=True)
    try:
        return process.wait(60 * minutes) == 0
    except subprocess.TimeoutExpired:
        return False
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.on_a_card", description=__doc__)
    parser.add_argument("part", nargs="?", type=int, choices=range(1, len(MINUTES) + 1))
    parser.add_argument("--data", help="with --judge, adds MNIST")
    parser.add_argument("--judge")
    options, failed = parser.parse_args(), []
    for part, (command, minutes) in enumerate(zip(commands(options), MINUTES, strict=True), 1):
        if options.part in (None, part):
            started = time.monotonic()
            failed += [] if succeeds(command, minutes) else [part]
            print(
                f"Part {part}: {(time.monotonic() - started) / 60:.1f} of {minutes} minutes\n",
                flush=True,
            )
    return f"These parts failed or ran out of time: {failed}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
