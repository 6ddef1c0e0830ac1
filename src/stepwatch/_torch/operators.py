"""Watching each operator, and telling what it writes and whether it is random."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from stepwatch._torch.trees import tensors_in

# These update their running statistics, although their schemas do not say so.
UNDECLARED_WRITERS = {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"}


class OperatorWatcher(TorchDispatchMode):
    """Inside its `with` block, every operator goes through `call`, which has to run it."""

    def __torch_dispatch__(
        self, operator: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return self.call(operator, args, kwargs or {})

    def call(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


def is_watched() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """Hide the operators inside from every dispatch mode and function mode."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def name_of(operator: Any) -> str:
    return str(operator.overloadpacket.__name__)


def memory_of(tensor: Tensor) -> int:
    """A number that a tensor shares with its views, and with no other tensor that is alive."""
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


def named_arguments(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    declared = operator._schema.arguments
    defaults = {each.name: each.default_value for each in declared}
    return defaults | {each.name: arg for each, arg in zip(declared, args, strict=False)} | kwargs


def written_by(operator: Any, arguments: dict[str, Any]) -> list[Tensor]:
    """The arguments whose values the operator changes."""
    if torch.Tag.inplace_view in operator.tags or name_of(operator) == "record_stream":
        return []
    names = [
        each.name
        for each in operator._schema.arguments
        if each.alias_info is not None and each.alias_info.is_write
    ]
    if name_of(operator) in UNDECLARED_WRITERS and arguments["training"]:
        names += ["running_mean", "running_var"]
    return tensors_in([arguments[name] for name in names])


def is_random(operator: Any, arguments: dict[str, Any]) -> bool:
    """Whether this call draws random numbers. Some have the tag even with their dropout off."""
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return False
    switches = ("dropout_p", "dropout", "train", "training")
    return all(arguments[name] not in (0, False) for name in switches if name in arguments)
