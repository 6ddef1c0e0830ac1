"""Checks for the chapters' exercises. None depends on how fast the machine is."""

import copy
import math
import tomllib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from html import escape
from pathlib import Path
from typing import Any

from torch import tensor

from stepwatch._core.display import badge


def first_miss(function: Callable[..., float], cases: Iterable[Sequence[Any]]) -> str | None:
    """The hint of the first case that `function` gets wrong."""
    for given, expected, hint in cases:
        arguments = tuple(tensor(it["tensor"]) if isinstance(it, dict) else it for it in given)
        try:
            found = function(*copy.deepcopy(arguments))
        except ZeroDivisionError:
            return f"For {arguments} you divide by zero. {hint}"
        if not math.isclose(found, expected, rel_tol=1e-5, abs_tol=1e-9):
            hint = "Do not give a percentage." if math.isclose(found, 100 * expected) else hint
            return f"For {arguments} you give {found:g}, and not {expected}. {hint}"
    return None


FORMULAS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
# Each takes an answer, and returns a hint or None if it is right. The chapters add their own.
CHECKS: dict[str, Callable[[Any], str | None]] = {
    name: partial(first_miss, cases=cases) for name, cases in FORMULAS.items()
}
TONES = {"right": "good", "not yet": "bad", "your turn": "open"}


@dataclass(frozen=True, repr=False)
class Feedback:
    status: str
    message: str

    def __repr__(self) -> str:
        return f"[{self.status}] {self.message}"

    def _repr_html_(self) -> str:
        label = badge(self.status, TONES[self.status])
        return f'<div class="sw-output">{label} {escape(self.message)}</div>'


def check(exercise: str, answer: Any) -> Feedback:
    """Judge an answer. A wrong or missing one never raises, so "Run all" goes on."""
    if exercise not in CHECKS:
        raise ValueError(f"There is no exercise {exercise!r}. Choose from {list(CHECKS)}.")
    untouched = Feedback("your turn", "Write your answer, and run this cell again.")
    if answer is None:
        return untouched
    try:
        hint = CHECKS[exercise](answer)
    except NotImplementedError:
        return untouched
    except Exception as error:
        hint = f"Checking your answer raised {type(error).__name__}: {error}"
        if "NoneType" in hint:
            hint += ". Does your function return its result? Does it use a call that returns None?"
    return Feedback("not yet", hint) if hint else Feedback("right", "That passes every check.")
