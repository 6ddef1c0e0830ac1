"""A chapter's own functions and classes, for the tests and benchmarks that need them."""

import ast
import json
import linecache
from types import ModuleType
from typing import Any

from book._tools.checkout import ROOT, find_chapters
from book._tools.evidence.fingerprint import without_magics


def load_cells(chapter: str, *ids: str) -> Any:
    """A module made by running these cells in order, after the chapter's imports that they use."""
    [path] = find_chapters(ROOT, [chapter])
    cells = json.loads(path.read_bytes())["cells"]
    code = {cell["id"]: "".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"}
    nodes = [node for id in ids for node in ast.walk(ast.parse(code[id]))]
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    module = ModuleType(path.stem)
    sources = map(without_magics, code.values())
    for statement in (it for source in sources for it in ast.parse(source).body):
        if isinstance(statement, ast.Import | ast.ImportFrom) and any(
            (alias.asname or alias.name.partition(".")[0]) in used for alias in statement.names
        ):
            exec(ast.unparse(statement), vars(module))
    for id in ids:
        # As in a kernel, tracebacks and inspect.getsource can then find the cell's lines.
        name = f"<{path.stem}, cell {id}>"
        linecache.cache[name] = len(code[id]), None, code[id].splitlines(keepends=True), name
        exec(compile(code[id], name, "exec"), vars(module))
    return module
