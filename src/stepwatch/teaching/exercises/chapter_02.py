"""Judges for the exercises of chapter 2, on fair comparisons."""

import math
from collections.abc import Callable
from functools import partial

from stepwatch.measuring.statistics import verdict_of
from stepwatch.teaching.exercises.cases import Case, Judge, first_miss

# The arguments are the examples in each step, and the seconds that each took.
RATE_CASES = [
    Case(([8, 8, 8], [0.5, 0.5, 0.5]), 16, "Divide all the examples by all the seconds."),
    Case(([8, 8, 8], [0.1, 0.1, 0.8]), 24, "The slow step lasts longest, so it must count most."),
    Case(
        ([32, 32, 4], [0.5, 0.5, 0.25]), 54.4, "The last batch is short. Count examples, not steps."
    ),
]
# An interval's two ends, the margin, and a hint.
VERDICT_CASES = [
    (1.10, 1.20, 0.02, "It lies wholly above the band."),
    (0.70, 0.72, 0.02, "It lies wholly below the band."),
    (0.99, 1.01, 0.02, "It lies wholly inside the band."),
    (0.80, 1.30, 0.02, "Containing 1 is not enough for 'same': it contains 1.3 as well."),
    (1.005, 1.015, 0.02, "The difference is real, but smaller than the margin."),
    (1.01, 1.10, 0.02, "It lies partly inside the band and partly above."),
    (0.55, 0.60, 0.5, "The band's lower edge is 1 / (1 + margin), not 1 - margin."),
]


def judge_schedule(function: Callable[..., list[list[str]]]) -> str | None:
    names, rounds = ["a", "b", "c"], 600
    orders = [tuple(order) for order in function(list(names), rounds)]
    if len(orders) != rounds or any(sorted(order) != names for order in orders):
        return "Return one list for each round, with every name in it once."
    if len(set(orders)) == 1:
        return "Every round has the same order. Make a new list, in a new order, each round."
    # A fair shuffle misses an order in 600 rounds less than once in 10**46 tries.
    if len(set(orders)) < math.factorial(len(names)):
        return "Some orders never occur, so a variant could always inherit another's warm cache."
    if any(orders[period:] == orders[:-period] for period in range(1, rounds // 2)):
        return "The orders repeat in a cycle, which a periodic disturbance could match. Shuffle."
    return None


def judge_verdict(function: Callable[..., str]) -> str | None:
    for low, high, margin, hint in VERDICT_CASES:
        found = function(low, high, margin)
        if found != verdict_of((low, high), margin):
            return f"{low} to {high}, with a margin of {margin}, is not {found!r}. {hint}"
    return None


JUDGES: dict[str, Judge] = {
    "overall-rate": partial(first_miss, cases=RATE_CASES),
    "schedule": judge_schedule,
    "verdict": judge_verdict,
}
