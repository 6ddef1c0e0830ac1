"""How far each mode's outputs and gradients are from those of a reference pass in float64."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from stepwatch.measuring.errors import relative_error
from stepwatch.measuring.memory import saved_for_backward
from stepwatch.measuring.ranks import RankGroup
from stepwatch.techniques.precision.step import Step, Values, to_float64
from stepwatch.techniques.precision.support import support_of
from stepwatch.techniques.precision.switch import MODES
from stepwatch.techniques.precision.table import ModeResult

# A GradScaler starts here, and halves its scale after each overflow.
FIRST_LOSS_SCALE = 2.0**16


def float64_reference(step: Step) -> Values:
    """Run the step in float64, and raise if its gradients could not tell the modes apart."""
    if step.device.type == "mps":
        raise ValueError("MPS has no float64 for the reference. Pass a copy on another device.")
    try:
        with step.stand_in_weights(to_float64), step.in_mode("fp32"):
            reference = step.values_without_noise(loss_scale=1, in_float64=True)
    except torch.OutOfMemoryError as error:
        error.add_note("The float64 reference needs twice the memory. Pass half of the batch.")
        raise
    except RuntimeError as error:
        error.add_note(
            "This was the reference pass, in float64 and without dropout. If the model runs "
            "on its own, turn off its activation checkpointing and any custom kernels."
        )
        raise
    if not _all_finite(reference.gradients):
        raise ValueError(
            "The gradients are not finite even in float64, so no mode can be judged. "
            "Look for a NaN in the batch or the weights, or use set_debug(anomaly=True)."
        )
    if not any(gradient.any() for gradient in reference.gradients):
        raise ValueError(
            "Every gradient is zero, so no mode can be judged. "
            "Pass a batch that is not empty, and that the model still has a loss on."
        )
    return reference


def examine_mode(step: Step, mode: str, reference: Values, group: RankGroup) -> ModeResult:
    """Return a mode's errors and memory. An overflow on any rank of the group counts on all."""
    support = support_of(mode, step.device)
    loss_scale = FIRST_LOSS_SCALE if mode == "fp16" else 1.0
    try:
        with step.stand_in_weights(), step.in_mode(mode):
            memory = saved_for_backward(step.forward, ignoring=step.weights)
            while True:
                found = step.values_without_noise(loss_scale)
                outputs_overflow, gradients_overflow = group.all_max(
                    _outputs_overflow(found, reference), not _all_finite(found.gradients)
                )
                # A lower scale can rescue the gradients, but does nothing for the forward pass.
                if loss_scale == 1 or outputs_overflow or not gradients_overflow:
                    break
                loss_scale /= 2
    except (RuntimeError, TypeError) as error:
        if MODES[mode].dtype == torch.float32:
            raise  # No autocast was involved, so the fault is the model's own.
        summary = str(error).partition("\n")[0]
        return ModeResult(support, problem=f"{type(error).__name__}: {summary}")
    result = partial(ModeResult, support, activation_memory=memory, loss_scale=loss_scale)
    if outputs_overflow or gradients_overflow:
        return result(problem="overflow", output_error=math.inf, gradient_error=math.inf)
    gradient_error = relative_error(found.gradients, reference.gradients)
    return result(output_error=_output_error(found, reference), gradient_error=gradient_error)


def _all_finite(tensors: Sequence[Tensor]) -> bool:
    return all(tensor.isfinite().all() for tensor in tensors)


def _outputs_overflow(found: Values, reference: Values) -> bool:
    pairs = zip(found.outputs, reference.outputs, strict=True)
    return any((expected.isfinite() & ~output.isfinite()).any() for output, expected in pairs)


def _output_error(found: Values, reference: Values) -> float:
    # An output may hold infinities by design, as masked logits do.
    masks = [expected.isfinite() for expected in reference.outputs]
    return relative_error(
        [output[mask] for output, mask in zip(found.outputs, masks, strict=True)],
        [output[mask] for output, mask in zip(reference.outputs, masks, strict=True)],
    )
