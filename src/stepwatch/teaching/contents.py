"""What each chapter needs of a machine. The tests check this against the notebooks."""

import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

# What every chapter imports.
BASICS = ("torch", "numpy", "scipy", "pandas", "matplotlib", "psutil")
DATA = ("sklearn", "PIL")
SWEEPS = ("lightning", "hydra", "hydra_plugins.hydra_submitit_launcher")


@dataclass(frozen=True)
class Needs:
    """A chapter needs `extra` modules to run at all, and some hardware to run in full.

    `without` says what becomes of its experiments without each kind of hardware, by the names of
    `claims.SCOPES`. With a GPU it makes use of `on_gpu`, if those modules are there. `newer`
    gives the oldest versions that it runs on, where those are above the package's own bounds.
    """

    title: str
    extra: Sequence[str] = ()
    without: dict[str, str] = field(default_factory=dict)
    on_gpu: Sequence[str] = ()
    windows: bool = True
    newer: dict[str, str] = field(default_factory=dict)

    @property
    def modules(self) -> tuple[str, ...]:
        return *BASICS, *self.extra


_LISTED = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
CHAPTERS = {name: Needs(**needs) for name, needs in _LISTED.items()}
