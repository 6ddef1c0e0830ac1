"""Chapter 12's exercises."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stepwatch.inspecting.syncs import find_syncs
from stepwatch.teaching.exercises.cases import first_miss


def overall_gain(function: Callable[[float, float], float]) -> str | None:
    cases = [
        ((1, 4), 4, "If the part is the whole loop, the loop gains what the part does."),
        ((0.5, math.inf), 2, "Even if the part took no time, the rest would remain."),
        ((0.8, 4), 2.5, "Add the new time of the part to the time of the rest."),
    ]
    return first_miss(function, cases)


def quiet_accuracy(function: Callable[[list[tuple[Tensor, Tensor]]], float]) -> str | None:
    guesses = torch.tensor([1, 2, 0])
    scores = torch.eye(3)[guesses]
    if float(function([(scores, guesses)])) == 0:
        return (
            "None is right. A row holds one sample's scores, so take the argmax along dimension 1."
        )
    batches = [(scores, guesses)] * 3 + [(scores[:1], torch.tensor([2]))]
    if not math.isclose(found := float(function(batches)), 0.9, rel_tol=1e-6):
        return f"Nine of ten are right, and you give {found:g}. The last batch is short."
    reads = sum(sync.count for sync in find_syncs(lambda: function(batches), device="cpu"))
    if reads > 1:
        return f"It makes the host wait {reads} times. Add up tensors, and read the total once."
    return None


CHECKS: dict[str, Callable[[Any], str | None]] = {
    "overall-gain": overall_gain,
    "quiet-accuracy": quiet_accuracy,
}
