"""Checks the arguments of the per-example helpers, and turns them into a `Job`."""

from collections.abc import Mapping, Sequence
from operator import itemgetter
from statistics import mode
from typing import Any

import numpy as np
from torch import Tensor, nn

from stepwatch._torch.modules import BatchNorm
from stepwatch._torch.trees import tensors_in
from stepwatch.techniques.calling import LossFunction, checked_model, label
from stepwatch.techniques.per_example.job import Job, NoAnswer, Rebuild

Tensors = Tensor | Sequence[Tensor] | Mapping[str, Any]
COUPLING_MODULES = {BatchNorm, nn.parallel.DistributedDataParallel}
BATCH_COUNT = "num_items_in_batch"  # Hugging Face's Trainer adds this key to each batch.


def make_job(
    model: nn.Module, loss_fn: LossFunction | None, inputs: Tensors, targets: Tensors | None
) -> Job:
    """Raise for a request that has no answer, with the way out. This runs at every call."""
    modules, parameters = checked_model(model, loss_fn)
    for name, module in modules.items():
        if not COUPLING_MODULES.isdisjoint(type(module).__mro__):  # quicker than isinstance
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
    named_inputs, rebuild_inputs = _unpack("inputs", inputs)
    named_targets, rebuild_targets = _unpack("targets", targets)
    tensors, sizes = named_inputs | named_targets, set()
    for tensor in tensors.values():
        sizes.add(tensor.shape[0])
    if len(sizes) > 1:
        listed = ", ".join(f"{key} has {len(tensor)}" for key, tensor in tensors.items())
        raise NoAnswer(
            f"The batch sizes differ: {listed}. Put the examples along the first dimension of each."
        )
    if 0 in sizes:
        raise NoAnswer(
            "The batch is empty. If your sampler can draw no examples, use zeros as that step's "
            "gradient; private training must still add its noise."
        )
    batch = [*named_inputs.values()], [*named_targets.values()]
    return Job(model, loss_fn, *batch, rebuild_inputs, rebuild_targets, modules, parameters)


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


def _unpack(name: str, given: Any) -> tuple[dict[str, Tensor], Rebuild]:
    """Return the tensors with a row for each example, and the way to put others in their place."""
    rebuild: Rebuild
    if given is None and name == "targets":
        return {}, lambda _: None
    if isinstance(given, (tuple, list)) and given:
        named, rebuild = {}, tuple
        for index, each in enumerate(given):
            named[f"{name}[{index}]"] = each
    elif isinstance(given, Tensor) or not isinstance(given, Mapping):
        named, rebuild = {name: given}, itemgetter(0)
    else:
        keys = _batched_keys(name, given)
        named = {f"{name}[{key!r}]": given[key] for key in keys}

        def rebuild(tensors: Sequence[Tensor]) -> Any:
            return {**given, **dict(zip(keys, tensors, strict=True))}

    for key, tensor in named.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"{key} is a {type(tensor).__name__}, and {name} must be a tensor, a tuple of "
                "tensors or a dict. Convert it, or if all the examples share it, pass it in a dict."
            )
        if tensor.ndim == 0:
            raise NoAnswer(f"{key} has no batch dimension. Give it one row for each example.")
        named[key] = tensor.detach().requires_grad_() if tensor.requires_grad else tensor
    return named, rebuild


def _batched_keys(name: str, given: Mapping[str, Any]) -> list[str]:
    """Return the keys of the tensors whose first dimension is the batch."""
    tensors = {key: value for key, value in given.items() if isinstance(value, Tensor)}
    sizes = {key: tensor.shape[0] for key, tensor in tensors.items() if tensor.ndim}
    if not sizes:
        raise TypeError(
            f"{name} holds no tensor with a row for each example. If it is from a tokenizer, "
            'pass that return_tensors="pt".'
        )
    # A first dimension of 1 is shared by the examples, unless there is no other.
    size = mode([each for each in sizes.values() if each != 1] or [1])
    for key in given.keys() - sizes.keys():
        listed = isinstance(given[key], list | tuple | np.ndarray) and len(given[key]) == size
        nested = any(tensor.shape[:1] == (size,) for tensor in tensors_in(given[key]))
        if size > 1 and (listed or nested):
            raise NoAnswer(
                f"{name}[{key!r}] seems to have an entry for each example, and only a tensor can "
                "be split with the batch. Make it one, or leave it out. If all the examples share "
                "it, keep it in the model."
            )
    return [key for key in sizes if sizes[key] == size]
