"""Judges for the exercises of chapter 12, on diagnosing a script."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from stepwatch.inspecting.syncs import find_syncs
from stepwatch.teaching.exercises.cases import Case, Judge, first_miss

OVERALL_GAIN = [  # Arguments: share, speedup
    Case((1, 4), 4, "If the part is the whole loop, the loop gains what the part does."),
    Case((0.5, 10**6), 2, "Even if the part took almost no time, the rest would remain."),
    Case((0.8, 4), 2.5, "Add the new time of the part to the time of the rest."),
]

# A script returns its model's weights and each epoch's held-out loss.
Script = Callable[[], tuple[Tensor, list[float]]]
# An answer may do this many times the work of the efficient script.
ALLOWED_EXCESS = 3


class CallCounter(TorchFunctionMode):
    """Counts the calls of PyTorch's functions, and the numbers that those calls read."""

    calls = 0
    numbers_read = 0

    def __torch_function__(
        self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        self.calls += 1
        result = func(*args, **(kwargs or {}))
        if args and torch.is_tensor(args[0]) and torch.is_tensor(result):
            selects_rows = func.__name__ in ("__getitem__", "index_select", "split")
            self.numbers_read += result.numel() if selects_rows else args[0].numel()
        return result


class CountedRun:
    """Runs a script, and holds its results and the work that it did."""

    def __init__(self, script: Script) -> None:
        from torch.utils.flop_counter import FlopCounterMode  # It imports Triton, if that is there.

        flop_counter, call_counter = FlopCounterMode(display=False), CallCounter()
        with torch.random.fork_rng(devices=[]), flop_counter, call_counter:
            self.weights, self.losses = script()
        self.flops = flop_counter.get_total_flops()
        self.calls = call_counter.calls
        self.numbers_read = call_counter.numbers_read


def efficient_script() -> tuple[Tensor, list[float]]:
    """Train as the exercise's script does, with no wasted work."""
    torch.manual_seed(0)
    data = 3 * torch.randn(6144, 256) + 1
    labels = data[:, :4].argmax(1)
    model = torch.nn.Linear(256, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    data = (data - data[:4096].mean(0)) / data[:4096].std(0)
    losses = []
    for _ in range(3):
        for rows in torch.randperm(4096).split(128):
            optimizer.zero_grad()
            F.cross_entropy(model(data[rows]), labels[rows]).backward()
            optimizer.step()
        losses.append(F.cross_entropy(model(data[4096:]), labels[4096:]).item())
    return model.weight, losses


def judge_slow_script(script: Script) -> str | None:
    answer, best = CountedRun(script), CountedRun(efficient_script)
    if not torch.allclose(answer.weights, best.weights, atol=1e-4):
        return "The weights are not the original's. Keep its data, its order and its updates."
    if len(answer.losses) != len(best.losses) or not all(
        math.isclose(float(loss), expected, rel_tol=1e-4)
        for loss, expected in zip(answer.losses, best.losses, strict=True)
    ):
        return "The weights are right, but the three held-out losses are not the original's."

    flops = answer.flops / best.flops
    calls = answer.calls / best.calls
    reads = answer.numbers_read / best.numbers_read
    # Untouched, the script reads 50 times too much. Each fix lowers one of the ratios.
    if min(flops, calls) > ALLOWED_EXCESS and reads > 30:
        raise NotImplementedError  # `check` then says "your turn", as for any untouched answer.
    hints = [
        (flops, "Its matmuls do {} times the arithmetic that they need to. Is every result used?"),
        (calls, "It calls PyTorch {} times as often as it needs to. What does Python loop over?"),
        (reads, "It reads {} times as many numbers as it needs to. What is the same in each step?"),
    ]
    for excess, hint in hints:
        if excess > ALLOWED_EXCESS:
            return f"The result is the same. {hint.format(round(excess))}"
    return None


def judge_quiet_accuracy(accuracy: Callable[..., float]) -> str | None:
    labels = torch.tensor([1, 2, 0])
    scores = torch.eye(3)[labels]
    if float(accuracy([(scores, labels)])) == 0:
        return (
            "None is right. A row holds one sample's scores, so take the argmax along dimension 1."
        )
    batches = [(scores, labels)] * 3 + [(scores[:1], torch.tensor([2]))]
    found = float(accuracy(batches))
    if not math.isclose(found, 0.9, rel_tol=1e-6):
        return f"The share that is right is 0.9, and you give {found:g}. The last batch is short."
    waits = sum(sync.count for sync in find_syncs(lambda: accuracy(batches), device="cpu"))
    if waits > 1:
        return f"It makes the host wait {waits} times. Add up tensors, and read the total once."
    return None


JUDGES: dict[str, Judge] = {
    "overall-gain": partial(first_miss, cases=OVERALL_GAIN),
    "slow-script": judge_slow_script,
    "quiet-accuracy": judge_quiet_accuracy,
}
