"""A progress line for long measurements, which leaves nothing in a log or a saved notebook."""

import sys
from typing import Any

from stepwatch._core.display import notebook_shell, printable

QUIET_SECONDS = 2.5  # so that a default budget shows it only when it stretches
REFRESH_SECONDS = 0.5


class Progress:
    def __init__(self, budget: float) -> None:
        self._budget = budget
        self._next_refresh = QUIET_SECONDS
        self._display: Any = None
        self._width = 0

    def expect(self, seconds: float) -> None:
        """Lengthen the estimate, once it is clear that the work will take longer."""
        self._budget = max(self._budget, round(seconds))

    def update(self, elapsed: float, phase: str) -> None:
        if elapsed < self._next_refresh:
            return
        self._next_refresh = elapsed + REFRESH_SECONDS
        line = f"stepwatch: {printable(phase)}, {elapsed:.0f} s of about {self._budget:g} s"
        if self._display is not None:
            self._display.update({"text/plain": line}, raw=True)
        elif notebook_shell():
            from IPython.display import display

            self._display = display({"text/plain": line}, raw=True, display_id=True)
        elif sys.stderr is not None and sys.stderr.isatty():
            print("\r" + line.ljust(self._width), end="", file=sys.stderr, flush=True)
            self._width = len(line)

    def close(self) -> None:
        if self._display is not None:
            self._display.update({"text/plain": ""}, raw=True)
        elif self._width:
            print("\r" + " " * self._width + "\r", end="", file=sys.stderr, flush=True)
