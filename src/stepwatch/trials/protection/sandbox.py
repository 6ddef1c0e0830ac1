"""Running one command with the user's files protected, and clearing up after it."""

import contextlib
import fcntl
import hashlib
import os
import select
import shutil
import socket
import stat
import subprocess
import tempfile
import threading
import time
import traceback
from collections import defaultdict
from pathlib import Path
from typing import Self

import psutil

from stepwatch.trials import caches, journal, services
from stepwatch.trials.protection import kernel
from stepwatch.trials.protection.answers import Answers
from stepwatch.trials.protection.view import View

# Seconds in which a script's processes may end by themselves. PyTorch's manager of shared memory
# cleans up only after two.
GRACE_SECONDS = 4.0
ROUND_TRIP_SECONDS = 10e-6  # the least time that a call takes to get to us and back
BIN_SECONDS = 0.1  # The calls' waits are added up in bins of this length.


class Sandbox:
    """Its `with` block may start one process, whose `preexec_fn` is `confine_child`."""

    def __init__(self, start_folder: str) -> None:
        self.start_folder = start_folder
        self._waits: dict[int, float] = defaultdict(float)  # seconds waited, by bin
        self._answering = threading.Lock()

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as undo:
            self.folder = _folder_of_job() or os.path.realpath(
                tempfile.mkdtemp(prefix="stepwatch-")
            )
            self._membership = os.open(self.folder, os.O_RDONLY)
            fcntl.flock(self._membership, fcntl.LOCK_SH)
            self._view = View(self.folder)
            undo.callback(self._leave_folder)
            for cache in caches.own_caches(self.start_folder):
                self.unprotect(cache)
            for cache in caches.shared_caches(self.start_folder):
                journal.append(self.folder, "shared cache", cache)
            if error_file := os.environ.get("TORCHELASTIC_ERROR_FILE"):
                self.unprotect(error_file)  # torchrun reads it from outside.
            self._ours, self._theirs = map(undo.enter_context, socket.socketpair())
            server = threading.Thread(target=self._serve, name="stepwatch files", daemon=True)
            server.start()
            undo.callback(server.join)
            undo.callback(self._theirs.shutdown, socket.SHUT_RDWR)
            # Orphans stay our descendants, so that we may read their calls, and end them.
            kernel.prctl(kernel.PR_SET_CHILD_SUBREAPER, 1)
            undo.callback(kernel.prctl, kernel.PR_SET_CHILD_SUBREAPER, 0)
            undo.callback(_end_descendants, set(psutil.Process().children(recursive=True)))
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    @property
    def variables(self) -> dict[str, str]:
        return services.SWITCHED_OFF | {journal.VARIABLE: self.folder}

    def refusal(self) -> str | None:
        """What the script tried that could not be protected, once it has."""
        with self._answering:
            self._view.catch_up()
            return self._view.refusal

    def unprotect(self, path: str) -> None:
        journal.append(self.folder, "unprotect", os.path.realpath(path))

    def discarded(self) -> list[str]:
        """The files that the trial would have added, changed or deleted."""
        with self._answering:
            changes = {
                f"{folder}/{name}": backing
                for folder, names in self._view.backings.items()
                for name, backing in names.items()
            }
        files = []
        for path, backing in changes.items():
            is_real = path == backing or path in self._view.made_for_real
            is_written = backing is not None and not os.path.isdir(backing)
            is_deleted = backing is None and os.path.lexists(path)
            if (is_written or is_deleted) and not is_real and "__pycache__" not in path:
                files.append(path)
        return files

    def cached(self) -> list[str]:
        """What the trial has really added to folders that may also hold the user's work."""
        return [*filter(os.path.lexists, dict.fromkeys(self._view.added_to_caches))]

    def waited_between(self, start: float, end: float) -> float:
        """The seconds for which calls waited for us, between two readings of `perf_counter`."""
        with self._answering:
            return sum(
                seconds
                for bin_number, seconds in self._waits.items()
                if start <= bin_number * BIN_SECONDS < end - BIN_SECONDS
            )

    def confine_child(self) -> None:
        """Filter the child's calls before its program starts, and check that a write is caught."""
        listener = kernel.install_filter()
        socket.send_fds(self._theirs, [b"."], [listener])
        os.close(listener)
        probe = Path(f"{self.folder}-probe-{os.getpid()}")
        probe.write_bytes(b"caught")
        is_caught = os.readlink(f"/proc/self/fd/{os.open(probe, os.O_RDONLY)}") != str(probe)
        is_readable = probe.stat().st_size == len(b"caught")
        probe.unlink()
        if not (is_caught and is_readable):
            raise subprocess.SubprocessError

    def _serve(self) -> None:
        _, descriptors, *_ = socket.recv_fds(self._ours, 1, 1)
        if not descriptors:
            return
        os.set_inheritable(descriptors[0], False)
        answers = Answers(self._view)
        listener, ready = kernel.Listener(descriptors[0]), select.poll()
        ready.register(listener.descriptor, select.POLLIN)
        ready.register(self._ours, select.POLLIN)
        try:
            while ready.poll() == [(listener.descriptor, select.POLLIN)]:
                with self._answering, contextlib.suppress(FileNotFoundError):  # if it was killed
                    start = time.perf_counter()
                    answers.answer(listener.receive())
                    taken = time.perf_counter() - start + ROUND_TRIP_SECONDS
                    self._waits[int(start / BIN_SECONDS)] += taken
        except Exception:
            self._view.refusal = f"met a fault in stepwatch:\n{traceback.format_exc()}"
        finally:
            os.close(listener.descriptor)

    def _leave_folder(self) -> None:
        """Give up the trial's folder. The last of a job's ranks to do so removes it."""
        self._view.catch_up()
        self._view.close()
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(self._membership, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for path in map(Path, reversed(self._view.made_for_real)):
                with contextlib.suppress(OSError):  # Another program has begun to use the folder.
                    (path.unlink if path.is_socket() or path.is_fifo() else path.rmdir)()
            shutil.rmtree(self.folder, ignore_errors=True)
        os.close(self._membership)


def _folder_of_job() -> str | None:
    """One folder for the ranks that torchrun or srun started here, which share their files."""
    if error_file := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        job = str(Path(error_file).parents[1])
    elif int(os.environ.get("SLURM_STEP_NUM_TASKS") or 1) > 1:
        job = f"{os.environ['SLURM_JOB_ID']}.{os.environ['SLURM_STEP_ID']}"
    else:
        return None
    name = hashlib.sha256(os.fsencode(f"{os.getuid()} {job}")).hexdigest()[:12]
    folder = Path(tempfile.gettempdir()).resolve() / f"stepwatch-{name}"
    folder.mkdir(0o700, exist_ok=True)
    found = folder.lstat()
    if found.st_uid != os.getuid() or found.st_mode & ~stat.S_ISGID != stat.S_IFDIR | 0o700:
        raise ValueError(f"{folder} is not private to you. Set TMPDIR to a folder that is.")
    return str(folder)


def _end_descendants(earlier: set[psutil.Process]) -> None:
    """End the processes that the script left behind, which could open no file without us."""
    deadline = time.monotonic() + GRACE_SECONDS
    while left := set(psutil.Process().children(recursive=True)) - earlier:
        _, alive = psutil.wait_procs(left, timeout=0.1)
        if time.monotonic() > deadline + 10 * GRACE_SECONDS:
            return  # It is stuck in the kernel.
        if time.monotonic() > deadline:
            for process in alive:
                with contextlib.suppress(psutil.Error):
                    process.kill()
