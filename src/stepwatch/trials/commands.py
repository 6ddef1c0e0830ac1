"""One of the two commands of `stepwatch compare`: reading it, and running it once."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from stepwatch._core.masking import masked_command, masked_traceback
from stepwatch.profiler.record import GRAPHED
from stepwatch.profiler.render.text import NO_STEPS
from stepwatch.profiler.result import Run, read_runs
from stepwatch.profiler.supervisor import Protection
from stepwatch.trials import training
from stepwatch.trials.observed import Training

USAGE = '"[cd FOLDER &&] [NAME=VALUE] [python] SCRIPT [ARGUMENTS]"'
# One shell word: quoted or plain pieces, with no pipe, redirection or other operator.
WORD = r"""(?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|[^\s'"\\<>|;&()`])+"""
COMMAND = re.compile(
    rf"\s*(?P<cd>cd[ \t]+{WORD}\s*&&\s*)?(?P<variables>(?:\w+=(?:{WORD})?[ \t]+)*)"
    rf"(?P<words>{WORD}(?:(?:[ \t]|\\\n)+{WORD})*)\s*",
    re.DOTALL,
)
DESCRIBE = "import json, os, sys; print(json.dumps([os.getcwd(), dict(os.environ), sys.argv[1:]]))"
MAX_ERROR_CHARACTERS = 3000


@dataclass(frozen=True)
class Outcome:
    """One run of a command."""

    run: Run
    ranks: list[Training]
    notices: list[str] = field(default_factory=list)  # what the protection of files has to say


class Command:
    """A command line as the user typed it, split into a folder, variables, launcher and script."""

    def __init__(self, text: str) -> None:
        parts = COMMAND.fullmatch(text)
        outside_single_quotes = re.sub(r"""("(?:\\.|[^"\\])*")|'[^']*'""", r"\1", text)
        if parts is None or re.search(r"(?<!\\)(\$\(|`)", outside_single_quotes):
            raise ValueError(
                "That is not a command that can be watched: it has a pipe, a redirection, an open "
                f"quote or a second command. Write {USAGE}."
            )
        self.shown = masked_command(text)
        self.folder, self.variables, words = _expanded(parts)
        starts = [index for index, word in enumerate(words) if word == "-m" or word.endswith(".py")]
        if not starts:
            raise ValueError(f"{self.shown!r} is not a command that can be watched. Write {USAGE}.")
        # The launcher is Python or torchrun, with its options.
        self.launcher, self.script = words[: starts[0]] or [sys.executable], words[starts[0] :]
        if self.script[:2] == ["-m", "torch.distributed.run"]:
            raise ValueError("Write `torchrun` in place of `python -m torch.distributed.run`.")

    def run(self, limit: list[str], protection: Protection, count_work: bool = False) -> Outcome:
        """Run the command once. Counting its work slows its steps, so do not time such a run."""
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as errors:
            # This process does the protecting, so that it covers the launcher and all its ranks.
            watched = ["-m", "stepwatch", "run", "--no-profile", "--allow-writes", *limit]
            command = [*self.launcher, *watched, "--json", f"{folder}/run.json", *self.script]
            variables = self.variables | training.variables(folder, count_work)
            streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": errors}
            with protection.start(
                command, folder, cwd=self.folder, env=variables, **streams
            ) as child:
                status = child.wait(protection.check)
                protection.check()
            if child.signals:
                raise KeyboardInterrupt
            if status or not (ranks := training.read_all(folder)):
                errors.seek(0)
                stderr = masked_traceback(errors.read().decode(errors="replace")).strip()
                how = f"with status {status}" if status else "without Python's clean-up"
                raise ValueError(f"{self.shown!r} ended {how}:\n{stderr[-MAX_ERROR_CHARACTERS:]}")
            run = read_runs(sorted(Path(folder).glob("run*.json")))
        if GRAPHED in run.notices:
            raise ValueError(
                f"{self.shown!r} cannot be timed. {GRAPHED} Time it with `sw.compare`."
            )
        if run.step_seconds is None:
            why = "Let it take more than one." if run.steps else NO_STEPS
            raise ValueError(f"{self.shown!r} has no time per step. {why}")
        return Outcome(run, ranks, protection.notices(run._records[0]))


def _expanded(parts: re.Match[str]) -> tuple[str, dict[str, str], list[str]]:
    """The folder, the variables and the words, with ~, $NAME and * as the shell expands them."""
    shell = shutil.which("bash" if os.name == "posix" else "sh") or shutil.which("sh")
    if not shell:
        raise ValueError("Reading a command takes a POSIX shell. On Windows, use Git Bash or WSL.")
    describe = shlex.join([sys.executable, "-I", "-S", "-c", DESCRIBE])
    line = f"{parts['cd'] or ''}{parts['variables']}{describe} {parts['words']}"
    done = subprocess.run([shell, "-c", line], capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise ValueError(f"The command cannot be run: {done.stderr.strip()}. Write {USAGE}.")
    folder, variables, words = json.loads(done.stdout.splitlines()[-1])
    return folder, variables, words
