"""Runs the backward pass to a recording's taps, and turns the result into per-example gradients."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from stepwatch._core.display import without_warning
from stepwatch._torch import autograd
from stepwatch.measuring.errors import NARROW, widened
from stepwatch.techniques.per_example.factors import Chunk, Use, build
from stepwatch.techniques.per_example.job import Job, NotCovered
from stepwatch.techniques.per_example.recorder import Recording
from stepwatch.techniques.per_example.separately import NO_BATCHING_RULE

#: For each tap, the gradient of its output, or None if no loss uses that output.
Grads = list[Tensor | None]
#: For each tap, whether its rows are interleaved, as a (time, batch) tensor's are once flattened,
#: and not one example after another. None if the probe's gradients were too near zero to tell.
Layouts = list[bool | None]


def output_grads(
    job: Job,
    recording: Recording,
    starts: Sequence[tuple[Any, Tensor]] = (),
    retain_graph: bool = False,
) -> Grads:
    """Run one backward pass, which skips the weights' gradients. Raise if a use has no tap.

    It starts from the sum of the losses, or else from `starts`, pairs of a tensor and its gradient.
    """
    taps, losses = recording.taps, recording.losses
    if recording.has_hidden_use and autograd.has_custom_function(autograd.graph_of(losses)):
        raise NotCovered("a parameter is used inside a checkpoint or a custom autograd function")
    for tap in taps:
        if autograd.version_of(tap.rows) != tap.version:
            raise NotCovered("a layer's input is changed in place after its use")
    outputs, seeds = zip(*starts or [(losses, torch.ones_like(losses))], strict=True)
    wanted = (*map(attrgetter("edge"), taps), *job.parameters.values())
    with autograd.without_autocast():
        found = autograd.gradients_at(wanted, outputs, seeds, retain_graph)
    for name, gradient in zip(job.parameters, found[len(taps) :], strict=True):
        if gradient is not None:
            raise NotCovered(f"{name} is used in a way that hooks have no rule for")
    grads = []
    for tap, grad in zip(taps, found, strict=False):
        grads.append(grad if grad is None or tap.as_rows is None else tap.as_rows(grad))
    return grads


def gradients_of(
    job: Job, recording: Recording, grads: Grads, layouts: Layouts, budget: int
) -> Iterator[Chunk]:
    """Apply each tap's formulas to its input and output gradient. This uses up the recording."""
    chunk_size = max(1, min(job.size, budget // max(1, _bytes_to_build(job, recording))))
    tapped = list(zip(recording.taps, grads, layouts, strict=True))
    recording.taps.clear()
    grads.clear()
    for start in range(0, job.size, chunk_size):
        count = min(chunk_size, job.size - start)
        uses: dict[str, list[Use]] = defaultdict(list)
        computed: dict[Tensor, list[Use]] = defaultdict(list)  # weights that are no parameters
        # In the last chunk, let go of each layer's tensors as soon as they have been used.
        waiting = tapped if start + count == job.size else tapped.copy()
        while waiting:
            tap, grad, is_interleaved = waiting.pop()
            if grad is None:
                continue
            rows = tap.rows.detach()
            if is_interleaved:
                rows, grad = deinterleave(rows, job.size), deinterleave(grad, job.size)
            if count < job.size:
                rows_each = len(rows) // job.size
                chunk = slice(start * rows_each, (start + count) * rows_each)
                rows, grad = rows[chunk], grad[chunk]
            if rows.dtype in NARROW or grad.dtype in NARROW:
                rows, grad = widened(rows), widened(grad)
            for weight, formula in tap.weights:
                use = grad if formula is None else formula(grad, rows, count)
                if isinstance(use, Tensor) and use.ndim > weight.ndim + 1:  # It has pixels.
                    use = use.sum(tuple(range(2, use.ndim)))
                if isinstance(use, Tensor) and use.shape[0] > count:
                    use = use.reshape(count, -1, *weight.shape).sum(1)
                name = job.names_by_id.get(id(weight))
                (computed[weight] if name is None else uses[name]).append(use)
        for weight, weight_uses in computed.items():
            with autograd.without_autocast():
                for name, use in _trace_to_parameters(job, recording, weight, build(weight_uses)):
                    uses[name].append(use)
        yield count, uses


def deinterleave(rows: Tensor, batch_size: int) -> Tensor:
    """Reorder interleaved rows to come one example after another."""
    return torch.unflatten(rows, 0, (-1, batch_size)).transpose(0, 1).flatten(0, 1)


def _bytes_to_build(job: Job, recording: Recording) -> int:
    """Return one example's bytes for the gradients that must be built, however large they are."""
    total, seen = 0, set()
    for tap in recording.taps:
        for weight, _ in tap.weights:
            is_computed = id(weight) not in job.names_by_id
            if is_computed or (id(weight) in seen and weight.ndim != 2):
                total += weight.nbytes
            seen.add(id(weight))
    if not seen <= job.names_by_id.keys():  # Add the parameters behind the computed weights.
        total += sum(each.nbytes for each in job.parameters.values() if id(each) not in seen)
    return total


def _trace_to_parameters(
    job: Job, recording: Recording, weight: Tensor, gradients: Tensor
) -> Iterator[tuple[str, Tensor]]:
    """Carry the gradients of a computed weight, such as a slice of a table, to its parameters."""
    sources = {id(leaf) for leaf in autograd.leaves_of(autograd.graph_of(weight))}
    if not sources.isdisjoint(map(id, recording.stand_ins)):
        raise NotCovered("a weight is computed from the batch")
    reached = {name: each for name, each in job.parameters.items() if id(each) in sources}
    if reached:
        backward = partial(torch.autograd.grad, weight, list(reached.values()), retain_graph=True)
        with without_warning(NO_BATCHING_RULE):
            found = torch.func.vmap(backward)(gradients.to(weight.dtype))
        yield from zip(reached, map(widened, found), strict=True)
