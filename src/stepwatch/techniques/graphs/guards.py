"""Places that hold a Python value. A replay cannot see one change, so we look for that."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from stepwatch.techniques.graphs.rehearsal import PLAIN

MISSING = object()


class Slot:
    """A variable, an attribute or an entry of a dict, and what it held when it was noted.

    `matters` is asked after the capture, and says whether a later change would concern a replay.
    """

    def __init__(
        self,
        name: str,
        read: Callable[[], Any],
        write: Callable[[Any], object] = lambda value: None,
        matters: Callable[[], bool] = lambda: True,
    ) -> None:
        self.name, self.read, self.write, self.matters = name, read, write, matters
        self.note()

    def note(self) -> None:
        self.value = self.read()
        self.address = _address_of(self.value)

    def changed(self) -> bool:
        now = self.read()
        if now is self.value:
            return self.address is not None and now.data_ptr() != self.address
        return not (is_plain(self.value) and is_plain(now) and now == self.value)


def attribute(owner: object, key: str, name: str) -> Slot:
    return Slot(name, partial(getattr, owner, key, MISSING), partial(setattr, owner, key))


def is_plain(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(is_plain, value))
    return isinstance(value, (*PLAIN, np.generic))


def _address_of(value: object) -> int | None:
    return value.data_ptr() if isinstance(value, Tensor) and not value.is_sparse else None
