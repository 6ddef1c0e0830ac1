"""The packages that stepwatch and the book use, and what to say when one is missing.

Nothing here imports them, which can take seconds, or fail.
"""

import re
import tomllib
from collections.abc import Iterable, Mapping
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

# The names to install, where they are not the names to import.
INSTALL_NAMES = {
    "sklearn": "scikit-learn",
    "PIL": "pillow",
    "pynvml": "nvidia-ml-py",
    "hydra": "hydra-core",
    "hydra_plugins.hydra_submitit_launcher": "hydra-submitit-launcher",
}


def install_name(module: str) -> str:
    return INSTALL_NAMES.get(module, module)


@cache
def bounds() -> dict[str, str]:
    """The oldest version of each package that runs the chapters. An extra may raise a bound."""
    package = Path(__file__).parents[1]
    in_wheel, in_checkout = (folder / "pyproject.toml" for folder in (package, package.parents[1]))
    text = (in_wheel if in_wheel.exists() else in_checkout).read_text("utf-8")
    project = tomllib.loads(text)["project"]
    lists = project["dependencies"], *project["optional-dependencies"].values()
    return dict(line.split(">=") for lines in lists for line in lines)


def missing(modules: Iterable[str]) -> list[str]:
    return [module for module in modules if not _is_installed(module)]


def version_of(module: str) -> str | None:
    """The installed version, or None if the module has no metadata."""
    try:
        return metadata.version(install_name(module))
    except metadata.PackageNotFoundError:
        return None


def oldest(module: str, newer: Mapping[str, str] | None = None) -> str:
    """The oldest version that will do. `newer` maps modules to a chapter's higher bounds."""
    return (newer or {}).get(module, bounds()[install_name(module)])


def too_old(modules: Iterable[str], newer: Mapping[str, str] | None = None) -> list[str]:
    return [
        module
        for module in modules
        if (version := version_of(module))
        and _version_numbers(version) < _version_numbers(oldest(module, newer))
    ]


def requirement(module: str, newer: Mapping[str, str] | None = None) -> str:
    return f"{install_name(module)}>={oldest(module, newer)}"


def require(purpose: str, *modules: str) -> None:
    if names := [install_name(module) for module in missing(modules)]:
        raise ModuleNotFoundError(
            f"{purpose} needs {' and '.join(names)}. Run: pip install {' '.join(names)}"
        )


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:  # Its parent is missing.
        return False


def _version_numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]
