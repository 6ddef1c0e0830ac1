"""The file system as a trial sees it: the real one, with the trial's changes laid over it.

Each changed path maps to its *backing*, the real path that holds its content: a file in the trial's
own folder, the old place of something that was renamed, or None once it is deleted. The map is kept
in a journal, so that the ranks of a job, which have a supervisor each, see the same files.
"""

import contextlib
import errno
import fcntl
import os
import re
import stat
import time
from collections.abc import Iterator
from typing import NamedTuple

from stepwatch.trials import journal
from stepwatch.trials.shortcut import Marks

MAX_LINKS, MAX_REMEMBERED_FOLDERS = 40, 50_000
SYSTEM = ("/proc/", "/sys/", "/dev/")  # No user's file lives here, except in /dev/shm.
# The names that PyTorch, semaphores, multiprocessing, NCCL, CUDA and OpenMP give shared memory.
SHARED_MEMORY = re.compile(
    r"/dev/shm/(torch_\d+_\d+(_\d+)?|sem\.[^/]+|psm_[0-9a-f]{8}|nccl-[A-Za-z0-9]{6}"
    r"|cuda\.shm\.[0-9a-f.]+|__KMP_REGISTERED_LIB_[\d_]+)"
)


class Entry(NamedTuple):
    """Where a path leads. Nothing need exist there."""

    path: str  # absolute, with no links in it, and "" for the root
    backing: str | None
    is_redirected: bool  # whether a change lies on the way, so that the kernel may not find it


ROOT = Entry("", "", is_redirected=False)


def failure(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(f"{folder}/")


class View:
    """Resolves paths as the trial sees them. It changes only by the events in the journal."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.backings: dict[str, dict[str, str | None]] = {}  # of changed paths, by folder and name
        self.changed_at: dict[str, int] = {}  # by folder, in nanoseconds
        self._folder_paths: dict[str, str] = {}  # from a folder's backing to its path
        self.unprotected = {folder}  # caches and the like, with all that is in them
        self.shared_caches: set[str] = set()  # which may only gain files
        self.added_to_caches: list[str] = []
        self.made_for_real: list[str] = []  # folders, sockets and pipes to remove at the end
        self.refusal: str | None = None
        self._found_folders: dict[str, Entry] = {}
        self.marks = Marks(folder)
        self._journal = journal.Reader(folder)

    def close(self) -> None:
        self._journal.close()

    @contextlib.contextmanager
    def locked(self, to_write: bool) -> Iterator[None]:
        """Lock the journal, so that another rank sees all of a change's events or none."""
        fcntl.flock(self._journal.descriptor, fcntl.LOCK_EX if to_write else fcntl.LOCK_SH)
        try:
            self.catch_up()
            if to_write:  # It must never follow a link that has since moved.
                self._found_folders.clear()
            yield
        finally:
            fcntl.flock(self._journal.descriptor, fcntl.LOCK_UN)

    def record(self, *event: str | None) -> None:
        journal.append(self.folder, *event)
        self.catch_up()

    def change(self, entry: Entry, backing: str | None) -> None:
        """Give a path another backing. It then no longer means the real file of that name."""
        with contextlib.suppress(OSError):  # There is none.
            self.marks.mark(os.stat(entry.path.rpartition("/")[0] or "/"))
            self.marks.mark(state := os.lstat(entry.path))
            # A deleted folder was empty, so each file in it has a mark of its own.
            is_real_folder = stat.S_ISDIR(state.st_mode) and entry.backing == entry.path
            if stat.S_ISLNK(state.st_mode) or (is_real_folder and self.names_in(entry)):
                self.marks.mark_everything()
        self.record("set", entry.path, backing)

    def catch_up(self) -> None:
        """Apply the events that any process has added to the journal since the last call."""
        for kind, *details in self._journal.new_events():
            self._found_folders.clear()
            if kind == "set":
                self._set(*details)
            elif kind == "forget":
                self._forget(*details)
            elif kind == "move":
                self._move(*details)
            elif kind == "unprotect":
                self.unprotected.add(details[0])
            elif kind == "shared cache":
                self.shared_caches.add(details[0])
            elif kind == "added to cache":
                self.unprotected.add(details[0])
                self.added_to_caches.append(details[0])
            elif kind == "made for real":
                self.made_for_real.append(details[0])
            elif kind == "refuse":
                self.refusal = self.refusal or details[0]

    def _set(self, path: str, backing: str | None) -> None:
        folder, _, name = path.rpartition("/")
        self.backings.setdefault(folder, {})[name] = backing
        self.changed_at[folder] = time.time_ns()
        if backing and os.path.isdir(backing) and not os.path.islink(backing):
            self._folder_paths[backing] = path

    def _forget(self, path: str) -> None:
        """Drop the changes inside a deleted folder, lest they show in a new one of its name."""
        for folder in [each for each in self.backings if is_within(each, path)]:
            del self.backings[folder]

    def _move(self, old: str, new: str) -> None:
        """Take the changes inside a renamed folder along with it."""
        for folder in [each for each in self.backings if is_within(each, old)]:
            self.backings[new + folder.removeprefix(old)] = self.backings.pop(folder)
        for backing, path in self._folder_paths.items():
            if is_within(path, old):
                self._folder_paths[backing] = new + path.removeprefix(old)

    def is_unprotected(self, entry: Entry) -> bool:
        """Whether a change here may be made for real."""
        path = entry.path
        if entry.backing != path:
            return False
        if SHARED_MEMORY.fullmatch(path):
            return True
        if path.startswith(SYSTEM) and not is_within(path, "/dev/shm"):
            return True
        while path and path not in self.unprotected:
            path = path.rpartition("/")[0]
        return bool(path)

    def path_of(self, real: str) -> str:
        """The trial's name for a real path, such as that of a folder which it has open."""
        folder = real
        while folder and folder not in self._folder_paths:
            folder = folder.rpartition("/")[0]
        return self._folder_paths[folder] + real.removeprefix(folder) if folder else real

    def child(self, parent: Entry, name: str) -> Entry:
        path, changes = f"{parent.path}/{name}", self.backings.get(parent.path, {})
        if name in changes:
            return Entry(path, changes[name], parent.is_redirected or changes[name] != path)
        backing = None if parent.backing is None else f"{parent.backing}/{name}"
        return Entry(path, backing, parent.is_redirected)

    def parent(self, entry: Entry) -> Entry:
        found = ROOT
        for name in entry.path.split("/")[1:-1]:
            found = self.child(found, name)
        return found._replace(is_redirected=entry.is_redirected)

    def names_in(self, entry: Entry) -> set[str]:
        changes = self.backings.get(entry.path, {})
        names = {*os.listdir(f"{entry.backing}/"), *changes}
        return {name for name in names if changes.get(name, name) is not None}

    def find(self, path: str, pid: int, follow: bool) -> Entry:
        """Resolve an absolute path, as the kernel would if the changes were real."""
        folder, _, name = path.rstrip("/").rpartition("/")
        if (parent := self._found_folders.get(folder)) is None:
            parent = self._walk(ROOT, f"{folder}/.", pid, follow=True)
            has_room = len(self._found_folders) < MAX_REMEMBERED_FOLDERS
            differs_by_process = folder.startswith(("/proc", "/dev/fd"))
            if has_room and not differs_by_process:
                self._found_folders[folder] = parent
        return self._walk(parent, name, pid, follow)

    def _walk(self, entry: Entry, path: str, pid: int, follow: bool) -> Entry:
        ahead, links = path.split("/")[::-1], 0
        while ahead:
            name = ahead.pop()
            if name in ("", ".", ".."):
                if name and not os.path.isdir(f"{existing(entry)}/"):
                    raise failure(errno.ENOTDIR)
                entry = self.parent(entry) if name == ".." else entry
                continue
            if entry.path == "/proc" and name in ("self", "thread-self") and (ahead or follow):
                name = str(pid)
            entry = self.child(entry, name)
            if (ahead or follow) and (target := self._target_of(entry)):
                links += 1
                if links > MAX_LINKS:
                    raise failure(errno.ELOOP)
                ahead += target.split("/")[::-1]
                start = ROOT if target.startswith("/") else self.parent(entry)
                entry = start._replace(is_redirected=entry.is_redirected)
        return entry

    def _target_of(self, entry: Entry) -> str | None:
        """What a link points to, or None for anything else."""
        try:
            target = os.readlink(entry.backing or "")
        except OSError:
            return None
        if not entry.path.startswith("/proc/"):
            return target
        # These links stand for open files. A pipe has no path, and output goes where it was sent.
        is_output = entry.path.endswith(("/fd/1", "/fd/2"))
        has_path = target.startswith("/") and os.path.lexists(target)
        return self.path_of(target) if has_path and not is_output else None


def existing(entry: Entry) -> str:
    """Return the entry's backing, or raise the OSError for a file that is not there."""
    if entry.backing is None:
        raise failure(errno.ENOENT)
    os.lstat(entry.backing or "/")
    return entry.backing or "/"


def exists(entry: Entry) -> bool:
    return entry.backing is not None and os.path.lexists(entry.backing or "/")
