"""Runs each part in a fresh process, and prints one table of ratios with accuracies."""

import argparse
import importlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

QUICK = [
    "swiss_roll",
    "likelihood",
    "other_solvers",
    "calls",
    "trainer",
    "few_step",
    "agreement",
    "transport",
    "flow_map_density",
    "samplers",
]
NEED_DATA = ["tables", "inference", "spaces", "joint"]
BY_NAME = ["mnist", "two_digits", "image_step", "image_nets"]
#: The functions of a part that each choice calls.
CASES = {"main": ["run"], "further": ["further"], "all": ["run", "further"]}
MARK = "ROW "


def run_part(options):
    from .measure import hardware

    print(MARK + json.dumps({"hardware": hardware()}), flush=True)
    part = importlib.import_module(f"benchmarks.{options.parts[0]}")
    for cases in filter(None, (getattr(part, name, None) for name in CASES[options.cases])):
        for row in cases(options):
            print(MARK + json.dumps({"cells": row.cells()}), flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(QUICK + NEED_DATA + BY_NAME))
    parser.add_argument("--cases", choices=CASES, default="main", help="of each part (main)")
    parser.add_argument("--data", type=Path, help="a folder laid out as in docs/performance.md")
    parser.add_argument("--judge", type=Path, help="for MNIST: a script with `score` and `embed`")
    parser.add_argument("--seeds", type=int, default=1, help="for transport: runs of each task (1)")
    parser.add_argument("--picture", type=Path, help="for swiss_roll: a plot of KL against time")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:
        return run_part(options)
    parts = options.parts or QUICK + (NEED_DATA if options.data else [])
    if unknown := set(parts) - {*QUICK, *NEED_DATA, *BY_NAME}:
        parser.error(f"unknown parts: {sorted(unknown)}")
    if not options.data and set(parts) & {*NEED_DATA, "mnist", "two_digits"}:
        parser.error("those parts need --data")
    if not options.judge and set(parts) & {"mnist", "two_digits"}:
        parser.error("those parts need --judge")
    passed = "cases", "data", "judge", "seeds", "picture"
    flags = [f"--{name}={value}" for name in passed if (value := getattr(options, name))]
    print("| part | case | gxflow | accuracy | peer | peer's time | peer's accuracy | ratio |")
    print("| --- " * 8 + "|", flush=True)
    # PyTorch shares the GPU in the same process.
    env = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    hardware, failed, started = "", [], time.monotonic()
    for part in parts:
        command = [sys.executable, "-B", "-m", "benchmarks", part, "--inside", *flags]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as process:
            for line in filter(lambda line: line.startswith(MARK), process.stdout):
                message = json.loads(line.removeprefix(MARK))
                hardware = message.get("hardware", hardware)
                if "cells" in message:
                    print("| " + " | ".join([part, *message["cells"]]) + " |", flush=True)
        failed += [part] if process.returncode else []
    print(f"\n{hardware}; {(time.monotonic() - started) / 60:.0f} minutes in all")
    return f"These parts failed: {failed}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
