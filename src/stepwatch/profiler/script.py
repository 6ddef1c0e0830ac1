"""`stepwatch run`: running a script as Python would, and reporting however it ends."""

import builtins
import contextlib
import os
import runpy
import signal
import sys
import threading
import time
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, TracebackType

from stepwatch._core import saving
from stepwatch._core.display import printable
from stepwatch.profiler.collect.watcher import Enough, Watcher
from stepwatch.profiler.result import Run, run_of
from stepwatch.profiler.termination import Termination

PATIENCE = 15  # seconds that the first rank waits for the others' results


@dataclass
class Script:
    command: list[str]
    is_module: bool
    watcher: Watcher
    json: Path | None
    html: Path | None

    def run(self) -> None:
        self._prepare()
        self._pid, self._folder = os.getpid(), Path.cwd()
        self._stderr = os.dup(2)  # The script may close its own, or send it elsewhere.
        self._reporting = threading.Lock()
        if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            Termination(lambda: self._report("SIGTERM ended the run.")).start()
        self.watcher.start(sys._getframe())
        try:
            self._execute()
        except Enough:
            self._report()
            if self.watcher.record.ranks > 1 and sys.modules["torch"].distributed.is_initialized():
                sys.modules["torch"].distributed.destroy_process_group()
        except SystemExit:
            self._report()
            raise
        except BaseException as error:
            error.__traceback__ = _scripts_part(error.__traceback__)
            sys.excepthook(type(error), error, error.__traceback__)
            self._report(f"The script ended with {type(error).__name__}.")
            if isinstance(error, KeyboardInterrupt):  # Python then ends by the signal, as it would.
                sys.excepthook = lambda *_: None
                raise
            sys.exit(1)
        else:
            self._report()

    def _prepare(self) -> None:
        name = self.command[0]
        for path in filter(None, (self.json, self.html)):  # now, and not after hours of training
            if path.is_dir() or not os.access(path.parent, os.W_OK):
                raise ValueError(f"{path} cannot be written. Name a file in a folder that exists.")
            if path.resolve() == Path(name).resolve():
                raise ValueError(f"The report would replace {name}. Give it a name of its own.")
        if not sys.flags.safe_path:
            sys.path[0] = str(Path.cwd() if self.is_module else Path(name).resolve().parent)
        if self.is_module and not find_spec(name.partition(".")[0] or "?"):
            raise ValueError(f"There is no module {name}. Run it from the folder that holds it.")
        if not self.is_module and (not Path(name).is_file() or Path(name).stem[:6] == "python"):
            raise ValueError(
                f"There is no script {name}. Give a Python file with no `python` before it, as in "
                "`stepwatch run train.py --epochs 3`, or a module after -m."
            )
        sys.argv = list(self.command)

    def _execute(self) -> None:
        if self.is_module:
            runpy.run_module(self.command[0], run_name="__main__", alter_sys=True)
            return
        # runpy.run_path cannot give an absolute __file__ beside a sys.argv[0] that is as typed.
        path = os.path.abspath(self.command[0])
        main = sys.modules["__main__"] = ModuleType("__main__")
        loader = SourceFileLoader("__main__", path)
        vars(main).update(__file__=path, __loader__=loader, __cached__=None, __builtins__=builtins)
        exec(compile(Path(path).read_bytes(), path, "exec"), vars(main))

    def _report(self, *notices: str) -> None:
        if os.getpid() != self._pid or not self._reporting.acquire(blocking=False):
            return
        self.watcher.record.notices += notices
        record = self.watcher.stop()
        record.rank = record.rank or int(os.environ.get("RANK", 0))
        record.ranks = max(record.ranks, int(os.environ.get("WORLD_SIZE", 1)))
        with contextlib.suppress(OSError, ValueError):  # The script may have closed it.
            sys.stdout.flush()
        job: Run | None = (run := run_of([record]))
        with (
            open(self._stderr, "w", errors="backslashreplace") as out,
            contextlib.chdir(self._folder),
        ):
            try:
                if self.json:
                    suffix = f".rank{record.rank}" * (record.ranks > 1) + self.json.suffix
                    run.save(self.json.with_name(self.json.stem + suffix))
                if (job := _job_of(run)) and self.html and not record.rank:
                    job.save_html(self.html)
            except OSError as error:
                print(f"stepwatch could not save its report: {error}", file=out)
            out.write(printable(f"\n{job}\n", keep="\n") if job else "")


def _job_of(run: Run) -> Run | None:
    """Under torchrun, a node's ranks meet in its log folder, and the first reports for them all."""
    count = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if count == 1 or not (error_file := os.environ.get("TORCHELASTIC_ERROR_FILE")):
        return run
    folder, rank = Path(error_file).parents[1], int(os.environ["LOCAL_RANK"])
    run.save(folder / f"stepwatch-{rank}.json")
    if rank:
        return None
    end = time.monotonic() + PATIENCE
    while len(paths := sorted(folder.glob("stepwatch-*.json"))) < count and time.monotonic() < end:
        time.sleep(0.05)
    return read_runs(paths)


def read_runs(paths: list[Path]) -> Run:
    runs: list[Run] = [saving.read(path, [Run]) for path in paths]
    records = [record for run in runs for record in run._records]
    if len({it.rank for it in records}) < len(records) or len({it.ranks for it in records}) > 1:
        raise ValueError(
            "These files are not the ranks of one job. Report each run by itself. To time two "
            "versions against each other, use `stepwatch compare`."
        )
    return runs[0] if len(runs) == 1 else run_of(records)


def _scripts_part(traceback: TracebackType | None) -> TracebackType | None:
    while traceback and traceback.tb_frame.f_globals is globals():
        traceback = traceback.tb_next
    return traceback
