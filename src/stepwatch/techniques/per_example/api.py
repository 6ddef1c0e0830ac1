"""`per_example_grads` and `clipped_grad_sum`: gather what a method yields, and report on it."""

import math
import warnings
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from stepwatch._core.arguments import check_positive
from stepwatch._core.display import format_bytes
from stepwatch.measuring.memory import free_memory
from stepwatch.techniques.calling import LossFunction
from stepwatch.techniques.per_example import choice
from stepwatch.techniques.per_example.choice import Chunks, Gathered
from stepwatch.techniques.per_example.job import Job, Tensors, make_job
from stepwatch.techniques.per_example.parts import built, clipped

Method = Literal["auto", "hooks", "vmap", "loop"]


class Gradients(dict[str, Tensor]):
    """A dict from each trainable parameter's name to a tensor, which says how it was made.

    Attributes:
        method: ``"hooks"``, ``"vmap"`` or ``"loop"``.
        skipped: For each faster method that could not be used, the reason.
    """

    def __init__(
        self, tensors: Any = (), method: str = "", skipped: dict[str, str] | None = None
    ) -> None:
        super().__init__(tensors)
        self.method, self.skipped = method, skipped or {}

    def __repr__(self) -> str:
        shapes = (f"  {name}: {tuple(tensor.shape)}" for name, tensor in self.items())
        reasons = (f"Not by {method}: {reason}." for method, reason in self.skipped.items())
        return "\n".join([f"Gradients by {self.method}", *shapes, *reasons])

    def __reduce__(self) -> tuple[Any, ...]:
        # Saved as a plain dict, which torch.load accepts by default and without this package.
        return OrderedDict, (), None, None, iter(self.items())


def per_example_grads(
    model: nn.Module,
    loss_fn: LossFunction | None,
    inputs: Tensors,
    targets: Tensors | None = None,
    *,
    method: Method = "auto",
    chunk_size: int | None = None,
) -> Gradients:
    """The gradient of each example's loss, as one backward pass per example would give it.

    The model's weights, buffers and ``.grad`` are left as they were. A gradient that is not finite
    is returned as it is, with a ``RuntimeWarning`` that names the example.

    Args:
        model: Any module whose examples do not affect each other.
        loss_fn: ``loss_fn(model(*inputs), targets)`` gives one loss for each example. With None,
            an example's loss is the one that the model returns for that example alone.
        inputs: A tensor or a tuple of tensors, with the examples along the first dimension. A dict
            or a ``BatchEncoding`` is passed as keywords, and its values that are no tensors of the
            batch's size pass through.
        targets: The same, or None.
        method: ``"auto"`` takes the first of ``"hooks"``, ``"vmap"`` and ``"loop"`` that is right
            for this model. If it has to skip one, it warns once. If one that you name is not right,
            a later one runs, with a warning.
        chunk_size: The most examples to run at once, to bound the memory for activations. By
            default a GPU takes the whole batch, and a CPU splits a large one, which is quicker.

    Returns:
        For each trainable parameter's name, a tensor of shape ``(examples, *parameter.shape)``.

    Raises:
        ValueError: There is no answer, as when the examples are coupled or the loss is reduced.
        MemoryError: The result would not fit. Nothing has been allocated.
    """
    job = make_job(model, loss_fn, inputs, targets)
    _check_room(job)
    gradients, _ = _run(job, method, chunk_size, lambda chunks: _stack(job, chunks))
    return gradients


def clipped_grad_sum(
    model: nn.Module,
    loss_fn: LossFunction | None,
    inputs: Tensors,
    targets: Tensors | None = None,
    *,
    max_norm: float,
    method: Method = "auto",
    chunk_size: int | None = None,
) -> tuple[Gradients, Tensor]:
    """Scale each example's gradient down to a norm of at most ``max_norm``, and add them up.

    The norm is the Euclidean one over all trainable parameters together. If an example's norm is
    not finite, the sum is NaN, and a ``RuntimeWarning`` names the example. The other arguments
    are those of ``per_example_grads``.

    Args:
        max_norm: A positive, finite number. A gradient with a smaller norm stays as it is.

    Returns:
        For each trainable parameter's name, the sum (not the mean) in that parameter's shape; and
        each example's norm before clipping.
    """
    if isinstance(max_norm, Tensor) and max_norm.numel() == 1:
        max_norm = max_norm.item()
    check_positive(max_norm, "max_norm", "a number")
    job = make_job(model, loss_fn, inputs, targets)
    return _run(job, method, chunk_size, lambda chunks: _clip(job, chunks, float(max_norm)))


def _run(
    job: Job, method: str, chunk_size: int | None, gather: Callable[[Chunks], Gathered]
) -> tuple[Gradients, Tensor]:
    (tensors, sizes), used, skipped = choice.run(job, method, chunk_size, gather)
    _report_non_finite(sizes)
    return Gradients(tensors, used, skipped), sizes


def _stack(job: Job, chunks: Chunks) -> Gathered:
    """All the gradients, and for each example a number that is finite only if they all are."""
    gradients: dict[str, Tensor] = {}
    done = 0
    for count, parts in chunks:
        for name, parameter in job.parameters.items():
            with job.without_autocast(), torch.no_grad():
                piece = built(parts.pop(name)).to(parameter.dtype) if name in parts else None
            if count == job.size and piece is not None and _owns_its_memory(piece, gradients):
                gradients[name] = piece
                continue
            if name not in gradients:
                gradients[name] = parameter.new_empty(job.size, *parameter.shape)
            gradients[name][done : done + count] = 0 if piece is None else piece
        done += count
    totals = [each.reshape(job.size, -1).mean(1).to(job.device) for each in gradients.values()]
    return gradients, torch.stack(totals).mean(0)


def _owns_its_memory(piece: Tensor, others: dict[str, Tensor]) -> bool:
    """Two biases that are added together get one gradient, and the caller may scale in place."""
    storage = piece.untyped_storage()
    if not piece.is_contiguous() or storage.nbytes() != piece.nbytes:
        return False
    return all(each.untyped_storage().data_ptr() != storage.data_ptr() for each in others.values())


def _clip(job: Job, chunks: Chunks, max_norm: float) -> Gathered:
    totals: dict[str, Tensor] = {}
    norms = []
    for count, parts in chunks:
        with job.without_autocast(), torch.no_grad():
            sums, lengths = clipped(parts, max_norm) if parts else ({}, torch.zeros(count))
        norms.append(lengths.to(job.device))
        for name, total in sums.items():
            totals[name] = totals[name].add_(total) if name in totals else total
    gradients = {}
    for name, parameter in job.parameters.items():
        total = totals[name] if name in totals else torch.zeros_like(parameter)
        gradients[name] = total if total.dtype == parameter.dtype else total.to(parameter.dtype)
    return gradients, norms[0] if len(norms) == 1 else torch.cat(norms)


def _check_room(job: Job) -> None:
    needed = job.size * job.bytes_per_example
    if needed > choice.CHUNK_BYTES["cpu"] and needed > (free := free_memory(job.device)):
        raise MemoryError(
            f"The gradients of {job.size:,} examples take {format_bytes(needed)}, and "
            f"{format_bytes(free)} is free on {job.device}. Pass fewer examples at a time, freeze "
            "some parameters, or use clipped_grad_sum, which does not keep them."
        )


def _report_non_finite(sizes: Tensor) -> None:
    if not math.isfinite(abs(sizes.sum().item())):
        rows = (~sizes.isfinite()).nonzero().flatten().tolist()
        listed = ", ".join(map(str, rows[:10])) + ", ..." * (len(rows) > 10)
        warnings.warn(
            f"The gradient or its norm is not finite for {len(rows)} of {len(sizes)} examples "
            f"(index {listed}). Look at their inputs and losses, and skip this step.",
            RuntimeWarning,
            stacklevel=4,
        )
