"""The `stepwatch` command."""

import argparse
import json
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from stepwatch import __version__
from stepwatch._core.arguments import check_count, check_margin, check_positive
from stepwatch._core.display import printable
from stepwatch.inspecting.traces.files import MAX_BYTES


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    # An older console cannot print every name. A watched script's output is left as it is.
    if hasattr(sys.stdout, "reconfigure") and options.run is not _run:
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status: int = options.run(options)
    except (OSError, ValueError) as error:
        named = isinstance(error, OSError) and error.filename
        problem = f"{error.filename}: {error.strerror}. Check the path." if named else error  # type: ignore[union-attr]
        print(f"stepwatch: {problem}", file=sys.stderr)
        return 1
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("stepwatch", description="Tools for PyTorch performance.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Callable[..., int], about: str) -> argparse.ArgumentParser:
        # An abbreviation could be one of the script's own options.
        added = commands.add_parser(name, help=about, description=about, allow_abbrev=name != "run")
        added.set_defaults(run=run)
        return added

    run = command("run", _run, "run a training script as it is, and say which lines cost its time")
    report = command("report", _report, "print a saved run, or several ranks' runs as one job")
    compare = command("compare", _compare, "say whether command B takes a faster step than A")
    for each in (run, compare):
        limit = each.add_mutually_exclusive_group()
        limit.add_argument("--steps", type=int, metavar="N", help="end after N optimizer steps")
        limit.add_argument(
            "--seconds", type=float, metavar="S", help="end S s after the first step"
        )
    for each in (run, report):
        each.add_argument("--json", type=Path, metavar="FILE", help="save the result")
        each.add_argument("--html", type=Path, metavar="FILE", help="write a page with figures")
    run.add_argument("--no-profile", action="store_true", help="take no short profile of the GPU")
    run.add_argument("-m", action="store_true", help="the script is a module, as in python -m")
    run.add_argument("script", nargs=argparse.REMAINDER, help="the script, and its own arguments")
    report.add_argument("files", type=Path, nargs="+", metavar="FILE", help="what --json saved")
    compare.add_argument("commands", nargs=2, metavar="COMMAND", help='such as "python train.py"')
    compare.add_argument("--rounds", type=int, default=6, help="runs of each (default: 6)")
    compare.add_argument(
        "--margin",
        type=float,
        default=0.02,
        help="a difference too small to matter (default: 0.02)",
    )
    compare.add_argument("--fail-if-slower", action="store_true", help="exit with 1 if B is slower")
    trace = command("trace", _trace, "say where the time went in a torch.profiler trace")
    trace.add_argument("file", type=Path, help="a Chrome trace, gzipped or not")
    trace.add_argument("--json", action="store_true", help="print the result as JSON")
    trace.add_argument(
        "--plot", type=Path, metavar="IMAGE", help="save a timeline: .png, .svg, .pdf"
    )
    trace.add_argument("--step", type=int, metavar="N", help="plot only this step, counted from 0")
    trace.add_argument(
        "--max-gib",
        type=float,
        default=MAX_BYTES / 2**30,
        metavar="SIZE",
        help="refuse a file that unpacks to more than this (default: %(default)g)",
    )
    about = "say what this machine has, what it lacks, and which of the book's experiments it runs"
    command("check", _check, about)
    return parser


def _run(options: argparse.Namespace) -> int:
    from stepwatch.profiler.collect.watcher import Watcher
    from stepwatch.profiler.script import Script

    _limits(options)
    if not (script := options.script[options.script[:1] == ["--"] :]):
        raise ValueError("Name the script to run, as in `stepwatch run train.py --epochs 3`.")
    watcher = Watcher(script[0], options.steps, options.seconds, not options.no_profile)
    Script(script, options.m, watcher, options.json, options.html).run()
    return 0


def _report(options: argparse.Namespace) -> int:
    from stepwatch.profiler.script import read_runs

    print(printable(repr(run := read_runs(options.files)), keep="\n"))
    if options.json:
        run.save(options.json)
    if options.html:
        run.save_html(options.html)
    return 0


def _compare(options: argparse.Namespace) -> int:
    from stepwatch.measuring.statistics import MIN_SAMPLES
    from stepwatch.trials.commands import compare_commands

    check_margin(options.margin)
    rounds = check_count(options.rounds, "For an interval, --rounds", MIN_SAMPLES)
    verdict = compare_commands(options.commands, _limits(options), rounds, options.margin)
    return int(options.fail_if_slower and verdict == "slower")


def _limits(options: argparse.Namespace) -> list[str]:
    if options.seconds is not None:
        check_positive(options.seconds, "--seconds")
        return ["--seconds", str(options.seconds)]
    return [] if options.steps is None else ["--steps", str(check_count(options.steps, "--steps"))]


def _check(options: argparse.Namespace) -> int:
    from stepwatch.teaching.checkup import check_machine

    print(found := check_machine())
    return 0 if found.running else 1


def _trace(options: argparse.Namespace) -> int:
    from stepwatch.inspecting.traces.reader import read_trace

    if not 0 < options.max_gib < 2**20:
        raise ValueError(f"--max-gib must be a positive size, such as 8, not {options.max_gib:g}.")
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
