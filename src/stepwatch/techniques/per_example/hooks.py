"""The "hooks" method, which taps functions and sets no hook: one forward and one backward pass."""

from collections.abc import Iterator

import torch

from stepwatch.techniques.per_example.backward import Grads, Layouts, gradients_of, output_grads
from stepwatch.techniques.per_example.factors import Chunk
from stepwatch.techniques.per_example.job import Job, NotCovered
from stepwatch.techniques.per_example.probes.findings import Findings
from stepwatch.techniques.per_example.probes.hooks import probe_recording
from stepwatch.techniques.per_example.recorder import Recording


def by_hooks(job: Job, findings: Findings, budget: int) -> Iterator[Chunk]:
    """Return the job's gradients, building no more than `budget` bytes of them at a time."""
    guess_by_size = job.shapes not in findings.shapes_without_guess
    try:
        recording, grads, layouts = _forward_and_backward(job, findings, guess_by_size)
    except NotCovered as error:
        if not error.lasting or not guess_by_size:
            raise
        # A (positions, positions) table passes for batch data, if there are as many examples.
        try:
            recording, grads, layouts = _forward_and_backward(job, findings, guess_by_size=False)
        except NotCovered as second_error:
            raise (error if second_error.lasting else second_error) from None
        findings.shapes_without_guess.add(job.shapes)
    return gradients_of(job, recording, grads, layouts, budget)


def _forward_and_backward(
    job: Job, findings: Findings, guess_by_size: bool
) -> tuple[Recording, Grads, Layouts]:
    with job.borrowed():
        recording = Recording(job, guess_by_size, share_inputs=not findings.writes_to_inputs)
        layouts = findings.layouts.get(recording.key)
        if layouts is not None and not recording.steering.is_unpredictable:
            may_need_probe = None in layouts
            grads = output_grads(job, recording, retain_graph=may_need_probe)
            if not (may_need_probe and _needs_unknown_layout(grads, layouts)):
                return recording, grads, layouts
        layouts = probe_recording(job, recording, findings)
        return recording, output_grads(job, recording), layouts


def _needs_unknown_layout(grads: Grads, layouts: Layouts) -> bool:
    """Rows whose gradients are all zero add nothing, whichever example they belong to."""
    pairs = zip(grads, layouts, strict=True)
    nonzero = [grad.any() for grad, layout in pairs if layout is None and grad is not None]
    return bool(nonzero and torch.stack(nonzero).any())
