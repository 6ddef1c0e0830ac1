"""Chapter 7's exercises."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def break_even(function: Callable[..., float]) -> str | None:
    cases = [
        ((1, 3, 0), 0.75, "The kept rows pay for a whole step, forward pass included."),
        ((2, 2, 1), 0.25, "Picking is paid once, whatever the fraction."),
        ((2, 1, 3), 0, "Picking alone costs more than the backward pass here."),
    ]
    for times, expected, hint in cases:
        if not math.isclose(found := function(*times), expected, abs_tol=1e-6):
            return f"For the times {times} you return {found:.3g}. {hint}"
    return None


def weighted_draw(function: Callable[..., tuple[Tensor, Tensor]]) -> str | None:
    scores, totals, copies = torch.tensor([1.0, 2, 3, 14]), torch.zeros(4), torch.zeros(4)
    trials, count = 2000, 3
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        for _ in range(trials):
            rows, weights = function(scores.clone(), count)
            if rows.shape != (count,) or weights.shape != (count,):
                return "Return `count` rows, and one weight for each."
            totals.index_add_(0, rows, weights.float() / trials)
            copies += rows.bincount(minlength=4) / trials
    if not torch.allclose(copies, count * scores / scores.sum(), rtol=0.2):
        return "The rows do not come up in proportion to their scores. Draw with replacement."
    if not torch.allclose(totals, torch.ones(4), rtol=0.2):
        found = ", ".join(f"{total:.2g}" for total in totals.tolist())
        return f"Each row should count once on average, and yours count {found} times."
    return None


def mining_gain(function: Callable[[Tensor], Any]) -> str | None:
    cases = [
        ([3, 3, 3, 3], 1, "Equal scores leave nothing to gain, whatever their size."),
        ([0, 0, 0, 2], 4, "One row in four has a gradient, so three uniform draws are wasted."),
        ([1, 3], 1.25, "Divide the mean of the squares by the square of the mean."),
    ]
    for scores, expected, hint in cases:
        found = float(function(torch.tensor(scores, dtype=torch.float32)))
        if not math.isclose(found, expected, rel_tol=1e-4):
            return f"For {scores} you return {found:.3g}. {hint}"
    return None


CHECKS: dict[str, Callable[[Any], str | None]] = {
    "break-even": break_even,
    "weighted-draw": weighted_draw,
    "mining-gain": mining_gain,
}
