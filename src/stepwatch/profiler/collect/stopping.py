"""Ending a run at its limit, even from inside a bare `except`."""

import linecache
import sys
from types import FrameType
from typing import Any, NoReturn

from stepwatch._core.call_stack import is_users, stack

LOOPS = ("for ", "while ")


class LimitReached(SystemExit):
    """Unwinds the script as `sys.exit()` would, so that its `finally` blocks run."""


class Unwinder:
    """Raises `LimitReached`, and again as the loop comes round if a handler has swallowed it."""

    def __init__(self) -> None:
        self._traced: dict[FrameType, tuple[int, Any]] = {}  # each one's line, and its own trace
        self._earlier_trace: Any = None

    def stop(self) -> NoReturn:
        self.release()
        self._earlier_trace = sys.gettrace()
        for frame in stack():
            if is_users(frame.f_code.co_filename):
                self._traced[frame] = frame.f_lineno, frame.f_trace
                frame.f_trace = self._trace
        if self._traced:
            sys.settrace(lambda *_: None)  # Tracing is on, but for no new frame.
        raise LimitReached

    def release(self) -> None:
        """Put back a debugger's or a coverage tool's tracing."""
        if self._traced:
            sys.settrace(self._earlier_trace)
        for frame, (_, trace) in self._traced.items():
            frame.f_trace = trace
        self._traced = {}

    def _trace(self, frame: FrameType, event: str, _: object) -> Any:
        lineno = frame.f_lineno or 0
        # At any other line, an exception could skip the exit of a `with` or a `finally` block.
        code = linecache.getline(frame.f_code.co_filename, lineno).lstrip()
        is_enclosing_loop = lineno < self._traced[frame][0] and code.startswith(LOOPS)
        if event == "line" and is_enclosing_loop and sys.exception() is None:
            raise LimitReached  # Python then turns tracing off.
        return self._trace
