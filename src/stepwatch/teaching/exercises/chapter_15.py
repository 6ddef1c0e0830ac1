"""Judges for the exercises of chapter 15, on torch.compile."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from stepwatch.teaching.exercises.cases import Case, Judge, first_miss

BREAK_EVEN = [  # Arguments: compile_seconds, compiles, eager, compiled
    Case((60, 1, 0.5, 0.25), 240, "Each step wins back the difference between the two times."),
    Case((60, 3, 0.5, 0.25), 720, "Every recompile costs the compile time again."),
    Case((60, 1, 0.5, 0.75), math.inf, "A slower step never pays."),
    Case((60, 1, 0.5, 0.5), math.inf, "A step that is no faster never pays."),
]


def judge_no_break(clipped: Callable[[Tensor, float], Tensor]) -> str | None:
    cases = [
        ([3.0, 4.0], [1.2, 1.6], "A norm of 5 should be scaled down to the limit, 2."),
        ([0.3, 0.4], [0.3, 0.4], "A tensor under the limit should stay as it is."),
        ([0.0, 0.0], [0.0, 0.0], "A tensor of zeros should stay zero. Do you divide by its norm?"),
    ]
    for given, expected, hint in cases:
        if not torch.allclose(clipped(torch.tensor(given), 2.0), torch.tensor(expected)):
            return hint
    try:
        # A meta tensor has no values, as in a trace, and it leaves the compiler's state alone.
        clipped(torch.ones(2, device="meta"), 2.0)
    except RuntimeError:
        return "Python still reads a tensor's value, in an `if`, a `min` or an `.item()`."
    return None


def judge_few_lengths(padded_length: Callable[[int], int]) -> str | None:
    lengths_used = set()
    for length in range(1, 1025):
        padded = padded_length(length)
        if padded < length:
            return f"You give {padded} for a length of {length}, which cuts the batch short."
        if padded > max(16, 2 * length):
            return f"You pad a length of {length} to {padded}, which is over twice as long."
        lengths_used.add(padded)
    if len(lengths_used) > 8:
        return f"You use {len(lengths_used)} different lengths, and each needs its own recording."
    return None


JUDGES: dict[str, Judge] = {
    "compile-break-even": partial(first_miss, cases=BREAK_EVEN),
    "no-break": judge_no_break,
    "few-lengths": judge_few_lengths,
}
