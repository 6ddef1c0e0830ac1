"""Finding the variables, attributes and settings that a step's code mentions."""

import dis
import inspect
import sys
import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import count
from types import CodeType, FunctionType
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from stepwatch._core.call_stack import is_users
from stepwatch._torch.hooks import Registry, global_registries, registries_of
from stepwatch._torch.modules import members_of
from stepwatch.techniques.graphs.guards import (
    LISTS,
    MAPPINGS,
    MISSING,
    PACKED,
    Contents,
    Members,
    Slot,
    attribute,
    hooks_in,
    is_plain,
)
from stepwatch.techniques.graphs.requirements import parameters_of

# Up to this many values in a container are watched one by one, so that an error can name one.
SHORT = 16
# Checking more than these would add milliseconds to each replay.
MOST_VALUES = 1_000_000
MOST_OBJECTS = 10_000
MEMBERS = object()  # the key of the slot that is for a container as a whole
# From Python 3.12, this bit of LOAD_ATTR's argument stands in for LOAD_METHOD.
METHOD_BIT = int(sys.version_info >= (3, 12))


@dataclass
class _Mentions:
    variables: set[str] = field(default_factory=set)
    read: set[str] = field(default_factory=set)  # attributes, and strings that may be keys
    called: set[str] = field(default_factory=set)
    used_whole: set[str] = field(default_factory=set)  # looped over, unpacked, or [variable]

    def add(self, other: "_Mentions") -> None:
        for name, names in vars(other).items():
            getattr(self, name).update(names)


def reachable_from(
    step: Callable[..., object], optimizers: Sequence[Optimizer]
) -> tuple[list[Slot], dict[Registry, str]]:
    """What the step can reach by name, through the user's own functions, objects and layers.

    That is its values, and the places for hooks with their owners' names. An object may be passed
    to a function that is found later, so the search is repeated until it meets no new name.
    """
    mentions, known = _Mentions(called={"__call__"}), -1
    while known != (known := sum(map(len, vars(mentions).values()))):
        search = _Search(mentions)
        search.hooks(global_registries(), "all layers or all optimizers")
        for optimizer in optimizers:
            search.optimizer(optimizer)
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
    def __init__(self, mentions: _Mentions) -> None:
        self.slots: dict[tuple[int, object], Slot] = {}
        self.registries: dict[Registry, str] = {}
        self.too_long: list[str] = []
        self._mentions = mentions
        self._seen: dict[int, object] = {}

    def keep(self, holder: object, key: object, slot: Slot) -> None:
        self.slots.setdefault((id(holder), key), slot)
        self.visit(slot.value, slot.name)

    def entry(self, holder: Any, key: object, name: str) -> Slot:
        read, write = partial(holder.get, key, MISSING), partial(holder.__setitem__, key)
        self.keep(holder, key, slot := Slot(name, read, write))
        return slot

    def visit(self, thing: Any, name: str) -> None:
        if is_plain(thing) or isinstance(thing, Optimizer) or id(thing) in self._seen:
            return
        self._seen[id(thing)] = thing
        if isinstance(thing, Tensor):
            self.hooks(registries_of(thing), name)
        elif isinstance(thing, partial):
            for part in (thing.func, *thing.args, *thing.keywords.values()):
                self.visit(part, "an argument")
        elif inspect.ismethod(thing):
            self.visit(thing.__func__, name)
            self.visit(thing.__self__, "self")
        elif isinstance(thing, FunctionType):
            self.function(thing)
        elif isinstance(thing, MAPPINGS):
            self.mapping(thing, name)
        elif isinstance(thing, (*LISTS, tuple)):
            self.sequence(thing, name)
        elif isinstance(thing, (*PACKED, set)):
            self.contents(thing, name)
        elif isinstance(thing, nn.Module):
            self.layer(thing, name)
        elif isinstance(thing, LRScheduler | count):  # The step must not be what advances these.
            counter = (
                attribute(thing, "last_epoch", name)
                if isinstance(thing, LRScheduler)
                else Slot(name, thing.__repr__)
            )
            counter.matters = lambda: False
            self.keep(thing, None, counter)
        elif (hasattr(thing, "__dict__") or hasattr(thing, "__slots__")) and not _is_library(thing):
            self.attributes(thing, name, self._mentions)

    def mapping(self, mapping: Any, name: str) -> None:
        mentioned = self._mentions.read
        named = [key for key in mapping if key in mentioned]
        # If the code names none of its keys, it reaches them in a loop or with **.
        if named and name.rpartition(".")[2] not in self._mentions.used_whole:
            entries = [self.entry(mapping, key, f"{name}[{key!r}]") for key in named]
            # With .get() or `in`, it may look for a key that is not there yet.
            members = Members(name, lambda: mapping.keys() & mentioned, entries)
            self.slots[id(mapping), MEMBERS] = members
        elif _is_long_and_plain(mapping.values()):
            self.contents(mapping, name)
        elif self.fits(len(mapping), MOST_OBJECTS, name):
            entries = [self.entry(mapping, key, f"{name}[{key!r}]") for key in list(mapping)]
            self.slots[id(mapping), MEMBERS] = Members(name, lambda: list(mapping), entries)

    def sequence(self, items: Any, name: str) -> None:
        if _is_long_and_plain(items):
            self.contents(items, name)
        elif not self.fits(len(items), MOST_OBJECTS, name):
            return
        elif isinstance(items, tuple):
            for index, item in enumerate(items):
                self.visit(item, f"{name}[{index}]")
        else:
            entries, no_log = [], partial(_has_length, items, len(items))
            for index in range(len(items)):
                read, write = partial(_item, items, index), partial(items.__setitem__, index)
                entries.append(Slot(f"{name}[{index}]", read, write, no_log))
                self.keep(items, index, entries[-1])
            self.slots[id(items), MEMBERS] = Members(name, items.__len__, entries)

    def contents(self, container: Any, name: str) -> None:
        size = container.size if isinstance(container, np.ndarray) else len(container)
        if self.fits(size, MOST_VALUES, name):
            self.slots[id(container), MEMBERS] = Contents(name, container)

    def fits(self, size: int, most: int, name: str) -> bool:
        if size > most:
            self.too_long.append(name)
        return size <= most

    def hooks(self, registries: list[Registry], owner: str) -> None:
        for registry in registries:
            self.registries[registry] = owner
            for hook in hooks_in(registry):
                self.visit(hook, "a hook")

    def function(self, function: FunctionType) -> None:
        self.visit(getattr(function, "__wrapped__", None), function.__name__)
        code = function.__code__
        if not is_users(code.co_filename):
            return
        self._mentions.add(mentions := _mentions_in(code))
        for name in sorted(mentions.variables & function.__globals__.keys()):
            self.entry(function.__globals__, name, name)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            write = partial(setattr, cell, "cell_contents")
            self.keep(cell, None, Slot(name, partial(_contents, cell), write))
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self.visit(default, "a default argument")

    def attributes(self, owner: object, name: str, mentions: _Mentions) -> None:
        for key in sorted((mentions.read | mentions.called) & set(dir(owner))):
            found = inspect.getattr_static(owner, key, MISSING)
            found = found.fget if isinstance(found, property) else found
            if is_plain(found) and key not in mentions.read:
                continue
            if isinstance(found, FunctionType | staticmethod | classmethod):
                self.visit(getattr(found, "__func__", found), name)
            elif not key.startswith("__") and (
                key in getattr(owner, "__dict__", ())
                or inspect.ismemberdescriptor(found)
                or is_plain(found)
            ):
                self.keep(owner, key, attribute(owner, key, f"{name}.{key}"))

    def layer(self, layer: nn.Module, name: str) -> None:
        if not (members := members_of(layer)):
            return
        # A library's layer has settings too, such as a dropout rate.
        mentions = _Mentions(read={"training"}, called={"forward"})
        mentions.add(self._mentions)
        if code := getattr(inspect.unwrap(type(layer).forward), "__code__", None):
            mentions.add(_mentions_in(code))
        self.attributes(layer, name, mentions)
        self.hooks(registries_of(layer), name)
        self.entry(vars(layer), "forward", f"{name}.forward")  # Some libraries hook in this way.
        if isinstance(layer, nn.Sequential | nn.ModuleList | nn.ModuleDict):
            self.slots[id(layer), MEMBERS] = Members(name, layer.__len__, [])
        for holder in members:
            for key in holder:
                self.entry(holder, key, f"{name}.{key}")
        for key, parameter in layer.named_parameters(recurse=False):
            slot = attribute(parameter, "requires_grad", f"{name}.{key}.requires_grad")
            self.keep(parameter, "requires_grad", slot)

    def optimizer(self, optimizer: Optimizer) -> None:
        name, groups = f"{type(optimizer).__name__}'s", optimizer.param_groups
        self.hooks(registries_of(optimizer), type(optimizer).__name__)
        # load_state_dict swaps in a new one of these, with new tensors.
        self._seen[id(optimizer.state)] = optimizer.state
        self.entry(vars(optimizer), "state", f"{name} state")
        self.keep(groups, None, Slot(f"{name} number of groups", groups.__len__))
        self.keep(optimizer.state, None, Slot(f"{name} number of states", optimizer.state.__len__))
        for group in groups:
            for key in sorted(group.keys() - {"params", "param_names"}):
                self.entry(group, key, f"{name} {key}")


@cache
def _mentions_in(code: CodeType) -> _Mentions:
    mentions = _Mentions()
    instructions = list(dis.get_instructions(code))
    for at, each in enumerate(instructions):
        if each.opname.startswith("LOAD_") and _use_all_keys(instructions[at + 1 : at + 3]):
            mentions.used_whole.add(str(each.argval))
        if each.opname in ("LOAD_GLOBAL", "STORE_GLOBAL"):
            mentions.variables.add(each.argval)
        elif each.opname == "LOAD_METHOD" or (each.opname == "LOAD_ATTR" and each.arg & METHOD_BIT):  # type: ignore[operator]
            mentions.called.add(each.argval)
        elif each.opname in ("LOAD_ATTR", "STORE_ATTR"):
            mentions.read.add(each.argval)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            mentions.add(_mentions_in(constant))
        elif isinstance(constant, str):
            mentions.read.add(constant)
    return mentions


def _use_all_keys(following: list[dis.Instruction]) -> bool:
    """Whether the two instructions after a dict is loaded could reach any of its keys."""
    if len(following) < 2:
        return False
    first, second = following
    if first.opname in ("GET_ITER", "DICT_MERGE", "DICT_UPDATE"):
        return True
    if first.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        return first.argval in ("items", "keys", "values")
    is_lookup = second.opname == "BINARY_SUBSCR" or second.argrepr == "[]"  # from Python 3.14
    return is_lookup and first.opname != "LOAD_CONST"


def _is_long_and_plain(values: Collection[object]) -> bool:
    return len(values) > SHORT and all(map(is_plain, values))


def _is_library(thing: object) -> bool:
    return inspect.ismodule(thing) and not is_users(getattr(thing, "__file__", None) or "<frozen")


def _has_length(items: list[object], length: int) -> bool:
    return len(items) == length


def _item(items: list[object], index: int) -> object:
    return items[index] if index < len(items) else MISSING


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet, or deleted
        return MISSING
