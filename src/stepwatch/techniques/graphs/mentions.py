"""Reading from a function's bytecode which variables, attributes and keys it mentions."""

import dis
import sys
from dataclasses import dataclass, field
from functools import cache
from types import CodeType


@dataclass
class Mentions:
    variables: set[str] = field(default_factory=set)  # global ones
    read: set[str] = field(default_factory=set)  # attributes, and strings that may be keys
    called: set[str] = field(default_factory=set)  # methods
    used_whole: set[str] = field(default_factory=set)  # looped over, unpacked, or [variable]

    def add(self, other: "Mentions") -> None:
        for kind, names in vars(other).items():
            getattr(self, kind).update(names)


@cache
def mentions_in(code: CodeType) -> Mentions:
    """Return the names in some code and in the functions that it defines."""
    mentions = Mentions()
    instructions = list(dis.get_instructions(code))
    for index, instruction in enumerate(instructions):
        operation, name = instruction.opname, str(instruction.argval)
        if operation.startswith("LOAD_") and _may_use_any_key(instructions[index + 1 : index + 3]):
            mentions.used_whole.add(name)
        if operation in ("LOAD_GLOBAL", "STORE_GLOBAL"):
            mentions.variables.add(name)
        elif _loads_method(instruction):
            mentions.called.add(name)
        elif operation in ("LOAD_ATTR", "STORE_ATTR"):
            mentions.read.add(name)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            mentions.add(mentions_in(constant))
        elif isinstance(constant, str):
            mentions.read.add(constant)
    return mentions


def _loads_method(instruction: dis.Instruction) -> bool:
    if sys.version_info >= (3, 12):  # LOAD_METHOD became the lowest bit of LOAD_ATTR's argument.
        return instruction.opname == "LOAD_ATTR" and bool((instruction.arg or 0) & 1)
    return instruction.opname == "LOAD_METHOD"


def _may_use_any_key(following: list[dis.Instruction]) -> bool:
    """Return whether the two instructions after a dict is loaded could reach any of its keys."""
    if len(following) < 2:
        return False
    first, second = following
    if first.opname in ("GET_ITER", "DICT_MERGE", "DICT_UPDATE"):
        return True
    if first.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        return first.argval in ("items", "keys", "values")
    is_lookup = second.opname == "BINARY_SUBSCR" or second.argrepr == "[]"  # from Python 3.14
    return is_lookup and first.opname != "LOAD_CONST"
