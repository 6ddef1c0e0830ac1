"""Reporting on SIGTERM and then ending by it, as the script would have without a handler."""

import contextlib
import ctypes
import os
import signal
import socket
import threading
from collections.abc import Callable

DEADLINE = 20  # seconds for the report, which may be waiting for a GPU that hangs


class Termination(threading.Thread):
    """Python calls no handler while the main thread hangs in a call, so this thread listens too."""

    def __init__(self, report: Callable[[], None]) -> None:
        super().__init__(name="stepwatch SIGTERM", daemon=True)
        self._report, self._ending, self._forking = report, threading.RLock(), threading.local()
        self._heard, self._rung = socket.socketpair()
        self._heard.settimeout(0.5)
        self._rung.setblocking(False)
        signal.set_wakeup_fd(self._rung.fileno())
        signal.signal(signal.SIGTERM, self._terminated)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._hold, after_in_child=self._reset_in_child)
            os.register_at_fork(after_in_parent=self._release, after_in_child=self._release)

    def run(self) -> None:
        while True:
            was_ours = self._is_ours()  # A script's own handler may put ours back as it runs.
            with contextlib.suppress(TimeoutError):
                if signal.SIGTERM in self._heard.recv(64) and was_ours:
                    self._terminated()

    def _is_ours(self) -> bool:
        return signal.getsignal(signal.SIGTERM) == self._terminated

    def _terminated(self, *_: object) -> None:
        if not self._is_ours():
            return  # Lightning, for one, calls us from a handler of its own, and then winds down.
        with self._ending:
            # On a thread, since the signal may have come in compiled code, which would trace us.
            (reporter := threading.Thread(target=self._report)).start()
            reporter.join(DEADLINE)
            ctypes.pythonapi.PyOS_setsig(signal.SIGTERM, None)  # the default, set from any thread
            signal.raise_signal(signal.SIGTERM)

    def _hold(self) -> None:
        """While a child has our handler, it would lose a SIGTERM, and its parent would hear it."""
        self._forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def _reset_in_child(self) -> None:
        signal.set_wakeup_fd(-1)
        if self._is_ours():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _release(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._forking.mask)
