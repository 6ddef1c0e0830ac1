"""Listing a folder that a trial has changed.

A program reads a folder in several calls, and its descriptor's position says how far it has got.
We cannot move that position, so after each call we swap the descriptor for one that is at a number
of our own. The number stands for the names that are still to come.
"""

import errno
import os
import stat
import struct
from collections import deque
from itertools import count

from stepwatch.trials.protection.kernel import Request
from stepwatch.trials.protection.view import Entry, View, existing, failure

AT_END = 0x5713_0000  # a position that no file system is likely to use. Ours follow it.
HEADER = struct.Struct("QqHB")  # a name's inode, the next position, its record's size, its kind
FOLDER, FILE, LINK, UNKNOWN = 4, 8, 10, 0


class Listings:
    def __init__(self, view: View) -> None:
        self._view, self._positions = view, count(AT_END + 1)
        self._to_come: dict[int, deque[bytes]] = {}

    def read(self, request: Request, entry: Entry) -> int | None:
        """Answers `getdents64`. A listing that the kernel has begun, it also finishes."""
        number = request.integer("folder")
        position = request.proc_number("pos", f"fdinfo/{number}")
        if position == AT_END:
            return 0
        if position == 0 and (entry.is_redirected or entry.path in self._view.backings):
            position = next(self._positions)
            self._to_come[position] = deque(self._records_of(entry))
        if position not in self._to_come:
            return None
        records, data = self._to_come[position], bytearray()
        while records and len(data) + len(records[0]) <= request.integer("size"):
            data += records.popleft()
        if not data:
            raise failure(errno.EINVAL)
        if not records:
            del self._to_come[position]
        request.write(request.arguments["buffer"], bytes(data))
        twin = os.open(f"/proc/{request.pid}/fd/{number}", os.O_RDONLY | os.O_DIRECTORY)
        os.lseek(twin, position if records else AT_END, os.SEEK_SET)
        flags = request.proc_number("flags", f"fdinfo/{number}")
        request.give(twin, bool(flags & os.O_CLOEXEC), number)
        return len(data)

    def _records_of(self, entry: Entry) -> list[bytes]:
        found = dict.fromkeys((".", ".."), (os.stat(existing(entry)).st_ino, FOLDER))
        with os.scandir(existing(entry)) as real:
            found |= {each.name: (each.inode(), _kind_of(each)) for each in real}
        for name, backing in self._view.backings.get(entry.path, {}).items():
            found.pop(name, None)
            if backing and os.path.lexists(backing):
                state = os.lstat(backing)
                found[name] = state.st_ino, stat.S_IFMT(state.st_mode) >> 12  # C's IFTODT
        return [_record(os.fsencode(name), inode, kind) for name, (inode, kind) in found.items()]


def _kind_of(entry: os.DirEntry[str]) -> int:
    if entry.is_symlink():
        return LINK
    if entry.is_dir():
        return FOLDER
    return FILE if entry.is_file() else UNKNOWN


def _record(name: bytes, inode: int, kind: int) -> bytes:
    size = (HEADER.size + len(name) + 8) // 8 * 8  # with a closing zero, and aligned
    return (HEADER.pack(inode, AT_END, size, kind) + name).ljust(size, b"\0")
