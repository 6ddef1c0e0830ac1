"""Judges for the exercises of chapter 5, on per-example gradients."""

import math
from collections.abc import Callable

import torch

from stepwatch.measuring.memory import peak_memory_of
from stepwatch.teaching.exercises.cases import Judge

# The examples' gradients, max_norm, the clipped sum and a hint. Of a gradient's three numbers, two
# belong to a parameter named "weight", and the last to one named "scale".
CLIPPING_CASES: list[tuple[list[list[float]], float, list[float], str]] = [
    ([[3, 0, 4]], 1, [0.6, 0, 0.8], "Take one norm over all the parameters together."),
    ([[0.3, 0, 0.4]], 1, [0.3, 0, 0.4], "A gradient that is short enough stays as it is."),
    ([[6, 8, 0]], 5, [3, 4, 0], "A long gradient ends with a norm of max_norm."),
    ([[9, 0, 0], [0, 9, 0]], 1, [1, 1, 0], "Clip each example first, and then add them up."),
    ([[0, 0, 0], [0, 1, 0]], 2, [0, 1, 0], "A norm of zero must not give a NaN."),
]
# A step takes c + a * size + b * size**2 seconds. Here are c, a, b, the best size and a hint.
PEAK_CASES = [
    (4e-3, 0, 1e-5, 20, "At the peak the first and last terms are equal, and both count."),
    (9e-3, 1e-3, 1e-5, 30, "The cost of a call does not move the peak, but it lowers it."),
]


def judge_clipped_sum(function: Callable[..., dict[str, torch.Tensor]]) -> str | None:
    for examples, max_norm, expected, hint in CLIPPING_CASES:
        rows = torch.tensor(examples, dtype=torch.float32)
        sums = function({"weight": rows[:, :2], "scale": rows[:, 2]}, max_norm)
        found = torch.cat([sums["weight"].flatten(), sums["scale"].flatten()]).float()
        if len(found) != 3 or not torch.allclose(found, torch.tensor(expected).float(), atol=1e-4):
            rounded = [round(number, 3) for number in found.tolist()]
            return f"For {examples} and max_norm={max_norm} you return {rounded}. {hint}"
    return None


def judge_sequence_norms(function: Callable[..., torch.Tensor]) -> str | None:
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(4, 3, 200, generator=generator).double() + 1
    output_grads = torch.randn(4, 3, 300, generator=generator).double() + 1
    gradients = output_grads.mT @ inputs
    expected = gradients.square().sum((1, 2))
    found = function(inputs, output_grads)
    if found.shape != expected.shape:
        return f"Return one number for each example, not shape {tuple(found.shape)}."
    if torch.allclose(found, (inputs.square().sum(2) * output_grads.square().sum(2)).sum(1)):
        return "That adds up each position's own square. Pairs of different positions count too."
    if not torch.allclose(found, expected):
        return "Those are not the squared norms. Multiply the two dot products pair by pair."
    if peak_memory_of(lambda: function(inputs, output_grads)) >= gradients[0].nbytes:
        return "The values are right, but that builds the gradients. Use dot products of positions."
    return None


def judge_peak_rate(function: Callable[..., float]) -> str | None:
    for c, a, b, size, hint in PEAK_CASES:
        found = function(c, a, b)
        if math.isclose(found, size):
            return "That is the best batch size. Return the rate that it gives."
        if not math.isclose(found, size / (c + a * size + b * size**2), rel_tol=1e-3):
            return f"For c={c}, a={a} and b={b} you return {found:.4g}. {hint}"
    return None


JUDGES: dict[str, Judge] = {
    "clipped-sum": judge_clipped_sum,
    "sequence-norms": judge_sequence_norms,
    "peak-rate": judge_peak_rate,
}
