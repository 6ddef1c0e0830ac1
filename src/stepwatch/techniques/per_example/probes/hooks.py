"""Probes of a recording: which example each row belongs to, and whether the taps add up."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.linalg import vector_norm

from stepwatch._torch.autograd import without_autocast
from stepwatch.measuring.errors import widened
from stepwatch.techniques.per_example import backward
from stepwatch.techniques.per_example.backward import Grads, Layouts, output_grads
from stepwatch.techniques.per_example.clipping import PackedGradients
from stepwatch.techniques.per_example.job import Job, NotCovered
from stepwatch.techniques.per_example.probes import model as probes
from stepwatch.techniques.per_example.probes.findings import Findings
from stepwatch.techniques.per_example.recorder import Recording
from stepwatch.techniques.per_example.separately import ordinary_gradients

# Scaling a loss by one of these scales its gradients with no rounding at all.
EXACT_SCALES = [sign * 2.0**power for power in (0, -1, 1, -2, 2, -3, 3, -4) for sign in (1, -1)]
# A model that takes a random path each time must not fill the memory with them.
MAX_REMEMBERED = 2000


def probe_recording(job: Job, recording: Recording, findings: Findings) -> Layouts:
    """Return a recording's layouts, and remember what will hold for later batches too."""
    if len(findings.layouts) + len(findings.probed_paths) > MAX_REMEMBERED:
        findings.layouts.clear()
        findings.probed_paths.clear()
    is_new_path = recording.path not in findings.probed_paths
    is_conclusive = not is_new_path or probes.check_independence(job)
    layouts, proven_layouts = _find_layouts(job, recording)
    if is_new_path:
        probes.check_loss_alone(job, findings.copies)
        _check_taps_add_up(job, recording.guess_by_size)
    if is_conclusive:
        findings.probed_paths.add(recording.path)
        if _picks_stay_within_examples(job, recording, layouts):
            findings.layouts[recording.key] = proven_layouts
    return layouts


def _find_layouts(job: Job, recording: Recording) -> tuple[Layouts, Layouts]:
    """The row probe: scale each example's loss, and see which rows' gradients follow.

    A shape cannot tell: a batch of 32 sequences of length 32 looks the same either way round.
    Returns the layouts for this batch, and the same with None where it could not prove one.
    """

    def run_backward(scales: Tensor) -> Grads:
        starts = [(recording.losses, scales.to(recording.losses))]
        return output_grads(job, recording, starts, retain_graph=True)

    options = [[False] if len(tap.rows) == job.size else [False, True] for tap in recording.taps]
    grads = _drop_wrong_layouts(job, options, run_backward)
    layouts: Layouts = []
    proven: Layouts = []
    for tap, grad, remaining in zip(recording.taps, grads, options, strict=True):
        if not remaining:
            name = job.names_by_id.get(id(tap.weights[0][0]), "a weight")
            raise NotCovered(f"the rows that {name} acts on are not in the examples' order")
        layout = remaining[0]
        is_proven = grad is None or (
            len(remaining) == 1 and _by_example(job, grad, layout).any(1).sum() > 1
        )
        layouts.append(layout)
        proven.append(layout if is_proven else None)
    return layouts, proven


def _picks_stay_within_examples(job: Job, recording: Recording, layouts: Layouts) -> bool:
    """Send a gradient back from every entry that an index could have picked, not only today's."""
    if not recording.steering.picked_from:
        return True
    randn = partial(torch.randn, generator=torch.Generator().manual_seed(0), device="cpu")
    noises = [(edge, randn(like.shape).to(like)) for edge, like in recording.steering.picked_from]

    def run_backward(scales: Tensor) -> Grads:
        starts = [
            (edge, (noise.view(job.size, -1) * scales.to(noise)[:, None]).view_as(noise))
            for edge, noise in noises
        ]
        return output_grads(job, recording, starts, retain_graph=True)

    options = [[bool(layout)] for layout in layouts]
    try:
        _drop_wrong_layouts(job, options, run_backward)
    except NotCovered:
        return False
    return all(options)


def _drop_wrong_layouts(
    job: Job, options: list[list[bool]], run_backward: Callable[[Tensor], Grads]
) -> Grads:
    """Keep each tap's options under which its gradients follow the scales. Return the unscaled."""
    unscaled = run_backward(torch.ones(job.size))
    tolerance = probes.tolerance(job, same_kernels=True)

    def follows(before: Tensor, after: Tensor, layout: bool, scales: Tensor) -> bool:
        before, after = _by_example(job, before, layout), _by_example(job, after, layout)
        sizes = vector_norm(before, dim=1)
        if not sizes.isfinite().all():
            raise NotCovered("a gradient is not finite, so nothing can be checked", lasting=False)
        gaps = vector_norm(after / scales.to(after).unsqueeze(1) - before, dim=1)
        return bool((gaps <= tolerance * sizes.clamp(min=1e-3 * sizes.max())).all())

    for digit in range(max(1, math.ceil(math.log(job.size, len(EXACT_SCALES))))):
        scales = _scales(job, digit)
        for remaining, before, after in zip(options, unscaled, run_backward(scales), strict=True):
            if before is not None and after is not None:
                remaining[:] = [each for each in remaining if follows(before, after, each, scales)]
    return unscaled


def _scales(job: Job, digit: int) -> Tensor:
    """Return a scale for each example, chosen by one digit of its index in base 16."""
    base = len(EXACT_SCALES)
    return torch.tensor([EXACT_SCALES[row // base**digit % base] for row in range(job.size)])


def _by_example(job: Job, grads: Tensor, is_interleaved: bool) -> Tensor:
    grads = backward.deinterleave(grads, job.size) if is_interleaved else grads
    return widened(grads).reshape(job.size, -1)


def _check_taps_add_up(job: Job, guess_by_size: bool) -> None:
    """Raise unless a weighted sum of the taps' gradients equals an ordinary backward pass."""
    scales = _scales(job, digit=0)
    with probes.dry_run(job):
        losses = job.losses()
        expected = ordinary_gradients(job, (losses * scales.to(losses)).sum())
    with probes.dry_run(job):
        recording = Recording(job, guess_by_size)
        layouts, _ = _find_layouts(job, recording)
        grads = output_grads(job, recording)
    found: dict[str, Tensor] = {}
    for count, uses in backward.gradients_of(job, recording, grads, layouts, job.bytes_per_example):
        with without_autocast():
            for name, total in PackedGradients(uses).weighted_sums(scales[:count]).items():
                found[name] = found.get(name, 0) + total
        scales = scales[count:]
    probes.check_gradients(job, found, expected, "hooks")
