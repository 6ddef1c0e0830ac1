"""`stepwatch compare`: two commands, each run afresh in every round."""

import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from random import Random
from statistics import median

from stepwatch._core import display, saving
from stepwatch.measuring.statistics import Verdict, speedup_of
from stepwatch.profiler.result import NO_STEPS, Run

FORM = '"[cd FOLDER &&] [NAME=VALUE] [python] SCRIPT [ARGUMENTS]"'


class Command:
    """No shell sees it, so the few forms that two checkouts need are read here."""

    def __init__(self, text: str) -> None:
        self.text, self.folder, self.variables = text, ".", dict(os.environ)
        words = shlex.split(text, posix=os.name != "nt")
        if words[:1] == ["cd"] and words[2:3] == ["&&"]:
            self.folder, words = os.path.expanduser(words[1]), words[3:]
        while words and re.match(r"\w+=", words[0]):
            name, _, self.variables[name] = words.pop(0).partition("=")
        start = next((at for at, it in enumerate(words) if it == "-m" or it.endswith(".py")), None)
        if start is None or {"&&", "||", "|", ";", ">", "<"} & set(words):
            raise ValueError(f"{text!r} is not a command that can be watched. Write {FORM}.")
        # The launcher is Python or torchrun, with its options.
        self.launcher, self.script = words[:start] or [sys.executable], words[start:]

    def run(self, options: list[str]) -> Run:
        with tempfile.TemporaryDirectory() as folder:
            watched = ["-m", "stepwatch", "run", "--no-profile", "--json", f"{folder}/run.json"]
            done = subprocess.run(
                [*self.launcher, *watched, *options, *self.script],
                cwd=self.folder,
                env=self.variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
            )
            if done.returncode or not (saved := sorted(Path(folder).glob("*.json"))):
                said = done.stderr.decode(errors="replace").strip()[-3000:]
                raise ValueError(f"{self.text!r} ended with status {done.returncode}:\n{said}")
            run: Run = saving.read(saved[0], [Run])
        if run.step_seconds is None:
            why = "Let it take more than one." if run.steps else NO_STEPS
            raise ValueError(f"{self.text!r} has no time per step. {why}")
        return run


def compare_commands(texts: list[str], options: list[str], rounds: int, margin: float) -> Verdict:
    """Prints the table, and returns the verdict on the second."""
    commands, runs = [*map(Command, texts)], list[list[Run]]([[], []])
    for number in range(1, rounds + 1):
        print(f"stepwatch: round {number} of {rounds}", file=sys.stderr, flush=True)
        for at in Random().sample([0, 1], 2):
            runs[at].append(commands[at].run(options))
    times = [[run.step_seconds or 0 for run in side] for side in runs]
    found = speedup_of(times[0], times[1], margin)
    speedup = display.format_value(found.speedup, found.interval, display.format_ratio)
    interval = display.format_interval(found.interval, display.format_ratio)
    rows = [["", "steps", "start-up", "per step", "speed-up", "95% interval", "verdict"]]
    for name, side, seconds in zip("AB", runs, times, strict=True):
        medians = median(run.startup_seconds for run in side), median(seconds)
        rows.append([name, f"{side[0].steps:,}", *map(display.format_seconds, medians)])
        rows[-1] += [speedup, interval, found.verdict] if name == "B" else ["", "", "baseline"]
    print(f"A: {texts[0]}\nB: {texts[1]}\n\n{display.text_table(rows)}")
    print(f"{rounds} rounds of fresh processes in random order, margin {100 * margin:g}%")
    if runs[0][0].steps != runs[1][0].steps and "--seconds" not in options:
        print("Notice: They take different numbers of steps, so a step may not be the same work.")
    if found.verdict == "inconclusive":
        print("Notice: For a verdict, raise --rounds, or let each run take more steps.")
    return found.verdict
