"""Choosing a method and a chunk size, and remembering what the probes found."""

import math
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from numbers import Integral

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointError

from stepwatch._torch.autograd import gradient_hooks_of
from stepwatch.techniques.per_example import probe
from stepwatch.techniques.per_example.hooks import Proofs, by_hooks
from stepwatch.techniques.per_example.job import Job, NoAnswer, NotCovered
from stepwatch.techniques.per_example.parts import Parts
from stepwatch.techniques.per_example.separately import by_loop, by_vmap

FASTEST_FIRST = ("hooks", "vmap", "loop")
# Gradients that are built only to be clipped or copied are built this many bytes at a time.
CHUNK_BYTES = {"cpu": 2**28, "accelerator": 2**30}
# On a CPU, much larger activations than this leave the cache, and the allocator gets each one
# afresh from the system. So a large batch is quicker in chunks, if they are not too small.
CPU_ACTIVATION_BYTES = 2**24
SMALLEST_CHUNK = 32
TRIES = 4

Chunks = Iterator[tuple[int, Parts]]
Gathered = tuple[dict[str, Tensor], Tensor]


@dataclass
class _Findings:
    """What the probes have found out about a model. It holds no tensor and no module."""

    narrowest: int
    growth: float
    copies: int = 0
    independent: bool = False
    vmap_agrees: bool = False
    ruled_out: dict[str, str] = field(default_factory=dict)
    failed: dict[tuple[str, Hashable], str] = field(default_factory=dict)  # by method and sizes
    worked: set[str] = field(default_factory=set)
    said: set[str] = field(default_factory=set)
    proofs: Proofs = field(default_factory=Proofs)

    def remember(self, method: str, sizes: Hashable, reason: str) -> None:
        """A size can mislead a method, so it gets a few others before it is ruled out."""
        self.failed[method, sizes] = reason
        if method not in self.worked and [name for name, _ in self.failed].count(method) >= TRIES:
            self.ruled_out[method] = reason


_FINDINGS: dict[int, dict[Hashable, _Findings]] = {}


def run(
    job: Job, method: str, chunk_size: int | None, gather: Callable[[Chunks], Gathered]
) -> tuple[Gathered, str, dict[str, str]]:
    """What `gather` makes of the first method that is right, its name, and why not the others."""
    if method not in ("auto", *FASTEST_FIRST):
        raise ValueError(f"There is no method {method!r}. Choose from {['auto', *FASTEST_FIRST]}.")
    if chunk_size is not None and not (isinstance(chunk_size, Integral) and chunk_size > 0):
        raise ValueError(f"chunk_size must be a whole number above 0, or None, not {chunk_size!r}.")
    findings = _findings_for(job)
    job.narrowest = findings.narrowest
    chunk_size = chunk_size or _best_chunk_size(job, findings)
    sample = job if chunk_size >= job.size else job.rows(slice(max(2, chunk_size)))
    if not findings.independent:
        _check_independence(sample, findings)

    skipped, lasting, sizes = {}, {}, (job.size, chunk_size, job.example_shapes)
    for candidate in FASTEST_FIRST[0 if method == "auto" else FASTEST_FIRST.index(method) :]:
        if reason := findings.ruled_out.get(candidate) or findings.failed.get((candidate, sizes)):
            skipped[candidate] = reason
            continue
        try:
            _check_method(sample, candidate, findings)
            gathered = gather(_chunks(job, candidate, chunk_size, findings))
            findings.worked.add(candidate)
            break
        except (NoAnswer, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            # If the fault is the model's own, the loop will meet it too, and raise it.
            if candidate == "loop":
                raise
            skipped[candidate] = _reason(error)
            if getattr(error, "lasting", True):
                lasting[candidate] = skipped[candidate]
    # Only now is it clear that the batch itself was sound.
    for name, reason in lasting.items():
        findings.remember(name, sizes, reason)
    if skipped and (method != "auto" or not findings.said.issuperset(skipped)):
        findings.said.update(skipped)
        first = next(iter(skipped))
        message = f"Used {candidate} and not {first}: {skipped[first]}."
        if method == "auto":
            message += " That is slower, and is said once for each model."
        warnings.warn(message, stacklevel=4)
    return gathered, candidate, skipped


def _reason(error: Exception) -> str:
    if isinstance(error, NotCovered):
        return str(error)
    if isinstance(error, CheckpointError):
        return "an activation checkpoint reruns trainable layers; turn checkpointing off"
    sentence = str(error).split("\n")[0].split(". ")[0].rstrip(".")
    return f"it raised {type(error).__name__}: {sentence}"


def _findings_for(job: Job) -> _Findings:
    # By id, because a module may define __eq__. The entry goes when the model does.
    if id(job.model) not in _FINDINGS:
        _FINDINGS[id(job.model)] = {}
        weakref.finalize(job.model, _FINDINGS.pop, id(job.model))
    function = getattr(job.loss_fn, "func", job.loss_fn)
    situation = (
        *[(type(module).__name__, module.training) for module in job.modules.values()],
        *[(name, each.dtype, each.device) for name, each in job.parameters.items()],
        *[(tensor.ndim, tensor.dtype) for tensor in (*job.inputs, *job.targets)],
        getattr(function, "__code__", type(function).__name__),  # A lambda may be new each call.
        job.in_autocast,
    )
    known = _FINDINGS[id(job.model)]
    if situation not in known:
        # An odd size, which a weight is unlikely to share.
        known[situation] = _Findings(*probe.survey(job.rows(slice(13))))
    return known[situation]


def _best_chunk_size(job: Job, findings: _Findings) -> int:
    if job.device.type != "cpu":
        return job.size
    wanted = math.ceil(findings.growth * job.numbers_in / CPU_ACTIVATION_BYTES)
    return math.ceil(job.size / max(1, min(wanted, job.size // SMALLEST_CHUNK)))


def _check_independence(job: Job, findings: _Findings) -> None:
    try:
        independent = probe.check_independence(job)
    except NotCovered as error:  # The other methods run each example alone.
        independent, findings.ruled_out["hooks"] = True, str(error)
    findings.copies = findings.copies or probe.copies_needed(job)
    findings.independent = independent


def _check_method(job: Job, method: str, findings: _Findings) -> None:
    if method != "loop" and any(map(gradient_hooks_of, job.parameters.values())):
        name = next(name for name, each in job.parameters.items() if gradient_hooks_of(each))
        raise NotCovered(f"{name} has a gradient hook", lasting=False)
    if method == "vmap" and not findings.vmap_agrees:
        probe.check_vmap(job, findings.copies)
        findings.vmap_agrees = findings.independent


def _chunks(job: Job, method: str, chunk_size: int, findings: _Findings) -> Chunks:
    budget = CHUNK_BYTES["cpu" if job.device.type == "cpu" else "accelerator"]
    if method == "vmap":
        chunk_size = max(1, min(chunk_size, budget // job.bytes_per_example))
    for chunk in job.chunks(chunk_size):
        if method == "loop" or chunk.size == 1:  # For one example, every method is the loop.
            yield from by_loop(chunk, findings.copies)
        elif method == "vmap":
            yield chunk.size, by_vmap(chunk, findings.copies)
        else:
            yield from by_hooks(chunk, findings.copies, findings.proofs, budget)
