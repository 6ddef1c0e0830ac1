"""A checked request for per-example gradients, and a safe way to run its model."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from stepwatch.measuring.arguments import check_model_and_loss
from stepwatch.measuring.state import borrowed_modules, eagerly

Tensors = Tensor | Sequence[Tensor]
LossFunction = Callable[[Any, Any], Tensor]
NOTHING = contextlib.nullcontext()
WORTH_A_LOOK: Any = (
    nn.modules.lazy.LazyModuleMixin,
    nn.parallel.DistributedDataParallel,
    nn.modules.batchnorm._BatchNorm,
)


class NotCovered(Exception):
    """A method cannot show that it is right. `lasting` is false if only this batch is at fault."""

    def __init__(self, reason: str, lasting: bool = True) -> None:
        super().__init__(reason)
        self.lasting = lasting


class NoAnswer(ValueError):
    """No method could give per-example gradients for this request."""


@dataclass
class Job:
    model: nn.Module
    loss_fn: LossFunction
    inputs: tuple[Tensor, ...]
    targets: tuple[Tensor, ...]
    single_target: bool
    modules: dict[str, nn.Module]
    parameters: dict[str, Tensor]
    # The bytes of the narrowest number in the forward pass, once a probe has found that out.
    narrowest: int = 8

    def __post_init__(self) -> None:
        self.size = self.inputs[0].shape[0]
        self.device = next(iter(self.parameters.values())).device
        self.in_autocast = torch.is_autocast_enabled(self.device.type)

    @property
    def numbers_in(self) -> int:
        return max(1, sum(tensor.numel() for tensor in self.inputs))

    @property
    def bytes_per_example(self) -> int:
        return sum(parameter.nbytes for parameter in self.parameters.values())

    def names_by_id(self) -> dict[int, str]:
        return {id(parameter): name for name, parameter in self.parameters.items()}

    def changed(self, change: Callable[[Tensor], Tensor]) -> "Job":
        """The same job, with `change` applied to each tensor of the batch."""
        inputs, targets = tuple(map(change, self.inputs)), tuple(map(change, self.targets))
        rest = self.single_target, self.modules, self.parameters, self.narrowest
        return Job(self.model, self.loss_fn, inputs, targets, *rest)

    def rows(self, which: slice | list[int]) -> "Job":
        return self.changed(lambda tensor: tensor[which])

    def chunks(self, size: int) -> Iterator["Job"]:
        if size >= self.size:
            yield self
        else:
            yield from (self.rows(slice(at, at + size)) for at in range(0, self.size, size))

    def copy(self) -> "Job":
        """A model may write to its inputs, and some batches are run more than once."""
        return self.changed(Tensor.clone)

    def losses(self, watcher: contextlib.AbstractContextManager[Any] | None = None) -> Tensor:
        targets = self.targets[0] if self.single_target else self.targets or None
        with watcher or NOTHING:
            losses = self.loss_fn(self.model(*self.inputs), targets)
        return _checked_losses(losses, self.size)

    def without_autocast(self) -> contextlib.AbstractContextManager[Any]:
        return torch.autocast(self.device.type, enabled=False) if self.in_autocast else NOTHING

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """Run the model eagerly and with gradients, and leave it as it was."""
        with contextlib.ExitStack() as stack:
            if not torch.is_grad_enabled():
                stack.enter_context(torch.inference_mode(False))
                stack.enter_context(torch.enable_grad())
            stack.enter_context(borrowed_modules(self.modules.values()))
            if self.in_autocast:
                # A cached cast of a weight would outlive the call, and keep its graph alive.
                earlier = torch.is_autocast_cache_enabled()
                stack.callback(torch.set_autocast_cache_enabled, earlier)
                torch.set_autocast_cache_enabled(False)
            stack.enter_context(eagerly())
            yield


def make_job(
    model: nn.Module, loss_fn: LossFunction, inputs: Tensors, targets: Tensors | None
) -> Job:
    check_model_and_loss(model, loss_fn)
    modules = dict(model.named_modules())
    for name, module in modules.items():
        if isinstance(module, WORTH_A_LOOK):
            _check_module(name, module)
    parameters: dict[str, Tensor] = {n: p for n, p in model.named_parameters() if p.requires_grad}
    if not parameters:
        raise NoAnswer(
            "The model has no trainable parameter, so there is no gradient. "
            "Call requires_grad_(True) on the ones that you want to train."
        )
    batch = _named_tensors("inputs", inputs)
    labels = {} if targets is None else _named_tensors("targets", targets)
    _check_sizes(batch | labels)
    single_target = isinstance(targets, Tensor)
    return Job(
        model, loss_fn, (*batch.values(),), (*labels.values(),), single_target, modules, parameters
    )


def described(name: str) -> str:
    return f"The module {name!r}" if name else "The model"


def _check_module(name: str, module: nn.Module) -> None:
    name = described(name)
    if isinstance(module, nn.modules.lazy.LazyModuleMixin) and module.has_uninitialized_params():
        raise NoAnswer(f"{name} is a lazy layer with no weights yet. Call the model once first.")
    if isinstance(module, nn.parallel.DistributedDataParallel):
        raise NoAnswer(
            f"{name} is a DistributedDataParallel wrapper, which averages gradients across ranks. "
            "Pass its .module, and all-reduce the result yourself."
        )
    if isinstance(module, nn.modules.batchnorm._BatchNorm):
        if module.running_mean is None:
            raise NoAnswer(
                f"{name} is a BatchNorm layer without running statistics, so it mixes the examples "
                "in eval mode too, and they have no separate gradients. Use GroupNorm."
            )
        if module.training:
            raise NoAnswer(
                f"{name} is a BatchNorm layer in training mode, so its examples have no separate "
                "gradients. Call model.eval(), or use GroupNorm."
            )


def _named_tensors(name: str, given: object) -> dict[str, Tensor]:
    several = isinstance(given, tuple | list) and len(given) > 0
    named = {f"{name}[{i}]": each for i, each in enumerate(given)} if several else {name: given}  # type: ignore[arg-type, var-annotated]
    tensors = {}
    for label, tensor in named.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"{label} is a {type(tensor).__name__}, and {name} must be a tensor or a tuple of "
                "tensors. Convert it, or wrap the model in a Module that supplies other arguments."
            )
        if tensor.ndim == 0:
            raise NoAnswer(f"{label} has no batch dimension. Give it one row for each example.")
        tensors[label] = tensor.detach().requires_grad_() if tensor.requires_grad else tensor
    return tensors


def _check_sizes(tensors: dict[str, Tensor]) -> None:
    sizes = {label: tensor.shape[0] for label, tensor in tensors.items()}
    if len(set(sizes.values())) > 1:
        listed = ", ".join(f"{label} has {size}" for label, size in sizes.items())
        raise NoAnswer(
            f"The batch sizes differ: {listed}. Put the examples along the first dimension of each."
        )
    if 0 in sizes.values():
        raise NoAnswer(
            "The batch is empty. If your sampler can draw no examples, use zeros as that step's "
            "gradient; private training must still add its noise."
        )


def _checked_losses(losses: object, size: int) -> Tensor:
    if not isinstance(losses, Tensor):
        raise NoAnswer(
            f"loss_fn returned a {type(losses).__name__}. Return a tensor of one loss per example."
        )
    if losses.ndim == 0:
        raise NoAnswer(
            "loss_fn returned one number for the whole batch, so the loss is already reduced. "
            'Return one loss per example, for instance with reduction="none".'
        )
    if losses.shape[0] != size or losses.numel() != size:
        raise NoAnswer(
            f"loss_fn returned shape {tuple(losses.shape)} for a batch of {size}, and must return "
            "one loss per example. Reduce over the other dimensions alone, as with "
            "losses.reshape(batch_size, -1).sum(1)."
        )
    if not losses.requires_grad:
        raise NoAnswer(
            "The losses do not depend on any trainable parameter. Look for detach(), argmax() or "
            "no_grad in the model and in loss_fn."
        )
    return losses if losses.ndim == 1 else losses.reshape(size)
