"""The answer to each system call of a trial.

An action returns the call's result, raises its error, or returns None to let the kernel carry it
out. It may do that only for a read that no change affects, or for a write to an unprotected place.
"""

import ctypes
import errno
import os
import socket
import stat
import struct
from pathlib import Path

from stepwatch.trials.protection import kernel, syscalls
from stepwatch.trials.protection.changes import Changes, UnprotectableError, is_folder
from stepwatch.trials.protection.kernel import Request
from stepwatch.trials.protection.listings import Listings
from stepwatch.trials.protection.syscalls import AT_FDCWD, WRITING_FLAGS, number_here
from stepwatch.trials.protection.view import Entry, View, existing, exists, failure

READING = {"stat", "access", "readlink", "list_folder", "execute", "read_attributes"}
PER_PROCESS = ("/proc/", "/dev/")
CREAT_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
# The sizes of what statx, statfs and stat (by processor) fill, and where stat puts the mtime.
STATX_SIZE, STATFS_SIZE, STAT_SIZES, MTIME_AT = 256, 120, (144, 128), 88
TIMES_SIZE, MAX_ADDRESS_SIZE = 32, 128  # utimensat's two timestamps, and a socket's address


class Answers:
    """Has a method for each `action` in `syscalls.HANDLED`."""

    def __init__(self, view: View) -> None:
        self._view, self._changes, self._listings = view, Changes(view), Listings(view)

    def answer(self, request: Request) -> None:
        try:
            request.answer(self._result_of(request))
        except OSError as error:
            request.answer(0, error.errno or errno.EIO)
        except UnprotectableError as error:
            self._view.record("refuse", str(error))
            request.answer(0, errno.EPERM)

    def _result_of(self, request: Request) -> int | None:
        name = request.call.action
        action = getattr(self, name)
        opens_to_read = name == "open" and not request.integer("flags", CREAT_FLAGS) & WRITING_FLAGS
        if name in READING or opens_to_read:
            if name in ("open", "stat") and self._reads_unchanged(request):
                return None
            with self._view.locked(to_write=False):
                return action(request) if self._view.backings else None
        with self._view.locked(to_write=True):
            return action(request)  # type: ignore[no-any-return]

    def _reads_unchanged(self, request: Request) -> bool:
        """Whether the call reads a file that the trial has not changed. See `shortcut`."""
        try:
            path = request.text("path")
            if request.integer("folder", AT_FDCWD) != AT_FDCWD or path.startswith(PER_PROCESS):
                return False
            real = path if path.startswith("/") else f"/proc/{request.pid}/cwd/{path}"
            return self._view.marks.is_unchanged(os.stat(real))
        except OSError:
            return False

    def open(self, request: Request) -> int | None:
        flags = request.integer("flags", CREAT_FLAGS)
        must_create = bool(flags & os.O_CREAT and flags & os.O_EXCL)
        entry = self._find(request, follow=not (must_create or flags & os.O_NOFOLLOW))
        writes = bool(flags & WRITING_FLAGS)
        if not entry.is_redirected and (not writes or self._view.is_unprotected(entry)):
            return None
        if flags & os.O_TMPFILE == os.O_TMPFILE:
            raise failure(errno.EOPNOTSUPP)  # The caller then makes a file with a name.
        if must_create or (flags & os.O_CREAT and not exists(entry)):
            backing = self._changes.create(entry, lambda path: Path(path).touch(0o600, False))
            descriptor = os.open(backing, flags & ~os.O_EXCL)
            os.fchmod(descriptor, _mode_for(request))
            return request.give(descriptor, bool(flags & os.O_CLOEXEC))
        backing = existing(entry)
        if writes and stat.S_ISREG(os.lstat(backing).st_mode):
            if not os.access(backing, os.W_OK):
                raise failure(errno.EACCES)
            backing = self._changes.writable(entry, keep_content=not flags & os.O_TRUNC)
        elif not entry.is_redirected or (backing == entry.path and Path(backing).is_fifo()):
            return None  # A pipe or a device holds no data.
        # A pipe must not keep us waiting, and the kernel cannot hand over a descriptor of O_PATH.
        descriptor = os.open(backing, flags & ~(os.O_PATH | os.O_CREAT) | os.O_NONBLOCK)
        os.set_blocking(descriptor, not flags & os.O_NONBLOCK)
        return request.give(descriptor, bool(flags & os.O_CLOEXEC))

    def stat(self, request: Request) -> int | None:
        entry = self._find(request)
        size = {"statx": STATX_SIZE, "statfs": STATFS_SIZE}.get(request.name)
        # Python's importer looks for new modules only once their folder's mtime has changed.
        changed_at = None if size else self._view.changed_at.get(entry.path)
        if not entry.is_redirected and not changed_at:
            return None
        buffer = ctypes.create_string_buffer(size or number_here(STAT_SIZES) or 0)
        self._call_on_backing(request, existing(entry), buffer=buffer)
        state = os.lstat(existing(entry))
        if changed_at and stat.S_ISDIR(state.st_mode) and state.st_mtime_ns < changed_at:
            struct.pack_into("qq", buffer, MTIME_AT, *divmod(changed_at, 10**9))
        request.write(request.arguments["buffer"], buffer.raw)
        return 0

    def access(self, request: Request) -> int | None:
        entry = self._find(request)
        return self._call_on_backing(request, existing(entry)) if entry.is_redirected else None

    def readlink(self, request: Request) -> int | None:
        entry = self._find(request)
        if not entry.is_redirected:
            return None
        target = os.fsencode(os.readlink(existing(entry)))[: request.integer("size")]
        request.write(request.arguments["buffer"], target)
        return len(target)

    def list_folder(self, request: Request) -> int | None:
        return self._listings.read(request, self._find(request))

    def chdir(self, request: Request) -> None:
        entry = self._find(request)
        if entry.is_redirected:
            if not is_folder(existing(entry)):
                raise failure(errno.ENOTDIR)
            self._changes.make_real(entry)
            as_given = os.path.join(f"/proc/{request.pid}/cwd", request.text("path"))
            if self._view.path_of(os.path.realpath(as_given)) != entry.path:
                raise UnprotectableError(
                    f"enters {entry.path} by a link or a name that it has changed"
                )

    def execute(self, request: Request) -> None:
        entry = self._find(request)
        if entry.is_redirected and existing(entry) != entry.path:
            raise UnprotectableError(f"runs {entry.path}, a program that it has written or moved")

    def read_attributes(self, request: Request) -> None:
        if (entry := self._find(request)).is_redirected:
            existing(entry)
            raise failure(errno.ENOTSUP)

    def write_attributes(self, request: Request) -> None:
        if self._find_changeable(request):
            raise failure(errno.ENOTSUP)

    def mkdir(self, request: Request) -> int:
        def make(path: str) -> None:
            inherited = os.stat(os.path.dirname(path)).st_mode & stat.S_ISGID
            os.mkdir(path)
            os.chmod(path, _mode_for(request) | inherited)

        self._changes.create(self._find(request), make)
        return 0

    def remove(self, request: Request) -> int:
        as_folder = request.name == "rmdir" or request.integer("at_flags") & syscalls.AT_REMOVEDIR
        self._changes.remove(self._find(request), bool(as_folder))
        return 0

    def rename(self, request: Request) -> int:
        old, new = self._find(request), self._find(request, prefix="new_")
        if request.integer("flags") & ~syscalls.RENAME_NOREPLACE:
            raise failure(errno.EINVAL)  # as on a file system that cannot exchange two names
        if request.integer("flags") and exists(old) and exists(new):
            raise failure(errno.EEXIST)
        self._changes.rename(old, new)
        return 0

    def link(self, request: Request) -> int:
        follow = bool(request.integer("at_flags") & syscalls.AT_SYMLINK_FOLLOW)
        old, new = self._find(request, follow=follow), self._find(request, prefix="new_")
        if is_folder(existing(old)):
            raise failure(errno.EPERM)
        # A link to the user's own file would let a write reach it under another name.
        backing = self._changes.writable(old)
        self._changes.create(new, lambda path: os.link(backing, path, follow_symlinks=False))
        return 0

    def symlink(self, request: Request) -> int:
        target = request.text("target")
        self._changes.create(self._find(request), lambda path: os.symlink(target, path))
        return 0

    def truncate(self, request: Request) -> int | None:
        if is_folder(existing(self._find(request))):
            raise failure(errno.EISDIR)
        return self._change_copy(request)

    def chmod(self, request: Request) -> int | None:
        if not (entry := self._find_changeable(request)):
            return None
        if stat.S_ISREG(os.lstat(existing(entry)).st_mode):
            os.chmod(self._changes.writable(entry), request.integer("mode"))
        return 0

    def set_times(self, request: Request) -> int | None:
        address = request.arguments["times"]
        times = request.read(address, TIMES_SIZE) if address else None
        return self._change_copy(request, times=times)

    def ignore_change(self, request: Request) -> int | None:
        return 0 if self._find_changeable(request) else None

    def mknod(self, request: Request) -> None:
        entry = self._find(request)
        if not stat.S_ISFIFO(request.integer("mode")) and not self._view.is_unprotected(entry):
            raise failure(errno.EPERM)
        self._changes.prepare_socket_or_pipe(entry)

    def bind(self, request: Request) -> None:
        size = min(request.integer("size"), MAX_ADDRESS_SIZE)
        address = request.read(request.arguments["address"], size)
        path = os.fsdecode(address[2:].partition(b"\0")[0])
        if path and struct.unpack_from("H", address) == (socket.AF_UNIX,):
            entry = self._resolve(request.pid, AT_FDCWD, path, follow=False)
            if exists(entry):
                raise failure(errno.EADDRINUSE)
            self._changes.prepare_socket_or_pipe(entry)

    def _change_copy(self, request: Request, **replaced: object) -> int | None:
        """Make the call on the trial's copy of a file. A folder's or a link's own times stay."""
        if not (entry := self._find_changeable(request)):
            return None
        if not stat.S_ISREG(os.lstat(existing(entry)).st_mode):
            return 0
        return self._call_on_backing(request, self._changes.writable(entry), **replaced)

    def _call_on_backing(self, request: Request, backing: str, **replaced: object) -> int:
        """Make the same call ourselves, on the real path."""
        arguments: dict[str, object] = request.arguments | replaced
        arguments["path"] = os.fsencode(backing)
        return kernel.syscall(number_here(request.call.numbers), *arguments.values())

    def _find_changeable(self, request: Request) -> Entry | None:
        """The file whose attributes are to change, or None if the kernel may change them."""
        entry = self._find(request)
        if self._view.is_unprotected(entry) and not entry.is_redirected:
            return None
        existing(entry)
        return entry

    def _find(self, request: Request, follow: bool | None = None, prefix: str = "") -> Entry:
        """Resolve the call's path, or with the prefix "new_" its second path."""
        if follow is None:
            no_follow = request.integer("at_flags") & syscalls.AT_SYMLINK_NOFOLLOW
            follow = request.call.follows and not no_follow
        try:
            path = request.text(f"{prefix}path")
        except PermissionError:
            raise UnprotectableError("runs a program whose calls we may not read") from None
        means_descriptor = request.integer("at_flags") & syscalls.AT_EMPTY_PATH
        if not path and request.arguments.get(f"{prefix}path") and not means_descriptor:
            raise failure(errno.ENOENT)
        return self._resolve(
            request.pid, request.integer(f"{prefix}folder", AT_FDCWD), path, follow
        )

    def _resolve(self, pid: int, folder: int, path: str, follow: bool) -> Entry:
        start = ""
        if not path.startswith("/"):
            link = f"/proc/{pid}/cwd" if folder == AT_FDCWD else f"/proc/{pid}/fd/{folder}"
            start = os.readlink(link)
            if not path and not os.path.lexists(start):  # a pipe, or a file with no name left
                return Entry(link, link, is_redirected=False)
        real = os.path.join(start, path).rstrip("/")
        # A path inside the trial's own folder is one that it read from a descriptor or getcwd.
        is_backing = real.startswith(self._view.folder)
        base, rest = (real, "") if is_backing else (start, f"/{path}")
        named = self._view.path_of(base)
        entry = self._view.find(named + rest, pid, follow)
        return entry if named == base else entry._replace(is_redirected=True)


def _mode_for(request: Request) -> int:
    return request.integer("mode") & ~request.proc_number("Umask") & 0o7777
