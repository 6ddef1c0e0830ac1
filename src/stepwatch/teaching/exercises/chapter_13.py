"""Judges for the exercises of chapter 13, on memory."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stepwatch.teaching.exercises.cases import Case, Judge, first_miss

FIXED_BYTES = [  # Arguments: parameters, trained
    Case((100, 0), 400, "A frozen parameter is only its weight, of 4 bytes."),
    Case(
        (100, 100),
        1600,
        "A trained one has four numbers in all: its weight, its gradient and AdamW's two averages.",
    ),
    Case((100, 10), 520, "The trained parameters are among all the parameters."),
]


def segment(free: int, used: int) -> dict[str, Any]:
    """Return a segment in the form that `torch.cuda.memory_snapshot` gives."""
    sizes = {"inactive": free, "active_allocated": used}
    blocks = [{"size": size, "state": state} for state, size in sizes.items() if size]
    return {"total_size": free + used, "blocks": blocks}


RELEASABLE = [
    Case(([segment(8, 0), segment(4, 0)],), 12, "Every segment that is wholly free goes back."),
    Case(([segment(0, 8)],), 0, "It frees no tensor."),
    Case(([segment(99, 1), segment(4, 0)],), 4, "One live block holds its whole segment."),
]


def judge_uneven_accumulation(accumulate: Callable[..., object]) -> str | None:
    parts = [torch.ones(1), torch.full([3], 5.0)]
    all_tokens = torch.cat(parts)
    events: list[str] = []
    weight = torch.ones((), requires_grad=True)
    weight.grad = torch.zeros(())
    weight.register_hook(lambda _: events.append("backward"))

    def loader() -> Iterator[Tensor]:
        for part in parts:
            events.append("load")
            yield part

    def mean_loss(part: Tensor) -> Tensor:
        events.append("forward" if len(part) < len(all_tokens) else "forward on everything")
        return (weight * part).mean()

    accumulate(mean_loss, loader(), [weight])
    if events[:2] == ["load", "load"]:
        return "That reads ahead. Finish each part before you take the next."
    if "backward" not in events:
        return "There is no gradient. Call backward on each part's loss."
    if [event for event in events if event != "load"] != ["forward", "backward"] * len(parts):
        return "Several parts' activations are alive at once. Call backward after each part."
    if not torch.isclose(weight.grad, all_tokens.mean()):
        return (
            "The gradient is wrong. Each part needs its share of all the tokens. Divide at the end."
        )
    return None


JUDGES: dict[str, Judge] = {
    "fixed-bytes": partial(first_miss, cases=FIXED_BYTES),
    "uneven-accumulation": judge_uneven_accumulation,
    "releasable": partial(first_miss, cases=RELEASABLE),
}
