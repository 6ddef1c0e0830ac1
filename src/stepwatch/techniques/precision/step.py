"""The user's step, run in one mode at a time on stand-ins for its weights."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from stepwatch._torch import modules, trees
from stepwatch._torch.autograd import graph_of, has_custom_function
from stepwatch._torch.generators import preserved_randomness
from stepwatch._torch.modules import borrowed_modules, eagerly
from stepwatch._torch.trees import tensors_in
from stepwatch.techniques.calling import LossFunction, checked_model, outputs_of, own_loss
from stepwatch.techniques.precision.switch import precision
from stepwatch.techniques.without_noise import WithoutNoise


class Values(NamedTuple):
    """What one forward and backward pass computed."""

    outputs: list[Tensor]
    gradients: list[Tensor]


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
        self.device = next(model.parameters()).device
        self.weights: list[Tensor] = []  # the stand-ins, while they are in place
        # DDP's hooks are on the real weights, and would wait in vain for the stand-ins' gradients.
        if isinstance(model, nn.parallel.DistributedDataParallel):
            model = model.module
        self._model, self._loss_fn, self._batch = model, loss_fn or own_loss, (inputs, targets)
        roots = [model, loss_fn] if isinstance(loss_fn, nn.Module) else [model]
        self._modules = list(nn.ModuleList(roots).modules())
        self._mode: precision | None = None
        self._has_custom_function: bool | None = None

    @contextlib.contextmanager
    def stand_in_weights(
        self, convert: Callable[[Tensor], Tensor] = lambda tensor: tensor
    ) -> Iterator[None]:
        """Swap in converted parameters and buffers, so that the user's keep their .grad."""

        def stand_in(parameter: Tensor) -> Tensor:
            return nn.Parameter(convert(parameter.detach()), parameter.requires_grad)

        with preserved_randomness(), borrowed_modules(self._modules):
            self.weights = modules.replace(modules.slots_of(self._modules), stand_in)
            modules.replace(modules.slots_of(self._modules, "buffers"), convert)
            try:
                yield
            finally:
                self.weights = []

    @contextlib.contextmanager
    def in_mode(self, mode: str) -> Iterator[None]:
        """Enter a mode from PyTorch's default flags, whatever flags the caller has set."""
        with contextlib.ExitStack() as stack:
            with warnings.catch_warnings(action="ignore"):  # The table says what is emulated.
                stack.enter_context(precision("default", device=self.device))
                self._mode = stack.enter_context(precision(mode, device=self.device))
            yield

    def forward(self) -> tuple[Any, Tensor]:
        """Return the model's outputs and the loss."""
        assert self._mode is not None
        # A copy, since a model may write to its inputs.
        inputs, targets = trees.mapped(_copy, self._batch)
        with self._mode.autocast():
            outputs = outputs_of(self._model, inputs)
            return outputs, _checked_loss(self._loss_fn(outputs, targets))

    def backward(self, loss: Tensor, loss_scale: float) -> None:
        for weight in self.weights:
            weight.grad = None
        if self._has_custom_function is None:
            self._has_custom_function = has_custom_function(graph_of(loss))
        # Naming the weights spares any other leaf's .grad. A re-entrant checkpoint, which is a
        # custom function, forbids that.
        inputs = None
        if not self._has_custom_function:
            inputs = [weight for weight in self.weights if weight.requires_grad]
        with torch.autocast(self.device.type, enabled=False):
            scaled_loss = loss if loss_scale == 1 else loss.float() * loss_scale
            scaled_loss.backward(inputs=inputs)

    def run(self, loss_scale: float) -> None:
        _, loss = self.forward()
        self.backward(loss, loss_scale)

    def values_without_noise(self, loss_scale: float, in_float64: bool = False) -> Values:
        """Run the step with dropout off, and return its outputs and its unscaled gradients."""
        for module in self._modules:  # A checkpoint reruns these outside WithoutNoise.
            if isinstance(module, modules.Dropout | nn.MultiheadAttention):
                module.training = False
        with preserved_randomness(), eagerly():
            with WithoutNoise(), _InFloat64() if in_float64 else contextlib.nullcontext():
                outputs, loss = self.forward()
            self.backward(loss, loss_scale)
        floats = [output.detach() for output in tensors_in(outputs) if output.is_floating_point()]
        gradients = [weight.grad for weight in self.weights if weight.grad is not None]
        unscaled = [gradient.to_dense() / loss_scale for gradient in gradients]
        return Values(floats or [loss.detach()], unscaled)


class _InFloat64(TorchFunctionMode):
    """Widens the tensors that the batch, the model or the loss brings in or makes."""

    def __torch_function__(
        self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = trees.mapped(to_float64, (args, kwargs or {}))
        result = func(*args, **kwargs)
        return to_float64(result) if isinstance(result, Tensor) else result


def to_float64(tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad).clone()


def _checked_loss(loss: object) -> Tensor:
    if not isinstance(loss, Tensor) or not loss.requires_grad:
        raise ValueError(
            "loss_fn must return a tensor that depends on the model's trainable parameters. "
            "Look for item(), detach() or no_grad."
        )
    return loss.mean() if loss.ndim else loss
