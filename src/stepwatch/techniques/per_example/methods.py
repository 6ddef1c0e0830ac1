"""Splits a batch into chunks, and gets each one's gradients by the fastest method that is right."""

import math
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointError

from stepwatch._core.arguments import check_count
from stepwatch._torch.autograd import gradient_hooks_of
from stepwatch.techniques.per_example.factors import Chunk
from stepwatch.techniques.per_example.hooks import by_hooks
from stepwatch.techniques.per_example.job import Job, NoAnswer, NotCovered
from stepwatch.techniques.per_example.probes.findings import findings_for
from stepwatch.techniques.per_example.separately import by_loop, by_vmap

FASTEST_FIRST = ["hooks", "vmap", "loop"]
METHODS = ["auto", *FASTEST_FIRST]
# Gradients that are built only to be clipped or copied are built this many bytes at a time.
CHUNK_BYTES = {"cpu": 2**28, "accelerator": 2**30}
# On a CPU, much larger activations than this leave the cache, and the allocator gets each one
# afresh from the system. So a large batch is quicker in chunks, if they are not too small.
CPU_ACTIVATION_BYTES = 2**24
SMALLEST_CHUNK = 32


class Chunks:
    """Iterates over a job's per-example gradients, some examples at a time.

    If a method fails, the next one takes over the remaining examples. Afterwards `method` names the
    one that finished, and `skipped` has the reason against each faster one.
    """

    def __init__(self, job: Job, method: str, chunk_size: int | None) -> None:
        if method not in METHODS:
            raise ValueError(f"There is no method {method!r}. Choose from {METHODS}.")
        self.method = FASTEST_FIRST[0] if method == "auto" else method
        self.skipped: dict[str, str] = {}
        self._job, self._is_named, self._done = job, method != "auto", 0
        self._chunk_size = job.size if chunk_size is None else check_count(chunk_size, "chunk_size")
        self._findings = findings_for(job)
        if chunk_size is None and job.on_cpu:
            largest = self._findings.activation_ratio * sum(map(Tensor.numel, job.inputs))
            chunks = min(math.ceil(largest / CPU_ACTIVATION_BYTES), job.size // SMALLEST_CHUNK)
            self._chunk_size = math.ceil(job.size / max(1, chunks))
        if not self._findings.is_independent:
            self._findings.probe_independence(self._sample())

    def __iter__(self) -> Iterator[Chunk]:
        findings, sizes, failures = self._findings, (self._job.shapes, self._chunk_size), {}
        for method in FASTEST_FIRST[FASTEST_FIRST.index(self.method) :]:
            if reason := findings.ruled_out.get(method) or findings.failures.get((method, sizes)):
                self.skipped[method] = reason
                continue
            try:
                yield from self._remaining_by(method)
                break
            except (NoAnswer, MemoryError, torch.OutOfMemoryError):
                raise
            except Exception as error:
                # If the fault is the model's own, the loop will meet it too, and raise it.
                if method == "loop":
                    raise
                self.skipped[method] = _reason(error)
                if getattr(error, "lasting", True):
                    failures[method] = self.skipped[method]
        self.method = method
        findings.worked.add(method)
        # Only now that one method has worked is it clear that the batch itself was sound.
        for failed, reason in failures.items():
            findings.remember_failure(failed, sizes, reason)
        if self.skipped and (self._is_named or not findings.warned_of.issuperset(self.skipped)):
            self._warn_of_fallback()

    def _remaining_by(self, method: str) -> Iterator[Chunk]:
        job, findings, step = self._job, self._findings, self._chunk_size
        for name, parameter in job.parameters.items():
            if gradient_hooks_of(parameter) and method != "loop":
                raise NotCovered(f"{name} has a gradient hook", lasting=False)
        budget = CHUNK_BYTES["cpu" if job.on_cpu else "accelerator"]
        if method == "vmap":
            findings.probe_vmap(self._sample())
            step = max(1, min(step, budget // job.bytes_per_example))
        for start in range(self._done, job.size, step):
            part = job if start == 0 and step >= job.size else job.rows(slice(start, start + step))
            if method == "loop" or part.size == 1:  # For one example, every method is the loop.
                chunks = by_loop(part, findings.copies)
            elif method == "vmap":
                chunks = iter([by_vmap(part, findings.copies)])
            else:
                chunks = by_hooks(part, findings, budget)
            for count, uses in chunks:
                yield count, uses
                self._done += count

    def _sample(self) -> Job:
        """Return the examples for a probe, which must take no more memory than a chunk."""
        return self._job.rows(slice(max(2, self._chunk_size)))

    def _warn_of_fallback(self) -> None:
        self._findings.warned_of.update(self.skipped)
        first = next(iter(self.skipped))
        message = f"Used {self.method} and not {first}: {self.skipped[first]}."
        if not self._is_named:
            message += " That is slower, and is said once for each model."
        warnings.warn(message, stacklevel=4)


def _reason(error: Exception) -> str:
    if isinstance(error, NotCovered):
        return str(error)
    if isinstance(error, CheckpointError):
        return "an activation checkpoint reruns trainable layers; turn checkpointing off"
    sentence = str(error).split("\n")[0].split(". ")[0].rstrip(".")
    return f"it raised {type(error).__name__}: {sentence}"
