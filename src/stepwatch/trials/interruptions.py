"""Keeping a signal from failing a file call that waits for the supervisor.

On a real disk no signal interrupts `stat`, so Python does not retry it, and `os.path.exists` would
say False. A DataLoader handles SIGCHLD, so the end of any child process could do that.
"""

import functools
import signal
from typing import Any

# The handlers of these usually raise, and so have to be able to interrupt a long wait.
INTERRUPTING = ("SIGINT", "SIGTERM", "SIGALRM")


def restart_calls() -> None:
    """Patch `signal`, so that the handlers which the script sets restart an interrupted call."""
    set_handler, set_timer = signal.signal, signal.setitimer
    interrupting = [getattr(signal, name) for name in INTERRUPTING]

    @functools.wraps(set_handler)
    def set_restarting_handler(signalnum: int, handler: Any) -> Any:
        earlier = set_handler(signalnum, handler)
        if signalnum not in interrupting:
            signal.siginterrupt(signalnum, False)
        return earlier

    @functools.wraps(set_timer)
    def set_restarting_timer(which: int, seconds: float, interval: float = 0.0, /) -> Any:
        if which == signal.ITIMER_REAL:  # An alarm that repeats is a tick, and not a timeout.
            signal.siginterrupt(signal.SIGALRM, not interval)
        return set_timer(which, seconds, interval)

    signal.signal, signal.setitimer = set_restarting_handler, set_restarting_timer
