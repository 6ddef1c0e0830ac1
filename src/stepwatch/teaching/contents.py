"""What each chapter needs of a machine. The tests check this against the notebooks."""

import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

# What every chapter imports.
BASICS = ("torch", "numpy", "scipy", "pandas", "matplotlib", "psutil", "tqdm")
# What the photos need, and what a sweep needs.
DATA = ("sklearn", "PIL")
SWEEPS = ("lightning", "hydra", "hydra_plugins.hydra_submitit_launcher")


@dataclass(frozen=True)
class Needs:
    """One chapter's entry in contents.toml."""

    title: str
    extra: Sequence[str] = ()  # the modules that it imports, beyond BASICS
    # For each kind of hardware in `claims.SCOPES`, what the chapter does on a machine without it.
    without: dict[str, str] = field(default_factory=dict)
    on_gpu: Sequence[str] = ()  # optional modules, which it uses where there is a GPU
    windows: bool = True  # whether it runs on Windows
    # The oldest versions that it runs on, where those are above the package's own bounds.
    newer: dict[str, str] = field(default_factory=dict)

    @property
    def modules(self) -> tuple[str, ...]:
        return *BASICS, *self.extra


_LISTED = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
CHAPTERS = {name: Needs(**needs) for name, needs in _LISTED.items()}
