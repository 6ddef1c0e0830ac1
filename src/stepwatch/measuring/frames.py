"""Finding the user's own line of code on the call stack."""

import linecache
import re
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import FrameType

import torch

from stepwatch.measuring.display import notebook_shell

OURS = Path(__file__).parents[1]
TORCH = Path(torch.__file__).parent
STANDARD = Path(sysconfig.get_path("stdlib"))
INSTALLED = {"site-packages", "dist-packages"}


@dataclass(frozen=True)
class Line:
    filename: str
    lineno: int

    @property
    def code(self) -> str:
        return linecache.getline(self.filename, self.lineno).strip()

    @property
    def place(self) -> str:
        """Short enough to print: a notebook's cell, or a path from the working directory."""
        if shell := notebook_shell():
            # Colab's IPython 7 cannot give a cell's number.
            name_of = getattr(shell.compile, "format_code_name", _any_cell)
            if cell := name_of(self.filename):
                return f"{' '.join(cell)}, line {self.lineno}"
        path, here = Path(self.filename), Path.cwd()
        return f"{path.relative_to(here) if path.is_relative_to(here) else path}:{self.lineno}"


def _any_cell(filename: str) -> tuple[str] | None:
    return ("a cell",) if re.search(r"ipykernel_\d|ipython-input-", filename) else None


def quoted(line: Line) -> str:
    return f"`{line.code}` ({line.place})" if line.code else line.place


@cache
def is_machinery(filename: str) -> bool:
    """Whether the file is part of Python, PyTorch or this package."""
    path = Path(filename)
    standard = path.is_relative_to(STANDARD) and not INSTALLED & set(path.parts)
    ours = path.is_relative_to(OURS) or path.is_relative_to(TORCH)
    return standard or ours or filename.startswith("<frozen")


@cache
def is_users(filename: str) -> bool:
    return not is_machinery(filename) and not INSTALLED & set(Path(filename).parts)


def stack(until: FrameType | None = None) -> Iterator[FrameType]:
    """This thread's frames, from the innermost outwards."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not until:
        yield frame
        frame = frame.f_back


def users_line(until: FrameType | None = None) -> Line:
    """The user's innermost line below `until`; or else a library's; or else the user's above it."""
    below, whole = (
        [Line(frame.f_code.co_filename, frame.f_lineno) for frame in stack(end)]
        for end in (until, None)
    )
    candidates = [line for line in below if is_users(line.filename)]
    candidates += [line for line in whole if not is_machinery(line.filename)]
    return (candidates or whole)[0]
