"""Finding the variable that holds more with each step: a list of tensors, or an autograd graph."""

import inspect
import re
import sys
from collections import deque
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch import Tensor, nn

from stepwatch._core.masking import masked_code
from stepwatch._torch.autograd import graph_of
from stepwatch.profiler.record import Record

GROWTH = 2**24  # bytes between two counts. A run whose memory is steady is never searched.
MOST_COUNTS = 8
MOST_CURVES = 64  # in a dict of lists, such as history["loss"]


class Search:
    """Counts what the user's variables hold, and compares that with the count before."""

    def __init__(self, record: Record) -> None:
        self._record, self._step, self._counts = record, 0, 0
        self._sizes: dict[str, int] = {}
        self._bytes: int | None = None

    def look(self, frames: list[FrameType]) -> None:
        record = self._record
        if not record.memory or record.holder or self._counts == MOST_COUNTS:
            return
        now = record.memory[-1].process + record.memory[-1].device
        self._bytes = self._bytes or now
        if now < self._bytes + GROWTH or record.steps < max(self._step + 16, 1.5 * self._step):
            return
        sizes = {name: _size_of(value) for name, value in _variables_in(frames)}
        growths = [(sizes.get(name, 0) - size, name) for name, size in self._sizes.items()]
        growth, name = max(growths, default=(0, ""))
        if growth >= (record.steps - self._step) / 2:
            word = r"\b" + re.escape(name).replace('"', "[\"']") + r"(?!\w)"
            adding = rf"{word}(\s*\+=|\s*=[^=].*{word}|\.(append|extend)\(|\[.*\]\s*=[^=])"
            record.holder = masked_code(name), record.line_with(adding)
        self._sizes, self._step, self._bytes = sizes, record.steps, now
        self._counts += 1


def _variables_in(frames: list[FrameType]) -> Iterator[tuple[str, Any]]:
    for frame in frames:
        if {"locals", "vars"} & set(frame.f_code.co_names):
            continue  # The script may be using the very dict that we would fill and clear.
        variables = frame.f_globals | dict(frame.f_locals)
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED and sys.version_info < (3, 13):
            frame.f_locals.clear()  # It is a snapshot, which would keep this step's tensors alive.
        named = [*variables.items()]
        for name, value in variables.items():
            if name == "self" or issubclass(type(value), nn.Module):
                named += getattr(value, "__dict__", {}).items()
        for name, value in named:
            yield name, value
            if type(value) is dict and len(value) <= MOST_CURVES:
                yield from ((f'{name}["{key}"]', value[key]) for key in value if type(key) is str)


def _size_of(value: Any) -> int:
    if type(value) in (list, deque, dict) and value:
        last = next(reversed(value.values() if type(value) is dict else value))
        parts = last.values() if type(last) is dict else last if type(last) is tuple else [last]
        kinds = [type(part).__name__ for part in parts]
        return len(value) if "Tensor" in kinds or "ndarray" in kinds else 0
    return len(graph_of(value)) if type(value) is Tensor else 0
