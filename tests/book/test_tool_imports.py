"""The folders of the book's tools import from one another in one direction."""

import ast

import pytest

from book._tools.checkout import ROOT

TOOLS = ROOT / "book/_tools"
ORDER = ["checkout", "links", "evidence", "slides", "site"]


def tools_imported_by(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        else:
            continue
        yield from (name.split(".")[2] for name in names if name.startswith("book._tools."))


@pytest.mark.parametrize("part", ORDER)
def test_a_part_imports_only_from_those_before_it(part):
    paths = [*TOOLS.glob(f"{part}.py"), *TOOLS.glob(f"{part}/*.py")]
    assert paths
    imported = {name for path in paths for name in tools_imported_by(path)}
    assert imported <= set(ORDER[: ORDER.index(part) + 1])
