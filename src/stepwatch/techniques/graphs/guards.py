"""Places that hold a Python value. A replay cannot see one change, so we look for that."""

import array
import copy
import reprlib
from collections import UserDict, UserList, deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from stepwatch._torch.hooks import Registry, hooks_ever_added
from stepwatch.techniques.graphs.rehearsal import PLAIN

MISSING = object()
MAPPINGS = (dict, UserDict)
LISTS = (list, UserList, deque)
PACKED = (np.ndarray, array.array, bytearray)
IN_PLACE = "Keep it in a tensor on the device and change that in place"
PUT_IT_BACK = (
    "Put it back, or call reset() to capture again. For a number that changes often: "
    f"{IN_PLACE.lower()}."
)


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

    def is_state_of_the_step(self) -> bool:
        """Asked after the warm-up: whether the step changed it in a way that no replay could."""
        return self.changed() and is_plain(self.read())

    def complaint(self) -> str:
        """What to say when it has changed since the capture."""
        if is_plain(self.value):
            return (
                f"{self.name} was {reprlib.repr(self.value)} at the capture and is now "
                f"{reprlib.repr(self.read())}, which a replay would ignore. {PUT_IT_BACK}"
            )
        return (
            f"{self.name} has been replaced since the capture, and a replay would use the old one. "
            "Call reset() to capture again, or change tensors in place, with copy_ or fill_."
        )


class Contents(Slot):
    """All the values in a container, which are compared with a copy in one call."""

    def __init__(self, name: str, container: Any) -> None:
        self._container = container
        super().__init__(name, self._copy, self._refill)

    def changed(self) -> bool:
        is_packed = isinstance(self._container, PACKED)
        try:
            return bool((self._copy() if is_packed else self._container) != self.value)
        except (RuntimeError, ValueError):  # A tensor or an array has taken a number's place.
            return True

    def is_state_of_the_step(self) -> bool:
        # One that grows is a log. If the step used what it adds, its operators would differ.
        return self.changed() and len(self._copy()) == len(self.value)

    def complaint(self) -> str:
        return (
            f"{self.name} holds other values than at the capture, which a replay would ignore. "
            f"{PUT_IT_BACK}"
        )

    def _copy(self) -> Any:
        if isinstance(self._container, np.ndarray):
            holds_objects = self._container.dtype == object
            return list(self._container.flat) if holds_objects else self._container.tobytes()
        if isinstance(self._container, PACKED):
            return bytes(self._container)
        return copy.copy(self._container)

    def _refill(self, values: Any) -> None:
        if isinstance(self._container, LISTS):
            self._container.clear()
            self._container.extend(values)
        elif isinstance(self._container, (*MAPPINGS, set)):
            self._container.clear()
            self._container.update(values)


class Members(Slot):
    """The length of a list or the keys of a dict, whose `entries` have slots of their own."""

    def __init__(self, name: str, read: Callable[[], Any], entries: list[Slot]) -> None:
        # Where the step fills in the entries, the container holds its results and no settings.
        super().__init__(name, read, matters=lambda: not any(each.changed() for each in entries))

    def changed(self) -> bool:
        return bool(self.read() != self.value)

    def is_state_of_the_step(self) -> bool:
        return False

    def complaint(self) -> str:
        return (
            f"{self.name} has gained or lost entries since the capture, which a replay would "
            f"ignore. {PUT_IT_BACK}"
        )


class Hooks:
    """The hooks that a capture recorded the work of. `names` says whose each registry is."""

    def __init__(self, names: dict[Registry, str]) -> None:
        self._names = names
        self._captured = {registry: hooks_in(registry) for registry in names}
        self._occupied = [registry for registry, hooks in self._captured.items() if hooks]
        self._added = hooks_ever_added()

    def check(self) -> None:
        # While no hook is registered anywhere, the empty registries stay empty.
        added = hooks_ever_added()
        suspects: Iterable[Registry] = self._occupied if added == self._added else self._captured
        for registry in suspects:
            if hooks_in(registry) != self._captured[registry]:
                raise RuntimeError(
                    f"A hook on {self._names[registry]} has been added or removed since the "
                    "capture, which a replay would ignore. Undo that, or call reset() to capture "
                    "again."
                )
        self._added = added


def hooks_in(registry: Registry) -> list[Callable[..., Any]]:
    """Without those through which stepwatch watches a run, which change no result."""
    return [hook for hook in registry.hooks() if not _only_watches(hook)]


def _only_watches(hook: Callable[..., Any]) -> bool:
    module = str(getattr(hook.func if isinstance(hook, partial) else hook, "__module__", ""))
    return module.startswith("stepwatch.") and not module.startswith("stepwatch.techniques.")


def attribute(owner: object, key: str, name: str) -> Slot:
    return Slot(name, partial(getattr, owner, key, MISSING), partial(setattr, owner, key))


def is_plain(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(is_plain, value))
    return isinstance(value, (*PLAIN, np.generic))


def _address_of(value: object) -> int | None:
    return value.data_ptr() if isinstance(value, Tensor) and not value.is_sparse else None
