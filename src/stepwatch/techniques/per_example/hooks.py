"""The one-pass method: keep each tapped call's input and output gradient, and combine them."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stepwatch._core.display import without_warning
from stepwatch._torch.autograd import graph_of, leaves_of
from stepwatch.measuring.errors import NARROW, widened
from stepwatch.techniques.per_example import probe
from stepwatch.techniques.per_example.job import Job, NotCovered
from stepwatch.techniques.per_example.parts import Part, Parts, Weights, built
from stepwatch.techniques.per_example.recorder import Recorder, Tap
from stepwatch.techniques.per_example.rows import (
    Grads,
    Layouts,
    find_layouts,
    in_order,
    labels_of,
    output_grads,
)
from stepwatch.techniques.per_example.separately import NO_BATCHING_RULE, ordinary_gradients

# A model that takes a random path each time must not fill the memory with them.
MOST_PROOFS = 2000


@dataclass
class Proofs:
    """What is known of each way through a model."""

    probed: set[Hashable] = field(default_factory=set)  #: The paths that have passed the probes.
    #: For a path, its shapes and what steered it, the layout of each tap's rows.
    layouts: dict[Hashable, Layouts] = field(default_factory=dict)
    #: The sizes of batch at which the recorder does better without its guess.
    unguessed: set[Hashable] = field(default_factory=set)


def by_hooks(job: Job, copies: int, proofs: Proofs, budget: float) -> Iterator[tuple[int, Parts]]:
    sizes = job.size, job.example_shapes
    try:
        recording, grads, layouts = _proven_pass(job, copies, proofs, sizes not in proofs.unguessed)
    except NotCovered as error:
        # A table of positions by positions has the batch's rows if the length is the batch size.
        if not error.lasting or sizes in proofs.unguessed:
            raise
        try:
            recording, grads, layouts = _proven_pass(job, copies, proofs, guess=False)
        except NotCovered as again:
            raise (error if again.lasting else again) from None
        proofs.unguessed.add(sizes)
    return _parts(job, recording, grads, layouts, budget)


def _proven_pass(
    job: Job, copies: int, proofs: Proofs, guess: bool
) -> tuple[Recorder, Grads, Layouts]:
    with job.borrowed():
        recording = Recorder(job, guess)
        path, routing = tuple(recording.path), recording.routing
        # Where a dimension is 1, two orders of the rows can coincide that otherwise differ.
        counts = [tap.rows.shape[0] // job.size for tap in recording.taps]
        key = (path, job.example_shapes, *counts, hash("|".join(routing.noted)))
        known = proofs.layouts.get(key)
        if known is not None and path in proofs.probed and not routing.unpredictable:
            grads = output_grads(job, recording, keep=None in known)
            # Rows whose gradients are all zero add nothing, whoever they belong to.
            unknown = [it for it, way in zip(grads, known, strict=True) if way is None]
            if not unknown or not torch.stack([it.any() for it in unknown]).any():  # type: ignore[union-attr]
                return recording, grads, known
        if len(proofs.layouts) + len(proofs.probed) > MOST_PROOFS:
            proofs.layouts.clear()
            proofs.probed.clear()
        is_new = path not in proofs.probed
        settled = is_new and probe.check_independence(job)
        layouts, proven = find_layouts(job, recording)
        if is_new:
            probe.check_batch_is_irrelevant(job, copies)
            _check_hooks(job, guess)
        if settled:
            proofs.probed.add(path)
        if proven is not None:
            proofs.layouts[key] = proven
        return recording, output_grads(job, recording), layouts


def _check_hooks(job: Job, guess: bool) -> None:
    """A last guard: the taps must add up to an ordinary backward pass."""
    labels = labels_of(job, 0)
    with probe.trial(job):
        losses = job.copy().losses()
        expected = ordinary_gradients(job, (losses * labels.to(losses)).sum())
    with probe.trial(job):
        recording = Recorder(job, guess)
        layouts, _ = find_layouts(job, recording)
        grads = output_grads(job, recording)
    found: dict[str, Any] = defaultdict(int)
    with job.without_autocast(), torch.no_grad():
        done = 0
        for count, parts in _parts(job, recording, grads, layouts, job.bytes_per_example):
            for name, uses in parts.items():
                found[name] += Weights(labels[done : done + count]).sum_of(uses)
            done += count
    probe.check_gradients(job, found, expected, "hooks")


def _parts(
    job: Job, recording: Recorder, grads: Grads, layouts: Layouts, budget: float
) -> Iterator[tuple[int, Parts]]:
    names, size = job.names_by_id, job.size
    count = int(max(1, min(size, budget // max(1, _unbounded_bytes(job, recording.taps)))))
    kept = [*zip(recording.taps, grads, layouts, strict=True)]
    recording.taps.clear()
    grads.clear()
    for start in range(0, size, count):
        parts: Parts = defaultdict(list)
        computed: dict[Tensor, list[Part]] = defaultdict(list)
        # In the last chunk, let go of each layer's tensors as soon as they have been used.
        waiting = kept if start + count >= size else list(kept)
        with job.without_autocast(), torch.no_grad():
            while waiting:
                tap, grad, interleaved = waiting.pop()
                if grad is None:
                    continue
                rows = tap.rows
                if interleaved:
                    rows, grad = in_order(rows, size), in_order(grad, size)
                if count < size:
                    rows, grad = (
                        it.split(count * len(it) // size)[start // count] for it in (rows, grad)
                    )
                if rows.dtype in NARROW or grad.dtype in NARROW:
                    rows, grad = widened(rows), widened(grad)
                for weight, formula in tap.formulas:
                    uses = parts[names[id(weight)]] if id(weight) in names else computed[weight]
                    uses.append(formula(rows, grad, min(count, size - start)))
            for weight, uses in computed.items():
                for name, traced in _trace_back(job, recording, weight, built(uses)):
                    parts[name].append(traced)
        yield min(count, size - start), parts


def _unbounded_bytes(job: Job, taps: Sequence[Tap]) -> int:
    """What one example may need for gradients that are built however large they are."""
    weights = [weight for tap in taps for weight, _ in tap.formulas]
    uses = Counter(map(id, weights))
    if not uses.keys() <= job.names_by_id.keys():
        behind = [each for each in job.parameters.values() if id(each) not in uses]
        return sum(
            [each.nbytes for each in (*behind, *weights) if each.grad_fn or id(each) not in uses]
        )
    return sum([weight.nbytes for weight in weights if uses[id(weight)] > 1 and weight.ndim != 2])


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
        with without_warning(NO_BATCHING_RULE):
            found = torch.func.vmap(back)(gradients.to(weight.dtype))
        yield from zip(reached, map(widened, found), strict=True)
