"""`stepwatch compare`: two commands, each run afresh in every round."""

import sys
from random import Random
from statistics import median

from stepwatch._core import display
from stepwatch._core.display import format_ratio, format_seconds, printable, significant
from stepwatch.profiler.supervisor import Protection
from stepwatch.trials.commands import Command
from stepwatch.trials.verdict import Judgement, Side, evident_fault, judge

UNCOUNTED = (
    "Their steps do different work, which cannot be counted in samples or tokens. Give both the "
    "same batches, or load them with a DataLoader."
)


def compare_commands(
    texts: list[str], limit: list[str], protection: Protection, rounds: int, margin: float
) -> Judgement:
    """Run both commands, print a table of them, and return the judgement on B against A."""
    commands = [Command(text) for text in texts]
    _progress("counting each command's work")
    sides = [
        Side(name, command.run(limit, protection, count_work=True))
        for name, command in zip("AB", commands, strict=True)
    ]
    for number in range(1, rounds + 1):
        _progress(f"round {number} of {rounds}")
        # A fresh order each round, so that drift in the machine's speed hits both alike.
        for index in Random().sample([0, 1], 2):
            sides[index].timed.append(commands[index].run(limit, protection))
        if evident_fault(*sides):
            break
    judgement = judge(sides[0], sides[1], margin)
    for side, command in zip(sides, commands, strict=True):
        print(printable(f"{side.name}: {command.shown}"))
    print(f"\n{display.text_table(_rows(sides, judgement))}")
    done = display.counted(number, "round")
    print(f"{done} of fresh processes in random order, margin {100 * margin:g}%")
    for notice in [*_notices(sides, judgement), *_protection_notices(sides)]:
        print(display.wrapped(printable(f"Notice: {notice}")))
    return judgement


def _progress(text: str) -> None:
    print(f"stepwatch: {text}", file=sys.stderr, flush=True)


def _rows(sides: list[Side], judgement: Judgement) -> list[list[str]]:
    startups = [median(outcome.run.startup_seconds for outcome in side.timed) for side in sides]
    columns = {
        "": [side.name for side in sides],
        "steps": [f"{side.timed[0].run.steps:,}" for side in sides],
        "start-up": [format_seconds(seconds) for seconds in startups],
        "per step": [format_seconds(median(side.step_times)) for side in sides],
    }
    if judgement.sizes and judgement.sizes.unit != "steps":
        sized = zip(judgement.sizes.amounts, sides, strict=True)
        rates = [significant(amount / median(side.step_times)) for amount, side in sized]
        columns[f"{judgement.sizes.unit}/s"] = rates
    if all(curve for side in sides for curve in side.loss_curves):
        last = [median(curve[-1] for curve in side.loss_curves) for side in sides]
        columns["last loss"] = [f"{loss:.3g}" for loss in last]
    if speedup := judgement.speedup:
        value = display.format_value(speedup.speedup, speedup.interval, format_ratio)
        columns["speed-up"] = ["", value]
        columns["95% interval"] = ["", display.format_interval(speedup.interval, format_ratio)]
    columns["verdict"] = ["baseline", judgement.verdict]
    return [[*columns], *map(list, zip(*columns.values(), strict=True))]


def _protection_notices(sides: list[Side]) -> list[str]:
    """Each side's notices under its name, or once if both have the same."""
    first, second = (side.timed[-1].notices for side in sides)
    if first == second:
        return first
    return [f"{side.name}: {notice}" for side in sides for notice in side.timed[-1].notices]


def _notices(sides: list[Side], judgement: Judgement) -> list[str]:
    if judgement.fault or not judgement.sizes:
        return [judgement.fault or UNCOUNTED]
    notices = []
    if (unit := judgement.sizes.unit) != "steps":
        sizes = [significant(amount) for amount in judgement.sizes.amounts]
        notices.append(
            f"A step has {sizes[0]} {unit} in A and {sizes[1]} in B, so the verdict is on {unit} a "
            "second. Check that B still learns as much from them."
        )
    first, second = (side.trained_weights for side in sides)
    if first != second:
        notices.append(f"A trains {first:,} weights on a rank, and B {second:,}.")
    elif not first:
        notices.append("Neither command's weights get a gradient and change.")
    if judgement.verdict == "inconclusive":
        notices.append("For a verdict, raise --rounds, or let each run take more steps.")
    return notices
