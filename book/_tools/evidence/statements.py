"""A cell as a list of statements, without the parts that cannot change what a run found."""

import ast
import copy
import dis
import re
from dataclasses import dataclass
from functools import cache
from types import CodeType
from typing import Any

from book._tools.evidence.fingerprint import canonical, digest, without_magics

COMPREHENSIONS = {"<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>"}
# In a cell with a figure, a call that stands alone is taken to draw, unless it is one of these.
NOT_DRAWING = {"add", "append", "extend", "insert", "pop", "remove", "sort", "update"}
NOT_DRAWING |= {"backward", "eval", "fit", "step", "train", "zero_grad"}


@dataclass(frozen=True)
class Statement:
    """One top-level statement. `late` are the globals that its functions read when called."""

    node: ast.stmt
    text: str
    form: str
    reads: frozenset[str]
    late: frozenset[str]
    binds: frozenset[str]


@cache
def statements_of(source: str, size: tuple[str, ...]) -> list[tuple[Statement, Statement]]:
    """Each statement whole, and as later cells see it, which is without its drawing.

    `size` names the arguments of `chapter.size` that the run took its values from.
    """
    found, source = [], without_magics(source)
    for node in ast.parse(source).body:
        text = ast.get_source_segment(source, node) or ""
        _Essentials(size).visit(module := ast.Module([node], []))
        for kept in module.body:
            if canonical([kept]) and not isinstance(kept, ast.Pass):
                lasting = _Undrawn().visit(copy.deepcopy(kept)) if "plt." in source else kept
                found.append((_statement(kept, text), _statement(lasting, text)))
    return found


def path_of(node: ast.AST) -> list[str]:
    """For `runs[size].append`, it is ["runs", "append"]."""
    match node:
        case ast.Name(name):
            return [name]
        case ast.Attribute(owner, name):
            return [*path_of(owner), name]
        case ast.Subscript(owner) | ast.Call(owner):
            return path_of(owner)
    return [""]


def _statement(node: ast.stmt, text: str) -> Statement:
    module = ast.fix_missing_locations(ast.Module([node], []))
    reads, late, binds = _names_in(
        compile(module, "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    )
    if "get_ipython" in reads:  # A magic holds its code in a string.
        reads |= set(re.findall(r"\w+", text))
    return Statement(node, text, digest(canonical(node)), *map(frozenset, (reads, late, binds)))


def _names_in(code: CodeType) -> tuple[set[str], set[str], set[str]]:
    """The globals that it reads before it binds them, those read late, and those that it binds."""
    reads: set[str] = set()
    late: set[str] = set()
    binds: set[str] = set()
    # The compiler has already told globals from locals, and put them in the order of their use.
    for instruction in dis.get_instructions(code):
        value = instruction.argval
        if isinstance(value, CodeType):
            inner_reads, inner_late, _ = _names_in(value)
            late |= inner_late
            if value.co_name in COMPREHENSIONS:
                reads |= inner_reads - binds
            else:
                late |= inner_reads
        elif instruction.opname in ("LOAD_NAME", "LOAD_GLOBAL") and value not in binds:
            reads.add(value)
        elif instruction.opname in ("STORE_NAME", "STORE_GLOBAL"):
            binds.add(value)
    return reads, late, binds


class _Essentials(ast.NodeTransformer):
    """Takes out imports, the wording of claims, and what is meant for other sizes."""

    def __init__(self, size: tuple[str, ...]) -> None:
        self._size = size

    def visit(self, node: ast.AST) -> ast.AST | list[ast.stmt] | None:
        if isinstance(node, ast.Import | ast.ImportFrom):
            return None
        self.generic_visit(node)
        if isinstance(node, ast.If | ast.IfExp) and _is_for_the_quick_size(node.test):
            return node.orelse  # No run that is kept has that size.
        if getattr(node, "body", None) == []:  # Nothing in it counted.
            node.body = [ast.Pass()]  # type: ignore[attr-defined]
        return self._call(node) if isinstance(node, ast.Call) else node

    def _call(self, call: ast.Call) -> ast.expr:
        path = path_of(call.func)
        if path == ["chapter", "size"]:
            given = {keyword.arg: keyword.value for keyword in call.keywords}
            return next((given[name] for name in self._size if name in given), call)
        # A chapter may also have a function of its own for its claims, such as gpu_claim.
        if re.search(r"(^|_)claims?(_|$)", path[0]):
            del call.args[1:2]
            call.keywords = [keyword for keyword in call.keywords if keyword.arg != "text"]
        return call


class _Undrawn(ast.NodeTransformer):
    """A loop may both draw a figure and compute what a later cell shows."""

    def visit(self, node: ast.AST) -> Any:
        match node:
            case ast.FunctionDef() | ast.ClassDef():
                return node
            case ast.Expr(ast.Call(function)):
                path = path_of(function)
                return node if path[-1] in NOT_DRAWING or path[0] == "torch" else ast.Pass()
        return self.generic_visit(node)


def _is_for_the_quick_size(test: ast.expr) -> bool:
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And):
        return any(map(_is_for_the_quick_size, test.values))
    return ast.unparse(test) == "chapter.quick"
