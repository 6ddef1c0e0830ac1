"""`find_syncs`: the lines of a step at which the host waits for the GPU."""

import contextlib
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from html import escape
from types import FrameType
from typing import Any

import torch

from stepwatch._core import reports
from stepwatch._core.arguments import check_function
from stepwatch._core.call_stack import Line, lines_to_blame
from stepwatch._core.reports import DataFrame, frame_of
from stepwatch.inspecting.sync_lint import OnSync, linting
from stepwatch.measuring.devices import Device, checked_device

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
        library: If the wait is inside an installed library, that library's innermost line, with the
            same first four attributes. Otherwise None.
    """

    reason: str
    count: int
    library: Line | None = None


class Syncs(reports.Report, list[Sync]):
    """The result of ``find_syncs``: a list of ``Sync``, in the order first met.

    Attributes:
        method: ``"cuda"`` or ``"lint"``.
        limits: In words, what that method can miss.
    """

    def __init__(self, found: Iterable[Sync] = (), method: str = "lint") -> None:
        super().__init__(found)
        self.method, self.limits = method, LIMITS[method]

    def to_frame(self) -> DataFrame:
        """One row per finding. The column ``library`` has that line's place."""
        columns = ["filename", "lineno", "code", "reason", "count"]
        frame = frame_of(Sync, self)[columns]
        return frame.assign(library=[sync.library and sync.library.place for sync in self])

    def _body(self) -> str:
        rows = [["where", "code", "what it does", "times"]]
        for sync in self:
            rows.append([sync.place, _as_code(sync.code), sync.reason, str(sync.count)])
            if line := sync.library:
                rows.append([f"   in {line.place}", _as_code(line.code), "", ""])
        return reports.table(rows) if self else "No host sync found."

    def _footer(self) -> str:
        return self.limits

    def _to_saved(self) -> dict[str, Any]:
        return {"method": self.method, "found": list(self)}

    @classmethod
    def _from_saved(cls, saved: dict[str, Any]) -> "Syncs":
        import msgspec  # Most chapters run without it.

        if not isinstance(saved, dict) or saved.get("method") not in LIMITS:
            raise ValueError(f"Expected an object whose `method` is one of {list(LIMITS)}")
        return cls(msgspec.convert(saved.get("found"), list[Sync]), saved["method"])


def _as_code(code: str) -> str:
    return reports.Marked(code, f"<code>{escape(code)}</code>")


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
    on_cuda = torch.cuda.is_initialized()
    if device is not None:
        on_cuda = checked_device(device).type == "cuda"
    counts: Counter[tuple[Line, Line | None, str]] = Counter()
    here: FrameType | None = sys._getframe()

    def report(reason: str) -> None:
        counts[*lines_to_blame(until=here), reason] += 1

    # A GPU's backward pass would run on another thread, whose stack does not lead back to here.
    watching = _sync_debug_mode(report) if on_cuda else linting(report)
    try:
        with torch.autograd.set_multithreading_enabled(False), watching:
            fn()
    finally:
        here = None  # A frame that holds itself would keep its callers' graphs and tensors alive.
    found = [
        Sync(line.filename, line.lineno, reason, count, library)
        for (line, library, reason), count in counts.items()
    ]
    return Syncs(found, "cuda" if on_cuda else "lint")


@contextlib.contextmanager
def _sync_debug_mode(report: OnSync) -> Iterator[None]:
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
