"""The backward pass to the taps, and the probe that finds which example each row belongs to."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from stepwatch._torch.autograd import graph_of, has_custom_function, version_of
from stepwatch.measuring.errors import widened
from stepwatch.techniques.per_example import probe
from stepwatch.techniques.per_example.job import Job, NotCovered
from stepwatch.techniques.per_example.recorder import Recorder

# Scaling a loss by one of these scales its gradients with no rounding at all.
LABELS = [sign * 2.0**power for power in (0, -1, 1, -2, 2, -3, 3, -4) for sign in (1, -1)]

# For each tap, its output's gradient, or None if no loss uses it.
Grads = list[Tensor | None]
# For each tap, whether its rows are interleaved, as a (time, batch) tensor's are once flattened.
# None if its gradients were too near to all zero to tell.
Layouts = list[bool | None]


def output_grads(
    job: Job, recording: Recorder, labels: Tensor | None = None, keep: bool = False
) -> Grads:
    """One backward pass, which skips the weights' gradients. Raises if a parameter escaped."""
    losses = recording.losses
    if recording.hidden_use and has_custom_function(graph_of(losses)):
        raise NotCovered("a parameter is used inside a checkpoint or a custom autograd function")
    if [tap for tap in recording.taps if version_of(tap.rows) != tap.version]:
        raise NotCovered("a layer's input is changed in place after its use")
    seed = torch.ones_like(losses) if labels is None else labels.to(losses)
    return _backward(job, recording, [losses], [seed], keep)


def _backward(
    job: Job, recording: Recorder, ends: list[Any], seeds: list[Tensor], keep: bool
) -> Grads:
    taps = recording.taps
    wanted: list[Any] = [*[tap.edge for tap in taps], *job.parameters.values()]
    with job.without_autocast():
        found = torch.autograd.grad(ends, wanted, seeds, retain_graph=keep, allow_unused=True)
    for name, gradient in zip(job.parameters, found[len(taps) :], strict=True):
        if gradient is not None:
            raise NotCovered(f"{name} is used in a way that hooks have no rule for")
    pairs = zip(taps, found, strict=False)
    return [it if it is None or tap.as_rows is None else tap.as_rows(it) for tap, it in pairs]


def in_order(rows: Tensor, size: int) -> Tensor:
    """Interleaved rows, as one example after another."""
    return torch.unflatten(rows, 0, (-1, size)).transpose(0, 1).flatten(0, 1)


def labels_of(job: Job, digit: int) -> Tensor:
    base = len(LABELS)
    return torch.tensor([LABELS[row // base**digit % base] for row in range(job.size)])


def find_layouts(job: Job, recording: Recorder) -> tuple[Layouts, Layouts | None]:
    """Find whose each row is, by scaling each example's loss and seeing which gradients follow.

    A shape cannot tell: a batch of 32 sequences of length 32 looks the same either way round.
    Gives the layouts for this batch, and what is proven for later ones, if anything is.
    """
    options = [[False] if len(tap.rows) == job.size else [False, True] for tap in recording.taps]
    plain = _rule_out(job, options, lambda labels: output_grads(job, recording, labels, keep=True))
    for tap, left in zip(recording.taps, options, strict=True):
        if not left:
            name = job.names_by_id.get(id(tap.formulas[0][0]), "a weight")
            raise NotCovered(f"the rows that {name} acts on are not in the examples' order")
    layouts: Layouts = [left[0] for left in options]
    telling = [
        grads is None or (len(left) == 1 and _flat(job, grads, left[0]).any(1).sum() > 1)
        for left, grads in zip(options, plain, strict=True)
    ]
    if recording.routing.picked_from and not _picks_stay_within_examples(job, recording, layouts):
        return layouts, None
    return layouts, [way if sure else None for way, sure in zip(layouts, telling, strict=True)]


def _picks_stay_within_examples(job: Job, recording: Recorder, layouts: Layouts) -> bool:
    """Send a gradient back from every entry that an index could have picked, not only today's."""
    edges, likes = zip(*recording.routing.picked_from, strict=True)
    generator = torch.Generator().manual_seed(0)
    noise = [torch.randn(like.shape, generator=generator, device="cpu").to(like) for like in likes]

    def backward(labels: Tensor) -> Grads:
        seeds = [(it.view(job.size, -1) * labels.to(it)[:, None]).view_as(it) for it in noise]
        return _backward(job, recording, list(edges), seeds, keep=True)

    options = [[bool(way)] for way in layouts]
    try:
        _rule_out(job, options, backward)
    except NotCovered:
        return False
    return all(options)


def _rule_out(job: Job, options: list[list[bool]], backward: Callable[[Tensor], Grads]) -> Grads:
    """Drop the layouts under which a tap's gradients do not follow the labels."""
    plain, tolerance = backward(torch.ones(job.size)), probe.tolerance(job, same_kernels=True)

    def follows(before: Tensor, after: Tensor, way: bool, labels: Tensor) -> bool:
        before, after = _flat(job, before, way), _flat(job, after, way)
        sizes = vector_norm(before, dim=1)
        if not sizes.isfinite().all():
            raise NotCovered("a gradient is not finite, so nothing can be checked", lasting=False)
        gaps = vector_norm(after / labels.to(after).unsqueeze(1) - before, dim=1)
        return bool((gaps <= tolerance * sizes.clamp(min=1e-3 * sizes.max())).all())

    for digit in range(max(1, math.ceil(math.log(job.size, len(LABELS))))):
        labels = labels_of(job, digit)
        for left, before, after in zip(options, plain, backward(labels), strict=True):
            if before is not None and after is not None:
                left[:] = [way for way in left if follows(before, after, way, labels)]
    return plain


def _flat(job: Job, grads: Tensor, interleaved: bool) -> Tensor:
    return widened(in_order(grads, job.size) if interleaved else grads).reshape(job.size, -1)
