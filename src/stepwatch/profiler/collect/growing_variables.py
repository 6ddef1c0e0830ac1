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
from stepwatch.profiler.record import GrowingVariable, Record

# The bytes by which memory must grow between two counts. A steady run is never searched.
BYTES_BETWEEN_COUNTS = 2**24
MAX_COUNTS = 8
MAX_DICT_ENTRIES = 64  # searched in a dict of lists, such as history["loss"]


class VariableSearch:
    """Counts what the user's variables hold, and records the one that has grown fastest."""

    def __init__(self, record: Record) -> None:
        self._record, self._counts = record, 0
        self._last_step = self._last_bytes = 0
        self._last_sizes: dict[str, int] = {}

    def count_if_due(self, frames: list[FrameType]) -> None:
        record = self._record
        if not record.memory or self._counts == MAX_COUNTS:
            return
        used = record.memory[-1].process + record.memory[-1].device
        self._last_bytes = self._last_bytes or used
        due_step = max(self._last_step + 16, 1.5 * self._last_step)
        if used < self._last_bytes + BYTES_BETWEEN_COUNTS or record.steps < due_step:
            return
        sizes = {name: _items_in(value) for name, value in _variables_in(frames)}
        growths = [(sizes.get(name, 0) - size, name) for name, size in self._last_sizes.items()]
        growth, name = max(growths, default=(0, ""))
        per_step = growth / (record.steps - self._last_step)
        if per_step > (record.growing_variable.items_per_step if record.growing_variable else 0):
            word = r"\b" + re.escape(name).replace('"', "[\"']") + r"(?!\w)"
            adding = rf"{word}(\s*\+=|\s*=[^=].*{word}|\.(append|extend)\(|\[.*\]\s*=[^=])"
            line = record.line_with(adding)
            record.growing_variable = GrowingVariable(masked_code(name), line, per_step)
        self._last_sizes, self._last_step, self._last_bytes = sizes, record.steps, used
        self._counts += 1


def _variables_in(frames: list[FrameType]) -> Iterator[tuple[str, Any]]:
    """Yield the frames' variables, the attributes of `self` and of modules, and dicts' entries."""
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
            if type(value) is dict and len(value) <= MAX_DICT_ENTRIES:
                yield from ((f'{name}["{key}"]', value[key]) for key in value if type(key) is str)


def _items_in(value: Any) -> int:
    """Count the nodes of a tensor's graph, or the entries of a collection that holds tensors."""
    if type(value) is Tensor:
        return len(graph_of(value))
    if type(value) not in (list, deque, dict) or not value:
        return 0
    last = next(reversed(value.values() if type(value) is dict else value))
    if type(last) is dict:
        last = tuple(last.values())
    kinds = [type(part).__name__ for part in (last if type(last) is tuple else [last])]
    return len(value) if "Tensor" in kinds or "ndarray" in kinds else 0
