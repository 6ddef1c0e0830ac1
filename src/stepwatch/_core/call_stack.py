"""Finding the user's own line of code on the call stack."""

import contextlib
import linecache
import re
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path
from types import FrameType

from stepwatch._core.display import notebook_shell
from stepwatch._core.masking import masked_code

OURS = Path(__file__).parents[1]
TORCH = Path(getattr(find_spec("torch"), "origin", "torch/")).parent
STANDARD = Path(sysconfig.get_path("stdlib"))
INSTALLED = {"site-packages", "dist-packages"}


@dataclass(frozen=True)
class Line:
    filename: str
    lineno: int
    code: str = field(default="", kw_only=True)  # kept, since the file may change or be elsewhere

    def __post_init__(self) -> None:
        lines = [] if self.code else source_of(self.filename)[self.lineno - 1 : self.lineno]
        object.__setattr__(self, "code", self.code or "".join(lines).strip())

    @property
    def place(self) -> str:
        """Short enough to print: a notebook's cell, or a path from here or from site-packages."""
        if shell := notebook_shell():
            # Colab's IPython 7 cannot give a cell's number.
            name_of = getattr(shell.compile, "format_code_name", _any_cell)
            if cell := name_of(self.filename):
                return f"{' '.join(cell)}, line {self.lineno}"
        path = Path(self.filename)
        if installed := [at for at, part in enumerate(path.parts) if part in INSTALLED]:
            path = Path(*path.parts[installed[-1] + 1 :])
        with contextlib.suppress(ValueError, FileNotFoundError):  # It is not under this folder.
            path = path.relative_to(Path.cwd())
        return f"{path}:{self.lineno}"


def source_of(filename: str) -> list[str]:
    """A file's lines as a report may quote them, with what may be secret masked."""
    return _masked_lines("".join(linecache.getlines(filename)))


@lru_cache(256)
def _masked_lines(source: str) -> list[str]:
    return [line.rstrip() for line in masked_code(source).split("\n")]


def _any_cell(filename: str) -> tuple[str] | None:
    return ("a cell",) if re.search(r"ipykernel_\d|ipython-input-", filename) else None


def quoted(line: Line, inside: Line | None = None) -> str:
    """`inside` is the line of a library that the user's line had called."""
    said = f"`{line.code}` ({line.place})" if line.code else line.place
    return f"{said}, at {quoted(inside)}," if inside else said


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


def lines_to_blame(until: FrameType | None = None) -> tuple[Line, Line | None]:
    """The user's innermost line, and the innermost of an installed library that it had called.

    With no line of the user's below `until`, the first is a library's, or else the user's above it.
    """
    below, whole = (
        [(frame.f_code.co_filename, frame.f_lineno) for frame in stack(end)]
        for end in (until, None)
    )
    innermost = next((line for line in whole if not is_machinery(line[0])), whole[0])
    users = next((line for line in below if is_users(line[0])), innermost)
    return Line(*users), None if users == innermost else Line(*innermost)
