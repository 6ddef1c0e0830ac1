"""The user's step, run in one mode at a time on stand-ins for its weights."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from stepwatch._torch import modules, trees
from stepwatch._torch.autograd import graph_of, has_custom_function
from stepwatch._torch.generators import preserved_randomness
from stepwatch._torch.modules import borrowed_modules, eagerly
from stepwatch._torch.trees import tensors_in
from stepwatch.measuring.errors import relative_error
from stepwatch.measuring.memory import saved_for_backward
from stepwatch.measuring.ranks import RankGroup
from stepwatch.techniques.calling import LossFunction, checked_model, outputs_of, own_loss
from stepwatch.techniques.precision.support import support_of
from stepwatch.techniques.precision.switch import MODES, precision
from stepwatch.techniques.precision.table import ModeResult
from stepwatch.techniques.without_noise import WithoutNoise

# A GradScaler starts here, and halves its scale after each overflow.
FIRST_SCALE = 2.0**16


class Step:
    """The user's forward and backward pass, on stand-ins for the model's parameters."""

    def __init__(
        self, model: nn.Module, loss_fn: LossFunction | None, inputs: Any, targets: Any
    ) -> None:
        checked_model(model, loss_fn)
        for name, parameter in model.named_parameters():
            if parameter.is_floating_point() and parameter.dtype != torch.float32:
                raise ValueError(
                    f"{name} is {parameter.dtype}, and every mode keeps its weights in float32. "
                    "Pass copy.deepcopy(model).float()."
                )
        # DDP's hooks are on the real weights, and would wait in vain for the stand-ins' gradients.
        self._model = (
            model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model
        )
        self._loss_fn, self._batch = loss_fn or own_loss, (inputs, targets)
        owners = [self._model, *([loss_fn] if isinstance(loss_fn, nn.Module) else [])]
        self._modules = list(nn.ModuleList(owners).modules())
        self._weights: list[Tensor] = []
        self._mode: precision | None = None
        self._is_plain: bool | None = None
        self.device = next(model.parameters()).device

    @contextlib.contextmanager
    def borrowed(self, change: Callable[[Tensor], Tensor] = lambda each: each) -> Iterator[None]:
        def stand_in(own: Tensor) -> Tensor:
            return nn.Parameter(change(own.detach()), own.requires_grad)

        with preserved_randomness(), borrowed_modules(self._modules):
            self._weights = modules.replace(modules.slots_of(self._modules), stand_in)
            modules.replace(modules.slots_of(self._modules, "buffers"), change)
            try:
                yield
            finally:
                self._weights = []

    @contextlib.contextmanager
    def entered(self, mode: str) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            with warnings.catch_warnings(action="ignore"):  # The table says what is emulated.
                stack.enter_context(precision("default", device=self.device))
                self._mode = stack.enter_context(precision(mode, device=self.device))
            yield

    def forward(self) -> tuple[Any, Tensor]:
        assert self._mode is not None
        # A copy, since a model may write to its inputs.
        inputs, targets = trees.mapped(_copy, self._batch)
        with self._mode.autocast():
            outputs = outputs_of(self._model, inputs)
            return outputs, _checked_loss(self._loss_fn(outputs, targets))

    def backward(self, loss: Tensor, scale: float) -> None:
        for weight in self._weights:
            weight.grad = None
        if self._is_plain is None:
            self._is_plain = not has_custom_function(graph_of(loss))
        # Naming the weights spares any other leaf's .grad, but a re-entrant checkpoint forbids it.
        wanted = [each for each in self._weights if each.requires_grad] if self._is_plain else None
        with torch.autocast(self.device.type, enabled=False):
            (loss if scale == 1 else loss.float() * scale).backward(inputs=wanted)

    def run(self, scale: float) -> None:
        self.backward(self.forward()[1], scale)

    def values(self, scale: float, wide: bool = False) -> tuple[list[Tensor], list[Tensor]]:
        """The outputs and the gradients, with dropout off."""
        for module in self._modules:  # A checkpoint reruns these outside WithoutNoise.
            if isinstance(module, modules.Dropout | nn.MultiheadAttention):
                module.training = False
        with preserved_randomness(), eagerly():
            with WithoutNoise(), _InFloat64() if wide else contextlib.nullcontext():
                outputs, loss = self.forward()
            self.backward(loss, scale)
        floats = [each for each in tensors_in(outputs) if each.is_floating_point()]
        gradients = [
            each.grad.to_dense() / scale for each in self._weights if each.grad is not None
        ]
        return [each.detach() for each in floats or [loss]], gradients

    def in_float64(self) -> tuple[list[Tensor], list[Tensor]]:
        if self.device.type == "mps":
            raise ValueError("MPS has no float64 for the reference. Pass a copy on another device.")
        try:
            with self.borrowed(_doubled), self.entered("fp32"):
                outputs, gradients = self.values(1, wide=True)
        except torch.OutOfMemoryError as error:
            error.add_note("The float64 reference needs twice the memory. Pass half of the batch.")
            raise
        except RuntimeError as error:
            error.add_note(
                "This was the reference pass, in float64 and without dropout. If the model runs "
                "on its own, turn off its activation checkpointing and any custom kernels."
            )
            raise
        if not _finite(gradients):
            raise ValueError(
                "The gradients are not finite even in float64, so no mode can be judged. "
                "Look for a NaN in the batch or the weights, or use set_debug(anomaly=True)."
            )
        if not any(each.any() for each in gradients):
            raise ValueError(
                "Every gradient is zero, so no mode can be judged. "
                "Pass a batch that is not empty, and that the model still has a loss on."
            )
        return outputs, gradients

    def examine(
        self, mode: str, exact: tuple[list[Tensor], list[Tensor]], group: RankGroup
    ) -> ModeResult:
        """The mode's errors and memory. An overflow on any rank of the group counts on all."""
        result = ModeResult(support_of(mode, self.device))
        scale = FIRST_SCALE if mode == "fp16" else 1.0
        try:
            with self.borrowed(), self.entered(mode):
                saved = saved_for_backward(self.forward, ignoring=self._weights)
                while True:
                    outputs, gradients = self.values(scale)
                    outputs_overflow, gradients_overflow = group.all_max(
                        _overflowed(outputs, exact[0]), not _finite(gradients)
                    )
                    if scale == 1 or outputs_overflow or not gradients_overflow:
                        break
                    scale /= 2
        except (RuntimeError, TypeError) as error:
            if MODES[mode][1] is None:
                raise
            summary = str(error).partition("\n")[0]
            return replace(result, problem=f"{type(error).__name__}: {summary}")
        result = replace(result, activation_memory=saved, loss_scale=scale)
        if outputs_overflow or gradients_overflow:
            return replace(
                result, problem="overflow", output_error=math.inf, gradient_error=math.inf
            )
        # An output may hold infinities by design, as masked logits do.
        pairs = [
            (found, true, true.isfinite()) for found, true in zip(outputs, exact[0], strict=True)
        ]
        output_error = relative_error(
            [a[kept] for a, _, kept in pairs], [b[kept] for _, b, kept in pairs]
        )
        return replace(
            result, output_error=output_error, gradient_error=relative_error(gradients, exact[1])
        )


class _InFloat64(TorchFunctionMode):
    """Widens the tensors that the batch, the model or the loss brings in or makes."""

    def __torch_function__(
        self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = trees.mapped(_doubled, (args, kwargs or {}))
        result = func(*args, **kwargs)
        return _doubled(result) if isinstance(result, Tensor) else result


def _doubled(tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad).clone()


def _finite(tensors: Sequence[Tensor]) -> bool:
    return all(each.isfinite().all() for each in tensors)


def _overflowed(outputs: Sequence[Tensor], exact: Sequence[Tensor]) -> bool:
    return any((b.isfinite() & ~a.isfinite()).any() for a, b in zip(outputs, exact, strict=True))


def _checked_loss(loss: object) -> Tensor:
    if not isinstance(loss, Tensor) or not loss.requires_grad:
        raise ValueError(
            "loss_fn must return a tensor that depends on the model's trainable parameters. "
            "Look for item(), detach() or no_grad."
        )
    return loss.mean() if loss.ndim else loss
