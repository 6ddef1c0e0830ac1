"""Creating, writing, renaming and deleting in a trial's view, with the errors that Linux gives."""

import errno
import os
import shutil
import stat
import uuid
from collections.abc import Callable
from pathlib import Path

from stepwatch._core.display import format_bytes
from stepwatch.trials.protection.view import Entry, View, existing, exists, failure, is_within

MAX_COPY_SHARE = 0.5  # of the free space


class UnprotectableError(Exception):
    """The trial has to end. The text completes the sentence "The script ..."."""


def is_folder(backing: str) -> bool:
    return stat.S_ISDIR(os.lstat(backing).st_mode)


class Changes:
    """Each method makes one change in the view, and leaves the user's own files alone."""

    def __init__(self, view: View) -> None:
        self._view = view

    def create(self, entry: Entry, make: Callable[[str], object]) -> str:
        """Add a file, folder or link, which `make` builds at a real path. Return that path."""
        if exists(entry):
            raise failure(errno.EEXIST)
        self._check_folder_of(entry)
        if self._claim_real_place(entry):
            make(entry.path)
            return entry.path
        backing = self._private_path()
        make(backing)
        self._view.change(entry, backing)
        return backing

    def writable(self, entry: Entry, keep_content: bool = True) -> str:
        """Return the real path at which a file may be changed: a copy, if it is the user's."""
        backing = existing(entry)
        if self._is_private(backing) or self._view.is_unprotected(entry):
            return backing
        copy = self._private_path()
        if keep_content and not os.path.islink(backing):
            self._check_room_for(entry)
        if keep_content:
            shutil.copy2(backing, copy, follow_symlinks=False)
        else:
            Path(copy).touch()
            shutil.copymode(backing, copy)
        self._view.change(entry, copy)
        return copy

    def remove(self, entry: Entry, as_folder: bool) -> None:
        backing = existing(entry)
        self._check_removable(entry, as_folder)
        if self._view.is_unprotected(entry):
            (os.rmdir if as_folder else os.unlink)(backing)
            return
        self._view.change(entry, None)
        if as_folder:
            self._view.record("forget", entry.path)
        elif self._is_private(backing) or backing in self._view.made_for_real:
            os.unlink(backing)

    def rename(self, old: Entry, new: Entry) -> None:
        backing = existing(old)
        if old.path == new.path:
            return
        if is_within(new.path, old.path):
            raise failure(errno.EINVAL)
        self._check_folder_of(old)
        self._check_folder_of(new)
        if exists(new):
            self._check_removable(new, as_folder=is_folder(backing))
        if self._claim_real_place(new):
            self._rename_into_cache(old, new)
            return
        if exists(new):
            self.remove(new, as_folder=is_folder(backing))
        if any(is_within(backing, added) for added in self._view.added_to_caches):
            backing = shutil.move(backing, self._private_path())  # It leaves the cache.
        self._view.change(old, None)
        if is_folder(backing):
            self._view.record("move", old.path, new.path)
        self._view.change(new, backing)

    def make_real(self, entry: Entry) -> None:
        """Give a new folder an empty, real twin until the trial ends.

        Only the kernel can enter a folder or bind a socket in one, and it knows only real folders.
        """
        for folder in [*reversed(Path(entry.path or "/").parents), Path(entry.path or "/")]:
            if not os.path.lexists(folder):
                self._view.record("made for real", str(folder))
                folder.mkdir(0o700)
                self._view.marks.mark(folder.stat())
            elif folder.is_symlink() or not folder.is_dir():
                raise UnprotectableError(f"replaces {folder} with a folder, and works inside that")

    def prepare_socket_or_pipe(self, entry: Entry) -> None:
        """Let the kernel make a real socket or pipe, which holds no data, until the trial ends."""
        if exists(entry):
            raise failure(errno.EEXIST)
        self._check_folder_of(entry)
        if self._view.is_unprotected(entry):
            return
        self.make_real(self._view.parent(entry))
        if os.path.lexists(entry.path):
            raise UnprotectableError(f"replaces {entry.path} with a socket or a pipe")
        self._view.record("made for real", entry.path)
        self._view.change(entry, entry.path)

    def _claim_real_place(self, entry: Entry) -> bool:
        """Whether a new file may really be made, in or above a cache. Records a cache's gain."""
        view = self._view
        if view.is_unprotected(entry):
            return True
        if entry.backing != entry.path or exists(entry):
            return False
        if any(is_within(cache, entry.path) for cache in view.shared_caches | view.unprotected):
            return True
        if any(is_within(entry.path, cache) for cache in view.shared_caches):
            view.record("added to cache", entry.path)
            return True
        return False

    def _rename_into_cache(self, old: Entry, new: Entry) -> None:
        if self._view.is_unprotected(old):
            os.rename(old.path, new.path)
            return
        unfinished = f"{new.path}.{uuid.uuid4().hex}"
        self._copy_out(old, unfinished)
        os.rename(unfinished, new.path)
        self._view.change(old, None)
        self._view.record("forget", old.path)

    def _copy_out(self, entry: Entry, destination: str) -> None:
        backing = existing(entry)
        if is_folder(backing):
            os.mkdir(destination)
            for name in self._view.names_in(entry):
                self._copy_out(self._view.child(entry, name), f"{destination}/{name}")
        else:
            shutil.copy2(backing, destination, follow_symlinks=False)

    def _check_folder_of(self, entry: Entry) -> None:
        if not is_folder(folder := existing(self._view.parent(entry))):
            raise failure(errno.ENOTDIR)
        if not os.access(folder, os.W_OK):
            raise failure(errno.EACCES)

    def _check_removable(self, entry: Entry, as_folder: bool) -> None:
        self._check_folder_of(entry)
        if is_folder(existing(entry)) != as_folder:
            raise failure(errno.ENOTDIR if as_folder else errno.EISDIR)
        if as_folder and self._view.names_in(entry):
            raise failure(errno.ENOTEMPTY)

    def _check_room_for(self, entry: Entry) -> None:
        size, free = os.path.getsize(existing(entry)), shutil.disk_usage(self._view.folder).free
        if size > MAX_COPY_SHARE * free:
            raise UnprotectableError(
                f"opens {entry.path} for writing, and there is no room for a copy of its "
                f"{format_bytes(size)}. Open it read-only, or set TMPDIR to a larger disk"
            )

    def _is_private(self, backing: str) -> bool:
        return is_within(backing, self._view.folder)

    def _private_path(self) -> str:
        return f"{self._view.folder}/{uuid.uuid4().hex}"
