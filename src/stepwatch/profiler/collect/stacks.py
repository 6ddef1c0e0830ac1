"""From a call stack to its phase of training, the user's line, and the function under it."""

import inspect
import linecache
import re
import tomllib
from collections.abc import Container, Sequence
from functools import lru_cache
from itertools import islice
from pathlib import Path
from types import CodeType, FrameType
from typing import NamedTuple

from stepwatch._core.call_stack import is_users

Spot = tuple[str, int]  # a file and a line

# Matched against an expression in which each pair of brackets, with its contents, is one "@".
WAITING_CALL = r"(?:(?:^|\.)(?:item|cpu|tolist|to|cuda|synchronize)|^(?:float|int|bool|print))@$"
RULES = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))


class Place(NamedTuple):
    """`site` is the user's line that called the model, or outside a model the same as `line`."""

    phase: str
    activity: str
    function: str
    line: Spot | None
    site: Spot | None
    may_wait: bool = False  # whether that line was inside a call that waits for a GPU


class _Role(NamedTuple):
    name: str
    owner: str
    whole_phase: str
    phase: str
    hint: str
    chore: str
    detail: str


def place_of(frames: Sequence[FrameType], loop: Container[CodeType] = ()) -> Place:
    """`frames` run from the outermost. The functions in `loop` are known to enclose the steps."""
    phase, activity, settled = "other", "", False
    line = site = role = called = users_frame = None
    for frame in frames:
        role = role_of(frame)
        if role.phase == "forward":
            site = site or line
        elif role.phase == "other":
            site = None
        activity = role.detail or activity
        if not settled and (inner := role.whole_phase or role.phase or phase) != phase:
            phase, called = inner, None
        is_compiled_update = phase == "optimizer" and role.hint == "forward"
        settled = settled or bool(role.whole_phase) or is_compiled_update
        if phase == "other" and not settled and frame.f_code not in loop:
            activity, settled = role.chore or activity, bool(role.chore)
            phase = "other" if role.chore else role.hint or phase
        if role.owner == "user":
            line, called = (frame.f_code.co_filename, frame.f_lineno or 0), None
            users_frame = frame
        elif role.owner == "library":
            called = called or role
    if role and role.owner == "framework" and not called and phase == "other":
        activity, called = activity or "framework", role
    site = site or line
    function = called.name if called else ""
    may_wait = users_frame is not None and _may_wait(users_frame.f_code, users_frame.f_lasti)
    line = site if activity == "validation" else line
    return Place(phase, activity, function, line, site, may_wait)


@lru_cache(2**14)
def _may_wait(code: CodeType, offset: int) -> bool:
    """Whether the instruction there is such a call. The rest of its line may be the host's work."""
    first, last, start, end = next(islice(code.co_positions(), max(offset, 0) // 2, None))
    if first is None or last is None or start is None:
        return False
    # Columns count bytes.
    lines = [line.encode() for line in linecache.getlines(code.co_filename)[first - 1 : last]]
    if not lines:
        return False
    lines[-1] = lines[-1][:end]
    expression = b"".join(lines)[start:].decode(errors="replace")
    innermost_brackets = r"\([^()]*\)"
    while re.search(innermost_brackets, expression):
        expression = re.sub(innermost_brackets, "@", expression)
    return bool(re.search(WAITING_CALL, expression))


def role_of(frame: FrameType) -> _Role:
    code = frame.f_code
    module = str(frame.f_globals.get("__name__"))
    return _role(code.co_filename, module, code.co_qualname, code.co_flags)


@lru_cache(2**14)
def _role(filename: str, module: str, function: str, flags: int) -> _Role:
    whole_name = f"{module}:{function}"
    found = {
        table: next((name for name, it in rules.items() if re.match("|".join(it), whole_name)), "")
        for table, rules in RULES.items()
    }
    is_generated = re.match(r"<(?!ipython)|.*torchinductor", filename)
    if is_users(filename) and not is_generated:
        found["owner"] = "user"
        linecache.getlines(filename)  # now, since the file may be edited during a long run
        if flags & inspect.CO_GENERATOR and not function.endswith("<genexpr>"):
            found["hint"] = "data"
    found["owner"] = found["owner"] or ("wrapper" if is_generated else "library")
    name = function if "." in function else f"{module.partition('.')[0]}.{function}"
    return _Role("DataLoader" if module == "torch.utils.data.dataloader" else name, **found)
