"""The one-pass method: keep each tapped call's input and output gradient, and combine them."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from stepwatch.techniques.autograd_graph import graph_of, has_custom_function, leaves_of
from stepwatch.techniques.per_example import probe
from stepwatch.techniques.per_example.job import Job, NotCovered
from stepwatch.techniques.per_example.parts import Parts, built, weighted_sum, widened
from stepwatch.techniques.per_example.recorder import Recorder, Tap
from stepwatch.techniques.per_example.separately import (
    ordinary_gradients,
    quiet_vmap,
)

# Scaling a loss by one of these scales its gradients with no rounding at all.
LABELS = [sign * 2.0**power for power in (0, -1, 1, -2, 2, -3, 3, -4) for sign in (1, -1)]
# A model that takes a random path each time must not fill the memory with them.
MOST_PROOFS = 2000


@dataclass
class Proofs:
    """What is known of each way through a model.

    Attributes:
        probed: The paths that have passed the probes.
        layouts: For a path and its shapes, which taps have interleaved rows, or why hooks fail.
    """

    probed: set[Hashable] = field(default_factory=set)
    layouts: dict[Hashable, list[bool] | str] = field(default_factory=dict)


def by_hooks(job: Job, copies: int, proofs: Proofs, budget: float) -> Iterator[tuple[int, Parts]]:
    with job.borrowed():
        recording = Recorder(job)
        interleaved = _proven_layouts(job, copies, recording, proofs)
        grads = _output_grads(job, recording)
    yield from _parts(job, recording, grads, interleaved, budget)


def _proven_layouts(job: Job, copies: int, recording: Recorder, proofs: Proofs) -> list[bool]:
    path = tuple(recording.path)
    # Where a dimension is 1, two orders of the rows can coincide that otherwise differ.
    shapes = [tensor.shape[1:] for tensor in (*job.inputs, *job.targets)]
    key = (path, *shapes, *(tap.rows.shape[0] // job.size for tap in recording.taps))
    known = proofs.layouts.get(key)
    if isinstance(known, str):
        raise NotCovered(known, lasting=False)
    if known is not None and path in proofs.probed and not recording.reorders:
        return known
    if len(proofs.layouts) + len(proofs.probed) > MOST_PROOFS:
        proofs.layouts.clear()
        proofs.probed.clear()
    try:
        is_new = path not in proofs.probed
        settled = is_new and probe.check_independence(job)
        interleaved, conclusive = _find_layouts(job, recording)
        if is_new:
            probe.check_batch_is_irrelevant(job, copies)
            _check_hooks(job)
    except NotCovered as error:
        if error.lasting and not recording.reorders:
            proofs.layouts[key] = str(error)
        # Another path, or another shape, may still be covered.
        raise NotCovered(str(error), lasting=False) from None
    if settled:
        proofs.probed.add(path)
    if conclusive:
        proofs.layouts[key] = interleaved
    return interleaved


def _check_hooks(job: Job) -> None:
    """A last guard: the taps must add up to an ordinary backward pass."""
    labels = _labels(job, 0)
    with probe.trial(job):
        losses = job.copy().losses()
        expected = ordinary_gradients(job, (losses * labels.to(losses)).sum())
    with probe.trial(job):
        recording = Recorder(job)
        interleaved, _ = _find_layouts(job, recording)
        grads = _output_grads(job, recording)
    found: dict[str, Any] = defaultdict(int)
    with job.without_autocast():
        done = 0
        for count, parts in _parts(job, recording, grads, interleaved, job.bytes_per_example):
            for name, uses in parts.items():
                found[name] += weighted_sum(uses, labels[done : done + count])
            done += count
    probe.check_gradients(job, found, expected, "hooks")


def _output_grads(
    job: Job, recording: Recorder, labels: Tensor | None = None, keep: bool = False
) -> list[Tensor | None]:
    """One backward pass, which skips the weights' gradients. Raises if a parameter escaped."""
    losses, taps = recording.losses, recording.taps
    if recording.hidden_use and has_custom_function(graph_of(losses)):
        raise NotCovered("a parameter is used inside a checkpoint or a custom autograd function")
    if any(tap.rows._version != tap.version for tap in taps):
        raise NotCovered("a layer's input is changed in place after its use")
    wanted: list[Any] = [*(tap.edge for tap in taps), *job.parameters.values()]
    total = losses.sum() if labels is None else (losses * labels.to(losses)).sum()
    with job.without_autocast():
        found = torch.autograd.grad(total, wanted, retain_graph=keep, allow_unused=True)
    for name, gradient in zip(job.parameters, found[len(taps) :], strict=True):
        if gradient is not None:
            raise NotCovered(f"{name} is used in a way that hooks have no rule for")
    pairs = zip(taps, found, strict=False)
    return [None if gradient is None else tap.as_rows(gradient) for tap, gradient in pairs]


def _by_example(rows: Tensor, size: int, interleaved: bool) -> Tensor:
    """Rows as (examples, rows of each, ...). Interleaved is how a (time, batch) tensor flattens."""
    count, *features = rows.shape
    if interleaved:
        return rows.view(count // size, size, *features).transpose(0, 1)
    return rows.view(size, count // size, *features)


def _labels(job: Job, digit: int) -> Tensor:
    base = len(LABELS)
    return torch.tensor([LABELS[row // base**digit % base] for row in range(job.size)])


def _find_layouts(job: Job, recording: Recorder) -> tuple[list[bool], bool]:
    """Find whose each row is, by scaling each example's loss and seeing which gradients follow.

    A shape cannot tell: a batch of 32 sequences of length 32 looks the same either way round.
    Also returns whether the gradients left no doubt, so that the answer can be kept.
    """
    plain = _output_grads(job, recording, keep=True)
    options = [[False] if len(tap.rows) == job.size else [False, True] for tap in recording.taps]
    tolerance = probe.tolerance(job, same_kernels=True)

    def flat(grads: Tensor, interleaved: bool) -> Tensor:
        return widened(_by_example(grads, job.size, interleaved)).reshape(job.size, -1)

    def follows(before: Tensor, after: Tensor, labels: Tensor) -> bool:
        sizes = vector_norm(before, dim=1)
        if not sizes.isfinite().all():
            raise NotCovered("a gradient is not finite, so nothing can be checked", lasting=False)
        gaps = vector_norm(after / labels.to(after).unsqueeze(1) - before, dim=1)
        return bool((gaps <= tolerance * sizes.clamp(min=1e-3 * sizes.max())).all())

    for digit in range(max(1, math.ceil(math.log(job.size, len(LABELS))))):
        labels = _labels(job, digit)
        scaled = _output_grads(job, recording, labels, keep=True)
        for tap, left, before, after in zip(recording.taps, options, plain, scaled, strict=True):
            if before is not None and after is not None:
                left[:] = [
                    way for way in left if follows(flat(before, way), flat(after, way), labels)
                ]
            if not left:
                name = job.names_by_id().get(id(tap.formulas[0][0]), "a weight")
                raise NotCovered(f"the rows that {name} acts on are not in the examples' order")
    conclusive = all(
        grads is None or (len(left) == 1 and flat(grads, left[0]).any(1).sum() > 1)
        for left, grads in zip(options, plain, strict=True)
    )
    return [left[0] for left in options], conclusive


def _parts(
    job: Job,
    recording: Recorder,
    grads: list[Tensor | None],
    interleaved: Sequence[bool],
    budget: float,
) -> Iterator[tuple[int, Parts]]:
    names = job.names_by_id()
    count = int(max(1, min(job.size, budget // max(1, _unbounded_bytes(job, recording.taps)))))
    kept = [
        (tap.formulas, _by_example(tap.rows, job.size, way), _by_example(grad, job.size, way))
        for tap, grad, way in zip(recording.taps, grads, interleaved, strict=True)
        if grad is not None
    ]
    recording.taps.clear()
    grads.clear()
    for start in range(0, job.size, count):
        parts: Parts = defaultdict(list)
        # In the last chunk, let go of each layer's tensors as soon as they have been used.
        waiting = kept if start + count >= job.size else list(kept)
        with job.without_autocast():
            while waiting:
                formulas, rows, grad = waiting.pop()
                if count < job.size:
                    rows, grad = rows[start : start + count], grad[start : start + count]
                rows, grad = widened(rows), widened(grad)
                for weight, formula in formulas:
                    part = formula(rows, grad)
                    if id(weight) in names:
                        parts[names[id(weight)]].append(part)
                    else:
                        for name, traced in _trace_back(job, recording, weight, built([part])):
                            parts[name].append(traced)
        yield min(count, job.size - start), parts


def _unbounded_bytes(job: Job, taps: Sequence[Tap]) -> int:
    """What one example may need for gradients that are built however large they are."""
    weights = [weight for tap in taps for weight, _ in tap.formulas]
    if not all(weight.is_leaf for weight in weights):
        direct = {id(weight) for weight in weights}
        behind = [each for each in job.parameters.values() if id(each) not in direct]
        return sum(
            each.nbytes for each in (*behind, *weights) if each.grad_fn or id(each) not in direct
        )
    uses = Counter(map(id, weights))
    return sum(weight.nbytes for weight in weights if uses[id(weight)] > 1 and weight.ndim != 2)


def _trace_back(
    job: Job, recording: Recorder, weight: Tensor, gradients: Tensor
) -> Iterator[tuple[str, Tensor]]:
    """Carry the gradients of a computed weight, such as a slice of a table, to its parameters."""
    sources = {id(leaf) for leaf in leaves_of(graph_of(weight))}
    if any(id(stand_in) in sources for stand_in in recording.stand_ins):
        raise NotCovered("a weight is computed from the batch")
    reached = {name: each for name, each in job.parameters.items() if id(each) in sources}
    if reached:
        back = partial(torch.autograd.grad, weight, list(reached.values()), retain_graph=True)
        with quiet_vmap():
            found = torch.func.vmap(back)(gradients.to(weight.dtype))
        yield from zip(reached, map(widened, found), strict=True)
