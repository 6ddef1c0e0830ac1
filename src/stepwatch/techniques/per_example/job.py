"""A checked request for per-example gradients, and a safe way to run its model."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from statistics import mode
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stepwatch._torch.modules import BatchNorm, borrowed_modules, eagerly
from stepwatch._torch.trees import tensors_in
from stepwatch.techniques.calling import (
    LossFunction,
    MeansByExample,
    checked_model,
    label,
    outputs_of,
    own_loss,
)

Tensors = Tensor | Sequence[Tensor] | Mapping[str, Any]
Arrange = Callable[[Sequence[Tensor]], Any]
WORTH_A_LOOK = {BatchNorm, nn.parallel.DistributedDataParallel}
NOTHING = contextlib.nullcontext()
BATCH_COUNT = "num_items_in_batch"  # Hugging Face's Trainer adds it to each batch.


class NotCovered(Exception):
    """A method cannot show that it is right. `lasting` is false if only this batch is at fault."""

    def __init__(self, reason: str, lasting: bool = True) -> None:
        super().__init__(reason)
        self.lasting = lasting


class NoAnswer(ValueError):
    """No method could give per-example gradients for this request."""


@dataclass
class Job:
    """`arrange` turns `inputs` and `targets` back into what the user passed."""

    model: nn.Module
    loss_fn: LossFunction | None
    inputs: tuple[Tensor, ...]
    targets: tuple[Tensor, ...]
    arrange: tuple[Arrange, Arrange]
    modules: dict[str, nn.Module]
    parameters: dict[str, Tensor]
    # The bytes of the narrowest number in the forward pass, once a probe has found that out.
    narrowest: int = 8

    def __post_init__(self) -> None:
        self.size = self.inputs[0].shape[0]
        self.device = next(iter(self.parameters.values())).device
        self.in_autocast = torch.is_autocast_enabled(self.device.type)
        self.names_by_id = dict(
            zip(map(id, self.parameters.values()), self.parameters, strict=True)
        )
        self.example_shapes = tuple([tensor.shape[1:] for tensor in (*self.inputs, *self.targets)])

    @property
    def numbers_in(self) -> int:
        return max(1, sum(map(Tensor.numel, self.inputs)))

    @property
    def bytes_per_example(self) -> int:
        return sum(parameter.nbytes for parameter in self.parameters.values())

    def changed(self, change: Callable[[Tensor], Tensor]) -> "Job":
        """The same job, with `change` applied to each tensor of the batch."""
        inputs, targets = tuple(map(change, self.inputs)), tuple(map(change, self.targets))
        rest = self.arrange, self.modules, self.parameters, self.narrowest
        return Job(self.model, self.loss_fn, inputs, targets, *rest)

    def rows(self, which: slice | list[int]) -> "Job":
        return self.changed(lambda tensor: tensor[which])

    def chunks(self, size: int) -> list["Job"]:
        if size >= self.size:
            return [self]
        return [self.rows(slice(at, at + size)) for at in range(0, self.size, size)]

    def copy(self) -> "Job":
        """A model may write to its inputs, and some batches are run more than once."""
        return self.changed(Tensor.clone)

    def outputs(self) -> Any:
        return outputs_of(self.model, self.arrange[0](self.inputs))

    def losses(self, watcher: contextlib.AbstractContextManager[Any] = NOTHING) -> Tensor:
        with watcher:
            if self.loss_fn is not None:
                losses = self.loss_fn(self.outputs(), self.arrange[1](self.targets))
            else:
                with MeansByExample(self.size):
                    losses = own_loss(self.outputs())
        if self.loss_fn is None and losses.ndim == 0:
            raise NotCovered("the model's own loss cannot be split by example")
        if self.loss_fn is None and not len(losses) == losses.numel() == self.size:
            raise NoAnswer(
                f"The model's own loss has shape {tuple(losses.shape)} for a batch of {self.size}. "
                "Make the model return one loss for each example, or pass a loss_fn that does."
            )
        return _checked_losses(losses, self.size)

    def loss_alone(self, copies: int) -> Tensor:
        """Of one example. A model that squeezes its output needs it twice to make a batch."""
        batch = self.changed(lambda tensor: torch.cat([tensor] * copies))
        if self.loss_fn is not None:
            return batch.losses()[0]
        return _checked_losses(own_loss(batch.outputs()).reshape(-1)[:1], 1)[0]

    def without_autocast(self) -> contextlib.AbstractContextManager[Any]:
        return torch.autocast(self.device.type, enabled=False) if self.in_autocast else NOTHING

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """Run the model eagerly and with gradients, and leave it as it was."""
        cached = torch.is_autocast_cache_enabled()
        # Leaving inference mode turns gradients on, as it does from no_grad.
        with_gradients = NOTHING if torch.is_grad_enabled() else torch.inference_mode(False)
        try:
            # A cached cast of a weight would outlive the call, and keep its graph alive.
            torch.set_autocast_cache_enabled(cached and not self.in_autocast)
            with with_gradients, borrowed_modules(self.modules.values()), eagerly():
                yield
        finally:
            torch.set_autocast_cache_enabled(cached)


def make_job(
    model: nn.Module, loss_fn: LossFunction | None, inputs: Tensors, targets: Tensors | None
) -> Job:
    modules, parameters = checked_model(model, loss_fn)
    for name, module in modules.items():
        if not WORTH_A_LOOK.isdisjoint(type(module).__mro__):  # quicker than isinstance
            _check_module(name, module)
    if loss_fn is None and targets is not None:
        raise NoAnswer(
            "With a loss_fn of None, nothing would use the targets. Put them among the inputs, "
            'under the name that the model gives them, such as "labels".'
        )
    if loss_fn is None and isinstance(inputs, Mapping) and inputs.get(BATCH_COUNT) is not None:
        raise NoAnswer(
            f"inputs[{BATCH_COUNT!r}] asks the model to divide its loss by a count over the whole "
            "batch, so each example's loss would depend on the others. Leave that key out, and "
            "each example gets the mean over its own labels. Or pass a loss_fn that gives one loss "
            "for each example."
        )
    batch, arrange_inputs = _opened("inputs", inputs)
    labels, arrange_targets = _opened("targets", targets)
    _check_sizes(batch | labels)
    if isinstance(inputs, Tensor):
        arrange_inputs = tuple
    arrange = arrange_inputs, arrange_targets
    return Job(
        model, loss_fn, (*batch.values(),), (*labels.values(),), arrange, modules, parameters
    )


def _check_module(name: str, module: nn.Module) -> None:
    name = label(name, module)
    if isinstance(module, nn.parallel.DistributedDataParallel):
        raise NoAnswer(
            f"{name} is a DistributedDataParallel wrapper, which averages gradients across ranks. "
            "Pass its .module, and all-reduce the result yourself."
        )
    if module.training or module.running_mean is None:
        how = "without running statistics" if module.running_mean is None else "in training mode"
        raise NoAnswer(
            f"{name} is a BatchNorm layer {how}, so its examples have no separate gradients. "
            "Use GroupNorm, or keep running statistics and call model.eval()."
        )


def _opened(name: str, given: Any) -> tuple[dict[str, Tensor], Arrange]:
    """The tensors that have a row for each example, and the way to put others in their places."""
    arrange: Arrange
    if given is None and name == "targets":
        return {}, lambda _: None
    if isinstance(given, Mapping):
        keys = _batched_keys(name, given)
        named = {f"{name}[{key!r}]": given[key] for key in keys}

        def arrange(tensors: Sequence[Tensor]) -> Any:
            return {**given, **dict(zip(keys, tensors, strict=True))}

    elif isinstance(given, tuple | list) and given:
        named, arrange = {f"{name}[{at}]": each for at, each in enumerate(given)}, tuple
    else:
        named, arrange = {name: given}, itemgetter(0)
    for key, tensor in named.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"{key} is a {type(tensor).__name__}, and {name} must be a tensor, a tuple of "
                "tensors or a dict. Convert it, or if all the examples share it, pass it in a dict."
            )
        if tensor.ndim == 0:
            raise NoAnswer(f"{key} has no batch dimension. Give it one row for each example.")
        named[key] = tensor.detach().requires_grad_() if tensor.requires_grad else tensor
    return named, arrange


def _batched_keys(name: str, given: Mapping[str, Any]) -> list[str]:
    sizes = {key: it.shape[0] for key, it in given.items() if isinstance(it, Tensor) and it.ndim}
    if not sizes:
        raise TypeError(
            f"{name} holds no tensor with a row for each example. If it is from a tokenizer, "
            'pass that return_tensors="pt".'
        )
    # A first dimension of 1 is shared by the examples, unless there is no other.
    size = mode([each for each in sizes.values() if each != 1] or [1])
    for key in given.keys() - sizes.keys():
        listed = isinstance(given[key], list | tuple | np.ndarray) and len(given[key]) == size
        if size > 1 and (listed or (size,) in [it.shape[:1] for it in tensors_in(given[key])]):
            raise NoAnswer(
                f"{name}[{key!r}] seems to have an entry for each example, and only a tensor can "
                "be split with the batch. Make it one, or leave it out. If all the examples share "
                "it, keep it in the model."
            )
    return [key for key in sizes if sizes[key] == size]


def _check_sizes(tensors: dict[str, Tensor]) -> None:
    sizes = {key: tensor.shape[0] for key, tensor in tensors.items()}
    if len(set(sizes.values())) > 1:
        listed = ", ".join(f"{key} has {size}" for key, size in sizes.items())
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
            'Return one loss per example, for instance with reduction="none". To give each example '
            "the model's own loss, pass loss_fn=None."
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
