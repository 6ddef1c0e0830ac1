"""Names of a package that are imported when they are first used."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any


def getter(namespace: dict[str, Any], homes: Mapping[str, str]) -> Callable[[str], object]:
    """A module's `__getattr__`. Each name is in its home, or is that module itself."""

    def get(name: str) -> object:
        if name not in homes:
            raise AttributeError(f"module {namespace['__name__']!r} has no attribute {name!r}")
        home = importlib.import_module(f"stepwatch.{homes[name]}")
        namespace[name] = getattr(home, name, home)
        return namespace[name]

    return get
