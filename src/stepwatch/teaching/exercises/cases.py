"""What a judge is, and how one judges a formula by trying it on a few cases."""

import copy
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

# Takes an answer, and returns a hint, or None if the answer is right.
Judge = Callable[[Any], str | None]


class Case(NamedTuple):
    arguments: tuple[Any, ...]
    expected: float
    hint: str


def first_miss(function: Callable[..., float], cases: Iterable[Case]) -> str | None:
    """Return a hint for the first case that `function` gets wrong, or None if there is none."""
    for arguments, expected, hint in cases:
        try:
            found = function(*copy.deepcopy(arguments))
        except ZeroDivisionError:
            return f"For {arguments} you divide by zero. {hint}"
        if not math.isclose(found, expected, rel_tol=1e-5, abs_tol=1e-9):
            if math.isclose(found, 100 * expected):
                hint = "Do not give a percentage."
            return f"For {arguments} you give {found:g}, and not {expected}. {hint}"
    return None
