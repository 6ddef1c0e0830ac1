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

STEPWATCH_FOLDER = Path(__file__).parents[1]
TORCH_FOLDER = Path(getattr(find_spec("torch"), "origin", "torch/")).parent
STDLIB_FOLDER = Path(sysconfig.get_path("stdlib"))
PACKAGE_FOLDERS = {"site-packages", "dist-packages"}


@dataclass(frozen=True)
class Line:
    """A line of source code."""

    filename: str
    lineno: int
    code: str = field(default="", kw_only=True)  # kept, since the file may change or be elsewhere

    def __post_init__(self) -> None:
        if not self.code:
            lines = source_of(self.filename)[self.lineno - 1 : self.lineno]
            object.__setattr__(self, "code", "".join(lines).strip())

    @property
    def place(self) -> str:
        """Short enough to print: a notebook's cell, or a path from here or from site-packages."""
        if shell := notebook_shell():
            # Colab's IPython 7 cannot give a cell's number.
            name_cell = getattr(shell.compile, "format_code_name", _unnumbered_cell)
            if cell := name_cell(self.filename):
                return f"{' '.join(cell)}, line {self.lineno}"
        path = Path(self.filename)
        if packages := [folder for folder in path.parents if folder.name in PACKAGE_FOLDERS]:
            path = path.relative_to(packages[0])
        with contextlib.suppress(ValueError, FileNotFoundError):  # It is not under this folder.
            path = path.relative_to(Path.cwd())
        return f"{path}:{self.lineno}"


def source_of(filename: str) -> list[str]:
    """A file's lines as a report may quote them, with what may be secret masked."""
    return _masked_lines("".join(linecache.getlines(filename)))


@lru_cache(256)
def _masked_lines(source: str) -> list[str]:
    return [line.rstrip() for line in masked_code(source).split("\n")]


def _unnumbered_cell(filename: str) -> tuple[str] | None:
    return ("a cell",) if re.search(r"ipykernel_\d|ipython-input-", filename) else None


def quoted(line: Line, inside: Line | None = None) -> str:
    """A line's code and place, for a message. `inside` is the library's line that it called."""
    text = f"`{line.code}` ({line.place})" if line.code else line.place
    return f"{text}, at {quoted(inside)}," if inside else text


@cache
def is_machinery(filename: str) -> bool:
    """Whether the file is part of Python, PyTorch or this package."""
    path = Path(filename)
    standard = path.is_relative_to(STDLIB_FOLDER) and not PACKAGE_FOLDERS & set(path.parts)
    library = path.is_relative_to(STEPWATCH_FOLDER) or path.is_relative_to(TORCH_FOLDER)
    return standard or library or filename.startswith("<frozen")


@cache
def is_users(filename: str) -> bool:
    """Whether the file is the user's own, and not part of Python or of an installed package."""
    return not is_machinery(filename) and not PACKAGE_FOLDERS & set(Path(filename).parts)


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
    below = [(frame.f_code.co_filename, frame.f_lineno) for frame in stack(until)]
    whole = [(frame.f_code.co_filename, frame.f_lineno) for frame in stack()]
    innermost = next((line for line in whole if not is_machinery(line[0])), whole[0])
    users = next((line for line in below if is_users(line[0])), innermost)
    return Line(*users), None if users == innermost else Line(*innermost)
