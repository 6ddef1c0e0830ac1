"""Chapter 10's exercises."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch


def worth_waiting(function: Callable[[float, float, float], float]) -> str | None:
    for arguments, expected in [((7200, 1, 2), 1), ((36_000, 2, 10), 4)]:
        found = function(*arguments)
        if math.isclose(found, 3600 * expected):
            return "That is in seconds. Give hours."
        if not math.isclose(found, expected):
            return f"For {arguments} you give {found:g}. Subtract the two runs' times."
    return None


def largest_batch(function: Callable[[Callable[[int], None]], int]) -> str | None:
    def step(limit: int, error: Exception, size: int) -> None:
        if size > limit:
            raise error

    full = torch.OutOfMemoryError("CUDA out of memory.")
    for limit, expected in [(100, 64), (512, 512), (0, 0)]:
        if (found := function(partial(step, limit, full))) != expected:
            return (
                f"With room for {limit} you give {found}. Return the last size that worked, or 0."
            )
    try:
        function(partial(step, 8, RuntimeError("shapes cannot be multiplied")))
    except RuntimeError:
        return None
    return "A bug in the step was taken for a lack of memory. Catch only torch.OutOfMemoryError."


CHECKS: dict[str, Callable[[Any], str | None]] = {
    "worth-waiting": worth_waiting,
    "largest-batch": largest_batch,
}
