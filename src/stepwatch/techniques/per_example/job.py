"""A model with its loss function and a batch, and the safe way to run them."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from stepwatch._torch.modules import borrowed_modules, eagerly
from stepwatch.techniques.calling import LossFunction, MeansByExample, outputs_of, own_loss

#: Puts a list of tensors back into the form that the user passed: a tensor, a tuple or a dict.
Rebuild = Callable[[Sequence[Tensor]], Any]
NO_MODE = contextlib.nullcontext()


class NotCovered(Exception):
    """A method cannot show that it is right. `lasting` is false if only this batch is at fault."""

    def __init__(self, reason: str, lasting: bool = True) -> None:
        super().__init__(reason)
        self.lasting = lasting


class NoAnswer(ValueError):
    """No method could give per-example gradients for this request."""


@dataclass
class Job:
    """A checked request. Each tensor in `inputs` and `targets` has a row for each example."""

    model: nn.Module
    loss_fn: LossFunction | None
    inputs: list[Tensor]
    targets: list[Tensor]
    rebuild_inputs: Rebuild
    rebuild_targets: Rebuild
    modules: dict[str, nn.Module]
    parameters: dict[str, Tensor]  #: Only the trainable ones.
    narrowest_bytes: int = 8  #: Of any number in the forward pass, once a probe has found out.

    def __post_init__(self) -> None:
        parameters = self.parameters.values()
        self.size = self.inputs[0].shape[0]
        first = next(iter(parameters))
        self.device, self.on_cpu = first.device, first.is_cpu
        self.in_autocast = torch.is_autocast_enabled("cpu" if self.on_cpu else self.device.type)
        self.names_by_id = dict(zip(map(id, parameters), self.parameters, strict=True))
        self.shapes = tuple(map(attrgetter("shape"), self.inputs + self.targets))

    @property
    def bytes_per_example(self) -> int:
        return sum(parameter.nbytes for parameter in self.parameters.values())

    def map(self, change: Callable[[Tensor], Tensor]) -> "Job":
        """Return the same job, with `change` applied to each tensor of the batch."""
        inputs, targets = [*map(change, self.inputs)], [*map(change, self.targets)]
        return replace(self, inputs=inputs, targets=targets)

    def rows(self, which: slice | list[int]) -> "Job":
        return self.map(lambda tensor: tensor[which])

    def outputs(self, inputs: list[Tensor]) -> Any:
        return outputs_of(self.model, self.rebuild_inputs(inputs))

    def losses(self, mode: Any = NO_MODE, batch: list[Tensor] | None = None) -> Tensor:
        """Return one loss for each example, from a forward pass that runs inside `mode`.

        The model may write to its inputs and targets, so it gets `batch` or copies in their place.
        """
        batch = batch or [*map(Tensor.clone, self.inputs + self.targets)]
        inputs, targets = batch[: len(self.inputs)], batch[len(self.inputs) :]
        if self.loss_fn is not None:
            with mode:
                losses = self.loss_fn(self.outputs(inputs), self.rebuild_targets(targets))
            return _checked_losses(losses, self.size)
        with mode, MeansByExample(self.size):
            losses = own_loss(self.outputs(inputs))
        if losses.ndim == 0:
            raise NotCovered("the model's own loss cannot be split by example")
        if not len(losses) == losses.numel() == self.size:
            raise NoAnswer(
                f"The model's own loss has shape {tuple(losses.shape)} for a batch of {self.size}. "
                "Make the model return one loss for each example, or pass a loss_fn that does."
            )
        return _checked_losses(losses, self.size)

    def loss_alone(self, copies: int) -> Tensor:
        """Return the loss of this job's only example, run as a batch of `copies` of itself."""
        batch = self.map(lambda tensor: torch.cat([tensor] * copies))
        if self.loss_fn is not None:
            return batch.losses()[0]
        return _checked_losses(own_loss(self.outputs(batch.inputs)).reshape(-1)[:1], 1)[0]

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """Run the model eagerly and with gradients, and then leave it as it was."""
        # Leaving inference mode turns gradients on, as it does from no_grad.
        grad_mode = NO_MODE if torch.is_grad_enabled() else torch.inference_mode(False)
        was_caching = torch.is_autocast_cache_enabled()
        try:
            # A cached cast of a weight would outlive the call, and keep its graph alive.
            torch.set_autocast_cache_enabled(was_caching and not self.in_autocast)
            with grad_mode, borrowed_modules(self.modules.values()), eagerly():
                yield
        finally:
            torch.set_autocast_cache_enabled(was_caching)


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
