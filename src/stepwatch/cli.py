"""The `stepwatch` command."""

import argparse
import json
import math
import sys
from collections.abc import Sequence
from pathlib import Path

from stepwatch import __version__
from stepwatch.inspecting.traces.files import MAX_BYTES


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("stepwatch", description="Tools for PyTorch performance.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    about = "say where the time went in a torch.profiler trace"
    trace = commands.add_parser("trace", help=about, description=about)
    trace.add_argument("file", type=Path, help="a Chrome trace, gzipped or not")
    trace.add_argument("--json", action="store_true", help="print the result as JSON")
    trace.add_argument(
        "--plot", type=Path, metavar="IMAGE", help="save a timeline: .png, .svg, .pdf"
    )
    trace.add_argument("--step", type=int, metavar="N", help="plot only this step, counted from 0")
    trace.add_argument(
        "--max-gib",
        type=_size,
        default=MAX_BYTES / 2**30,
        metavar="SIZE",
        help="refuse a file that unpacks to more than this (default: %(default)g)",
    )
    trace.set_defaults(run=_trace)
    about = "say what this machine has, what it lacks, and which of the book's experiments it runs"
    commands.add_parser("check", help=about, description=about).set_defaults(run=_check)
    options = parser.parse_args(arguments)
    if hasattr(sys.stdout, "reconfigure"):  # An older console cannot print every name.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status: int = options.run(options)
    except (OSError, ValueError) as error:
        named = isinstance(error, OSError) and error.filename
        problem = f"{error.filename}: {error.strerror}. Check the path." if named else error  # type: ignore[union-attr]
        print(f"stepwatch: {problem}", file=sys.stderr)
        return 1
    return status


def _check(options: argparse.Namespace) -> int:
    from stepwatch.teaching.checkup import check_machine

    print(found := check_machine())
    return 0 if found.running else 1


def _trace(options: argparse.Namespace) -> int:
    from stepwatch.inspecting.traces.reader import read_trace

    if options.step is not None and not options.plot:
        raise ValueError("--step chooses what to draw. Add --plot IMAGE, or leave it out.")
    if options.plot and options.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(
            f"--plot needs a name that ends in .png, .svg or .pdf, not {options.plot}."
        )
    trace = read_trace(options.file, max_bytes=math.ceil(options.max_gib * 2**30))
    print(json.dumps(trace.to_dict(), indent=1) if options.json else trace)
    if options.plot:
        import matplotlib

        matplotlib.use("agg")
        trace.plot(step=options.step).figure.savefig(options.plot)  # type: ignore[union-attr]
    return 0


def _size(text: str) -> float:
    try:
        if 0 < float(text) < 2**20:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"give a positive number of GiB, such as 8, not {text!r}")
