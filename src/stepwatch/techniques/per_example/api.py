"""The public functions, `per_example_grads` and `clipped_grad_sum`, and their result."""

import math
import warnings
from collections import OrderedDict
from typing import Any, Literal

import torch
from torch import Tensor, nn

from stepwatch._core.arguments import check_positive
from stepwatch._core.display import format_bytes
from stepwatch._torch.autograd import without_autocast
from stepwatch.measuring.memory import free_memory
from stepwatch.techniques.calling import LossFunction
from stepwatch.techniques.per_example import clipping
from stepwatch.techniques.per_example.arguments import Tensors, make_job
from stepwatch.techniques.per_example.factors import Factors, build
from stepwatch.techniques.per_example.job import Job
from stepwatch.techniques.per_example.methods import CHUNK_BYTES, Chunks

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
    """Return the gradient of each example's loss, as one backward pass per example would.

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
    _check_free_memory(job)
    chunks = Chunks(job, method, chunk_size)
    gradients: dict[str, Tensor] = {}
    done = 0
    for count, uses in chunks:
        for name, parameter in job.parameters.items():
            own_uses = uses.pop(name, [])
            with without_autocast():
                piece = build(own_uses) if own_uses else parameter.new_zeros(())
            is_fresh_tensor = Factors in map(type, own_uses)
            if count == job.size and is_fresh_tensor:
                gradients[name] = piece.to(parameter.dtype).contiguous()
                continue
            if name not in gradients:
                gradients[name] = parameter.new_empty(job.size, *parameter.shape)
            gradients[name][done : done + count] = piece
        done += count
    means = [each.reshape(job.size, -1).mean(1).to(job.device) for each in gradients.values()]
    _warn_if_not_finite(torch.stack(means).mean(0))
    return Gradients(gradients, chunks.method, chunks.skipped)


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
    chunks = Chunks(job, method, chunk_size)
    totals: dict[str, Tensor] = {}
    chunk_norms = []
    for count, uses in chunks:  # Each chunk is recorded by a forward and a backward pass.
        if not uses:  # No parameter had any part in these examples' losses.
            chunk_norms.append(torch.zeros(count, device=job.device))
            continue
        with without_autocast():
            gradients = clipping.PackedGradients(uses)
            norms = gradients.norms()
            scales = clipping.scales_for(norms, float(max_norm))
            for name, total in gradients.weighted_sums(scales).items():
                totals[name] = totals[name].add_(total) if name in totals else total
        chunk_norms.append(norms.to(job.device))

    norms = chunk_norms[0] if len(chunk_norms) == 1 else torch.cat(chunk_norms)
    if _warn_if_not_finite(norms):  # An infinite norm's scale of zero would hide its example.
        totals = {name: total.fill_(torch.nan) for name, total in totals.items()}
    result = Gradients((), chunks.method, chunks.skipped)
    for name, parameter in job.parameters.items():
        total = totals[name] if name in totals else torch.zeros_like(parameter)
        result[name] = total if total.dtype == parameter.dtype else total.to(parameter.dtype)
    return result, norms


def _check_free_memory(job: Job) -> None:
    needed = job.size * job.bytes_per_example
    if needed > CHUNK_BYTES["cpu"] and needed > (free := free_memory(job.device)):
        raise MemoryError(
            f"The gradients of {job.size:,} examples take {format_bytes(needed)}, and "
            f"{format_bytes(free)} is free on {job.device}. Pass fewer examples at a time, freeze "
            "some parameters, or use clipped_grad_sum, which does not keep them."
        )


def _warn_if_not_finite(summaries: Tensor) -> bool:
    """Name each example whose gradient's norm or mean is not finite. Return whether any is."""
    if math.isfinite(abs(summaries.sum().item())):  # A mean may be complex.
        return False
    rows = (~summaries.isfinite()).nonzero().flatten().tolist()
    listed = ", ".join(map(str, rows if len(rows) <= 10 else [*rows[:10], "..."]))
    warnings.warn(
        f"The gradient or its norm is not finite for {len(rows)} of {len(summaries)} examples "
        f"(index {listed}). Look at their inputs and losses, and skip this step.",
        RuntimeWarning,
        stacklevel=3,
    )
    return True
