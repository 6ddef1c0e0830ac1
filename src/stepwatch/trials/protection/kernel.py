"""Linux's seccomp notifications, by which one process answers another's system calls.

They need no privilege and no namespace. See `man 2 seccomp_unotify`.
"""

import contextlib
import ctypes
import errno
import fcntl
import os
import platform
import re
import struct
from pathlib import Path
from typing import Any

from stepwatch.trials.protection import syscalls
from stepwatch.trials.protection.syscalls import (
    AT_EMPTY_PATH,
    HANDLED,
    WRITING_FLAGS,
    Syscall,
    number_here,
)
from stepwatch.trials.shortcut import PAST_THE_FILTER

libc = ctypes.CDLL(None, use_errno=True)

PR_SET_CHILD_SUBREAPER, PR_SET_NO_NEW_PRIVS, SET_MODE_FILTER = 36, 38, 1
# SPEC_ALLOW keeps older kernels from slowing a filtered process with a defence against Spectre.
SPEC_ALLOW, NEW_LISTENER, WAIT_KILLABLE_RECV = 4, 8, 32
ALLOW, NOTIFY, FAIL = 0x7FFF0000, 0x7FC00000, 0x00050000 | errno.ENOSYS
LOAD, AND, RETURN, IF_EQUAL, IF_AT_LEAST, IF_ANY_BIT = 0x20, 0x54, 0x06, 0x15, 0x35, 0x45
NUMBER_AT, PROCESSOR_AT, ARGUMENTS_AT = 0, 4, 16  # offsets in the data that a filter reads
RECEIVE, SEND, ADD_FD, SET_FLAGS = 0xC0502100, 0xC0182101, 0x40182103, 0x40082104
CONTINUE, SET_FD, SYNC_WAKE_UP = 1, 1, 1
NOTIFICATION, RESPONSE, NEW_FD = map(struct.Struct, ("QIIiIQ6q", "QqiI", "QIIII"))
PAGE, USUAL_PATH, LONGEST_PATH = 4096, 256, 4096


def checked(result: int) -> int:
    """The result of a call to the C library, or the OSError that it stands for."""
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def syscall(number: int | None, *arguments: Any) -> int:
    widened = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    return checked(libc.syscall(number, *widened))


def prctl(option: int, value: int) -> None:
    checked(libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))))


def filter_program() -> bytes:
    """The BPF program that picks the calls. A jump says how many instructions it skips."""
    processor, _ = syscalls.PROCESSORS[platform.machine()]
    program = [(LOAD, 0, 0, PROCESSOR_AT), (IF_EQUAL, 1, 0, processor), (RETURN, 0, 0, FAIL)]
    program += [(LOAD, 0, 0, NUMBER_AT)]
    program += [(IF_AT_LEAST, 0, 1, syscalls.FIRST_UNKNOWN), (RETURN, 0, 0, FAIL)]
    for numbers in syscalls.UNAVAILABLE.values():
        program += [(IF_EQUAL, 0, 1, number_here(numbers) or 0), (RETURN, 0, 0, FAIL)]
    for call in HANDLED.values():
        if (number := number_here(call.numbers)) is None:
            continue
        outcome = [(RETURN, 0, 0, NOTIFY)]
        if call.action == "stat" and "at_flags" in call.arguments:
            # With this flag it is fstat, which asks about a file that is open already.
            flags_at = ARGUMENTS_AT + 8 * call.arguments.split().index("at_flags")
            is_fstat = [(LOAD, 0, 0, flags_at), (IF_ANY_BIT, 0, 1, AT_EMPTY_PATH)]
            outcome = [*is_fstat, (RETURN, 0, 0, ALLOW), *outcome]
        if call.action == "open" and "flags" in call.arguments:
            flags_at = ARGUMENTS_AT + 8 * call.arguments.split().index("flags")
            is_shortcut = [(LOAD, 0, 0, flags_at), (AND, 0, 0, WRITING_FLAGS | PAST_THE_FILTER)]
            is_shortcut += [(IF_EQUAL, 0, 1, PAST_THE_FILTER)]
            outcome = [*is_shortcut, (RETURN, 0, 0, ALLOW), *outcome]
        program += [(IF_EQUAL, 0, len(outcome), number), *outcome]
    program += [(RETURN, 0, 0, ALLOW)]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in program)


def install_filter() -> int:
    """Filter this process and all its descendants for good. Returns the listener's descriptor."""
    program = filter_program()
    instructions = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(instructions))
    prctl(PR_SET_NO_NEW_PRIVS, 1)
    seccomp, flags = number_here(syscalls.SECCOMP), SPEC_ALLOW | NEW_LISTENER
    try:  # From Linux 5.19, a signal does not interrupt a call that we have begun to answer.
        return syscall(seccomp, SET_MODE_FILTER, flags | WAIT_KILLABLE_RECV, header)
    except OSError:
        return syscall(seccomp, SET_MODE_FILTER, flags, header)


class Listener:
    """The supervisor's end of a filter. Once it is closed, every filtered call fails."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._calls = {number_here(call.numbers): (name, call) for name, call in HANDLED.items()}
        with contextlib.suppress(OSError):  # From Linux 6.6, this shortens the caller's wait.
            fcntl.ioctl(descriptor, SET_FLAGS, SYNC_WAKE_UP)

    def receive(self) -> "Request":
        fcntl.ioctl(self.descriptor, RECEIVE, data := bytearray(NOTIFICATION.size))
        identity, pid, _, number, _, _, *values = NOTIFICATION.unpack(data)
        name, call = self._calls[number]
        return Request(self.descriptor, identity, pid, name, call, values)


class Request:
    """One system call, whose thread waits for our answer."""

    def __init__(
        self, listener: int, identity: int, pid: int, name: str, call: Syscall, values: list[int]
    ) -> None:
        self._listener, self._identity = listener, identity
        self.pid, self.name, self.call = pid, name, call
        self.arguments = dict(zip(call.arguments.split(), values, strict=False))

    def integer(self, name: str, default: int = 0) -> int:
        """An argument that is a C int, whose register's upper half may hold anything."""
        return (self.arguments.get(name, default) + 2**31) % 2**32 - 2**31

    def text(self, name: str) -> str:
        """A path among the arguments, or "" if there is none."""
        address, found = self.arguments.get(name, 0), b""
        while address and b"\0" not in found and len(found) < LONGEST_PATH:
            start = address + len(found)  # The next page may not exist.
            found += self.read(start, min(PAGE - start % PAGE, USUAL_PATH))
        return os.fsdecode(found.partition(b"\0")[0])

    def proc_number(self, name: str, file: str = "status") -> int:
        """A number about the caller, from /proc. Flags and masks are octal, with a leading zero."""
        text = Path(f"/proc/{self.pid}/{file}").read_text(errors="replace")
        [digits] = re.findall(rf"^{name}:\s*(\d+)", text, re.MULTILINE)
        return int(digits, 8 if digits.startswith("0") else 10)

    def read(self, address: int, size: int) -> bytes:
        self._copy(buffer := ctypes.create_string_buffer(size), address, to_caller=False)
        return buffer.raw

    def write(self, address: int, data: bytes) -> None:
        self._copy(ctypes.create_string_buffer(data, len(data)), address, to_caller=True)

    def _copy(self, buffer: Any, address: int, to_caller: bool) -> None:
        copy = libc.process_vm_writev if to_caller else libc.process_vm_readv
        ours = struct.pack("PN", ctypes.addressof(buffer), len(buffer))
        theirs = struct.pack("PN", address, len(buffer))
        one, no_flags = ctypes.c_ulong(1), ctypes.c_ulong(0)
        try:
            checked(copy(self.pid, ours, one, theirs, one, no_flags))
        except PermissionError:  # Docker before 23 forbids those two calls, and allows this file.
            with open(f"/proc/{self.pid}/mem", "r+b" if to_caller else "rb", buffering=0) as memory:
                (os.pwritev if to_caller else os.preadv)(memory.fileno(), [buffer], address)

    def give(self, descriptor: int, close_on_exec: bool, number: int | None = None) -> int:
        """Move one of our descriptors to the caller. Returns its number there."""
        how, flags = 0 if number is None else SET_FD, os.O_CLOEXEC if close_on_exec else 0
        order = bytearray(NEW_FD.pack(self._identity, how, descriptor, number or 0, flags))
        try:
            return int(fcntl.ioctl(self._listener, ADD_FD, order))
        finally:
            os.close(descriptor)

    def answer(self, result: int | None, error: int = 0) -> None:
        """With a result of None, the kernel carries the call out as it was made."""
        flags = CONTINUE if result is None else 0
        response = bytearray(RESPONSE.pack(self._identity, result or 0, -error, flags))
        with contextlib.suppress(FileNotFoundError):  # The caller was killed meanwhile.
            fcntl.ioctl(self._listener, SEND, response)
