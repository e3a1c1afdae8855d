"""Arguments and exit codes. JAX is imported only once there is work to do."""

import argparse
import csv
import gc
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from . import METHODS

_USER_ERRORS = (
    ValueError,
    TypeError,
    OSError,
    ImportError,
    RuntimeError,
    ArithmeticError,
    MemoryError,
    csv.Error,
)


def run() -> int:
    """`main` as a whole process, in which collecting garbage would take a third of the time.

    Importing JAX and tracing make a million objects that all stay alive to the end.
    """
    gc.set_threshold(200_000)
    code = main()
    gc.freeze()
    return code


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0 on success, 1 for a problem with the input, 2 for wrong usage, 130 on Ctrl-C."""
    options = _parser().parse_args(arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            from . import commands

            commands.cache_compiled_code()
            getattr(commands, options.command)(options)
    except KeyboardInterrupt:
        print("gxflow: interrupted", file=sys.stderr)
        return 130
    except _USER_ERRORS as error:
        print(f"gxflow: error: {error}", file=sys.stderr)
        return 1
    return 0


def _show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    print(f"gxflow: warning: {message}", file=sys.stderr)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gxflow", description="Learn a distribution from data, sample it, and score rows."
    )
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    demo = command("demo", "train on the swiss roll, report the KL, and save a model and a picture")
    demo.add_argument("-o", "--output", type=Path, default=Path("demo"), help="a folder (demo)")

    train = command("train", "learn a model of a table or an array")
    train.add_argument("data", type=Path, help="a CSV, .npy or .npz file")
    train.add_argument("-o", "--output", type=Path, required=True, help="the model file to write")
    train.add_argument(
        "--method", choices=METHODS, default="flow-matching", help="for arrays (flow-matching)"
    )
    train.add_argument(
        "--given",
        action="append",
        default=[],
        metavar="COLUMN",
        help="a column, or an array of an .npz, to condition on; repeatable",
    )
    train.add_argument(
        "--drop",
        action="append",
        default=[],
        metavar="COLUMN",
        help="a column to leave out; repeatable",
    )
    train.add_argument(
        "--bounds",
        action="append",
        default=[],
        nargs=3,
        metavar=("COLUMN", "LOW", "HIGH"),
        help="a column's limits, with 'none' for an open side; repeatable",
    )
    train.add_argument(
        "--checkpoint-dir", type=Path, metavar="FOLDER", help="where to keep a run that can resume"
    )
    train.add_argument(
        "--restart", action="store_true", help="set aside the run in that folder and start afresh"
    )
    train.add_argument(
        "--resume-anyway", action="store_true", help="go on from that run even if it differs"
    )
    train.add_argument(
        "--weights", metavar="COLUMN", help="a column, or an array of an .npz, of the rows' weights"
    )
    for trains in (demo, train):
        trains.add_argument(
            "--steps", type=_positive, help="the most steps to take (chosen from the data)"
        )
        trains.add_argument("--quiet", action="store_true", help="show no progress bar")

    sample = command("sample", "draw samples from a model")
    sample.add_argument("model", type=Path, help="a model file")
    sample.add_argument(
        "-o", "--output", type=Path, required=True, help="a .csv or .npy file, or .png for images"
    )
    sample.add_argument(
        "-n",
        type=_positive,
        help="the number of samples (one for each given row, or else 1000; 100 for .png)",
    )
    sample.add_argument(
        "--given",
        type=Path,
        metavar="FILE",
        help="a CSV, .npy or .npz file of conditions, used in turn",
    )
    sample.add_argument("--steps", type=_positive, help="the jumps that a few-step model takes (2)")
    sample.add_argument("--guidance", type=float, help="above 1, follow labels more closely")

    sample.add_argument(
        "--observed",
        action="append",
        default=[],
        nargs=2,
        metavar=("COLUMN", "VALUE"),
        help="a value that a table's column is to have; repeatable",
    )

    impute = command("impute", "fill in a table's empty cells")
    impute.add_argument("model", type=Path, help="a model file")
    impute.add_argument("data", type=Path, help="a CSV file")
    impute.add_argument("-o", "--output", type=Path, required=True, help="a .csv file")

    score = command("score", "write each row's log-density, in the rows' order")
    score.add_argument("model", type=Path, help="a model file")
    score.add_argument("data", type=Path, help="a CSV, .npy or .npz file")
    score.add_argument("-o", "--output", type=Path, required=True, help="a .csv or .npy file")
    score.add_argument(
        "--given", metavar="ARRAY", help="the array of an .npz that holds the conditions"
    )

    command("info", "describe a model").add_argument("model", type=Path, help="a model file")

    for random in (demo, train, sample, impute, score):
        random.add_argument("--seed", type=int, default=0, help="(0)")
    for reads in (train, sample, impute, score):
        group = reads.add_argument_group("reading files")
        group.add_argument("--array", metavar="NAME", help="the array to read from an .npz")
        group.add_argument("--sep", help="a character, 'tab' or 'space' (found from the file)")
        group.add_argument(
            "--decimal", choices=".,", metavar="MARK", help="the decimal mark (found from the file)"
        )
        group.add_argument("--encoding", default="utf-8-sig", help="(UTF-8)")
        group.add_argument(
            "--header",
            action=argparse.BooleanOptionalAction,
            help="whether the first row holds names (found from the file)",
        )
        group.add_argument(
            "--skip", type=_positive, default=0, metavar="N", help="lines above the table"
        )
        group.add_argument(
            "--na",
            action="append",
            default=[],
            metavar="WORD",
            help="a word that marks an empty cell; repeatable",
        )
        group.add_argument(
            "--text",
            action="append",
            default=[],
            metavar="COLUMN",
            help="a column that holds categories; repeatable",
        )
    return parser
