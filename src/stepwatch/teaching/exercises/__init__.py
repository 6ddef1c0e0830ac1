"""`check`, which judges a learner's answer to an exercise.

Each chapter has a module here, whose `JUDGES` maps an exercise's name to its judge. No judge
depends on the machine's speed.
"""

import importlib
import pkgutil
from dataclasses import dataclass
from html import escape
from typing import Any

from stepwatch._core.display import badge
from stepwatch.teaching.exercises.cases import Judge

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


def all_judges() -> dict[str, Judge]:
    """Return every exercise's judge, by the exercise's name."""
    judges = {}
    for module in pkgutil.iter_modules(__path__):
        if module.name.startswith("chapter_"):
            judges.update(importlib.import_module(f"{__name__}.{module.name}").JUDGES)
    return judges


def check(exercise: str, answer: Any) -> Feedback:
    """Judge an answer. A wrong or missing one never raises, so "Run all" goes on."""
    judges = all_judges()
    if exercise not in judges:
        raise ValueError(f"There is no exercise {exercise!r}. Choose from {list(judges)}.")
    untouched = Feedback("your turn", "Write your answer, and run this cell again.")
    if answer is None:
        return untouched
    try:
        hint = judges[exercise](answer)
    except NotImplementedError:
        return untouched
    except Exception as error:
        hint = f"Checking your answer raised {type(error).__name__}: {error}"
        if "NoneType" in hint:
            hint += ". Does your function return its result? Does it use a call that returns None?"
    return Feedback("not yet", hint) if hint else Feedback("right", "That passes every check.")
