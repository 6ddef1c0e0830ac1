"""Which statements of a notebook made each cell's output, so that two versions can be compared.

A cell's output comes from its own statements, and from the earlier ones that bind or change a name
that it uses. That is read from the code alone, so it misses a change that passes through a file,
and most side effects of a call whose result is assigned.
"""

import ast
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from book._tools.evidence.fingerprint import digest
from book._tools.evidence.statements import Statement, path_of, statements_of

# Calling a method is taken to change its object, unless it is one of these.
HARMLESS_METHODS = {"plot", "synchronize"}
TRAINERS = {"fit", "train"}
# A library's function is taken to change nothing, unless it has a name like these.
SETTER = re.compile(r"(set|use|enable|disable)_\w+|manual_seed|seed|update")
# A setting of these reaches only the code that names them. Any other reaches every later call.
DISPLAY_LIBRARIES = {"pd", "plt"}
SETTINGS = "(settings)"


@dataclass(frozen=True, eq=False)
class Step:
    """A statement where it ran. `key` covers its form and that of every step that it `needs`."""

    statement: Statement
    number: int
    key: str
    needs: frozenset["Step"]
    late: frozenset[str]


def earlier_code(
    ran: Mapping[str, str], present: Mapping[str, str], size: tuple[str, ...]
) -> dict[str, str]:
    """For each cell whose output other code would make today, the code that differed in the run.

    Both notebooks are given as their cells' code, by id. `size` is as for `statements_of`.
    """
    then, now = _steps_of(ran, size), _steps_of(present, size)
    return {
        id: _difference(ran[id], then[id], now[id])
        for id in then
        if id in now and [step.key for step in then[id]] != [step.key for step in now[id]]
    }


def _difference(source: str, then: list[Step], now: list[Step]) -> str:
    def above(own: list[Step]) -> list[Statement]:
        needs = {it.number: it for step in own for it in step.needs if it.number < own[0].number}
        return [needs[number].statement for number in sorted(needs)]

    def only_in(these: list[Step], those: list[Step]) -> list[str]:
        others = {each.form for each in above(those)}
        return [*dict.fromkeys(each.text for each in above(these) if each.form not in others)]

    is_edited = [step.statement.form for step in then] != [step.statement.form for step in now]
    if gone := only_in(then, now):
        return "\n\n".join(
            ["# In the cells above:", *gone, *["# In this cell:", source] * is_edited]
        )
    if not is_edited and (added := only_in(now, then)):
        return "\n\n".join(["# The cells above did not have:", *added])
    return source


def _steps_of(cells: Mapping[str, str], size: tuple[str, ...]) -> dict[str, list[Step]]:
    kernel = _Kernel()
    return {
        id: [kernel.run(*pair) for pair in statements_of(source, size)]
        for id, source in cells.items()
    }


class _Kernel:
    """Follows statements in order, and knows which of them made each name's present value."""

    def __init__(self) -> None:
        self._count = 0
        self._makers: dict[str, list[Step]] = {}
        self._own: set[str] = set()  # the notebook's names, and not its libraries'
        self._objects: set[str] = set()  # those that a call made, unlike constants
        self._holds: dict[str, set[str]] = {}  # such as an optimizer's model

    def run(self, whole: Statement, lasting: Statement) -> Step:
        self._count += 1
        step, effect = self._step(whole), self._step(lasting)
        self._bind(lasting)
        changed = set(self._changed_by(lasting.node))
        for name in changed.union(lasting.binds, *(self._holds.get(it, ()) for it in changed)):
            self._makers.setdefault(name, []).append(effect)
        return step

    def _step(self, statement: Statement) -> Step:
        names = statement.reads
        if not isinstance(statement.node, ast.FunctionDef | ast.ClassDef):
            names |= statement.late | ({SETTINGS} if _callees_in(statement.node) else set())
        reached = sorted(self._reached(names) & self._makers.keys())
        direct = {step for name in reached for step in self._makers[name]}
        keys = [(name, [step.key for step in self._makers[name]]) for name in reached]
        return Step(
            statement,
            self._count,
            digest((statement.form, keys)),
            frozenset(direct.union(*(each.needs for each in direct))),
            statement.late.union(*(each.late for each in direct)),
        )

    def _reached(self, names: frozenset[str]) -> frozenset[str]:
        """With the globals of every function that these names may hold."""
        while True:
            more = names.union(*(it.late for name in names for it in self._makers.get(name, [])))
            if more == names:
                return names
            names = more

    def _bind(self, statement: Statement) -> None:
        callees = _callees_in(statement.node) if isinstance(statement.node, ast.Assign) else []
        # An instance of a class is taken to hold the objects that it was given, and change them.
        is_instance = any(callee[:1].isupper() for callee in callees)
        for name in statement.binds:
            self._holds[name] = self._objects & statement.reads if is_instance else set()
            if not isinstance(statement.node, ast.If):  # which may leave the old value
                self._makers[name] = []
        self._own |= statement.binds
        self._objects = self._objects - statement.binds | (statement.binds if callees else set())

    def _changed_by(self, node: ast.AST) -> Iterator[str]:
        """The names whose objects it changes in place."""
        match node:
            case ast.FunctionDef() | ast.ClassDef() | ast.Lambda():
                return
            case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
                yield self._owner_of(node)
            case ast.Expr(ast.Call(ast.Name(function), arguments)) if function in self._own:
                # As in train(model), a function is taken to change its first argument.
                yield from (first.id for first in arguments[:1] if isinstance(first, ast.Name))
            case ast.Call(function, arguments) if path_of(function)[-1] in TRAINERS:
                # Whether or not its result is used, as in losses = train(model).
                names = [path_of(function)[0], *(path_of(first)[0] for first in arguments[:1])]
                yield from self._objects.intersection(names)
            case ast.Expr(ast.Call(function)):
                path = path_of(function)
                if path[0] in self._own:
                    yield from [] if HARMLESS_METHODS.intersection(path) else path[:1]
                elif SETTER.fullmatch(path[-1]):
                    yield self._owner_of(function)
        for child in ast.iter_child_nodes(node):
            yield from self._changed_by(child)

    def _owner_of(self, node: ast.AST) -> str:
        name = path_of(node)[0]
        return name if name in self._own | DISPLAY_LIBRARIES else SETTINGS


def _callees_in(node: ast.AST) -> list[str]:
    return [path_of(part.func)[-1] for part in ast.walk(node) if isinstance(part, ast.Call)]
