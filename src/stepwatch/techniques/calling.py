"""Calling the user's model and loss function, by the same rules in every helper."""

import inspect
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from stepwatch._torch.modules import named_layers, trainable_in, uncompiled

LossFunction = Callable[[Any, Any], Tensor]
MEANS = {F.cross_entropy, F.nll_loss, F.mse_loss, F.l1_loss, F.binary_cross_entropy_with_logits}


def checked_model(model: object, loss_fn: object) -> tuple[dict[str, nn.Module], dict[str, Tensor]]:
    """Check both arguments, and return the model's layers and trainable parameters by name."""
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model must be an nn.Module, not a {type(model).__name__}. "
            "Wrap a function in a Module that holds its parameters."
        )
    if loss_fn is not None and not callable(loss_fn):
        raise TypeError(
            f"loss_fn must be a function of (outputs, targets), not a {type(loss_fn).__name__}. "
            'For example: nn.CrossEntropyLoss(reduction="none"), or None for the model\'s own loss.'
        )
    layers = named_layers(model)
    parameters = trainable_in(layers)
    if not parameters:
        raise ValueError(
            "The model has no trainable parameter, so there is no gradient. "
            "Call requires_grad_(True) on the ones that you want to train."
        )
    if nn.UninitializedParameter in map(type, parameters.values()):
        raise ValueError(
            "The model has a lazy layer with no weights yet. Call the model once first."
        )
    return layers, parameters


def label(name: str, layer: nn.Module) -> str:
    kind = type(layer).__name__
    return f"Layer {name!r} ({kind})" if name else f"The model ({kind})"


def outputs_of(model: nn.Module, inputs: Any) -> Any:
    """Call the model with a tuple as its arguments, or a dict as its keywords if they fit."""
    if isinstance(inputs, tuple):
        return model(*inputs)
    if not isinstance(inputs, Mapping):
        return model(inputs)
    if _takes_keywords(type(uncompiled(model)).forward, (*inputs,)):
        return model(**inputs)
    try:
        return model(inputs)
    except (TypeError, AttributeError) as error:
        raise TypeError(
            f"The keys of inputs, {list(inputs)}, are not the names of forward's arguments, so the "
            f"model was given the dict itself, and failed: {error}. Rename them, or pass a tuple."
        ) from error


@lru_cache(64)
def _takes_keywords(forward: Callable[..., Any], keys: tuple[str, ...]) -> bool:
    _, *parameters = inspect.signature(forward).parameters.values()
    if not parameters or parameters[0].kind is not inspect.Parameter.POSITIONAL_OR_KEYWORD:
        return True
    first = parameters[0]
    if len(parameters) == 1:
        return keys == (first.name,)
    return first.name in keys or first.default is not first.empty


def own_loss(outputs: Any, targets: object = None) -> Tensor:
    """Return the loss that the model computed itself, in place of a `loss_fn` of None."""
    if isinstance(outputs, Tensor):
        return outputs
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else getattr(outputs, "loss", None)
    if not isinstance(loss, Tensor):
        raise ValueError(
            f"loss_fn is None, and the model's {type(outputs).__name__} holds no loss. "
            "Put the labels among the inputs, or pass a loss_fn."
        )
    return loss


class MeansByExample(TorchFunctionMode):
    """Splits a model's own mean loss by example, taking its rows to be in the examples' order."""

    def __init__(self, size: int) -> None:
        self._size = size

    def __torch_function__(
        self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        is_mean = func in MEANS and kwargs["reduction"] == "mean" and kwargs.get("weight") is None
        if not is_mean or not args[1].ndim or len(args[1]) % self._size:
            return func(*args, **kwargs)
        targets = args[1]
        losses = func(*args, **kwargs | {"reduction": "none"}).reshape(self._size, -1)
        if "ignore_index" not in kwargs or targets.is_floating_point():
            return losses.mean(1)
        return losses.sum(1) / (targets != kwargs["ignore_index"]).reshape(self._size, -1).sum(1)
