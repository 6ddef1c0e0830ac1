"""The check for an exercise whose answer is a formula."""

import math
from collections.abc import Callable, Iterable
from typing import Any


def first_miss(
    function: Callable[..., float], cases: Iterable[tuple[Any, float, str]]
) -> str | None:
    """The hint of the first case that `function` gets wrong."""
    for arguments, expected, hint in cases:
        try:
            found = function(*arguments)
        except ZeroDivisionError:
            return f"For {arguments} you divide by zero. {hint}"
        if not math.isclose(found, expected):
            return f"For {arguments} you give {found:g}, and not {expected}. {hint}"
    return None
