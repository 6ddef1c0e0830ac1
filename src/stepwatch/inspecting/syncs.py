"""`find_syncs`: the lines of a step at which the host waits for the GPU."""

import contextlib
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from html import escape
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch

from stepwatch.inspecting.sync_lint import Report, linting
from stepwatch.measuring import display
from stepwatch.measuring.arguments import check_function
from stepwatch.measuring.devices import Device, checked_device
from stepwatch.measuring.display import as_html, as_text
from stepwatch.measuring.frames import Line, users_line

if TYPE_CHECKING:
    import pandas as pd

CUDA_MESSAGE = "synchronizing CUDA operation"
WAITS = "waits for the GPU"
LIMITS = {
    "cuda": (
        "Seen by PyTorch's sync debug mode. It can miss explicit synchronize calls, copies that "
        "stall on pageable memory, and waits inside torch.distributed or other libraries."
    ),
    "lint": (
        "This is a lint, not a GPU's report. It misses .to(device) and waits inside kernels or "
        "other libraries, and also flags tensors that would have stayed on the CPU."
    ),
}


@dataclass(frozen=True)
class Sync(Line):
    """A line that makes the host wait.

    Attributes:
        filename: The innermost file on the stack that is yours and not an installed library's.
        lineno: The line in it. A built-in operator's backward is charged to ``backward()``.
        code: The text of that line, or ``""`` if its source cannot be read.
        place: The file and line, short enough to print. In a notebook, the cell and line.
        reason: What it does, in a few words.
        count: How many times it did so in the one call.
    """

    reason: str
    count: int


class Syncs(list[Sync]):
    """The result of ``find_syncs``: a list of ``Sync``, in the order first met.

    Attributes:
        method: ``"cuda"`` or ``"lint"``.
        limits: In words, what that method can miss.
    """

    def __init__(self, found: Iterable[Sync] = (), method: str = "lint") -> None:
        super().__init__(found)
        self.method, self.limits = method, LIMITS[method]

    def to_frame(self) -> "pd.DataFrame":
        """One row per finding."""
        import pandas as pd

        columns = ["filename", "lineno", "code", "reason", "count"]
        rows = [[getattr(sync, column) for column in columns] for sync in self]
        return pd.DataFrame(rows, columns=columns)

    def _rows(self) -> list[list[str]]:
        rows = [[sync.place, sync.code, sync.reason, str(sync.count)] for sync in self]
        return [["where", "code", "what it does", "times"], *rows]

    def __repr__(self) -> str:
        body = display.text_table(self._rows()) if self else "No host sync found."
        return as_text(body, self.limits, ())

    def _repr_html_(self) -> str:
        rows = [[escape(cell) for cell in row] for row in self._rows()]
        for row in rows[1:]:
            row[1] = f"<code>{row[1]}</code>"
        body = display.html_table(rows) if self else "<div>No host sync found.</div>"
        return as_html(body, self.limits, ())


def find_syncs(fn: Callable[[], object], *, device: Device = None) -> Syncs:
    """Call ``fn`` once, and list the lines at which it makes the host wait for the GPU.

    The backward pass is included. ``fn`` really runs, so a training step trains, and only the
    branches that this call takes are seen.

    Args:
        fn: A function that takes no arguments.
        device: On a CUDA device, PyTorch's sync debug mode reports the real waits. On any other, a
            lint reports the calls that would wait on a GPU. The default is CUDA, if in use.
    """
    check_function(fn, "fn")
    on_cuda = torch.cuda.is_initialized() if device is None else _is_cuda(device)
    counts: Counter[tuple[Line, str]] = Counter()
    here: FrameType | None = sys._getframe()

    def report(reason: str) -> None:
        counts[users_line(until=here), reason] += 1

    # A GPU's backward pass would run on another thread, whose stack does not lead back to here.
    watching = _sync_debug_mode(report) if on_cuda else linting(report)
    try:
        with torch.autograd.set_multithreading_enabled(False), watching:
            fn()
    finally:
        here = None  # A frame that holds itself would keep its callers' graphs and tensors alive.
    found = [Sync(at.filename, at.lineno, reason, count) for (at, reason), count in counts.items()]
    return Syncs(found, "cuda" if on_cuda else "lint")


def _is_cuda(device: str | int | torch.device) -> bool:
    return checked_device(device).type == "cuda"


@contextlib.contextmanager
def _sync_debug_mode(report: Report) -> Iterator[None]:
    earlier, show_others = torch.cuda.get_sync_debug_mode(), warnings.showwarning

    def show(message: Warning | str, *rest: Any, **more: Any) -> None:
        if CUDA_MESSAGE in str(message):
            report(WAITS)
        else:
            show_others(message, *rest, **more)

    with warnings.catch_warnings():
        warnings.filterwarnings("always", f".*{CUDA_MESSAGE}")
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        warnings.showwarning = show
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(earlier)
