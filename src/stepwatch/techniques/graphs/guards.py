"""Guards on the Python values and hooks that a step uses, since a replay ignores any change."""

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
from stepwatch.techniques.graphs.rehearsal import SCALARS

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
    """A variable, an attribute or an entry of a container, with the `value` last seen there.

    `needs_guard` is called after the capture, and says whether to check this before each replay.
    """

    def __init__(
        self,
        name: str,
        read: Callable[[], Any],
        write: Callable[[Any], object] = lambda value: None,
        needs_guard: Callable[[], bool] = lambda: True,
    ) -> None:
        self.name, self.read, self.write, self.needs_guard = name, read, write, needs_guard
        self.remember()

    def remember(self) -> None:
        self.value = self.read()
        # A tensor can be given other memory, as by `.data = ...`, and stay the same object.
        has_address = isinstance(self.value, Tensor) and not self.value.is_sparse
        self.address = self.value.data_ptr() if has_address else None

    def changed(self) -> bool:
        now = self.read()
        if now is self.value:
            return self.address is not None and now.data_ptr() != self.address
        return not (is_plain(self.value) and is_plain(now) and now == self.value)

    def is_python_state(self) -> bool:
        """Return whether the warm-up changed a Python value here, which no replay could do."""
        return self.changed() and is_plain(self.read())

    def describe_change(self) -> str:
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

    def is_python_state(self) -> bool:
        # A container that grows is a log. If the step used the additions, its operators would vary.
        return self.changed() and len(self._copy()) == len(self.value)

    def describe_change(self) -> str:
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
        super().__init__(name, read, needs_guard=lambda: not any(map(Slot.changed, entries)))

    def changed(self) -> bool:
        return bool(self.read() != self.value)

    def is_python_state(self) -> bool:
        return False

    def describe_change(self) -> str:
        return (
            f"{self.name} has gained or lost entries since the capture, which a replay would "
            f"ignore. {PUT_IT_BACK}"
        )


class Hooks:
    """Guards the hooks that were present at the capture. `owners` names each registry's owner."""

    def __init__(self, owners: dict[Registry, str]) -> None:
        self._owners = owners
        self._captured = {registry: hooks_in(registry) for registry in owners}
        self._occupied = [registry for registry, hooks in self._captured.items() if hooks]
        self._added = hooks_ever_added()

    def check(self) -> None:
        # Unless a hook has been added somewhere, the empty registries are still empty.
        added = hooks_ever_added()
        suspects: Iterable[Registry] = self._occupied if added == self._added else self._captured
        for registry in suspects:
            if hooks_in(registry) != self._captured[registry]:
                raise RuntimeError(
                    f"A hook on {self._owners[registry]} has been added or removed since the "
                    "capture, which a replay would ignore. Undo that, or call reset() to capture "
                    "again."
                )
        self._added = added


def hooks_in(registry: Registry) -> list[Callable[..., Any]]:
    """Return a registry's hooks, without those of stepwatch's profiler, which change no result."""
    return [hook for hook in registry.hooks() if not _is_profilers(hook)]


def _is_profilers(hook: Callable[..., Any]) -> bool:
    module = str(getattr(hook.func if isinstance(hook, partial) else hook, "__module__", ""))
    return module.startswith("stepwatch.") and not module.startswith("stepwatch.techniques.")


def attribute_slot(owner: object, key: str, name: str) -> Slot:
    return Slot(name, partial(getattr, owner, key, MISSING), partial(setattr, owner, key))


def is_plain(value: object) -> bool:
    """Return whether a value is a number, a string or the like, or a tuple of those."""
    if isinstance(value, tuple):
        return all(map(is_plain, value))
    return isinstance(value, (*SCALARS, np.generic))
