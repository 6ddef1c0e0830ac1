"""Finding the variables, attributes, settings and hooks that a step can reach, to guard them."""

import copy
import inspect
import itertools
import warnings
from collections.abc import Callable, Collection, Sequence
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from stepwatch._core.call_stack import is_users
from stepwatch._torch.hooks import Registry, global_registries, registries_of
from stepwatch._torch.modules import members_of
from stepwatch.techniques.graphs import guards
from stepwatch.techniques.graphs.guards import MISSING, Members, Slot, attribute_slot, is_plain
from stepwatch.techniques.graphs.mentions import Mentions, mentions_in
from stepwatch.techniques.graphs.requirements import parameters_of

# Up to this many values in a container are guarded one by one, so that an error can name one.
MOST_NAMED_VALUES = 16
# Checking more than these would add milliseconds to each replay.
MOST_VALUES = 1_000_000
MOST_OBJECTS = 10_000
WHOLE = object()  # the key of a slot that is for its holder as a whole, and for no entry


def reachable_from(
    step: Callable[..., object], optimizers: Sequence[Optimizer]
) -> tuple[list[Slot], dict[Registry, str]]:
    """Return the slots and hook registries that the step reaches through the user's own code.

    An object may be passed to a function that is found later, so the search is repeated until it
    meets no new name.
    """
    mentions, known_before = Mentions(called={"__call__"}), None
    while mentions != known_before:
        known_before = copy.deepcopy(mentions)
        search = _Search(mentions)
        search.visit_hooks(global_registries(), "all layers or all optimizers")
        for optimizer in optimizers:
            search.visit_optimizer(optimizer)
        search.visit(step, "step")
        for parameter in parameters_of(optimizers):  # The step may reach its model unseen.
            search.visit(parameter, "a parameter")
    for name in search.too_long:
        warnings.warn(
            f"{name} is too long to check before each replay, so a replay will ignore any change "
            "to it. If the step reads it, keep it in a tensor on the device, or call reset() after "
            "each change.",
            RuntimeWarning,
            stacklevel=4,
        )
    return list(search.slots.values()), search.registries


class _Search:
    """One walk over objects. Each `name` is what an error message would call the object."""

    def __init__(self, mentions: Mentions) -> None:
        self.slots: dict[tuple[int, object], Slot] = {}  # by the holder's id, and the key in it
        self.registries: dict[Registry, str] = {}  # with the name of each one's owner
        self.too_long: list[str] = []
        self._mentions = mentions
        self._seen: dict[int, object] = {}

    def add(self, holder: object, key: object, slot: Slot) -> Slot:
        self.slots.setdefault((id(holder), key), slot)
        self.visit(slot.value, slot.name)
        return slot

    def add_entry(self, mapping: Any, key: object, name: str) -> Slot:
        read, write = partial(mapping.get, key, MISSING), partial(mapping.__setitem__, key)
        return self.add(mapping, key, Slot(name, read, write))

    def add_contents(self, container: Any, name: str) -> None:
        size = container.size if isinstance(container, np.ndarray) else len(container)
        if size > MOST_VALUES:
            self.too_long.append(name)
        else:
            self.slots[id(container), WHOLE] = guards.Contents(name, container)

    def visit(self, thing: Any, name: str) -> None:
        if is_plain(thing) or isinstance(thing, Optimizer) or id(thing) in self._seen:
            return
        self._seen[id(thing)] = thing
        if isinstance(thing, Tensor):
            self.visit_hooks(registries_of(thing), name)
        elif isinstance(thing, partial):
            for part in (thing.func, *thing.args, *thing.keywords.values()):
                self.visit(part, "an argument")
        elif inspect.ismethod(thing):
            self.visit(thing.__func__, name)
            self.visit(thing.__self__, "self")
        elif isinstance(thing, FunctionType):
            self.visit_function(thing)
        elif isinstance(thing, guards.MAPPINGS):
            self.visit_mapping(thing, name)
        elif isinstance(thing, (*guards.LISTS, tuple)):
            self.visit_sequence(thing, name)
        elif isinstance(thing, (*guards.PACKED, set)):
            self.add_contents(thing, name)
        elif isinstance(thing, nn.Module):
            self.visit_layer(thing, name)
        elif isinstance(thing, LRScheduler):  # It may advance between replays, but not in the step.
            slot = self.add(thing, WHOLE, attribute_slot(thing, "last_epoch", name))
            slot.needs_guard = lambda: False
        elif isinstance(thing, itertools.count):  # likewise
            self.add(thing, WHOLE, Slot(name, thing.__repr__, needs_guard=lambda: False))
        elif (hasattr(thing, "__dict__") or hasattr(thing, "__slots__")) and not _is_library(thing):
            self.visit_attributes(thing, name, self._mentions)

    def visit_mapping(self, mapping: Any, name: str) -> None:
        mentioned = self._mentions.read
        named = [key for key in mapping if key in mentioned]
        # If the code names none of the keys, it reaches them in a loop or with **.
        if named and name.rpartition(".")[2] not in self._mentions.used_whole:
            entries = [self.add_entry(mapping, key, f"{name}[{key!r}]") for key in named]
            # With .get() or `in`, the code may look for a key that is not there yet.
            members = Members(name, lambda: mapping.keys() & mentioned, entries)
            self.slots[id(mapping), WHOLE] = members
        elif _is_long_and_plain(mapping.values()):
            self.add_contents(mapping, name)
        elif len(mapping) > MOST_OBJECTS:
            self.too_long.append(name)
        else:
            entries = [self.add_entry(mapping, key, f"{name}[{key!r}]") for key in list(mapping)]
            self.slots[id(mapping), WHOLE] = Members(name, lambda: list(mapping), entries)

    def visit_sequence(self, items: Any, name: str) -> None:
        length = len(items)
        if _is_long_and_plain(items):
            self.add_contents(items, name)
        elif length > MOST_OBJECTS:
            self.too_long.append(name)
        elif isinstance(items, tuple):
            for index, item in enumerate(items):
                self.visit(item, f"{name}[{index}]")
        else:
            entries = []
            for index in range(length):
                read, write = partial(_item, items, index), partial(items.__setitem__, index)
                # A list that the step lengthens is a log, whose entries need no guard.
                slot = Slot(f"{name}[{index}]", read, write, lambda: len(items) == length)
                entries.append(self.add(items, index, slot))
            self.slots[id(items), WHOLE] = Members(name, items.__len__, entries)

    def visit_hooks(self, registries: list[Registry], owner: str) -> None:
        for registry in registries:
            self.registries[registry] = owner
            for hook in guards.hooks_in(registry):
                self.visit(hook, "a hook")

    def visit_function(self, function: FunctionType) -> None:
        self.visit(getattr(function, "__wrapped__", None), function.__name__)
        code = function.__code__
        if not is_users(code.co_filename):
            return
        self._mentions.add(mentions_in(code))
        for name in sorted(mentions_in(code).variables & function.__globals__.keys()):
            self.add_entry(function.__globals__, name, name)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            write = partial(setattr, cell, "cell_contents")
            self.add(cell, WHOLE, Slot(name, partial(_cell_contents, cell), write))
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self.visit(default, "a default argument")

    def visit_attributes(self, owner: object, name: str, mentions: Mentions) -> None:
        for key in sorted((mentions.read | mentions.called) & set(dir(owner))):
            found = inspect.getattr_static(owner, key, MISSING)  # which runs no property
            if isinstance(found, property):
                found = found.fget
            if is_plain(found) and key not in mentions.read:
                continue  # Only another object's method of that name is called.
            is_stored = key in getattr(owner, "__dict__", ()) or inspect.ismemberdescriptor(found)
            if isinstance(found, FunctionType | staticmethod | classmethod):
                self.visit(getattr(found, "__func__", found), name)
            elif (is_stored or is_plain(found)) and not key.startswith("__"):
                self.add(owner, key, attribute_slot(owner, key, f"{name}.{key}"))

    def visit_layer(self, layer: nn.Module, name: str) -> None:
        holders = members_of(layer)
        if not holders:  # as in TorchScript
            return
        # A library's layer has settings too, such as a dropout rate.
        mentions = Mentions(read={"training"}, called={"forward"})
        mentions.add(self._mentions)
        if code := getattr(inspect.unwrap(type(layer).forward), "__code__", None):
            mentions.add(mentions_in(code))
        self.visit_attributes(layer, name, mentions)
        self.visit_hooks(registries_of(layer), name)
        self.add_entry(vars(layer), "forward", f"{name}.forward")  # Some libraries replace it.
        if isinstance(layer, nn.Sequential | nn.ModuleList | nn.ModuleDict):
            self.slots[id(layer), WHOLE] = Members(name, layer.__len__, [])
        for holder in holders:
            for key in holder:
                self.add_entry(holder, key, f"{name}.{key}")
        for key, parameter in layer.named_parameters(recurse=False):
            slot = attribute_slot(parameter, "requires_grad", f"{name}.{key}.requires_grad")
            self.add(parameter, "requires_grad", slot)

    def visit_optimizer(self, optimizer: Optimizer) -> None:
        name, groups, state = type(optimizer).__name__, optimizer.param_groups, optimizer.state
        self.visit_hooks(registries_of(optimizer), name)
        # load_state_dict replaces the whole state, so its entries need no guards of their own.
        self._seen[id(state)] = state
        self.add_entry(vars(optimizer), "state", f"{name}'s state")
        self.add(groups, "length", Slot(f"{name}'s number of groups", groups.__len__))
        self.add(state, "length", Slot(f"{name}'s number of states", state.__len__))
        for group in groups:
            for key in sorted(group.keys() - {"params", "param_names"}):
                self.add_entry(group, key, f"{name}'s {key}")


def _is_long_and_plain(values: Collection[object]) -> bool:
    return len(values) > MOST_NAMED_VALUES and all(map(is_plain, values))


def _is_library(thing: object) -> bool:
    return inspect.ismodule(thing) and not is_users(getattr(thing, "__file__", None) or "<frozen")


def _item(items: list[object], index: int) -> object:
    return items[index] if index < len(items) else MISSING


def _cell_contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet, or deleted
        return MISSING
