"""Judges for the exercises of chapter 10, on filling the GPU."""

import math
from collections.abc import Callable
from functools import partial

import torch

from stepwatch.teaching.exercises.cases import Judge


def judge_worth_waiting(worth_waiting: Callable[..., float]) -> str | None:
    for arguments, hours in [((7200, 1, 2), 1), ((36_000, 2, 10), 4)]:
        found = worth_waiting(*arguments)
        if math.isclose(found, 3600 * hours):
            return "That is in seconds. Give hours."
        if math.isclose(found, 60 * hours):
            return "That is in minutes. Give hours."
        if found < 0:
            return "That is negative. Take the fast run's time from the slow run's."
        if not math.isclose(found, hours):
            hint = "Subtract the two runs' times, each samples / rate."
            return f"For {arguments} you give {found:g}. {hint}"
    return None


def judge_largest_batch(largest_batch: Callable[[Callable[[int], None]], int]) -> str | None:
    def try_size(limit: int, error: Exception, size: int) -> None:
        if size > limit:
            raise error

    out_of_memory = torch.OutOfMemoryError("CUDA out of memory.")
    for limit, expected in [(100, 64), (512, 512), (0, 0)]:
        found = largest_batch(partial(try_size, limit, out_of_memory))
        if found != expected:
            hint = "Return the last size that worked, or 0."
            return f"With room for {limit} you give {found}. {hint}"
    try:
        largest_batch(partial(try_size, 8, RuntimeError("shapes cannot be multiplied")))
    except RuntimeError:
        return None
    return "A bug in the step was taken for a lack of memory. Catch only torch.OutOfMemoryError."


JUDGES: dict[str, Judge] = {
    "worth-waiting": judge_worth_waiting,
    "largest-batch": judge_largest_batch,
}
