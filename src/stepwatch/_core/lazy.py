"""Names of a package that are imported when they are first used."""

import ast
import importlib
import inspect
import sys


def export(package: str) -> None:
    """Export what the package imports under `if TYPE_CHECKING:`, so that each is listed once."""
    module = sys.modules[package]
    sources = {
        alias.name: str(node.module)
        for node in ast.walk(ast.parse(inspect.getsource(module)))
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
        if alias.asname == alias.name
    }

    def import_name(name: str) -> object:
        if name not in sources:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        setattr(module, name, getattr(importlib.import_module(sources[name]), name))
        return getattr(module, name)

    vars(module).update(
        __all__=sorted(sources),
        __getattr__=import_name,
        __dir__=lambda: sorted({*vars(module), *sources}),
    )
